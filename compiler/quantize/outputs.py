"""Quantization parameters for the outputs of static layers, for a device whose int8 kernels give only int8."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.data.batches import Batch
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node, Ref
from compiler.graph.layers import Site
from compiler.graph.torch_internals import aten
from compiler.lowering.plan import Plan

# Room for values that calibration did not see.
_HEADROOM = 1.25
# A channel may be dark in calibration, so none gets a narrower range than this share of them has.
_COMMON_SHARE = 0.9
# With fewer tokens or pixels, every channel gets the widest range.
_ENOUGH_ROWS = 1000


class OutputRanges:
    """Each output channel's lowest and highest value, on these batches."""

    def __init__(self, graph: Graph, sites: Sequence[Site], batches: Sequence[Batch]) -> None:
        self.graph, self.sites = graph, {site.node: site for site in sites if site.multiplies}
        seen: dict[Node, list[torch.Tensor]] = {node: [] for node in self.sites}

        def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
            results = call(node, args, kwargs)
            if site := self.sites.get(node):
                rows = results[0].movedim(site.channel_axis(results[0]), -1).reshape(-1, len(site.weight))
                seen[node] += rows.nan_to_num(0, 0, 0).aminmax(dim=0)
            return results

        for batch in batches:
            run(graph, batch.inputs, execute)
        self.parameters = {
            site.key: _steps_and_centres(*torch.stack(seen[node]).aminmax(dim=0), site.rows() * len(batches))
            for node, site in self.sites.items()
        }

    def add_to(self, plan: Plan) -> None:
        """A last layer stays as it is: its channels are classes or tokens, most of which calibration never sees."""
        users, inner = self.graph.users(), self._feeding_layers()

        def is_static(node: Node) -> bool:
            layer = plan.layers.get(self.sites[node].key) if node in self.sites else None
            return bool(layer and layer.activations and layer.activations.is_static)

        def is_quantized_next(ref: Ref) -> bool:
            if len(users[ref]) != 1 or ref in self.graph.outputs.values():
                return False
            (user,) = users[ref]
            return is_quantized_next(user.results[0]) if user.op is aten.relu.default else is_static(user)

        for node, site in self.sites.items():
            if is_static(node) and site.output in inner and not is_quantized_next(site.output):
                layer = plan.layers[site.key]
                layer.output_steps, layer.output_centres = self.parameters[site.key]

    def _feeding_layers(self) -> set[Ref]:
        refs: set[Ref] = set()
        for node in reversed(self.graph.nodes):
            if node in self.sites or refs.intersection(node.results):
                refs.update(node.operands)
        return refs


def _steps_and_centres(low: torch.Tensor, high: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    reach = (high - low) / 2
    reach = reach.clamp(min=reach.quantile(_COMMON_SHARE if rows >= _ENOUGH_ROWS else 1.0))
    return (reach * _HEADROOM / 127).clamp(min=1e-12), (high + low) / 2
