"""Views, joins and padding."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from compiler.graph.ir import Size, is_static, simplify
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.dtypes import stored_type
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

COPIES = (
    aten.clone.default,
    aten.alias.default,
    aten.contiguous.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
    aten.detach_copy.default,
)
RESHAPES = (
    *(aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
)


@rule(*COPIES, *RESHAPES, aten.dropout.default, moves=True)  # capturing has refused a dropout that drops
def reshape(b: Builder, x: Value, *_: Any) -> Value:
    return b.reshape(x, b.out.shape)


@rule(aten.native_dropout.default, moves=True)
def dropout_with_mask(b: Builder, x: Value, *_: Any) -> list[Value]:
    return [x, b.full(x.shape, True, torch.bool)]


@rule(aten.view.dtype, moves=True)
def reinterpret(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    if x.dtype != dtype and {x.dtype, dtype} != {torch.int8, torch.uint8}:
        raise Refusal("it reads the bits of one type as another")
    return x


@rule(aten.permute.default, moves=True)
def permute(b: Builder, x: Value, dims: list[int]) -> Value:
    return b.transpose(x, [x.axis(dim) for dim in dims])


@rule(aten.transpose.int, aten.t.default, moves=True)
def transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return b.transpose(x, [swap.get(axis, axis) for axis in range(x.rank)])


@rule(aten.expand.default, moves=True)
def expand(b: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return b.broadcast(x, b.out.shape)


def assigned(b: Builder, values: Value, shape: tuple[Size, ...]) -> Value:
    """An assignment broadcasts, and also drops leading axes of size 1."""
    return b.broadcast(b.reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)


@rule(aten.copy.default, moves=True)
def copy(b: Builder, destination: Value, source: Value, *_: Any) -> Value:
    return assigned(b, b.cast(source, destination.dtype), destination.shape)


@rule(aten.repeat.default, moves=True)
def repeat(b: Builder, x: Value, repeats: list[Size]) -> Value:
    x = b.with_rank(x, len(repeats))
    for axis, count in enumerate(repeats):
        size = x.shape[axis]
        copies = b.broadcast(b.reshape(x, replaced(x.shape, axis, 1, size)), replaced(x.shape, axis, count, size))
        x = b.reshape(copies, replaced(x.shape, axis, count * size)) if count != 1 else x
    return x


def slice_start(start: Size | None, size: Size) -> Size:
    """Where a Python slice from `start` begins."""
    if start is None:
        return 0
    if isinstance(start, int) and isinstance(size, int):
        return slice(start, None).indices(size)[0]
    start = sympy.sympify(start)
    if start.is_nonnegative:  # past the end, the slice is empty, and tracing has assumed that it is not
        return start
    if start.is_negative:
        return sympy.Max(start + size, 0)
    from_end = sympy.Min(sympy.Max(-start, 0), 1)  # the sign is known only at run time
    return sympy.Max(start + from_end * size, 0)


@rule(aten.slice.Tensor, moves=True)
def slice_tensor(b: Builder, x: Value, dim: int, start: Size | None, end: Size | None, step: int) -> Value:
    return b.slice(x, dim, slice_start(start, x.shape[dim]), b.out.shape[dim], step)


@rule(aten.select.int, moves=True)
def select(b: Builder, x: Value, dim: int, index: Size) -> Value:
    return b.reshape(b.slice(x, dim, slice_start(index, x.shape[dim]), 1), b.out.shape)


@rule(aten.split_with_sizes.default, aten.split.Tensor, aten.chunk.default, moves=True)
def split(b: Builder, x: Value, sizes: Any, dim: int) -> list[Value]:
    lengths = [result.shape[dim] for result in b.results]
    return [b.slice(x, dim, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


@rule(aten.cat.default, moves=True)
def cat(b: Builder, parts: list[Value], dim: int) -> Value:
    return b.concat([b.cast(part, stored_type(b.out.dtype)) for part in parts if 0 not in part.shape], dim)


@rule(aten.flip.default, moves=True)
def flip(b: Builder, x: Value, dims: list[int]) -> Value:
    for dim in dims:
        x = b.reverse(x, dim)
    return x


@rule(aten.constant_pad_nd.default, moves=True)
def constant_pad(b: Builder, x: Value, amounts: list[int], fill: Any) -> Value:
    pads = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pads = [(0, 0)] * (x.rank - len(pads)) + pads
    if is_static(amounts):
        return b.pad(x, pads, fill)
    # The sign of a symbolic amount, which says whether it pads or crops, is known only at run time.
    grown = b.pad(x, [(simplify(sympy.Max(before, 0)), simplify(sympy.Max(after, 0))) for before, after in pads], fill)
    return b.window(grown, [sympy.Max(-before, 0) for before, _ in pads], b.out.shape)


def _padding(source_of: Callable[[Value, Size], Value]) -> Callable[[Builder, Value, list[int]], Value]:
    """Padding that repeats the tensor's own elements. `source_of` maps positions, which may lie outside, to them."""

    def lower(b: Builder, x: Value, amounts: list[int]) -> Value:
        for axis, before in zip(range(x.rank - 1, -1, -1), amounts[::2], strict=False):
            if before or x.shape[axis] != b.out.shape[axis]:
                x = b.take(x, source_of(b.iota(b.out.shape[axis]) - before, x.shape[axis] - 1), axis)
        return x

    return lower


