"""Fold batch norms into the convolutions and linear layers before them."""

import torch

from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.torch_internals import aten

CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default)
_BATCH_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)


def is_plain_convolution(node: Node) -> bool:
    return node.op in CONVOLUTIONS and not (node.op is aten.convolution.default and node.args[6])


def without_batch_norms(graph: Graph) -> Graph:
    graph = graph.copy()
    producers, users, replacements = graph.producers(), graph.users(), {}
    for node in graph.nodes:
        if node.op not in _BATCH_NORMS or (node.op is aten.batch_norm.default and node.args[5]):
            continue
        x, *statistics = node.args[:5]
        layer = producers.get(x)
        if layer is None or len(users[x]) > 1 or x in graph.outputs.values() or x.dtype != torch.float32:
            continue
        convolves = is_plain_convolution(layer) and len(x.shape) == len(layer.args[1].shape)
        if not (convolves or (layer.op is aten.linear.default and len(x.shape) == len(layer.args[1].shape) == 2)):
            continue
        weight, bias = layer.args[1:3]
        if len(users[weight]) > 1 or any(ref and ref.data is None for ref in (weight, bias, *statistics)):
            continue
        gamma, beta, mean, variance = (ref and ref.data for ref in statistics)
        eps = node.args[7 if node.op is aten.batch_norm.default else 6]
        scale = torch.rsqrt(variance + eps) * (1 if gamma is None else gamma)
        shift = ((0 if bias is None else bias.data) - mean) * scale + (0 if beta is None else beta)
        # Channels-last in memory, which saves lowering another copy.
        scaled = weight.data.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        scaled *= scale.reshape(-1, *[1] * (scaled.dim() - 1))
        folded_bias = Ref.constant(shift, f"{node.origin.module}.bias")
        layer.args = (layer.args[0], Ref.constant(scaled, weight.name), folded_bias, *layer.args[3:])
        replacements[node.results[0]] = x
    graph.substitute(replacements)
    graph.prune()
    return graph
