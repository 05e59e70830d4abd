"""The typed builder that lowering rules are written against.

Arithmetic is in int32 and float32, and logic in bool. Narrower types are for storage, and for the operands of `matmul`,
`conv` and `max_pool`. Operands broadcast as in NumPy, and a Python number or a symbolic size stands for a scalar.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from compiler.graph.ir import Ref, Size, numel
from compiler.graph.passes.building import broadcast_shapes
from compiler.graph.torch_internals import Op
from compiler.primitives.dag import constant_data
from compiler.primitives.layout import LayoutBuilder, inverse, is_pending, pairs, replaced
from compiler.primitives.primitive import COMPARISONS, VIEWS, Attributes, Dispatcher, P, Primitive
from compiler.primitives.value import Integers, Value

Pads = Sequence[tuple[int, int]]
_NEUTRAL = {P.ADD: 0, P.SUB: 0, P.MUL: 1, P.DIV: 1, P.SHL: 0, P.SHR: 0}
_MOVES = VIEWS | {P.BROADCAST}
# Primitives that give the same bits on every target.
_EXACT = _MOVES | {P.ADD, P.SUB, P.MUL, P.NEG, P.ABS, P.MAX, P.MIN, P.CLAMP, P.BOUND}
COMBINING = {"sum": P.ADD, "prod": P.MUL, "max": P.MAX, "min": P.MIN}
_MAX_PAIRS = 1 << 20
_ON_BOOLS = {P.ADD: P.OR, P.MAX: P.OR, P.MUL: P.AND, P.MIN: P.AND}


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else 1 if dtype == torch.bool else torch.iinfo(dtype).max


def identity_of(combine: str, dtype: torch.dtype) -> float:
    return {"sum": 0, "prod": 1, "max": lowest(dtype), "min": highest(dtype)}[combine]


def compares_all_pairs(count: Size) -> bool:
    """Whether to compare everything with everything: it takes the fewest ops, and works for symbolic sizes."""
    return not isinstance(count, int) or count <= _MAX_PAIRS


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """int64 stands for the 48 bits in which TOSA sums products of int16."""
    return torch.float32 if dtype.is_floating_point else torch.int64 if dtype == torch.int16 else torch.int32


def narrowest_type(x: Value) -> torch.dtype:
    """The type that `x` was widened from, or its own."""
    while x.kind in _MOVES:
        x = x.source
    return x.source.dtype if x.kind == P.CAST and _holds(x.dtype, x.source.dtype) else x.dtype


def uniform(x: Value) -> Any:
    """The one number that a constant holds everywhere, or None."""
    data = x.source.data if x.kind == P.BROADCAST else x.data
    if data is None or data.numel() == 0:
        return None
    first = data[(0,) * data.dim()]
    return first.item() if data.numel() == 1 or (data.numel() <= 65536 and bool((data == first).all())) else None


def is_power_of_two(x: Value) -> bool:
    """Dividing by such a constant never rounds."""
    return abs(math.frexp(uniform(x) or 0)[0]) == 0.5


class Builder(LayoutBuilder, Dispatcher):
    """A target's builder `handles` the primitives that the target lacks: it gives a replacement, or None."""

    title = ""
    has_tables = False
    # Whether an int32 sum that overflows wraps around. Where it does not, see lowering/wrapping.py.
    wraps_integers = True
    # The rules that a device has of its own, by op. Each takes the place of the common one.
    overrides: Mapping[Op, Any] = {}
    op: Op  # the op being lowered

    def __init__(self) -> None:
        super().__init__()
        # The greatest value of a size, in the graph that is being lowered.
        self.largest: Callable[[Size], int] = int
        # PyTorch's shapes and dtypes for the results of the op being lowered.
        self.results: list[Ref] = []
        # The integers that a float was dequantized from.
        self.integers: dict[Value, Integers] = {}
        # How to compute a float in int8, once a quantize op gives its scale and zero point.
        self.deferred: dict[Value, Callable[[float, int], Value | None]] = {}
        # The operands of each quotient that the target computes as a product with a reciprocal.
        self.quotients: dict[Value, tuple[Value, Value]] = {}
        # The int8 that a uint8 value was made from.
        self.signed: dict[Value, Value] = {}

    def legalize(self, value: Value) -> Value | None:
        rewrite = self.handlers.get(value.kind)
        return rewrite(self, value, *value.operands, **value.attributes) if rewrite else None

    @property
    def out(self) -> Ref:
        return self.results[0]

    def elementwise(self, kind: Primitive, operands: Sequence[Value], dtype: torch.dtype, **attributes: Any) -> Value:
        shape = broadcast_shapes(*(x.shape for x in operands))
        operands = [self.with_rank(x, len(shape)) for x in operands]
        operands = [x.source if x.kind == P.BROADCAST else x for x in operands]
        if order := self.shared_transpose(operands):
            inner = [self.transpose(x, inverse(order)) for x in operands]
            result = self.transpose(self.elementwise(kind, inner, dtype, **attributes), order)
        else:
            result = self.node(kind, operands, broadcast_shapes(*(x.shape for x in operands)), dtype, **attributes)
        return self.broadcast(result, shape)

    def value(self, x: Any, dtype: torch.dtype) -> Value:
        """A value or a number, in the given type."""
        return self.cast(x, dtype) if isinstance(x, Value) else self.scalar(x, dtype)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.kind == P.CAST and _holds(x.dtype, x.source.dtype):
            x = x.source
        if x.dtype == dtype:
            return x
        if x.kind in _MOVES and narrowest_type(x) == dtype:  # undo the widening, and move the narrow tensor
            return self.node(x.kind, [self.cast(x.source, dtype)], x.shape, dtype, **x.attributes)
        if x.kind == P.RESHAPE and x.source.kind == P.BROADCAST and x.is_float:  # repeated heads are rounded once
            return self.reshape(self.cast(x.source, dtype), x.shape)
        if dtype == torch.bool:
            return ~self.equal(self.cast(x, torch.float32 if x.is_float else torch.int32), 0)
        if dtype == torch.float8_e4m3fn:  # PyTorch saturates, where the targets give NaN
            x = self.clamp(self.cast(x, torch.float32), torch.finfo(dtype).min, torch.finfo(dtype).max)
        return self.elementwise(P.CAST, [x], dtype)

    def round_to(self, x: Value, dtype: torch.dtype) -> Value:
        """The nearest integer, ties to even, saturated to the type."""
        return self.elementwise(P.ROUND_TO, [x], dtype)

    def unary(self, kind: Primitive, x: Value) -> Value:
        if x.kind == kind and kind in (P.NOT, P.NEG):
            return x.source
        return self.elementwise(kind, [x], x.dtype)

    def binary(self, kind: Primitive, a: Any, b: Any) -> Value:
        dtype = (a if isinstance(a, Value) else b).dtype
        a, b = (x if isinstance(x, Value) else self.scalar(x, dtype) for x in (a, b))
        assert a.dtype == b.dtype, f"{kind} of {a} and {b}"
        if dtype == torch.bool:
            if kind in COMPARISONS:
                return ~(a ^ b) if kind == P.EQ else a & ~b if kind == P.GT else a | ~b
            kind = _ON_BOOLS.get(kind, kind)
        if kind in (P.ADD, P.MUL, P.AND, P.OR) and a.fixed and not b.fixed:
            a, b = b, a
        neutral = {P.AND: True, P.OR: False}.get(kind) if dtype == torch.bool else _NEUTRAL.get(kind)
        if neutral is not None and uniform(b) == neutral:
            return self.broadcast(a, broadcast_shapes(a.shape, b.shape))
        return self.elementwise(kind, [a, b], torch.bool if kind in COMPARISONS else dtype)

    def equal(self, a: Any, b: Any) -> Value:
        return self.binary(P.EQ, a, b)

    def maximum(self, a: Any, b: Any) -> Value:
        return self.binary(P.MAX, a, b)

    def minimum(self, a: Any, b: Any) -> Value:
        return self.binary(P.MIN, a, b)

    def abs(self, x: Value) -> Value:
        return self.unary(P.ABS, x)

    def is_negative(self, x: Value) -> Value:
        """The sign bit, which -0.0 has too."""
        return (x < 0) | (self.unary(P.RECIPROCAL, x) < 0) if x.is_float else x < 0

    def rounded_quotient(self, a: Value, b: Value) -> Value:
        """`a / b` to the last bit, for a quotient that is rounded to an integer next. Plain `/` may be a bit off."""
        return self.elementwise(P.ROUNDED_DIV, [a, b], a.dtype)

    def to_last_bit(self, x: Value, depth: int = 6) -> Value:
        """`x` for an op that is not continuous: a quotient just below a whole number would floor to one less."""
        if x in self.quotients:
            return self.rounded_quotient(*self.quotients[x])
        if not (depth and x.is_float and x.kind in _EXACT) or x.fixed:
            return x
        operands = tuple(self.to_last_bit(operand, depth - 1) for operand in x.operands)
        return x if operands == x.operands else self.node(x.kind, operands, x.shape, x.dtype, **x.attributes)

    def select(self, condition: Value, a: Any, b: Any, dtype: torch.dtype | None = None) -> Value:
        """`a` where the condition holds, and else `b`. `dtype` is needed only when both choices are numbers."""
        dtype = dtype or (a if isinstance(a, Value) else b).dtype
        a, b = self.value(a, dtype), self.value(b, dtype)
        if condition.kind == P.NOT:
            condition, a, b = condition.source, b, a
        if (choice := uniform(condition)) is not None:
            return self.broadcast(a if choice else b, broadcast_shapes(condition.shape, a.shape, b.shape))
        return self.elementwise(P.SELECT, [condition, a, b], dtype)

    def clamp(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        """`x` limited to a range. As in PyTorch, `high` wins where they cross."""
        high = highest(x.dtype) if high is None else min(high, highest(x.dtype))
        low = min(lowest(x.dtype) if low is None else max(low, lowest(x.dtype)), high)
        if (low, high) == (lowest(x.dtype), highest(x.dtype)):
            return x
        return self.elementwise(P.CLAMP, [x], x.dtype, low=low, high=high)

    def reduce(self, combine: str, x: Value, axes: Iterable[int]) -> Value:
        """The "sum", "prod", "max" or "min" over the axes, which stay with size 1."""
        axes = tuple(axis for axis in sorted({x.axis(dim) for dim in axes}) if x.rank and x.shape[axis] != 1)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        if not axes:
            return x
        if 0 in x.shape:
            return self.full(shape, identity_of(combine, x.dtype), x.dtype)
        if is_pending(x):
            order = x.attributes["order"]
            return self.transpose(self.reduce(combine, x.source, [order[axis] for axis in axes]), order)
        return self.node(P.REDUCE, [x], shape, x.dtype, combine=combine, axes=axes)

    def mean(self, x: Value, axes: Iterable[int]) -> Value:
        axes = {x.axis(dim) for dim in axes} if x.rank else set()
        return self.reduce("sum", x, axes) / numel(x.shape[axis] for axis in axes)

    def argmax(self, x: Value, axis: int) -> Value:
        """The first largest element's index, or the first NaN's. The axis stays with size 1."""
        axis = x.axis(axis)
        if not x.rank or x.shape[axis] == 1:
            return self.full(x.shape, 0, torch.int32)
        return self.node(P.ARGMAX, [x], replaced(x.shape, axis, 1), torch.int32, axis=axis)

    def argmax_by_comparing(self, x: Value, axis: int) -> Value:
        found = self.equal(x, self.reduce("max", x, [axis]))
        if x.is_float:
            is_nan = ~self.equal(x, x)
            found = is_nan | (found & ~self.reduce("max", is_nan, [axis]))
        return self.reduce("min", self.select(found, self.iota(x.shape[axis], axis, x.rank), x.shape[axis]), [axis])

    def matmul(self, a: Value, b: Value) -> Value:
        """[..., M, K] by [..., K, N] with broadcast batches, summed in 32 bits. Operands have one type."""
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape, dtype = (*batch, a.shape[-2], b.shape[-1]), accumulator_type(a.dtype)
        if a.shape[-1] == 0:
            return self.full(shape, 0, dtype)
        if b.kind == P.BROADCAST and numel(b.source.shape[:-2]) == 1 and b.source.shape[-2:] == b.shape[-2:]:
            b = b.source
        a = self.broadcast(a, (*batch, *a.shape[-2:]))
        shared = numel(b.shape[:-2]) == 1
        b = self.reshape(b, b.shape[-2:]) if shared else self.broadcast(b, (*batch, *b.shape[-2:]))
        return self.node(P.MATMUL, [a, b], shape, dtype)

    def conv(
        self,
        x: Value,
        weight: Value,
        bias: Value | None,
        strides: Sequence[int],
        pads: Pads,
        dilations: Sequence[int],
        groups: int = 1,
        zero_point: int = 0,
    ) -> Value:
        """[N, *spatial, C] by [O, *kernel, C / groups], summed in 32 bits, with `bias` [O] in that type.

        An int8 `x` stands for `x - zero_point`, and so is padded with `zero_point`.
        """
        dtype = accumulator_type(x.dtype)
        bias = self.full((1,), 0, torch.float32 if x.is_float else torch.int32) if bias is None else bias
        shape = (x.shape[0], *_window_counts(x, weight.shape[1:-1], strides, pads, dilations), weight.shape[0])
        if 0 in x.shape:
            return self.broadcast(bias, shape)
        geometry: Attributes = {"strides": tuple(strides), "pads": pairs(pads), "dilations": tuple(dilations)}
        geometry |= {"groups": groups, "zero_point": zero_point}
        return self.node(P.CONV, [x, weight, bias], shape, dtype, **geometry)

    def patches(
        self, x: Value, kernel: Sequence[int], counts: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
    ) -> Value:
        """The windows over [N, *spatial, C], each flattened: [N, *counts, kernel * C]."""
        taps = []
        for offsets in itertools.product(*map(range, kernel)):
            starts = [offset * dilation for offset, dilation in zip(offsets, dilations, strict=True)]
            taps.append(self.window(x, (0, *starts, 0), (x.shape[0], *counts, x.shape[-1]), (1, *strides, 1)))
        return self.concat(taps, -1)

    def weight_sums(self, weight: Value, axes: Iterable[int]) -> Value:
        """An integer weight summed over the axes, which are dropped. A zero point shifts a product by this."""
        axes = [weight.axis(axis) for axis in axes]
        if (data := constant_data(weight)) is not None:
            return self.const(data.sum(axes, dtype=torch.int32))
        total = self.reduce("sum", self.cast(weight, torch.int32), axes)
        return self.reshape(total, [size for axis, size in enumerate(weight.shape) if axis not in axes])

    def pool(self, combine: str, x: Value, kernel: Sequence[int], strides: Sequence[int], pads: Pads) -> Value:
        """The "max" or "mean" of windows over [N, *spatial, C]. Padding takes no part in either."""
        shape = (x.shape[0], *_window_counts(x, kernel, strides, pads, [1] * len(kernel)), x.shape[-1])
        geometry: Attributes = {"kernel": tuple(kernel), "strides": tuple(strides), "pads": pairs(pads)}
        return self.node(P.POOL, [x], shape, x.dtype, **(geometry | {"combine": combine}))

    def take_each(self, x: Value, indices: Value) -> Value:
        """The rows [N, W, C] of [N, K, C] at `indices`: [N, W], or [1, W] for the same rows of each table."""
        (tables, length, width), (lists, count) = x.shape, indices.shape
        if lists == 1:
            return self.take(x, self.reshape(indices, (count,)), 1)
        if length == 1:
            return self.broadcast(x, (lists, count, width))
        flat = indices + self.iota(tables, 0, 2) * length
        return self.take(self.reshape(x, (tables * length, width)), flat, 0)

    def put(self, x: Value, indices: Value, rows: Value, combine: str | None = None) -> Value:
        """[N, K, C] with `rows` [N, W, C] written at `indices`, which are as for `take_each`.

        Of several writes to one row the last wins, unless they and the row `combine` as in `reduce`.
        """
        return x if 0 in rows.shape else self.node(P.PUT, [x, indices, rows], x.shape, x.dtype, combine=combine)

    def last_writes(self, indices: Value, length: Size) -> Value:
        """For each number below `length`, its last place in each list of `indices` [N, W], or -1."""
        lists, count = indices.shape
        if (data := constant_data(indices)) is not None and isinstance(length, int):
            places = torch.arange(count, dtype=torch.int32).expand(lists, count)
            return self.const(places.new_full((lists, length), -1).scatter_reduce(1, data.long(), places, "amax"))
        turns = self.broadcast(self.iota(count, 1, 3), (lists, count, 1))
        last = self.put(self.full((lists, length, 1), -1, torch.int32), indices, turns, "max")
        return self.reshape(last, (lists, length))

    def argsort(self, x: Value, descending: bool = False, count: Size | None = None) -> Value:
        """The indices of the first `count` elements of each list in [N, L], sorted stably, with NaN as the largest."""
        shape = (x.shape[0], x.shape[1] if count is None else count)
        if x.shape[1] == 1:
            return self.full(shape, 0, torch.int32)
        return self.node(P.ARGSORT, [x], shape, torch.int32, descending=descending)

    def count_below(self, ordered: Value, wanted: Value, inclusive: bool) -> Value:
        """How many elements of the sorted lists [N, L] are below each of `wanted` [N, W]. Either N may be 1."""
        (tables, length), count = ordered.shape, wanted.shape[1]
        shape = (*broadcast_shapes((tables,), wanted.shape[:1]), count)

        def below(element: Value, limit: Value) -> Value:
            return ~(element > limit if inclusive else element >= limit)  # so a NaN comes after everything

        limits = self.reshape(wanted, (*wanted.shape, 1))
        if compares_all_pairs(numel(shape) * length):
            hits = below(self.reshape(ordered, (tables, 1, length)), limits)
            return self.reshape(self.reduce("sum", self.cast(hits, torch.int32), [2]), shape)
        table, found = self.reshape(ordered, (tables, length, 1)), self.full(shape, 0, torch.int32)
        for step in reversed(range(length.bit_length())):
            further = self.minimum(found + (1 << step), length)
            found = self.select(self.reshape(below(self.take_each(table, further - 1), limits), shape), further, found)
        return found

    def lookup(self, x: Value, table: torch.Tensor) -> Value:
        """TOSA's `table`: 256 entries for int8, or 513 for int16, between which it interpolates to 7 more bits."""
        if order := self.shared_transpose([x]):
            return self.transpose(self.lookup(x.source, table), order)
        return self.node(P.TABLE, [x, self.literal(table)], x.shape, x.dtype if x.dtype == torch.int8 else torch.int32)

    def requantize(
        self, x: Value, scales: torch.Tensor, zero_point: int, dtype: torch.dtype, input_zero_point: int = 0
    ) -> Value:
        """`(x - input_zero_point) * scales + zero_point`, rounded and saturated, from integers to integers.

        `scales` is one number, or one for each index of the last axis.
        """
        real = (self.cast(x, torch.float32) - input_zero_point) * self.const(scales.float())
        return self.round_to(self.unary(P.ROUND, real) + zero_point if zero_point % 2 else real + zero_point, dtype)


def _window_counts(
    x: Value, kernel: Sequence[int], strides: Sequence[int], pads: Pads, dilations: Sequence[int]
) -> list[Size]:
    axes = zip(x.shape[1:-1], kernel, strides, pads, dilations, strict=True)
    return [(size + sum(pad) - dilation * (k - 1) - 1) // stride + 1 for size, k, stride, pad, dilation in axes]


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` survives a cast to `wide`."""
    if narrow.is_floating_point and not wide.is_floating_point:
        return False
    return narrow == torch.bool or wide.itemsize > narrow.itemsize
