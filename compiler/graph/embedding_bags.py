"""`EmbeddingBag` as a lookup and a sum by index, so that recipes quantize its table as any other embedding's."""

from typing import Any

import torch
from torch.nn import functional as F

Tensor = torch.Tensor
_MEAN, _MAX = 1, 2


def embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> tuple[Tensor]:
    _, mode, _, weights, includes_end, padding = (*settings, None)[:6]
    bags, rows = offsets.shape[0] - includes_end, F.embedding(indices, table)
    rows = rows if weights is None else rows * weights[:, None]
    # What belongs to no bag goes to one more, which is dropped.
    owners = torch.searchsorted(offsets, torch.arange(indices.shape[0], dtype=offsets.dtype), right=True) - 1
    if padding is not None and padding >= 0:
        owners = owners.masked_fill(indices == padding, bags)
    empty = rows.new_zeros(bags + 1, table.shape[1])
    if mode == _MAX:
        return (empty.index_reduce(0, owners, rows, "amax", include_self=False)[:bags],)
    totals = empty.index_add(0, owners, rows)[:bags]
    if mode != _MEAN:
        return (totals,)
    counts = owners.new_zeros(bags + 1).index_add(0, owners, torch.ones_like(owners))[:bags]
    # A table, since integers can divide only by the counts that calibration saw.
    shares = 1 / torch.arange(indices.shape[0] + 1).clamp(min=1)
    return (totals * shares[counts, None].to(totals.dtype),)