for _rank in (1, 2, 3):
    rule(getattr(aten, f"reflection_pad{_rank}d").default, moves=True)(
        _padding(lambda at, last: last - at.builder.abs(last - at.builder.abs(at)))
    )
    rule(getattr(aten, f"replication_pad{_rank}d").default, moves=True)(
        _padding(lambda at, last: at.builder.minimum(at.builder.maximum(at, 0), last))
    )


@rule(aten.unfold.default, moves=True)
def unfold(b: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return x
    axis = x.axis(dim)
    windows = b.take(x, b.iota(b.out.shape[axis], 0, 2) * step + b.iota(size, 1, 2), axis)
    return b.move_axis(windows, axis + 1, -1)


@rule(aten.diagonal.default, moves=True)
def diagonal(b: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    axes = [x.axis(first), x.axis(second)]
    x = b.transpose(x, [axis for axis in range(x.rank) if axis not in axes] + axes)
    height, width = x.shape[-2:]
    places = b.iota(b.out.shape[-1]) * (width + 1) + (offset if offset >= 0 else -offset * width)
    return b.take(b.reshape(x, (*x.shape[:-2], height * width)), places, -1)


def dilate(b: Builder, x: Value, axis: int, step: int) -> Value:
    """`x` with `step - 1` zeros between neighbours along an axis."""
    if step == 1:
        return x
    size = x.shape[axis]
    column = b.reshape(x, replaced(x.shape, axis, size, 1))
    spaced = b.pad(column, replaced([(0, 0)] * column.rank, axis + 1, (0, step - 1)))
    return b.slice(b.reshape(spaced, replaced(x.shape, axis, size * step)), axis, 0, (size - 1) * step + 1)


@rule(aten.slice_scatter.default, moves=True)
def slice_scatter(
    b: Builder, x: Value, source: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    axis, source = x.axis(dim), b.cast(source, x.dtype)
    if 0 in source.shape:
        return x
    first, spread = slice_start(start, x.shape[axis]), dilate(b, source, axis, step)
    last = first + spread.shape[axis]
    if step > 1:
        on_step = b.equal(b.binary(P.REM, b.iota(last - first, axis, x.rank), step), 0)
        spread = b.select(on_step, spread, b.slice(x, axis, first, last - first))
    return b.concat([b.slice(x, axis, 0, first), spread, b.slice(x, axis, last, x.shape[axis] - last)], axis)


@rule(aten.select_scatter.default, moves=True)
def select_scatter(b: Builder, x: Value, source: Value, dim: int, index: Size) -> Value:
    return slice_scatter(b, x, b.reshape(source, replaced(x.shape, x.axis(dim), 1)), dim, index, None, 1)
