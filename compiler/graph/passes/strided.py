"""`as_strided` as a lookup by position, since a program has no memory layout."""

from collections.abc import Sequence

import torch

from compiler.graph.ir import is_static
from compiler.graph.refusals import Refusal


def strided_indices(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> torch.Tensor:
    """For each element of `x.as_strided(size, stride, offset)`, its index in `x.flatten()`."""
    if not is_static([*x.shape, *size, *stride, offset or 0]):
        raise Refusal("its sizes are symbolic")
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
