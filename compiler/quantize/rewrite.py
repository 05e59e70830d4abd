"""Rewrite a float graph by a plan, into PyTorch's own quantize and dequantize ops."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.errors import ConversionError
from compiler.formats.half import HALF_TYPES
from compiler.formats.matrices import QuantizedMatrix, quantize_matrix
from compiler.graph.ir import Graph, Kwargs, Node, Origin, Ref, numel
from compiler.graph.layers import Site, find_sites, prepared
from compiler.graph.torch_internals import Op, aten, quantized
from compiler.graph.weights import identity
from compiler.lowering.plan import Layer, Plan
from compiler.quantize.dequantizing import dequantized
from compiler.quantize.smoothing_fold import absorb_factors

_INT8 = (-128, 127, torch.int8)


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    graphs = {name: prepared(graph) for name, graph in graphs.items()}
    found = {key for graph in graphs.values() for key in find_sites(graph)}
    # Which products are of two activations, and which stacks are weights, can depend on the shape and the cache.
    if lost := [key for key in plan.layers if key not in found and key.split(":")[-2] not in ("attention", "bank")]:
        raise ConversionError(
            f"the quantization plan has layers that no program has: {', '.join(lost[:5])}. The model runs other ops "
            "at other shapes: convert each shape as an entry of its own."
        )
    return {name: shipped(plan, graph) for name, graph in graphs.items()}


def shipped(plan: Plan, graph: Graph) -> Graph:
    """The quantized copy of a prepared graph that programs are made from."""
    return absorb_factors(*_rewritten(plan, graph))


def with_plan(plan: Plan, graph: Graph) -> Graph:
    """The quantized graph before smoothing is folded away, so each layer's output keeps its Ref and meaning."""
    return _rewritten(plan, graph)[0]


def _rewritten(plan: Plan, graph: Graph) -> tuple[Graph, list[Node]]:
    graph = graph.copy()
    sites = {site.node: site for site in find_sites(graph).values() if site.key in plan.layers}
    rewriter = _Rewriter(plan)
    for node in graph.nodes:
        rewriter.origin = node.origin
        if node in sites:
            rewriter.layer(sites[node], plan.layers[sites[node].key])
        else:
            rewriter.nodes.append(node)
    graph.nodes = rewriter.nodes
    return graph, rewriter.smoothings


