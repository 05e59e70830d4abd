"""Interval analysis: the least and the greatest value that each tensor of a graph can hold, on any valid input."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sympy
import torch

from compiler.graph.ir import Graph, Node, Ref, Size, numel, refs_in
from compiler.graph.op_sets import QUANTIZATION, while_loop
from compiler.graph.ranges import INDEX_ARGUMENT
from compiler.graph.torch_internals import OpFamily, aten
from compiler.graph.trees import leaves

# Larger float constants are weights, which are not worth reading for this.
_MAX_READ = 1 << 16
_MAX_EXPONENT = 64
# The logarithm of the least positive float. That of 0 is no number that a cast to an integer defines.
_LEAST_LOG = -745.0


class Interval(NamedTuple):
    low: Any
    high: Any

    def within(self, other: tuple[Any, Any]) -> bool:
        return other[0] <= self.low and self.high <= other[1]

    @property
    def magnitude(self) -> Any:
        return max(-self.low, self.high)


ANY, INT32 = Interval(-math.inf, math.inf), Interval(-(2**31), 2**31 - 1)


def families(names: str) -> list[OpFamily]:
    return [getattr(aten, name) for name in names.split()]


CASTS = families("_to_copy to type_as")
COMPARISONS = families("eq ne lt le gt ge")
# The ops whose result only holds elements of some arguments, with the places of those.
MOVES: dict[OpFamily, tuple[int, ...]] = {
    **dict.fromkeys(families("alias clone contiguous detach detach_copy lift_fresh_copy expand repeat flip"), (0,)),
    **dict.fromkeys(families("reshape flatten unflatten squeeze unsqueeze permute transpose t diagonal unfold"), (0,)),
    **dict.fromkeys(families("slice select split split_with_sizes chunk cat index _unsafe_index index_select"), (0,)),
    **dict.fromkeys(families("gather take embedding scalar_tensor"), (0,)),
    **dict.fromkeys(families("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d"), (0,)),
    **dict.fromkeys(families("slice_scatter select_scatter diagonal_scatter"), (0, 1)),
    **dict.fromkeys(families("constant_pad_nd masked_fill masked_scatter index_put _unsafe_index_put put"), (0, 2)),
    **dict.fromkeys(families("scatter index_copy"), (0, 3)),
    **dict.fromkeys(families("copy full full_like"), (1,)),
    aten.where: (1, 2),
}
PRODUCTS = families("mm bmm matmul linear addmm baddbmm conv1d conv2d conv3d convolution")
_ORDERINGS = families("amax amin max min sort topk median kthvalue cummax cummin mean")

_RULES: dict[OpFamily, Callable[..., tuple[Any, Any] | None]] = {}


def combination(node: Node) -> str | None:
    """How a scatter joins the values that it writes to one place: "sum", "prod", "amax" and so on, or None."""
    family = node.op.overloadpacket
    if family in (aten.index_put, aten._unsafe_index_put, aten.put):
        return "sum" if node.args[3] else None
    if family in (aten.index_add, aten.scatter_add):
        return "sum"
    how = node.args[4] if family in (aten.scatter_reduce, aten.index_reduce) else node.kwargs.get("reduce")
    return {"add": "sum", "multiply": "prod"}.get(how or "", how)


def moved_places(node: Node) -> tuple[int, ...]:
    """The arguments whose elements the op only moves. There are none if it computes."""
    return () if combination(node) else MOVES.get(node.op.overloadpacket, ())


def of_type(dtype: torch.dtype) -> Interval:
    if dtype.is_floating_point or dtype.is_complex:
        return ANY
    return Interval(0, 1) if dtype == torch.bool else Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def of_input(dtype: torch.dtype) -> Interval:
    """A program takes int64 as int32."""
    return INT32 if dtype == torch.int64 else of_type(dtype)


def hull(intervals: Iterable[tuple[Any, Any]]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return Interval(min(lows), max(highs))


class Intervals:
    """The range of values of each tensor, number or symbolic size, as `intervals[x]`.

    Each is found when it is first asked for.

    `given` has the inputs that cannot hold every value of their type. An int64 tensor has the values that PyTorch
    gives it, which may be beyond 32 bits. A float tensor may also hold NaN.
    """

    def __init__(self, graph: Graph, given: Mapping[Ref, Interval], producers: Mapping[Ref, Node] | None = None):
        self.graph, self.given = graph, given
        self.producers = graph.producers() if producers is None else producers
        self._found = dict(given)

    def with_inputs(self, limits: Mapping[Ref, Interval]) -> "Intervals":
        return Intervals(self.graph, {**self.given, **limits}, self.producers)

    def __getitem__(self, x: Any) -> Interval:
        if not isinstance(x, Ref):
            return self._of_number(x)
        pending = [x]  # in place of recursion, which a deep graph would exhaust
        while x not in self._found:
            if missing := [ref for ref in self._sources(pending[-1]) if ref not in self._found]:
                pending += missing
            elif (ref := pending.pop()) not in self._found:
                self._found[ref] = self._of_tensor(ref)
        return self._found[x]

    def is_wide(self, x: Any) -> bool:
        """Whether this int64 tensor or Python integer may be beyond 32 bits."""
        is_integer = x.dtype == torch.int64 if isinstance(x, Ref) else isinstance(x, int)
        return is_integer and not self[x].within(INT32)

    def inputs_behind(self, x: Ref) -> frozenset[Ref]:
        """The graph's inputs that the interval of `x` follows from."""
        seen, pending = {x}, [x]
        while pending:
            new = set(self._sources(pending.pop())) - seen
            seen |= new
            pending += new
        return frozenset(seen.intersection(self.graph.inputs.values()))

    def largest(self, size: Size) -> Any:
        return self[size].high

    def _sources(self, ref: Ref) -> list[Ref]:
        node = self.producers.get(ref)
        if node is None or ref.data is not None or not _has_rule(node, ref):
            return []
        if places := moved_places(node):
            return [x for x in leaves([node.args[place] for place in places]) if isinstance(x, Ref)]
        return node.operands

    def _of_tensor(self, ref: Ref) -> Interval:
        if ref.data is not None:
            return _of_constant(ref.data)
        if (node := self.producers.get(ref)) is None:
            return of_input(ref.dtype)
        if not _has_rule(node, ref):
            return self._of_indices(node) if ref.dtype == torch.int64 else of_type(ref.dtype)
        if places := moved_places(node):
            found: Any = hull(self[x] for x in leaves([node.args[place] for place in places]))
        else:
            found = _RULES[aten.index_add if combination(node) else node.op.overloadpacket](self, node, *node.args)
        low, high = found or ANY
        if math.isnan(low) or math.isnan(high):
            low, high = ANY
        if ref.dtype.is_floating_point:
            rounding = torch.finfo(ref.dtype).eps
            return _times((low, high), (1 - rounding, 1 + rounding))
        whole = of_type(ref.dtype)
        return Interval(int(low), int(high)) if Interval(low, high).within(whole) else whole

    def _of_indices(self, node: Node) -> Interval:
        """Every op that can make an integer larger has a rule, so this one gives places or counts."""
        if node.op.overloadpacket in (*_ORDERINGS, aten.argmax, aten.argmin, aten.searchsorted):
            return Interval(0, self.largest(numel(node.args[0].shape)))
        if node.op.overloadpacket is aten.bucketize:
            return Interval(0, self.largest(numel(node.args[1].shape)))
        if (
            node.op.overloadpacket not in QUANTIZATION
            and node.op is not while_loop
            and all(x.dtype.is_floating_point for x in node.operands)
        ):
            return Interval(-1, max((self.largest(numel(x.shape)) for x in node.operands), default=INT32.high))
        return INT32

    def _of_number(self, x: Any) -> Interval:
        if not isinstance(x, sympy.Basic):
            return Interval(x, x) if isinstance(x, int | float) and x == x else ANY
        if x.is_number:
            return self[int(x) if x.is_Integer else float(x)]
        if x.is_Symbol:
            return Interval(*self.graph.bounds.get(x.name, (0, INT32.high))[:2])
        if x.func not in _SIZE_FUNCTIONS:
            return ANY
        return Interval(*_SIZE_FUNCTIONS[x.func](*map(self.__getitem__, x.args)) or ANY)


