"""int64 in programs that have only int32.

Interval analysis shows that most int64 tensors fit. The others are *wide*. A sum or a product of wide numbers still
has the right low 32 bits, which is all that a mask or an index needs. Where the high bits matter too, as for a
remainder, the number is computed in limbs. What then has to fit, such as an output, is an assumption.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from compiler.graph.assumptions import FITS_32_BITS
from compiler.graph.intervals import (
    CASTS,
    COMPARISONS,
    INT32,
    PRODUCTS,
    Intervals,
    combination,
    families,
    moved_places,
    summed_count,
)
from compiler.graph.ir import Assumption, Graph, Node, Origin, Ref, map_refs
from compiler.graph.passes import limbs
from compiler.graph.passes.building import NodeBuilder, Term, replaced
from compiler.graph.passes.limbs import Limbs
from compiler.graph.ranges import INDEX_ARGUMENT
from compiler.graph.torch_internals import OpFamily, aten
from compiler.graph.trees import leaves, map_leaves

_BITWISE = {
    family: function
    for name, function in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor))
    for family in families(f"bitwise_{name} __{name}__")
}
_LEFT_SHIFTS = families("bitwise_left_shift __lshift__")
_DIVISIONS = families("remainder fmod floor_divide div bitwise_right_shift __rshift__")
_MULTIPLICATIONS = [*families("mul pow prod cumprod"), *_LEFT_SHIFTS, *PRODUCTS]
# The low bits of their results follow from the low bits of their operands.
_MODULAR = [*families("add sub rsub neg mul bitwise_not sum cumsum prod cumprod"), *_BITWISE, *PRODUCTS, *CASTS]
_MAX_POWER = 8


class _Need(enum.IntEnum):
    """How much of a wide tensor its users need."""

    NOTHING = 0
    # It becomes an index, which fits on every input that PyTorch takes.
    INDEX = 1
    LOW_BITS = 2
    ALL_BITS = 3


def _modular_places(node: Node, of: Intervals) -> tuple[int, ...]:
    """The arguments whose high bits do not reach the result's low 32."""
    family, dtype = node.op.overloadpacket, node.results[0].dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return ()
    if family in _MODULAR or combination(node) in ("sum", "prod"):
        return tuple(range(len(node.args)))
    if family is aten.remainder:
        low, high = of[node.args[1]]
        return (0,) if 0 < low == high <= INT32.high and low & (low - 1) == 0 else ()
    return (0,) if family is aten.pow or family in _LEFT_SHIFTS else moved_places(node)


def _wide_arguments(node: Node, of: Intervals) -> list[tuple[int, Any]]:
    """Each wide tensor or number with its place, but for those that only name a position, such as a slice's end."""
    family = node.op.overloadpacket
    is_pointwise = torch.Tag.pointwise in node.op.tags or family in (*_MODULAR, *_DIVISIONS, *_LEFT_SHIFTS)
    takes_numbers = is_pointwise and node.results[0].dtype == torch.int64 and family is not aten.clamp
    return [
        (place, x)
        for place, argument in enumerate(node.args)
        for x in leaves(argument)
        if (
            isinstance(x, Ref)
            or takes_numbers
            or (place in moved_places(node) and node.results[0].dtype == torch.int64)
        )
        and of.is_wide(x)
    ]


def _is_from_float(node: Node) -> bool:
    return node.op.overloadpacket in CASTS and node.args[0].dtype.is_floating_point