class _Rewriter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.origin = plan, Origin()
        self.nodes: list[Node] = []
        self.smoothings: list[Node] = []
        self._made: dict[Any, Ref] = {}

    def emit(
        self, op: Op, *args: Any, like: Ref, dtype: torch.dtype = torch.float32, shape: Sequence[Any] | None = None
    ) -> Ref:
        result = Ref(like.shape if shape is None else tuple(shape), dtype)
        self.add_node(op, args, {}, result)
        return result

    def add_node(self, op: Op, args: tuple[Any, ...], kwargs: Kwargs, result: Ref) -> None:
        self.nodes.append(Node(op, args, kwargs, [result], self.origin))

    def layer(self, site: Site, layer: Layer) -> None:
        node, args = site.node, list(site.node.args)
        if site.kind == "attention":
            operands = 3 if node.op is aten.scaled_dot_product_attention.default else 2
            args[:operands] = [self.activations(site, x, layer, None) for x in args[:operands]]
        smoothing = None
        if layer.weight is not None and site.weight_at is not None:
            weight = self.plan.weights[layer.weight]
            if not weight.is_of(site.matrix):  # a constant that depends on the shape
                weight, layer = quantize_matrix(site.matrix, weight.scheme), Layer(layer.weight)
            args[site.weight_at], smoothing = self.weight(args[site.weight_at], weight), weight.smoothing
        if site.multiplies:
            args[0] = self.activations(site, site.input, layer, smoothing)
            if layer.correction is not None:
                args[2] = Ref.constant(layer.correction + (0 if args[2] is None else args[2].data))
        if site.kind == "embedding" and smoothing is not None:
            rows = self.emit(node.op, *args, like=site.output)
            node.op, args = aten.mul.Tensor, [rows, Ref.constant(1 / smoothing)]
        node.args = tuple(args)
        self.nodes.append(node)
        if layer.output_steps is not None and layer.output_centres is not None:
            self.quantize_output(site, layer.output_steps, layer.output_centres)

    def quantize_output(self, site: Site, steps: torch.Tensor, centres: torch.Tensor) -> None:
        node, y = site.node, site.output
        axis = len(y.shape) - (len(node.args[1].shape) - 1 if site.kind == "conv" else 1)
        x, weight, bias, *rest = node.args
        if bias is not None and bias.data is None:
            return
        centred = Ref(y.shape, y.dtype)
        self.nodes.pop()
        self.add_node(
            node.op, (x, weight, Ref.constant((0 if bias is None else bias.data) - centres), *rest), {}, centred
        )
        parameters = Ref.constant(steps), Ref.constant(torch.zeros(len(steps), dtype=torch.int32)), axis, *_INT8
        integers = self.emit(quantized.quantize_per_channel.default, centred, *parameters, like=y, dtype=torch.int8)
        floats = self.emit(quantized.dequantize_per_channel.default, integers, *parameters, like=y)
        self.add_node(
            aten.add.Tensor, (floats, Ref.constant(centres.reshape(-1, *[1] * len(y.shape[axis + 1 :])))), {}, y
        )

    def weight(self, original: Ref, weight: QuantizedMatrix) -> Ref:
        if weight not in self._made:
            floats = dequantized(weight, original.name, self.add_node)
            self._made[weight] = self.reshape(floats, original.shape)
        return self._made[weight]

    def cast(self, x: Ref, dtype: torch.dtype) -> Ref:
        self.nodes.append(Node(aten._to_copy.default, (x,), {"dtype": dtype}, [Ref(x.shape, dtype)], self.origin))
        return self.nodes[-1].results[0]

    def reshape(self, x: Ref, shape: Sequence[Any]) -> Ref:
        return x if x.shape == tuple(shape) else self.emit(aten.reshape.default, x, list(shape), like=x, shape=shape)

    def activations(self, site: Site, x: Ref, layer: Layer, smoothing: torch.Tensor | None) -> Ref:
        """Layers that share an input, such as query, key and value, share its smoothing and quantization too."""
        if smoothing is not None:
            key: tuple[Any, ...] = (x, identity(smoothing))
            if key not in self._made:
                factors = (1 / smoothing).reshape(-1, *[1] * (len(x.shape) - 1 - site.channel_axis(x)))
                self._made[key] = self.emit(aten.mul.Tensor, x, Ref.constant(factors, "smoothing"), like=x)
                self.smoothings.append(self.nodes[-1])
            x = self._made[key]
        key = (x, site.kind, layer.activations, layer.scale, layer.zero_point)
        if key not in self._made:
            self._made[key] = self._quantized_input(site, x, layer)
        return self._made[key]

    def _quantized_input(self, site: Site, x: Ref, layer: Layer) -> Ref:
        if layer.activations is None:
            return x
        if layer.activations.is_cast:
            return self.cast(self.cast(x, HALF_TYPES[layer.activations.dtype]), torch.float32)
        if layer.activations.is_static:
            parameters = (layer.scale, layer.zero_point, *_INT8)
            integers = self.emit(quantized.quantize_per_tensor.default, x, *parameters, like=x, dtype=torch.int8)
            return self.emit(quantized.dequantize_per_tensor.default, integers, *parameters, like=x)
        # A convolution sums over pixels, so there a token is a whole image.
        axis = site.channel_axis(x)
        tokens = self.reshape(x, (*x.shape[:axis], numel(x.shape[axis:])))
        scales, zeros = (Ref((*tokens.shape[:-1], 1), torch.float32) for _ in range(2))
        self.nodes.append(
            Node(quantized.choose_qparams_per_token.default, (tokens, torch.int8), {}, [scales, zeros], self.origin)
        )
        integers = self.emit(
            quantized.quantize_per_token.default, tokens, scales, zeros, *_INT8, like=tokens, dtype=torch.int8
        )
        floats = self.emit(
            quantized.dequantize_per_token.default, integers, scales, zeros, *_INT8, torch.float32, like=tokens
        )
        return self.reshape(floats, x.shape)
