"""`stablehlo.composites`: attention, norms and activations stay whole, for back ends that have kernels for them.

A composite has the name of its ATen op and means what PyTorch says of that op. Its decomposition is what the op's
rule makes of it, and is what a runtime without the kernel runs.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.graph.ir import Graph, Node, Origin, Ref, map_refs
from compiler.graph.torch_internals import Op, aten
from compiler.lowering.walker import Walker
from compiler.primitives.builder import narrowest_type
from compiler.primitives.primitive import P
from compiler.primitives.value import Function, Value
from compiler.runtime.mlir import ir
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.emitter import StablehloEmitter
from compiler.targets.stablehlo.quantized_types import TypedWalker
from compiler.targets.stablehlo.recognition import with_whole_ops

_ATTENTION = aten.scaled_dot_product_attention.default
# Each op's name, and those of its positional arguments. None is one that does not bear on the result.
_KEPT: dict[Op, tuple[str, tuple[str | None, ...]]] = {
    _ATTENTION: ("scaled_dot_product_attention", ("query", "key", "value", "attn_mask", None, "is_causal")),
    aten.layer_norm.default: ("layer_norm", ("input", "normalized_shape", "weight", "bias", "eps")),
    aten.rms_norm.default: ("rms_norm", ("input", "normalized_shape", "weight", "eps")),
    aten.group_norm.default: ("group_norm", ("input", "num_groups", "weight", "bias", "eps")),
    aten.softmax.int: ("softmax", ("input", "dim")),
    aten._softmax.default: ("softmax", ("input", "dim")),
    aten.log_softmax.int: ("log_softmax", ("input", "dim")),
    aten._log_softmax.default: ("log_softmax", ("input", "dim")),
    aten.gelu.default: ("gelu", ("input",)),
    aten.silu.default: ("silu", ("input",)),
    aten.mish.default: ("mish", ("input",)),
    aten.leaky_relu.default: ("leaky_relu", ("input", "negative_slope")),
    aten.elu.default: ("elu", ("input", "alpha", "scale", "input_scale")),
}
_FLOAT_OPTIONS = ("eps", "negative_slope", "alpha", "scale", "input_scale")


@dataclass(eq=False)
class Composite:
    """One op with its options, at one set of shapes. Layers that repeat share it."""

    name: str
    options: dict[str, object]
    decomposition: Function
    symbol: str

    def emit(self, emitter: StablehloEmitter, value: Value, *operands: Value) -> Any:
        emitter.once(self, lambda: self._add_decomposition(emitter.context))
        options = {key: emitter.attribute(_as_attribute(key, option)) for key, option in self.options.items()}
        attributes = {
            "name": ir.StringAttr.get(f"aten.{self.name}"),
            "composite_attributes": ir.DictAttr.get(options),
            "decomposition": ir.FlatSymbolRefAttr.get(self.symbol),
        }
        return emitter.operation("stablehlo.composite", [value], operands, attributes).result

    def _add_decomposition(self, context: Any) -> None:
        module, emitter = ir.InsertionPoint.current.block.owner.parent, StablehloEmitter(self.decomposition)
        emitter.context = context
        alone = emitter.module()  # its ops live only as long as this name
        function = alone.body.operations[0].operation.clone(ir.InsertionPoint(module.regions[0].blocks[0]))
        function.attributes["sym_name"] = ir.StringAttr.get(self.symbol)
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")


def _as_attribute(key: str, option: Any) -> Any:
    """An op's option as an attribute of a type that a portable artifact can hold."""
    if key in _FLOAT_OPTIONS:
        return ir.FloatAttr.get_f32(option)
    if isinstance(option, list | tuple):
        return ir.ArrayAttr.get(
            [ir.StringAttr.get(x) if isinstance(x, str) else ir.Attribute.parse(str(x)) for x in option]
        )
    return ir.StringAttr.get(option) if isinstance(option, str) else option


class CompositeWalker(Walker):
    def lower(self, graph: Graph) -> Function:
        if graph.bounds:
            raise UnsupportedError(
                "StableHLO's passes cannot fix symbolic sizes inside a composite. Give fixed sizes or buckets, or turn "
                "`stablehlo.composites` off."
            )
        self.composites: dict[str, Composite] = {}
        return super().lower(with_whole_ops(graph))

    def apply(self, node: Node) -> Any:
        if (
            node.op not in _KEPT
            or node.args[0].dtype != node.results[0].dtype
            or not node.args[0].dtype.is_floating_point
        ):
            return super().apply(node)
        operands = [self.value(ref) for ref in node.operands]
        if node.op is _ATTENTION:
            if any(x in self.b.integers for x in operands):  # its products are of integers, which that op's are not
                return super().apply(node)
            operands[:3] = [self.b.cast(x, narrowest_type(x)) for x in operands[:3]]
        given = (Ref(x.shape, x.dtype) for x in operands)
        args, kwargs = map_refs(lambda ref: next(given), (node.args, node.kwargs))
        alone = Node(node.op, args, kwargs, [replace(node.results[0], name="")], Origin())
        if (key := repr(alone)) not in self.composites:
            self.composites[key] = self._composite(alone)
        composite = self.composites[key]
        (result,) = composite.decomposition.outputs.values()
        return self.b.node(P.COMPOSITE, operands, result.shape, result.dtype, composite=composite)

    def _composite(self, node: Node) -> Composite:
        name, parameters = _KEPT[node.op]
        given = {key: x for key, x in (*zip(parameters, node.args, strict=False), *node.kwargs.items()) if key}
        inputs = {key: x for key, x in given.items() if isinstance(x, Ref)}
        options = _defaults(node) | {key: x for key, x in given.items() if x is not None and key not in inputs}
        function = _Decomposing(StablehloBuilder()).lower(Graph(inputs, {"result": node.results[0]}, [node]))
        return Composite(name, options | {"operands": list(inputs)}, function, f"{name}_{len(self.composites)}")


def _defaults(node: Node) -> dict[str, object]:
    """The op's default options, spelled out so that a back end need not know PyTorch's."""
    if node.op is _ATTENTION:
        return {"scale": node.args[0].shape[-1] ** -0.5, "enable_gqa": False}
    return {"approximate": "none"} if node.op is aten.gelu.default else {}


class _Decomposing(Walker):
    def apply(self, node: Node) -> Any:
        if node.op is not aten.rms_norm.default:  # which capture takes apart, so it has no rule
            return super().apply(node)
        b = self.b
        x, shape, weight, eps = map_refs(lambda ref: b.cast(self.value(ref), torch.float32), node.args)
        normalized = x * b.unary(P.RSQRT, b.mean(x * x, range(-len(shape), 0)) + eps)
        return normalized if weight is None else normalized * weight


class TypedCompositeWalker(CompositeWalker, TypedWalker):
    pass