class WideIntegers:
    """Which tensors of a graph are wide, and how much of each is needed."""

    def __init__(self, graph: Graph, of: Intervals) -> None:
        self.graph, self.of = graph, of
        self.needs: dict[Ref, _Need] = {}
        # The nodes to compute in limbs, and those that meet wide numbers and need only their low bits.
        self.in_limbs: set[Node] = set()
        self.modular: set[Node] = set()
        # The wide tensors whose high bits a node uses itself, each with that node, or None for an output.
        self._demands: list[tuple[Ref, Node | None]] = [(x, None) for x in graph.outputs.values() if of.is_wide(x)]
        self.needs |= {x: _Need.ALL_BITS for x, _ in self._demands}
        for node in reversed(graph.nodes):
            if any(x.dtype == torch.int64 for x in (*node.results, *node.operands)):
                self._visit(node)

    def _visit(self, node: Node) -> None:
        wide, places = _wide_arguments(node, self.of), _modular_places(node, self.of)
        index_place = INDEX_ARGUMENT.get(node.op.overloadpacket)
        are_wide = [self.needs.get(x, _Need.NOTHING) for x in node.results if self.of.is_wide(x)]
        need = max(are_wide, default=_Need.LOW_BITS)
        whole = [x for place, x in wide if place not in places and place != index_place]
        if whole or need is _Need.ALL_BITS or (are_wide and need is _Need.LOW_BITS and _is_from_float(node)):
            self.in_limbs.add(node)
            self._demands += [(x, node) for x in whole if isinstance(x, Ref)]
            need = _Need.ALL_BITS
        elif wide:
            self.modular.add(node)
        for place, x in wide:
            if isinstance(x, Ref):
                self.needs[x] = max(self.needs.get(x, _Need.NOTHING), _Need.INDEX if place == index_place else need)

    def narrowings(self) -> list[Assumption]:
        """The assumptions that would make limbs needless. A hash is left out, since it is meant for large numbers."""
        multiplied: set[Ref] = set()
        for node in (node for node in self.graph.nodes if node in self.in_limbs):
            if node.op.overloadpacket in _MULTIPLICATIONS or multiplied.intersection(node.operands):
                multiplied.update(x for x in node.results if self.of.is_wide(x))
        return [
            Assumption(FITS_32_BITS, user.origin if user else Origin(), x, INT32)
            for x, user in self._demands
            if not (x in multiplied and user and user.op.overloadpacket in _DIVISIONS)
        ]

    def rewrite(self, g: NodeBuilder) -> None:
        """Rewrites the wide integers.

        Afterwards the graph needs no bit beyond 32, wherever the assumptions that this adds to it hold.
        """
        if not (self.in_limbs or self.modular or self._demands):
            return
        graph, rewriter = self.graph, _Rewriter(g, self.of)
        for node in graph.nodes:
            g.origin = node.origin
            if node in self.in_limbs:
                rewriter.in_limbs(node)
            else:
                rewriter.on_low_bits(node, node in self.modular)
        origins = {x: node.origin for x, node in self.of.producers.items()}
        for name, x in graph.outputs.items():
            g.origin = origins.get(x, Origin())
            graph.outputs[name] = rewriter.narrowed(x)
        graph.nodes = g.nodes
        graph.assumptions += rewriter.assumptions
        graph.substitute(rewriter.low_words)