def _has_rule(node: Node, ref: Ref) -> bool:
    family = node.op.overloadpacket
    if ref.dtype.is_complex or (family in _ORDERINGS and ref is not node.results[0]):
        return False
    if ref.dtype == torch.bool and any(x.dtype.is_floating_point for x in node.operands):  # NaN fails every comparison
        return False
    return family in _RULES or family in MOVES or bool(combination(node))


def _of_constant(data: torch.Tensor) -> Interval:
    is_unread = data.is_complex() or (data.dtype != torch.int64 and data.numel() > _MAX_READ)
    if is_unread or (data.is_floating_point() and data.itemsize == 1):
        return of_type(data.dtype)
    low, high = (data.min().item(), data.max().item()) if data.numel() else (0, 0)
    return Interval(low, high) if low <= high else ANY


def _corners(function: Callable[..., Any], *intervals: tuple[Any, Any]) -> Interval:
    """The interval of a function that is monotone in each argument, from its values at the intervals' ends."""
    ends = list(itertools.starmap(function, itertools.product(*intervals)))
    return ANY if any(end != end for end in ends) else Interval(min(ends), max(ends))


def _plus(*terms: Interval) -> Interval:
    return Interval(sum(x.low for x in terms), sum(x.high for x in terms))


def _times(*factors: tuple[Any, Any]) -> Interval:
    product = functools.partial(_corners, lambda a, b: a * b if a and b else 0)
    return functools.reduce(product, factors, Interval(1, 1))


