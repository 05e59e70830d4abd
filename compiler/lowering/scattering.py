"""Writing by index."""

from typing import Any

import torch

from compiler.graph.ir import numel
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering import wrapping
from compiler.lowering.elementwise import floor_divide
from compiler.lowering.indexing import advanced_index, is_mask, wrapped
from compiler.lowering.reductions import scan
from compiler.lowering.registry import rule
from compiler.lowering.shapes import assigned
from compiler.primitives.builder import Builder, identity_of
from compiler.primitives.dag import constant_data
from compiler.primitives.layout import inverse, permuted, replaced
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

_COMBINERS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def write(b: Builder, x: Value, indices: Value, rows: Value, reduce: str | None, include_self: bool = True) -> Value:
    """`b.put`, with PyTorch's reductions."""
    if reduce == "mean":
        counts = b.full((indices.shape[0], x.shape[1], 1), 1, x.dtype)
        counts = write(b, counts, indices, b.full((*indices.shape, 1), 1, x.dtype), "sum", include_self)
        total = write(b, x, indices, rows, "sum", include_self)
        return total / counts if x.is_float else floor_divide(b, total, counts)
    combine = _COMBINERS.get(reduce or "", reduce)
    if x.dtype == torch.bool:
        combine = {"sum": "max", "prod": "min"}.get(combine or "", combine)
    if combine and not include_self:
        x = b.put(x, indices, b.full(rows.shape, identity_of(combine, x.dtype), x.dtype))
    return wrapping.put_sums(b, x, indices, rows) if combine == "sum" else b.put(x, indices, rows, combine)


def write_along(b: Builder, x: Value, dim: int, indices: Value, source: Value, *reduction: Any) -> Value:
    """Whole slices of `x`, at a list of indices on one axis."""
    axis, count = x.axis(dim), numel(indices.shape)
    outer, inner = numel(x.shape[:axis]), numel(x.shape[axis + 1 :])
    table = b.reshape(x, (outer, numel(x.shape[axis : axis + 1]), inner))
    rows = b.reshape(b.cast(source, x.dtype), (outer, count, inner))
    return b.reshape(write(b, table, b.reshape(indices, (1, count)), rows, *reduction or [None]), x.shape)


