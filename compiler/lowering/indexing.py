"""Reading by index."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.graph.ir import Size, numel
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder, broadcast_shapes
from compiler.primitives.dag import constant_data
from compiler.primitives.value import Value


def wrapped(b: Builder, indices: Value, size: Size) -> Value:
    """Negative indices count from the end."""
    indices = b.cast(indices, torch.int32)
    return b.select(indices < 0, indices + size, indices)


def is_mask(index: Value) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def flat_index(b: Builder, indices: Sequence[Value], sizes: Sequence[Size]) -> Value:
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    return flat


def take(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """`b.take`, or a slice where constant indices count upwards."""
    data = constant_data(indices)
    if data is not None and data.numel() and isinstance(x.shape[axis], int):
        first = int(data.flatten()[0])
        if int(data.min()) < 0 or int(data.max()) >= x.shape[axis]:
            raise Refusal(f"a constant index is outside an axis of size {x.shape[axis]}")
        if torch.equal(data.flatten(), torch.arange(first, first + data.numel(), dtype=data.dtype)):
            part = b.slice(x, axis, first, data.numel())
            return b.reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return b.take(x, indices, axis)


@rule(aten.embedding.default, moves=True)
def embedding(b: Builder, weight: Value, indices: Value, *_: Any) -> Value:
    return take(b, weight, indices, 0)


@rule(aten.index_select.default, moves=True)
def index_select(b: Builder, x: Value, dim: int, indices: Value) -> Value:
    return take(b, b.with_rank(x, max(x.rank, 1)), indices, x.axis(dim))


@rule(aten.take.default, moves=True)
def take_flat(b: Builder, x: Value, indices: Value) -> Value:
    return take(b, b.reshape(x, (numel(x.shape),)), wrapped(b, indices, numel(x.shape)), 0)


def positions_along(b: Builder, shape: Sequence[Size], axis: int, indices: Value) -> Value:
    """Flat positions in `shape`, for indices along one axis that keep their own place along the others."""
    parts = [
        indices if other == axis else b.iota(size, other, indices.rank) for other, size in enumerate(indices.shape)
    ]
    strides = [numel(shape[other + 1 :]) for other in range(len(parts))]
    others = [part * stride for other, (part, stride) in enumerate(zip(parts, strides, strict=True)) if other != axis]
    return indices * strides[axis] + sum(others)


@rule(aten.gather.default, moves=True)
def gather(b: Builder, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    x, indices = (b.with_rank(v, max(v.rank, 1)) for v in (x, indices))
    return take(b, b.reshape(x, (numel(x.shape),)), positions_along(b, x.shape, x.axis(dim), indices), 0)


def advanced_index(b: Builder, x: Value, indices: Sequence[Value | None]) -> tuple[Value, Value, int, list[int]]:
    """`x` with its indexed axes merged into one, the positions picked there, that axis, and the order of `x`'s axes."""
    expanded: list[Value | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            expanded.append(index)
        elif (mask := constant_data(index)) is not None:
            expanded.extend(b.const(column.int()) for column in mask.nonzero(as_tuple=True))
        else:
            raise Refusal("indexing by a mask gives a size that depends on the data")
    picks = {axis: wrapped(b, index, x.shape[axis]) for axis, index in enumerate(expanded) if index is not None}
    flat = flat_index(b, list(picks.values()), [x.shape[axis] for axis in picks])
    axes, order = list(picks), list(range(x.rank))
    if axes[-1] - axes[0] != len(axes) - 1:  # as in NumPy, indices that are apart put their axes in front
        order = axes + [axis for axis in order if axis not in axes]
    x, first = b.transpose(x, order), order.index(axes[0])
    merged = b.reshape(x, (*x.shape[:first], numel(x.shape[first:][: len(axes)]), *x.shape[first + len(axes) :]))
    return merged, b.broadcast(flat, broadcast_shapes(*(pick.shape for pick in picks.values()))), first, order


@rule(aten.index.Tensor, aten._unsafe_index.Tensor, moves=True)
def index(b: Builder, x: Value, indices: list[Value | None]) -> Value:
    return take(b, *advanced_index(b, x, indices)[:3])