def _absolute(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0), x.magnitude)


def _reciprocal(x: Interval) -> Interval:
    return ANY if x.low <= 0 <= x.high else Interval(1 / x.high, 1 / x.low)


def _power(x: Interval, exponent: Interval) -> Interval | None:
    if exponent.low < 0:
        positive = _power(x, Interval(-exponent.high, -exponent.low)) if exponent.high < 0 else None
        return positive and _reciprocal(positive)
    if exponent.high > _MAX_EXPONENT:
        return None
    base = max(x.magnitude, 1)
    if not math.log2(base) * exponent.high < sys.float_info.max_exp / 2:
        return Interval(0, math.inf) if x.low >= 0 or exponent == (2, 2) else None
    top = base**exponent.high
    if x.low >= 1:
        return Interval(x.low**exponent.low, top)
    return Interval(0 if x.low >= 0 or (exponent.low == exponent.high and exponent.low % 2 == 0) else -top, top)


def _whole(x: Interval) -> Interval:
    """Rounded in any direction."""
    return Interval(
        x.low if math.isinf(x.low) else math.floor(x.low), x.high if math.isinf(x.high) else math.ceil(x.high)
    )


def _remainder(x: Interval, y: Interval) -> Interval:
    return Interval(min(y.low, 0), min(x.high, y.high) if x.low >= 0 and y.low >= 0 else max(y.high, 0))


_SIZE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    sympy.Add: _plus, sympy.Mul: _times, sympy.Pow: _power, sympy.floor: _whole, sympy.ceiling: _whole,
    sympy.Mod: _remainder, sympy.Abs: _absolute,
    sympy.Max: lambda *xs: map(max, zip(*xs, strict=True)), sympy.Min: lambda *xs: map(min, zip(*xs, strict=True)),
}  # fmt: skip


def _rule(*ops: OpFamily) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _of_operands(names: str, function: Callable[..., Any], count: int = 1) -> None:
    """A rule that needs only the intervals of the first arguments."""
    _rule(*families(names))(lambda of, node, *args: function(*(of[x] for x in args[:count])))


