"""The layers whose values do not fit in float16."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.data.batches import Batch
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node
from compiler.graph.layers import Site
from compiler.graph.weights import row_chunks

_LARGEST = torch.finfo(torch.float16).max
# Other inputs may reach this many times as far as the samples did.
_HEADROOM = 4


def overflowing_layers(graph: Graph, sites: Sequence[Site], batches: Sequence[Batch]) -> dict[str, str]:
    """The reason for each, by its key."""
    by_node, reasons = {site.node: site for site in sites}, dict[str, str]()

    def check(site: Site, part: str, tensor: torch.Tensor, limit: float) -> None:
        peak = float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0
        if peak > limit:
            reasons.setdefault(site.key, f"its {part} reaches {peak:.3g}, and float16 ends at {_LARGEST:.0f}")

    def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        results = call(node, args, kwargs)
        if site := by_node.get(node):
            for x in args[:3] if site.kind == "attention" else args[: site.multiplies]:  # never attention's mask
                check(site, "input", x, _LARGEST / _HEADROOM)
            if site.kind == "conv":  # TOSA gives it in its operands' type, unlike a matmul's
                check(site, "output", results[0], _LARGEST / _HEADROOM)
        return results

    for site in (site for site in sites if site.weight_at is not None):
        for rows in row_chunks(site.matrix):
            check(site, "weight", rows, _LARGEST)
    for batch in batches:
        run(graph, batch.inputs, execute)
    return reasons
