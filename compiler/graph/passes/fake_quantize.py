"""Fake quantization as a quantize and a dequantize, with constant scales as numbers and weights as integers."""

from typing import Any

import torch

from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.passes import folding
from compiler.graph.passes.building import NodeBuilder
from compiler.graph.refusals import Problem, unsupported
from compiler.graph.torch_internals import aten, quantized

_LEARNABLE = (
    aten._fake_quantize_learnable_per_tensor_affine.default, aten._fake_quantize_learnable_per_channel_affine.default,
)  # fmt: skip
_PER_CHANNEL = (
    _LEARNABLE[1],
    aten.fake_quantize_per_channel_affine.default,
    aten.fake_quantize_per_channel_affine_cachemask.default,
)
REPLACED = (
    *_PER_CHANNEL, _LEARNABLE[0],
    aten.fake_quantize_per_tensor_affine.default, aten.fake_quantize_per_tensor_affine.tensor_qparams,
    aten.fake_quantize_per_tensor_affine_cachemask.default,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default,
)  # fmt: skip
_STORAGE = (torch.int8, torch.uint8, torch.int16, torch.int32)


def expand_fake_quantization(graph: Graph) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        for step in _expanded(node) if node.op in REPLACED else [node]:
            _use_numbers(step)
            # What follows a fake-quantized weight was left alone by capture, and still is.
            if step is node or not folding.fold(step, ()):
                nodes.append(step)
    graph.nodes = nodes


def _expanded(node: Node) -> list[Node]:
    x, scale, zero_point = node.args[:3]
    low, high = node.args[-3:-1] if node.op in _LEARNABLE else node.args[-2:]
    if node.op in _LEARNABLE and zero_point.data is not None:
        zero_point = Ref.constant(zero_point.data.round().clamp(low, high))
    if isinstance(zero_point, Ref) and zero_point.dtype.is_floating_point:
        if zero_point.data is None or not torch.equal(zero_point.data, zero_point.data.round()):
            problem = Problem(str(node.op), node.origin, "its zero points are not integers")
            raise unsupported([problem], "cannot be converted")
        zero_point = Ref.constant(zero_point.data.int())
    dtype = next(dtype for dtype in _STORAGE if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)
    if node.op in _PER_CHANNEL:
        ops = quantized.quantize_per_channel.default, quantized.dequantize_per_channel.default
        parameters: tuple[Any, ...] = (scale, zero_point, node.args[3], low, high, dtype)
    else:
        overload = "tensor" if isinstance(scale, Ref) else "default"
        ops = getattr(quantized.quantize_per_tensor, overload), getattr(quantized.dequantize_per_tensor, overload)
        parameters = (scale, zero_point, low, high, dtype)
    g = NodeBuilder(folds=False)
    g.origin = node.origin
    integers = g.op(ops[0], (x, *parameters), x.shape, dtype)
    g.call(ops[1], (integers, *parameters), {"out_dtype": x.dtype}, node.results[:1])
    return g.nodes


def _use_numbers(node: Node) -> None:
    family = node.op.overloadpacket
    if family not in (quantized.quantize_per_tensor, quantized.dequantize_per_tensor):
        return
    if all(not isinstance(part, Ref) or part.data is not None for part in node.args[1:]):
        scale, *integers = (part.data.item() if isinstance(part, Ref) else part for part in node.args[1:5])  # type: ignore[union-attr]
        node.op, node.args = family.default, (node.args[0], float(scale), *map(int, integers), node.args[5])
