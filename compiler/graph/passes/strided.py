"""`as_strided` as a lookup by position, since a program has no memory layout."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.graph.assumptions import ASSERTED
from compiler.graph.ir import Ref, Size, is_static, simplify
from compiler.graph.passes.padding import Padding
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten


def strided_lookup(p: Padding, x: Ref, traced: torch.Tensor, layout: Sequence[Size], *view: Any) -> tuple[Ref, Ref]:
    """A tensor, and the places in it of each element of `x.as_strided(*view)`.

    `traced` is `x` in the trace, and `layout` has its strides, its offset and the length of its memory.
    """
    size, stride, offset = view
    if is_static([*traced.shape, *size, *stride, offset or 0]):
        return x, Ref.constant(_fixed_indices(traced, *view))
    *strides, own_offset, stored = layout
    order, count = list[int](), 1
    while len(order) < len(x.shape):  # from the innermost axis in memory outwards
        left = [axis for axis in reversed(range(len(x.shape))) if axis not in order]
        if (axis := next((a for a in left if x.shape[a] == 1 or strides[a] == count), None)) is None:
            raise Refusal("its sizes are symbolic, and its operand has gaps in memory. Call `contiguous` first")
        order, count = [axis, *order], simplify(count * x.shape[axis])
    if p.unknowns((x.shape, view)):
        raise Refusal("its sizes depend on the data")
    g, first = p.g, 0 if offset is None else simplify(offset - own_offset)
    places = g.full((1,) * len(size), first, torch.int64)
    for axis, (length, step) in enumerate(zip(size, stride, strict=True)):
        places = places + (g.arange(length) * step).along(axis, len(size))
    if stored != count:  # PyTorch checks the places only against the whole memory
        p.assume(ASSERTED, ~((places < 0) | (places >= count)).any())
    if order == sorted(order):
        return x, places.ref
    return g.term(x).apply(aten.permute.default, order, shape=tuple(x.shape[axis] for axis in order)).ref, places.ref


def _fixed_indices(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> torch.Tensor:
    held = _addresses(x.shape, x.stride(), int(x.storage_offset())).flatten()
    wanted = _addresses(size, stride, int(x.storage_offset()) if offset is None else offset)
    index_at = torch.full((int(torch.cat([held, wanted.flatten(), torch.tensor([0])]).max()) + 1,), -1)
    index_at[held] = torch.arange(len(held))
    if (index_at[wanted] < 0).any():
        raise Refusal("it reads memory outside its operand")
    return index_at[wanted]


def _addresses(size: Sequence[int], stride: Sequence[int], offset: int) -> torch.Tensor:
    addresses = torch.tensor(offset)
    for length, step in zip(size, stride, strict=True):
        addresses = addresses[..., None] + torch.arange(length) * step
    return addresses