_of_operands("mul", _times, 2)
_of_operands("pow", _power, 2)
_of_operands("maximum fmax", lambda x, y: _corners(max, x, y), 2)
_of_operands("minimum fmin", lambda x, y: _corners(min, x, y), 2)
_of_operands("fmod", lambda x, y: (max(min(x.low, 0), -y.magnitude), min(max(x.high, 0), y.magnitude)), 2)
_of_operands("neg", lambda x: (-x.high, -x.low))
_of_operands("abs", _absolute)
_of_operands("reciprocal", _reciprocal)
_of_operands("floor ceil round trunc", _whole)
_of_operands("relu", lambda x: (max(x.low, 0), max(x.high, 0)))
_of_operands("sqrt", lambda x: (max(x.low, 0) ** 0.5, max(x.high, 0) ** 0.5))
_of_operands("exp exp2", lambda x: (0, math.exp(max(x.high, 0)) if x.high < -_LEAST_LOG / 2 else math.inf))
_of_operands("log log2 log10 log1p", lambda x: (2 * _LEAST_LOG, -2 * _LEAST_LOG))
_of_operands("sign sin cos tanh erf", lambda: (-1, 1), 0)
_of_operands("sigmoid softmax _softmax _safe_softmax", lambda: (0, 1), 0)
_of_operands("var", lambda: (0, math.inf), 0)
_of_operands("zeros zeros_like new_zeros empty empty_like", lambda: (0, 0), 0)
_of_operands("ones ones_like new_ones", lambda: (1, 1), 0)
_of_operands("logical_not", lambda x: (int(x == (0, 0)), int(x.low <= 0 <= x.high)))
_of_operands("logical_and", lambda x, y: (int(x.low > 0 and y.low > 0), 1), 2)
_of_operands("logical_or", lambda x, y: (int(x.low > 0 or y.low > 0), 1), 2)
_of_operands("lt", lambda x, y: _corners(operator.lt, x, y), 2)
_of_operands("le", lambda x, y: _corners(operator.le, x, y), 2)
_of_operands("gt", lambda x, y: _corners(operator.gt, x, y), 2)
_of_operands("ge", lambda x, y: _corners(operator.ge, x, y), 2)
_of_operands("eq", lambda x, y: (x.low == x.high == y.low == y.high, x.low <= y.high and y.low <= x.high), 2)
_of_operands("ne", lambda x, y: (x.high < y.low or y.high < x.low, not x.low == x.high == y.low == y.high), 2)
_of_operands("all _is_all_true", lambda x: (int(x.low > 0), 1))
_of_operands("any _is_any_true", lambda x: (0, int(x != (0, 0))))


@_rule(*_ORDERINGS)
def _ordering(of: Intervals, node: Node, *_: Any) -> Interval:
    return hull(of[x] for x in node.operands)


@_rule(*CASTS)
def _cast(of: Intervals, node: Node, x: Ref, *_: Any) -> Interval:
    return of[x]


@_rule(aten.add, aten.sub, aten.rsub)
def _add(of: Intervals, node: Node, x: Any, y: Any, alpha: Any = 1) -> Interval:
    x, y = (y, x) if node.op.overloadpacket is aten.rsub else (x, y)
    sign = 1 if node.op.overloadpacket is aten.add else -1
    return _plus(of[x], _times(of[y], of[sign * node.kwargs.get("alpha", alpha)]))


@_rule(aten.div, aten.floor_divide)
def _divide(of: Intervals, node: Node, x: Any, y: Any) -> Interval:
    if node.results[0].dtype.is_floating_point:
        quotient = _times(of[x], _reciprocal(of[y]))
        return quotient if node.op.overloadpacket is aten.div and not node.kwargs else _whole(quotient)
    if of[y].low < 0:
        return Interval(-of[x].magnitude, of[x].magnitude)
    low, high = _corners(operator.floordiv, of[x], (max(of[y].low, 1), max(of[y].high, 1)))
    return Interval(low, max(high, 0))  # a truncated quotient is nearer to 0


@_rule(aten.remainder)
def _modulo(of: Intervals, node: Node, x: Any, y: Any) -> Interval:
    low, high = _remainder(of[x], of[y])
    return Interval(low, high - (high == of[y].high > 0 and not node.results[0].dtype.is_floating_point))


