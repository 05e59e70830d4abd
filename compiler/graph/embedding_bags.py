"""`EmbeddingBag` as a lookup and a sum by index, so that recipes quantize its table as any other embedding's."""

from typing import Any

import torch
from torch.nn import functional as F

Tensor = torch.Tensor
_MEAN, _MAX = 1, 2


def _with_padding_index(table: Tensor, *args: Any) -> tuple[Tensor]:
    """Only this overload counts a negative index from the end."""
    return _embedding_bag(table, *args[:-1], -1 if args[-1] is None else args[-1] % table.shape[0])


def _embedding_bag(table: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> tuple[Tensor]:
    _, mode, _, weights, includes_end = settings[:5]
    padding = settings[5] if len(settings) > 5 else -1
    bags, rows = offsets.shape[0] - includes_end, F.embedding(indices, table)
    rows = rows if weights is None else rows * weights[:, None]
    # What belongs to no bag goes to one more, which is dropped.
    starts = offsets.new_zeros(indices.shape[0] + 1).index_add(0, offsets, torch.ones_like(offsets))
    owners = starts.cumsum(0)[:-1] - 1
    if padding >= 0:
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


BAG_OPS = {
    "aten::embedding_bag.padding_idx": _with_padding_index,
    **dict.fromkeys(
        ("aten::embedding_bag", "aten::_embedding_bag", "aten::_embedding_bag_forward_only"), _embedding_bag
    ),
}