class _Rewriter:
    def __init__(self, g: NodeBuilder, of: Intervals) -> None:
        self.g, self.of = g, of
        self.numbers: dict[Ref, Limbs] = {}
        # What stands for a result of the old graph: itself if it fits, and otherwise its low 32 bits.
        self.low_words: dict[Ref, Ref] = {}
        self.assumptions: list[Assumption] = []

    def low(self, x: Any) -> Any:
        if not isinstance(x, Ref):
            return (x + 2**31) % 2**32 - 2**31 if self.of.is_wide(x) else x
        if x.data is not None and self.of.is_wide(x):
            return Ref.constant(x.data.int().long(), x.name)
        return self.low_words.get(x, x)

    def term(self, x: Any) -> Any:
        return x if isinstance(x, int) else self.g.term(self.low(x)).to(torch.int64)

    def __getitem__(self, x: Any) -> Limbs:
        if isinstance(x, bool | float):
            x = int(x)
        if not isinstance(x, Ref):
            return limbs.split(self.term(x), self.of[x])
        if x not in self.numbers:
            whole = self.term(x) if x.data is None else self.g.term(x).to(torch.int64)
            self.numbers[x] = limbs.split(whole, self.of[x])
        return self.numbers[x]

    def tensors(self, x: Any) -> list[Term]:
        return [self.g.term(limb) for limb in self[x]]

    def assume(self, holds: Term) -> None:
        self.assumptions.append(Assumption(FITS_32_BITS, self.g.origin, holds.ref))

    def narrowed(self, x: Ref) -> Ref:
        """`x` in one tensor, on the assumption that it fits."""
        if self.of.is_wide(x) and (x in self.numbers or x.data is not None):
            self.assume(limbs.equal(self.tensors(x), limbs.split(self.term(x), INT32)))
        return self.low(x)

    def on_low_bits(self, node: Node, meets_wide: bool) -> None:
        wide = [x for _, x in _wide_arguments(node, self.of)] if meets_wide else []
        if all(isinstance(x, Ref) and self.low(x) is x for x in wide):
            self.g.nodes.append(node)
            return
        args = map_leaves(lambda x: self.low(x) if isinstance(x, Ref) or x in wide else x, node.args)
        self.g.nodes.append(Node(node.op, args, node.kwargs, results := _like(node.results), node.origin))
        for old, new in zip(node.results, map(self.g.term, results), strict=True):
            # So that the graph computes the same in PyTorch, whose high bits are now wrong, as in a program.
            self.low_words[old] = (new.to(torch.int32).to(old.dtype) if old.dtype == torch.int64 else new).ref

    def in_limbs(self, node: Node) -> None:
        rule = _move if moved_places(node) else _RULES.get(node.op.overloadpacket)
        is_float = any(x.dtype.is_floating_point for x in (*node.operands, *node.results))
        results = rule(self, node, *node.args) if rule and (not is_float or rule is _cast) else None
        if results is None:
            self._on_narrowed_operands(node, is_float)
            return
        for old, new in zip(node.results, results if isinstance(results, tuple) else [results], strict=True):
            if not isinstance(new, Term):
                parts = limbs.wrapped(new, limbs.width(self.of[old]))
                self.numbers[old] = [self.g.term(limb).expand(old.shape) for limb in parts]
                new = limbs.low_word(self.numbers[old])
            self.low_words[old] = new.to(old.dtype).expand(old.shape).ref

    def _on_narrowed_operands(self, node: Node, is_float: bool) -> None:
        """Runs an op that has no form in limbs, on operands that are narrowed to 32 bits or cast to float."""
        index_place, g = INDEX_ARGUMENT.get(node.op.overloadpacket), self.g
        promotes = is_float and (torch.Tag.pointwise in node.op.tags or node.op.overloadpacket is aten.mean)

        def operand(x: Ref) -> Ref:
            return limbs.to_float(self.tensors(x)).ref if promotes and self.of.is_wide(x) else self.narrowed(x)

        args = [map_refs(self.low if place == index_place else operand, x) for place, x in enumerate(node.args)]
        g.nodes.append(Node(node.op, tuple(args), node.kwargs, node.results, node.origin))
        result = node.results[0]
        if not self.of.is_wide(result):
            return
        if node.op.overloadpacket in (*_MULTIPLICATIONS, aten.sum, aten.cumsum) or combination(node) in ("sum", "prod"):
            # The same op on the operands' sizes, in floats, bounds the result and every partial one.
            sizes = [x if place == index_place else map_refs(self._size, x) for place, x in enumerate(args)]
            kwargs = {key: abs(x) for key, x in node.kwargs.items() if key in ("alpha", "beta")}
            kwargs = {key: x for key, x in node.kwargs.items() if key != "dtype"} | kwargs
            (bound,) = g.call(node.op, sizes, kwargs, [Ref(result.shape, torch.float32)])
            self.assume(bound < 0.999 * INT32.high)
        elif not any(map(self.of.is_wide, node.operands)):  # nothing bounds it, as for a size to the third power
            self.assume(g.term(False))
        self.numbers[result] = limbs.split(g.term(result), INT32)

    def _size(self, x: Ref) -> Term:
        return self.g.term(x).to(torch.float32).apply(aten.abs.default)


