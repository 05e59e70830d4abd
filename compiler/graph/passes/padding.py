"""Sizes that depend on the data, as fixed sizes with padding.

Such a size is an expression over *unknowns*: symbols for numbers that are known only at run time. A tensor that has
one is kept in a larger tensor of a fixed shape, with its valid elements at the start of each axis. The padding holds
anything, so an op that would read it first fills it with a value that has no effect.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from compiler.graph.assumptions import ASSERTED, WITHIN_BOUND
from compiler.graph.ir import Assumption, AssumptionKind, Node, Ref, Shape, Size, simplify
from compiler.graph.passes.building import NodeBuilder, Term, replaced
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.graph.trees import leaves, map_leaves

NEEDS_BOUND = "a size depends on the data. Give its largest value as `size_bound`"
_OPERATORS: dict[Any, Callable[[Term, Any], Term]] = {
    sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Mod: operator.mod,
    sympy.Max: Term.at_least, sympy.Min: Term.at_most, sympy.And: operator.and_, sympy.Or: operator.or_,
    sympy.Eq: Term.equals, sympy.Ne: Term.differs,
    sympy.Lt: operator.lt, sympy.Le: operator.le, sympy.Gt: operator.gt, sympy.Ge: operator.ge,
}  # fmt: skip
_FUNCTIONS = {
    sympy.floor: aten.floor.default, sympy.ceiling: aten.ceil.default,
    sympy.Abs: aten.abs.default, sympy.Not: aten.logical_not.default,
}  # fmt: skip


class Padding:
    def __init__(
        self,
        builder: NodeBuilder,
        symbols: Iterable[sympy.Symbol],
        size_bound: int | None,
        ranges: Mapping[sympy.Symbol, tuple[int | None, int | None]],
    ) -> None:
        """`symbols` are the sizes of inputs, and `ranges` is what the model asserts of each unknown."""
        self.g, self.symbols, self.size_bound, self.ranges = builder, set(symbols), size_bound, ranges
        # The unknowns that shape an output. Those are padded to `size_bound`.
        self.in_outputs: set[sympy.Symbol] = set()
        self.padded: dict[Ref, Term] = {}
        self.numbers: dict[sympy.Symbol, Term] = {}
        # The largest value that shapes allow an unknown, and the capacity that its tensors have.
        self.possible: dict[sympy.Symbol, Size] = {}
        self.limits: dict[sympy.Symbol, Size] = {}
        # The unknowns that `size_bound` limits, with the assumption that each keeps to it.
        self.bounded: dict[sympy.Symbol, Assumption] = {}
        # What else the trace assumed of the unknowns.
        self.assumed: list[Assumption] = []
        self.node: Node

    def unknowns(self, tree: Any) -> set[sympy.Symbol]:
        found = [leaf.free_symbols for leaf in leaves(tree) if isinstance(leaf, sympy.Basic)]
        return set().union(*found) - self.symbols

    def varying_axes(self, x: Ref) -> list[int]:
        return [axis for axis, size in enumerate(x.shape) if self.unknowns(size)]

    def __getitem__(self, x: Ref) -> Term:
        return self.padded.get(x) or Term(self.g, x)

    def tensor(self, shape: Shape, padded: Term) -> Ref:
        """The tensor of this shape that `padded` holds."""
        padded = self.fit(padded, self.capacity(shape))
        if not self.unknowns(shape):
            return padded.ref
        self.padded[ref := Ref(shape, padded.dtype)] = padded
        return ref

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets afterwards what is learned about sizes inside a subgraph.

        A subgraph may not run at all, and its unknowns have other values each time that it does.
        """
        before = self.numbers, self.possible, self.limits
        self.numbers, self.possible, self.limits = map(dict, before)
        try:
            yield
        finally:
            outer = {unknown: limit for unknown, limit in self.limits.items() if unknown in before[0]}
            self.numbers, self.possible, self.limits = before[0], before[1], outer

    def define(self, size: Any, value: Term, possible: Size | None = None) -> None:
        """Say what a size of the trace is at run time. The trace may have tied it to others already."""
        if isinstance(size, sympy.Eq) and size.rhs == 1 and value.dtype == torch.bool:  # how a bool is traced
            size, value = size.lhs, value.to(torch.int64)
        if isinstance(size, sympy.Symbol) and size not in self.symbols and size not in self.numbers:
            self.numbers[size] = value
            if possible is not None:
                self.possible[size] = possible
        else:
            self.assume(ASSERTED, value.equals(self.number(size)))

    def assume(self, kind: AssumptionKind, condition: Term) -> None:
        self.assumed.append(Assumption(kind, self.g.origin, condition.ref))

    def always_holds(self, condition: Any) -> bool:
        """Whether the condition only compares one unknown with a bound that the shapes give it already."""
        if not isinstance(condition, sympy.Le | sympy.Ge) or len(unknowns := self.unknowns(condition)) != 1:
            return condition is True
        (unknown,) = unknowns
        ends = (0, self.possible[unknown]) if unknown in self.possible and unknown in condition.args else ()
        return bool(ends) and all(condition.subs(unknown, end) is sympy.true for end in ends)

    def number(self, size: Any) -> Term:
        """A size, or any expression of the trace, as a tensor of rank 0."""
        if not isinstance(size, sympy.Basic):
            return self.g.term(size)
        if size in (sympy.true, sympy.false) or size.is_number:
            return self.g.term(int(size) if size.is_Integer else float(size) if size.is_number else bool(size))
        if size in self.numbers or size in self.symbols:
            return self.numbers.get(size) or self.g.term(size)
        if size.func in (sympy.floor, sympy.ceiling):
            above, below = size.args[0].as_numer_denom()
            if above.is_integer and below.is_integer:
                return self.number(above if size.func is sympy.floor else above + below - 1) // self.number(below)
        if size.func is sympy.Piecewise:
            result = self.number(size.args[-1].expr)
            for value, condition in size.args[-2::-1]:
                result = self.number(value).where(self.number(condition), result)
            return result
        parts = list(map(self.number, size.args))
        if size.func in _OPERATORS:
            return functools.reduce(_OPERATORS[size.func], parts)
        if size.func in _FUNCTIONS:
            result = self.g.pointwise(_FUNCTIONS[size.func], *parts)
            return result.to(torch.int64) if size.is_integer else result
        if size.func is sympy.Pow:
            base = parts[0] if size.is_integer else parts[0].to(torch.float32)
            return self.g.pointwise(aten.pow.Tensor_Tensor, base, parts[1])
        raise Refusal(f"the number {size} cannot be computed at run time")

    def capacity(self, tree: Any) -> Any:
        """The sizes that padded tensors have: each size of the tree, with its unknowns at their largest."""
        return map_leaves(lambda size: simplify(self.extreme(size, True)) if self.unknowns(size) else size, tree)

    def extreme(self, size: Size, largest: bool) -> Size:
        if not self.unknowns(size):
            return size
        if size.is_Symbol:
            return self._limit(size) if largest else self.ranges.get(size, (0, 0))[0] or 0
        if size.func is sympy.Mod:
            return self.extreme(size.args[1], True) - 1 if largest else 0
        if size.func is sympy.Piecewise:
            return (sympy.Max if largest else sympy.Min)(*(self.extreme(value, largest) for value, _ in size.args))
        if size.func is sympy.Pow:
            base = self.extreme(size.base, largest == bool(size.exp > 0))
            return (base if size.exp > 0 else sympy.Max(base, 1)) ** size.exp
        if size.func is sympy.Mul:
            largest = largest == bool(size.as_coeff_Mul()[0] > 0)
        elif size.func not in (sympy.Add, sympy.Max, sympy.Min, sympy.floor, sympy.ceiling):
            raise Refusal(f"the size {size} depends on the data, and has no bound")
        return size.func(*(self.extreme(part, largest) for part in size.args))

    def _limit(self, unknown: sympy.Symbol) -> Size:
        if unknown not in self.limits:
            limit, stated = self.possible.get(unknown), self.ranges.get(unknown, (0, None))[1]
            if limit is None and stated is not None and stated <= (self.size_bound or stated):
                limit = stated
            if limit is None or unknown in self.in_outputs:
                if self.size_bound is None:
                    raise Refusal(NEEDS_BOUND)
                limit = self.size_bound
                self.bounded[unknown] = Assumption(WITHIN_BOUND, self.g.origin, (self.number(unknown) <= limit).ref)
            self.limits[unknown] = limit
        return self.limits[unknown]

    def fit(self, x: Term, shape: Shape) -> Term:
        """`x` with padding added or cut to give `shape`.

        Two sizes that are equal at run time may have different bounds.
        """
        for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
            spare = simplify(have - want)
            if isinstance(spare, int) and spare < 0:
                x = self.g.cat([x, self.g.full(replaced(x.shape, axis, -spare), 0, x.dtype)], axis)
            elif spare != 0:
                last = self.g.term(simplify(have - 1))
                x = (
                    x.narrow(axis, 0, want)
                    if isinstance(spare, int)
                    else x.take(axis, self.g.arange(want).at_most(last))
                )
        return x

    def is_valid(self, shape: Shape, axes: Iterable[int] | None = None) -> Term | None:
        """A mask of the valid elements of a tensor of this shape along the axes, or None if all are valid."""
        masks = [
            (self.g.arange(self.capacity(shape[axis])) < self.number(shape[axis])).along(axis, len(shape))
            for axis in (range(len(shape)) if axes is None else sorted({axis % len(shape) for axis in axes}))
            if self.unknowns(shape[axis])
        ]
        return functools.reduce(operator.and_, masks) if masks else None

    def filled(self, x: Ref, fill: Any, axes: Iterable[int] | None = None) -> Term:
        real = self.is_valid(x.shape, axes) if x.shape else None
        return self[x] if real is None else self[x].where(real, fill)

    @property
    def out(self) -> Ref:
        return self.node.results[0]

    def again(self, *args: Any, shapes: Sequence[Shape] = ()) -> list[Term]:
        """The current op on padded tensors. `args` stand in for its own first arguments."""
        node = self.node
        given = ((*args, *node.args[len(args) :]), node.kwargs)
        padded, kwargs = map_leaves(lambda leaf: self[leaf] if isinstance(leaf, Ref) else self.capacity(leaf), given)
        shapes = shapes or [self.capacity(ref.shape) for ref in node.results]
        results = [Ref(shape, ref.dtype) for shape, ref in zip(shapes, node.results, strict=True)]
        return self.g.call(node.op, padded, kwargs, results)
