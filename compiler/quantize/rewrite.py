"""Rewrite a float graph by a plan, into PyTorch's own quantize and dequantize ops."""

from typing import Any

import torch

from compiler.errors import ConversionError
from compiler.formats.half import HALF_TYPES
from compiler.formats.matrices import QuantizedMatrix, quantize_matrix
from compiler.graph.ir import Graph, Node, Ref, numel
from compiler.graph.layers import Site, find_sites, prepared
from compiler.graph.passes.building import NodeBuilder, Term
from compiler.graph.passes.smoothing import absorb_factors
from compiler.graph.torch_internals import aten, quantized
from compiler.graph.weights import identity
from compiler.lowering.plan import Layer, Plan
from compiler.quantize.dequantizing import dequantized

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
        rewriter.g.origin = node.origin
        if node in sites:
            rewriter.layer(sites[node], plan.layers[sites[node].key])
        else:
            rewriter.g.append(node)
    graph.nodes = rewriter.g.nodes
    return graph, rewriter.smoothings


class _Rewriter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.g = plan, NodeBuilder(folds=False)
        self.smoothings: list[Node] = []
        self._made: dict[Any, Ref] = {}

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
            args[site.weight_at], smoothing = self.weight(args[site.weight_at], weight, site), weight.smoothing
        if site.multiplies:
            args[0] = self.activations(site, site.input, layer, smoothing)
            if layer.correction is not None:
                args[2] = Ref.constant(layer.correction + (0 if args[2] is None else args[2].data))
        if site.kind == "embedding" and smoothing is not None:
            rows = self.g.op(node.op, args, site.output.shape, torch.float32).ref
            node.op, args = aten.mul.Tensor, [rows, Ref.constant(1 / smoothing)]
        node.args = tuple(args)
        self.g.append(node)
        if layer.output_steps is not None and layer.output_centres is not None:
            self.quantize_output(site, layer.output_steps, layer.output_centres)

    def quantize_output(self, site: Site, steps: torch.Tensor, centres: torch.Tensor) -> None:
        node, y = site.node, site.output
        axis = len(y.shape) - (len(node.args[1].shape) - 1 if site.kind == "conv" else 1)
        x, weight, bias, *rest = node.args
        if bias is not None and bias.data is None:
            return
        self.g.nodes.pop()
        centred_bias = Ref.constant((0 if bias is None else bias.data) - centres)
        centred = self.g.op(node.op, (x, weight, centred_bias, *rest), y.shape, y.dtype)
        parameters = Ref.constant(steps), Ref.constant(torch.zeros(len(steps), dtype=torch.int32)), axis, *_INT8
        integers = centred.apply(quantized.quantize_per_channel.default, *parameters, dtype=torch.int8)
        floats = integers.apply(quantized.dequantize_per_channel.default, *parameters, dtype=torch.float32)
        self.g.call(
            aten.add.Tensor, (floats, Ref.constant(centres.reshape(-1, *[1] * len(y.shape[axis + 1 :])))), {}, [y]
        )

    def weight(self, original: Ref, weight: QuantizedMatrix, site: Site) -> Ref:
        if weight not in self._made:
            real, (*stack, rows, columns) = self.g.term(dequantized(weight, original.name, self.g)), original.shape
            if site.is_transposed:
                real = real.reshape((*stack, columns, rows)).apply(aten.transpose.int, -2, -1, shape=original.shape)
            self._made[weight] = real.reshape(original.shape).ref
        return self._made[weight]

    def activations(self, site: Site, x: Ref, layer: Layer, smoothing: torch.Tensor | None) -> Ref:
        """Layers that share an input, such as query, key and value, share its smoothing and quantization too."""
        if smoothing is not None:
            key: tuple[Any, ...] = (x, identity(smoothing))
            if key not in self._made:
                factors = (1 / smoothing).reshape(-1, *[1] * (len(x.shape) - 1 - site.channel_axis(x)))
                self._made[key] = self.g.op(
                    aten.mul.Tensor, (x, Ref.constant(factors, "smoothing")), x.shape, torch.float32
                ).ref
                self.smoothings.append(self.g.nodes[-1])
            x = self._made[key]
        key = (x, site.kind, layer.activations, layer.scale, layer.zero_point)
        if key not in self._made:
            self._made[key] = self._quantized_input(site, self.g.term(x), layer).ref
        return self._made[key]

    def _quantized_input(self, site: Site, x: Term, layer: Layer) -> Term:
        if layer.activations is None:
            return x
        if layer.activations.is_cast:
            return x.to(HALF_TYPES[layer.activations.dtype]).to(torch.float32)
        if layer.activations.is_static:
            parameters = (layer.scale, layer.zero_point, *_INT8)
            integers = x.apply(quantized.quantize_per_tensor.default, *parameters, dtype=torch.int8)
            return integers.apply(quantized.dequantize_per_tensor.default, *parameters, dtype=torch.float32)
        # A convolution sums over pixels, so there a token is a whole image.
        axis = site.channel_axis(x.ref)
        tokens = x.reshape((*x.shape[:axis], numel(x.shape[axis:])))
        chosen = [Ref((*tokens.shape[:-1], 1), torch.float32) for _ in ("scales", "zero points")]
        self.g.call(quantized.choose_qparams_per_token.default, (tokens, torch.int8), {}, chosen)
        integers = tokens.apply(quantized.quantize_per_token.default, *chosen, *_INT8, dtype=torch.int8)
        floats = integers.apply(
            quantized.dequantize_per_token.default, *chosen, *_INT8, torch.float32, dtype=torch.float32
        )
        return floats.reshape(x.shape)