def _like(refs: list[Ref]) -> list[Ref]:
    return [Ref(ref.shape, ref.dtype) for ref in refs]


# A rule gives its result as parts or as one tensor, several results as a tuple, or None if it cannot.
_RULES: dict[OpFamily, Callable[..., Any]] = {}


def _rule(*ops: OpFamily) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _move(w: _Rewriter, node: Node, *args: Any) -> tuple[Limbs, ...] | None:
    places = moved_places(node)
    moved = list(leaves([args[place] for place in places]))
    if not all(isinstance(x, Ref | int | float) for x in moved):
        return None

    def on_limbs(*parts: Any) -> list[Term]:
        given, arguments = iter(parts), map_refs(w.low, args)
        for place in places:
            arguments = replaced(arguments, place, map_leaves(lambda _: next(given), args[place]))
        return w.g.call(node.op, arguments, node.kwargs, _like(node.results))

    return tuple(map(list, zip(*limbs.each(on_limbs, *(w[x] for x in moved)), strict=True)))


@_rule(*CASTS)
def _cast(w: _Rewriter, node: Node, x: Ref, *_: Any) -> Limbs | Term:
    if x.dtype.is_floating_point:
        return limbs.from_float(w.g.term(w.low(x)))
    if node.results[0].dtype == torch.bool:
        return ~limbs.equal(w.tensors(x), [0])
    return limbs.to_float(w.tensors(x)) if node.results[0].dtype.is_floating_point else w[x]


@_rule(aten.add, aten.sub, aten.rsub)
def _add(w: _Rewriter, node: Node, x: Any, y: Any, alpha: Any = 1) -> Limbs:
    x, y = (y, x) if node.op.overloadpacket is aten.rsub else (x, y)
    alpha = node.kwargs.get("alpha", alpha)
    scaled = w[y] if alpha == 1 else limbs.multiply(w[y], w[alpha])
    return (limbs.add if node.op.overloadpacket is aten.add else limbs.subtract)(w[x], scaled)


_rule(aten.mul)(lambda w, node, x, y: limbs.multiply(w[x], w[y]))
_rule(aten.neg)(lambda w, node, x: limbs.subtract([0], w[x]))
_rule(aten.bitwise_not)(lambda w, node, x: limbs.subtract([-1], w[x]))
_rule(aten.abs)(lambda w, node, x: [limb * _sign(w.tensors(x)) for limb in w[x]])
_rule(*_BITWISE)(lambda w, node, x, y: limbs.each(_BITWISE[node.op.overloadpacket], w.tensors(x), w[y]))


def _sign(x: list[Term]) -> Term:
    """-1 or 1."""
    return (x[-1] >> 31) | 1


@_rule(aten.pow)
def _power(w: _Rewriter, node: Node, x: Any, exponent: Any) -> Limbs | None:
    if not (isinstance(exponent, int) and 0 < exponent <= _MAX_POWER):
        return None
    return functools.reduce(lambda y, _: limbs.wrapped(limbs.multiply(y, w[x]), 64), range(exponent - 1), w[x])


@_rule(*_LEFT_SHIFTS)
def _shift_left(w: _Rewriter, node: Node, x: Any, count: Any) -> Limbs:
    return limbs.multiply(w[x], limbs.power_of_two(w.g.term(w.narrowed(count) if isinstance(count, Ref) else count)))


@_rule(aten.sum, aten.cumsum)
def _sum(w: _Rewriter, node: Node, x: Ref, *rest: Any) -> Limbs | None:
    if summed_count(w.of, node) > limbs.HEADROOM:
        return None
    return [w.g.call(node.op, (limb, *rest), node.kwargs, _like(node.results))[0] for limb in w[x]]


@_rule(*COMPARISONS)
def _compare(w: _Rewriter, node: Node, x: Any, y: Any) -> Term | None:
    family = node.op.overloadpacket
    if isinstance(y, float):
        return w.g.pointwise(family.Tensor, limbs.to_float(w.tensors(x)), y)
    if family in (aten.eq, aten.ne):
        found = limbs.equal(w.tensors(x), w[y])
    else:
        found = limbs.less(*((w.tensors(x), w[y]) if family in (aten.lt, aten.ge) else (w.tensors(y), w[x])))
    return ~found if family in (aten.ne, aten.ge, aten.le) else found


