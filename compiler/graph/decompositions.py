"""How ops without a lowering rule become ops that have one."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from compiler.graph.torch_internals import Op, aten, registered_decompositions

# PyTorch has decompositions for these, but does not apply them by default.
BORROWED: list[Any] = [
    *(aten._addmm_activation, aten.addmv, aten.dist, aten.grid_sampler_2d, aten.linalg_vector_norm),
    *(aten._batch_norm_no_update, aten._native_batch_norm_legit_functional, aten.native_batch_norm),
    *(aten.narrow_copy, aten.permute_copy, aten.unbind_copy, aten.view_copy.default, aten.new_empty_strided),
    *(aten.native_layer_norm_backward, aten.native_group_norm_backward),
]


def _grouped_matmul(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Consecutive runs of rows, each by its own matrix. Static shapes need every product, of which one is picked."""
    groups, places = weights.shape[0], torch.arange(rows.shape[0])
    owners = (places[:, None] >= ends).sum(1)
    picked = torch.bmm(rows.expand(groups, -1, -1), weights)[owners.clamp(max=groups - 1), places]
    return torch.where((owners < groups)[:, None], picked, 0)


def decomposition_table(lowered: Collection[Op]) -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize() | registered_decompositions(BORROWED)
    # transformers defines this op only once a mixture of experts is loaded.
    if (grouped := getattr(torch.ops.transformers, "grouped_mm_fallback", None)) is not None:
        table[grouped.default] = _grouped_matmul
    return {op: decomposition for op, decomposition in table.items() if op not in lowered}