@_rule(aten.clamp, aten.hardtanh)
def _clamp(of: Intervals, node: Node, x: Ref, low: Any, high: Any) -> Interval:
    raised = of[x] if low is None else _corners(max, of[x], of[low])
    return raised if high is None else _corners(min, raised, of[high])


@_rule(aten.bitwise_not)
def _complement(of: Intervals, node: Node, x: Ref) -> Interval:
    top = of_type(x.dtype).high if of_type(x.dtype).low == 0 else -1
    return Interval(top - of[x].high, top - of[x].low)


@_rule(*families("bitwise_and __and__ bitwise_or __or__ bitwise_xor __xor__"))
def _bitwise(of: Intervals, node: Node, *operands: Any) -> Interval:
    intervals = [of[x] for x in operands]
    masks = [x.high for x in intervals if x.low >= 0]
    if masks and node.op.overloadpacket in (aten.bitwise_and, aten.__and__):
        return Interval(int(all(x == (1, 1) for x in intervals)), min(masks))
    top = 1 << max(int(max(~int(x.low), x.high)).bit_length() for x in intervals)
    return Interval(0 if len(masks) == len(intervals) else -top, top - 1)


@_rule(aten.bitwise_left_shift, aten.__lshift__)
def _shift_left(of: Intervals, node: Node, x: Any, count: Any) -> Interval:
    return _times(of[x], (0, 1 << min(max(of[count].high, 0), _MAX_EXPONENT)))


@_rule(aten.bitwise_right_shift, aten.__rshift__)
def _shift_right(of: Intervals, node: Node, x: Any, count: Any) -> Interval:
    return _corners(operator.rshift, of[x], (min(max(of[count].low, 0), _MAX_EXPONENT), _MAX_EXPONENT))


@_rule(aten.arange)
def _arange(of: Intervals, node: Node, *numbers: Any) -> Interval:
    return hull((of[0], of[numbers[0]]) if len(numbers) == 1 else (of[numbers[0]], of[numbers[1]]))


def summed_count(of: Intervals, node: Node) -> Any:
    """At most how many elements a reduction or a running total combines into one."""
    shape, dims = node.args[0].shape, node.args[1] if len(node.args) > 1 else None
    axes = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return of.largest(numel(shape[axis] for axis in axes)) if shape else 1


@_rule(aten.sum, aten.cumsum)
def _sum(of: Intervals, node: Node, x: Ref, *_: Any) -> Interval:
    return _times(of[x], (0, summed_count(of, node)))


@_rule(aten.prod, aten.cumprod)
def _product(of: Intervals, node: Node, x: Ref, *_: Any) -> Interval | None:
    if of[x].magnitude <= 1:
        return Interval(0 if of[x].low >= 0 else -1, 1)
    return _power(Interval(min(of[x].low, 0), of[x].high), Interval(0, summed_count(of, node)))


@_rule(aten.index_add)
def _scatter(of: Intervals, node: Node, x: Ref, *_: Any) -> Interval | None:
    """Every scatter that combines values."""
    written = node.args[MOVES.get(node.op.overloadpacket, (0, 3))[1]]
    if combination(node) != "sum":
        return None if combination(node) == "prod" else hull((of[x], of[written]))
    indices = refs_in(node.args[INDEX_ARGUMENT[node.op.overloadpacket]])
    count = of.largest(math.prod(numel(shape) for shape in {ref.shape for ref in indices}))  # as they may broadcast
    return _plus(of[x], _times(of[written], of[node.kwargs.get("alpha", 1)], (0, count)))


@_rule(*PRODUCTS)
def _sum_of_products(of: Intervals, node: Node, *_: Any) -> Interval | None:
    if node.op.overloadpacket not in (aten.mm, aten.bmm, aten.matmul) or node.results[0].dtype.is_floating_point:
        return None
    x, y = node.args
    return _times(of[x], of[y], (0, of.largest(x.shape[-1])))
