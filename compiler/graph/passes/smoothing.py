"""Fold smoothing's multiplications into the constants of the ops before them."""

from collections.abc import Sequence

import torch

from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.passes.batch_norms import CONVOLUTIONS
from compiler.graph.torch_internals import aten, quantized

# A positive factor for each channel can be applied before these as well as after.
_TRANSPARENT = (
    aten.relu.default,
    aten.clone.default,
    aten.dropout.default,
    aten.alias.default,
    aten.contiguous.default,
)
_NORMS = (aten.layer_norm.default, aten.native_layer_norm.default)


def absorb_factors(graph: Graph, smoothings: Sequence[Node]) -> Graph:
    """Folds smoothing into the op before it, where nothing else reads that.

    `smoothings` are the multiplications that a plan added, each by a positive factor for each channel.
    """
    producers, users, replacements = graph.producers(), graph.users(), {}
    outputs = set(graph.outputs.values())

    def private_producer(ref: object) -> Node | None:
        if not isinstance(ref, Ref) or len(users[ref]) != 1 or ref in outputs:
            return None
        return producers.get(ref)

    def absorb(x: Ref, factors: torch.Tensor) -> bool:
        node = private_producer(x)
        if node is None or x is not node.results[0]:
            return False
        source, trailing = node.args[0], factors.dim()
        keeps_channels = isinstance(source, Ref) and source.shape[-trailing:] == x.shape[-trailing:]
        if node.op in _TRANSPARENT or (node.op is aten.reshape.default and keeps_channels):
            return absorb(source, factors)
        if node.op in _NORMS and trailing == 1 and len(node.args[1]) == 1 and node.args[2] is not None:
            return _scale_arguments(node, (2, 3), factors)
        if node.op is aten.mul.Tensor:  # a norm's weight, or one side of a gate
            whole = [at for at in (0, 1) if getattr(node.args[at], "shape", ())[-trailing:] == x.shape[-trailing:]]
            constants = [at for at in whole if node.args[at].data is not None and node.args[at].dtype == torch.float32]
            return (
                _scale_arguments(node, constants[:1], factors)
                if constants
                else any(absorb(node.args[at], factors) for at in whole)
            )
        if node.op is aten.linear.default or node.op in CONVOLUTIONS:
            weight = private_producer(node.args[1])
            if weight is None or weight.op is not quantized.dequantize_per_channel.default:
                return False
            same_axis = trailing == max(len(node.args[1].shape) - 1, 1) and len(factors) == node.args[1].shape[0]
            return (
                same_axis
                and _scale_arguments(node, (2,), factors.flatten())
                and _scale_arguments(weight, (1,), factors.flatten())
            )
        return False

    for node in smoothings:
        if absorb(node.args[0], node.args[1].data):
            replacements[node.results[0]] = node.args[0]
    graph.substitute(replacements)
    graph.prune()
    return graph


def _scale_arguments(node: Node, positions: tuple[int, ...] | list[int], factors: torch.Tensor) -> bool:
    present = [at for at in positions if node.args[at] is not None]
    if any(node.args[at].data is None for at in present):
        return False
    node.args = tuple(Ref.constant(a.data * factors, a.name) if at in present else a for at, a in enumerate(node.args))
    return True
