"""What each rounding between two ops costs: its error, weighted by the gradient of the loss."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from compiler.data.batches import Batch, Metric
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Kwargs, Node, Ref
from compiler.quantize.gradients import Gradients, call_with_gradients, noise_product
from compiler.quantize.integer.float_distance import Ranges, int8_product, snapped
from compiler.quantize.integer.rewrite import Stored

# A stored tensor with the bits that it is rounded to, or the node of a product of activations in int8.
Rounding = tuple[Ref, int] | Node


def estimated_losses(
    graph: Graph, batches: Sequence[Batch], metric: Metric, stored: Stored, products: Collection[Node], ranges: Ranges
) -> dict[Rounding, float]:
    losses, generator = defaultdict[Rounding, float](float), torch.Generator().manual_seed(0)
    tensors: dict[Ref, torch.Tensor] = {}
    errors: dict[Rounding, tuple[Ref, torch.Tensor]] = {}

    def execute(node: Node, args: tuple[object, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        results = list(map(_tracked, call_with_gradients(node, args, kwargs)))
        if node in products:
            errors[node] = node.results[0], int8_product(node, args, kwargs, ranges) - results[0]
        tensors.update(
            (ref, x) for ref, x in zip(node.results, results, strict=True) if ref in stored or node in products
        )
        return results

    def add(rounding: Rounding, gradient: torch.Tensor, error: torch.Tensor) -> None:
        losses[rounding] += float((gradient * error).nan_to_num(0, 0, 0).square().sum()) / len(batches)

    for batch in batches:
        inputs = list(map(_tracked, batch.inputs))
        tensors.update((ref, x) for ref, x in zip(graph.inputs.values(), inputs, strict=True) if ref in stored)
        outputs = run(graph, inputs, execute)
        with torch.enable_grad():
            gradients = Gradients(noise_product(outputs, batch, metric, generator), list(tensors.values()))
        for node, (ref, error) in errors.items():
            add(node, gradients.of(tensors[ref]), error)
        for ref, (ends, _) in stored.items():
            for bits in (8, 16):
                x = tensors[ref].detach()
                add((ref, bits), gradients.of(tensors[ref]), snapped(x, ends, bits) - x)
    return losses


def _tracked(x: torch.Tensor) -> torch.Tensor:
    return x if x.requires_grad or not x.is_floating_point() else x.detach().requires_grad_()