@rule(aten.index_copy.default, moves=True)
def index_copy(b: Builder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return write_along(b, x, dim, indices, source)


@rule(aten.index_add.default)
def index_add(b: Builder, x: Value, dim: int, indices: Value, source: Value, alpha: Any = 1) -> Value:
    return write_along(b, x, dim, indices, source * alpha, "sum")


@rule(aten.index_reduce.default)
def index_reduce(
    b: Builder, x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    return write_along(b, x, dim, indices, source, reduce, include_self)


@rule(aten.put.default)
def put_flat(b: Builder, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat = b.reshape(x, (numel(x.shape),))
    return write_along(b, flat, 0, wrapped(b, indices, flat.shape[0]), source, "sum" if accumulate else None)


@rule(aten.index_put.default, aten._unsafe_index_put.default, moves=True)
def index_put(b: Builder, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    if accumulate and x.dtype != torch.bool:
        x = b.cast(x, torch.float32 if x.is_float else torch.int32)
    values = b.cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        return _put_under_mask(b, x, *given[0], values, accumulate)
    if any(is_mask(index) and constant_data(index) is None for _, index in given):
        raise Refusal("a mask beside other indices selects a number of elements that depends on the data")
    merged, flat, axis, order = advanced_index(b, x, indices)
    values = assigned(b, values, replaced(merged.shape, axis, *flat.shape))
    result = write_along(b, merged, axis, flat, values, "sum" if accumulate else None)
    return b.transpose(b.reshape(result, permuted(x.shape, order)), inverse(order))


def _in_turn(b: Builder, mask: Value, source: Value, axis: int) -> Value:
    """The slices of `source`, one after another, at the places where the vector `mask` holds."""
    turns = scan(b, P.ADD, b.cast(mask, torch.int32), 0, 0) - 1
    return b.take(source, b.minimum(b.maximum(turns, 0), source.shape[axis] - 1), axis)


def _put_under_mask(b: Builder, x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    before, after, length = x.shape[:axis], x.shape[axis + mask.rank :], numel(mask.shape)
    x, mask = b.reshape(x, (*before, length, *after)), b.reshape(b.cast(mask, torch.bool), (length,))
    if 0 in values.shape:
        return x
    values = b.with_rank(b.reshape(values, values.shape[max(values.rank - x.rank, 0) :]), x.rank)
    values = values if values.shape[axis] == 1 else _in_turn(b, mask, values, axis)
    return b.select(b.along(mask, axis, x.rank), wrapping.add(b, x, values) if accumulate else values, x)


@rule(aten.masked_scatter.default, moves=True)
def masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Value:
    x, mask = (b.broadcast(v, b.out.shape) for v in (x, mask))
    if 0 in source.shape:
        return x
    width = 1
    if mask.kind == P.BROADCAST and mask.source.shape[-1] == 1 and numel(source.shape) % x.shape[-1] == 0:
        mask, width = b.slice(mask, -1, 0, 1), x.shape[-1]  # whole rows, such as the embeddings of an image
    flat = b.reshape(mask, (numel(mask.shape),))
    rows = _in_turn(b, flat, b.reshape(source, (numel(source.shape) // width, width)), 0)
    return b.select(mask, b.reshape(rows, x.shape), x)


@rule(aten.scatter.src, aten.scatter.value, moves=True)
@rule(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    b: Builder, x: Value, dim: int, indices: Value, source: Any, reduce: str | None = None, include_self: bool = True
) -> Value:
    if 0 in indices.shape:
        return x
    x, indices = (b.with_rank(v, max(v.rank, 1)) for v in (x, indices))
    axis, origin = x.axis(dim), [0] * x.rank
    if isinstance(source, Value):
        source = b.window(b.with_rank(source, x.rank), origin, indices.shape)
    source = b.broadcast(b.value(source, x.dtype), indices.shape)
    reached = b.window(x, origin, replaced(indices.shape, axis, x.shape[axis]))
    table, indices, source = (b.move_axis(v, axis, -1) for v in (reached, indices, source))
    lists, count = numel(indices.shape[:-1]), indices.shape[-1]
    operands = zip((table, indices, source), ((x.shape[axis], 1), (count,), (count, 1)), strict=True)
    flat_table, indices, source = (b.reshape(v, (lists, *shape)) for v, shape in operands)
    result = b.move_axis(b.reshape(write(b, flat_table, indices, source, reduce, include_self), table.shape), -1, axis)
    for other, (size, whole) in enumerate(zip(reached.shape, x.shape, strict=True)):
        if size != whole:
            rest = b.window(x, replaced(origin, other, size), replaced(result.shape, other, whole - size))
            result = b.concat([result, rest], other)
    return result


@rule(aten.scatter_add.default)
def scatter_add(b: Builder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(b, x, dim, indices, source, "sum")


@rule(aten.diagonal_scatter.default, moves=True)
def diagonal_scatter(b: Builder, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    axes = [x.axis(first), x.axis(second)]
    order = [axis for axis in range(x.rank) if axis not in axes] + axes
    x = b.transpose(x, order)
    places = torch.arange(numel(x.shape[-2:]), dtype=torch.int32).reshape(x.shape[-2:]).diagonal(offset)
    result = write_along(b, b.reshape(x, (*x.shape[:-2], numel(x.shape[-2:]))), -1, b.const(places), source)
    return b.transpose(b.reshape(result, x.shape), inverse(order))


@rule(aten.histc.default)
def histogram(b: Builder, x: Value, bins: int, low: float, high: float) -> Value:
    x = b.reshape(b.cast(x, torch.float32), (1, numel(x.shape)))
    first, last = b.scalar(low, x.dtype), b.scalar(high, x.dtype)
    if low == high:
        first, last = b.reduce("min", x, [1]), b.reduce("max", x, [1])
        margin = b.cast(b.equal(first, last), x.dtype)
        first, last = first - margin, last + margin
    inside = (x >= first) & (x <= last)
    places = b.cast(b.select(inside, b.rounded_quotient((x - first) * bins, last - first), 0), torch.int32)
    ones = b.reshape(b.cast(inside, torch.int32), (*x.shape, 1))
    return b.put(b.full((1, bins, 1), 0, torch.int32), b.minimum(places, bins - 1), ones, "sum")