@_rule(aten.clamp, aten.maximum, aten.minimum, aten.relu)
def _clamp(w: _Rewriter, node: Node, x: Ref, *ends: Any) -> Limbs:
    low, high = {aten.maximum: (*ends, None), aten.minimum: (None, *ends), aten.relu: (0, None)}.get(
        node.op.overloadpacket, ends
    )
    result = w.tensors(x)
    if low is not None:
        result = limbs.select(limbs.less(result, w[low]), w[low], result)
    return result if high is None else limbs.select(limbs.less(result, w[high]), result, w[high])


@_rule(aten.amax, aten.amin, aten.max, aten.min)
def _extreme(w: _Rewriter, node: Node, x: Ref, *rest: Any) -> Limbs | None:
    """A maximum or minimum of wide integers: from the highest limb down, among the elements that still tie."""
    if len(node.results) > 1 or len(node.operands) > 1:
        return None
    is_max, rank = node.op.overloadpacket in (aten.amax, aten.max), len(x.shape)
    axes = [axis % rank for axis in (rest[0] if rest and rank else None) or range(rank)]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    result, level = list[Term](), w.g.term(True)
    for limb in w.tensors(x)[::-1]:
        rivals = limb.where(level, -limbs.HEADROOM if is_max else limbs.HEADROOM)
        best = rivals.apply((aten.amax if is_max else aten.amin).default, axes, True, shape=kept)
        level = rivals.equals(best)
        result.insert(0, best.reshape(node.results[0].shape))
    return result


@_rule(aten.bitwise_right_shift, aten.__rshift__)
def _shift_right(w: _Rewriter, node: Node, x: Any, count: Any) -> Limbs:
    if isinstance(count, int) and count >= 0:
        return _by_power_of_two(w.tensors(x), count)
    counts = w.g.term(w.narrowed(count) if isinstance(count, Ref) else count)
    divisor = limbs.power_of_two(counts.at_most(63).where(counts >= 0, 63))
    return limbs.long_division(w.tensors(x), limbs.width(w.of[x]), divisor)[0]


def _by_power_of_two(x: list[Term], exponent: int) -> Limbs:
    dropped, rest = divmod(exponent, limbs.BITS)
    return limbs.short_division(x[dropped:], 1 << rest)[0] if x[dropped:] else [x[-1] >> 31]


@_rule(aten.remainder, aten.fmod, aten.floor_divide, aten.div)
def _divide(w: _Rewriter, node: Node, x: Any, y: Any) -> Limbs:
    family, (low, high) = node.op.overloadpacket, w.of[y]
    truncates = family is aten.fmod or node.kwargs.get("rounding_mode") == "trunc"
    dividend, divisor = w.tensors(x), w.tensors(y)
    # The divisor is made positive. To truncate, so is the dividend.
    of_divisor = _sign(divisor) if low < 0 else 1
    of_dividend = _sign(dividend) if truncates and w.of[x].low < 0 else 1 if truncates else of_divisor
    dividend, divisor = (
        number if isinstance(sign, int) else limbs.carried([limb * sign for limb in number], len(number))
        for number, sign in ((dividend, of_dividend), (divisor, of_divisor))
    )
    if 0 < low == high and low & (low - 1) == 0:
        quotient = _by_power_of_two(dividend, low.bit_length() - 1)
        rest = limbs.each(operator.and_, dividend, w[low - 1])
    elif w.of[y].magnitude <= limbs.HEADROOM:
        quotient, rest = limbs.short_division(dividend, limbs.low_word(divisor))
    else:
        quotient, rest = limbs.long_division(dividend, limbs.width(w.of[x]) + 1, divisor)
    if family in (aten.remainder, aten.fmod):
        return [part * of_dividend for part in rest]
    return [part * (of_dividend * of_divisor) for part in quotient]
