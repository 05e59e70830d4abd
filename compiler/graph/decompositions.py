"""How ops without a lowering rule become ops that have one."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from compiler.torch_internals import Op, aten, registered_decompositions

# PyTorch has decompositions for these, but does not apply them by default.
BORROWED = [
    aten.addmm,
    aten.grid_sampler_2d,
    aten.native_group_norm,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.reflection_pad3d,
    aten.replication_pad1d,
    aten.replication_pad2d,
    aten.replication_pad3d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest2d,
]


def decomposition_table(lowered: Collection[Op]) -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize() | registered_decompositions(BORROWED)
    return {op: decomposition for op, decomposition in table.items() if op not in lowered}
