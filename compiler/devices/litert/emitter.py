"""Primitives as LiteRT's builtin ops."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from compiler.devices.litert.builtin import PRODUCTS, Builtin
from compiler.devices.litert.flatbuffer import INT32, NO_TENSOR, VALID_PADDING, Model, Subgraph
from compiler.devices.litert.products import scaled_integers
from compiler.primitives.builder import Pads, highest, lowest, uniform
from compiler.primitives.dag import constant_data
from compiler.primitives.primitive import VIEWS, Dispatcher, P, handles
from compiler.primitives.value import Function, Value, in_order

_SAME_NAME = (P.ABS, P.NEG, P.SIGN, P.FLOOR, P.CEIL, P.ROUND, P.EXP, P.LOG, P.SQRT, P.SIN, P.COS, P.TANH)
_ELEMENTWISE = {kind: kind.upper() for kind in (*_SAME_NAME, P.ADD, P.DIV, P.POW)} | {
    P.SIGMOID: "LOGISTIC", P.ROUNDED_DIV: "DIV", P.MAX: "MAXIMUM", P.MIN: "MINIMUM", P.SELECT: "SELECT_V2",
    P.EQ: "EQUAL", P.GT: "GREATER", P.GE: "GREATER_EQUAL", P.SHR: "RIGHT_SHIFT", P.NOT: "LOGICAL_NOT",
    P.OR: "LOGICAL_OR",
}  # fmt: skip
_REDUCTIONS = {"sum": "SUM", "prod": "REDUCE_PROD", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}
_CLAMPS: dict[tuple[float, float], str] = {(0, torch.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
# A user may take these in, so they are emitted only when one asks.
_LAZY = VIEWS | {P.CONST, P.CAST}
# Asking for one recurses through all that wait behind it.
_LONGEST_LAZY_CHAIN = 50
# A value, a tensor of the subgraph, or a list of sizes or axes.
Operand = Value | int | Sequence[Any]


def write(function: Function, name: str, path: Path) -> None:
    model = Model()
    Emitter(Subgraph(model, name)).function(list(function.inputs.values()), function.outputs)
    model.write(path, name, list(function.inputs), list(function.outputs))


class Emitter(Dispatcher):
    def __init__(self, graph: Subgraph) -> None:
        self.graph, self.tensors = graph, dict[Value, Any]()

    def function(self, inputs: Sequence[Value], outputs: dict[str, Value]) -> int:
        """Fills the subgraph, and gives its index."""
        table = self.graph.table
        table.inputs = [self.tensor(x, name=x.attributes["name"]) for x in inputs]
        self.tensors.update(zip(inputs, table.inputs, strict=True))
        waiting: dict[Value, int] = {}
        for value in in_order(outputs.values()):
            chain = 1 + max((waiting.get(x, 0) for x in value.operands), default=0)
            if (value.kind in _LAZY or value.fixed) and chain < _LONGEST_LAZY_CHAIN:
                waiting[value] = chain
            else:
                self.get(value)
        for name, value in outputs.items():
            tensor = self.get(value)
            if value.fixed or tensor in (*table.inputs, *table.outputs):  # an output must be some op's own result
                tensor = self.op("RESHAPE", value, tensor, value.shape)
            table.tensors[tensor].name = name
            table.outputs.append(tensor)
        return self.graph.index

    def get(self, value: Value) -> Any:
        if value not in self.tensors:
            self.tensors[value] = self.handlers[value.kind](self, value, *value.operands, **value.attributes)
        return self.tensors[value]

    def tensor(self, like: Value, zero_point: int = 0, data: torch.Tensor | None = None, name: str = "") -> int:
        tensor = self.graph.tensor(name or like.origin.module or like.kind, like.shape, like.dtype, data)
        return self.graph.quantized(tensor, [1], zero_point) if like.dtype == torch.int8 else tensor

    def with_zero_point(self, x: Value, zero_point: int) -> int:
        """A tensor with the integers of `x`, marked with this zero point.

        A kernel of several int8 tensors would rescale those whose zero points differ.
        """
        if x.data is not None and zero_point:
            return self.tensor(x, zero_point, x.data)
        if self.graph.zero_point(self.get(x)) == zero_point:
            return self.get(x)
        self.graph.op("CAST", [self.get(x)], [copy := self.tensor(x, zero_point)])
        return copy

    def op(self, name: str, result: Value, *operands: Operand, zero_point: int | None = None, **options: Any) -> int:
        """Emits one op. Its int8 operands and its result all get the zero point of the first int8 operand."""
        tensors: list[int] = []
        first = None
        for x in operands:
            if isinstance(x, Value) and x.dtype == torch.int8:
                first = self.graph.zero_point(self.get(x)) if first is None else first
                tensors.append(self.with_zero_point(x, first))
            elif isinstance(x, Value | int):
                tensors.append(self.get(x) if isinstance(x, Value) else x)
                first = self.graph.zero_point(x) if isinstance(x, int) and first is None else first
            else:
                tensors.append(self.constant(torch.tensor(x, dtype=torch.int32)))
        output = self.tensor(result, (first or 0) if zero_point is None else zero_point)
        self.graph.op(name, tensors, [output], options)
        return output

    def constant(self, data: torch.Tensor, name: str = "") -> int:
        return self.graph.tensor(name or "constant", data.shape, data.dtype, data)

    def stored(self, x: Value) -> int:
        """A kernel packs its weight ahead only if that is a constant itself, and not a view of one."""
        data = constant_data(x)
        return self.get(x) if data is None or x.data is not None else self.tensor(x, data=data)

    @handles(P.CONST)
    def emit_const(self, value: Value, name: str) -> int:
        return self.tensor(value, data=value.data, name=name)

    @handles(*_ELEMENTWISE)
    def emit_elementwise(self, value: Value, *operands: Value) -> int:
        return self.op(_ELEMENTWISE[value.kind], value, *operands)

    @handles(P.MUL)
    def emit_mul(self, value: Value, a: Value, b: Value) -> int:
        if (weight := scaled_integers(value)) is None:
            return self.op("MUL", value, a, b)
        values, scales = weight
        axis = scales.shape.index(scales.numel()) if scales.dim() else 0
        stored = self.graph.quantized(self.constant(values), scales.flatten().tolist(), axis=axis)
        return self.op("DEQUANTIZE", value, stored)

    @handles(P.SUB)
    def emit_sub(self, value: Value, a: Value, b: Value) -> int:
        x = a.source if a.kind == P.CAST and value.dtype == torch.float32 and a.shape == value.shape else a
        if x.dtype == torch.int8 and self.graph.zero_point(self.get(x)) == uniform(b):
            return self.op("DEQUANTIZE", value, x)
        return self.op("SUB", value, a, b)

    @handles(P.CAST)
    def emit_cast(self, value: Value, x: Value) -> int:
        """XNNPACK takes DEQUANTIZE, and leaves CAST to LiteRT."""
        widens = value.dtype == torch.float32 and (x.dtype == torch.int8 or (x.dtype == torch.float16 and x.fixed))
        tensor = self.stored(x)
        return self.op("DEQUANTIZE" if widens and not self.graph.zero_point(tensor) else "CAST", value, tensor)

    @handles(P.AND, P.XOR, P.SHL)
    def emit_bitwise(self, value: Value, *operands: Value) -> int:
        if value.dtype == torch.bool:
            return self.op("LOGICAL_AND" if value.kind == P.AND else "NOT_EQUAL", value, *operands)
        if value.kind == P.XOR:
            return self.op("BITWISE_XOR", value, *operands)
        whole = [x if x.shape == value.shape else self.emit_broadcast(value, x) for x in operands]
        return self.op("STABLEHLO_AND" if value.kind == P.AND else "STABLEHLO_SHIFT_LEFT", value, *whole)

    @handles(P.CLAMP)
    def emit_clamp(self, value: Value, x: Value, low: float, high: float) -> int:
        if x.is_float and (low, high) in _CLAMPS:
            return self.op(_CLAMPS[low, high], value, x)
        tensor = self.get(x)
        for name, bound, loosest in (("MAXIMUM", low, lowest(x.dtype)), ("MINIMUM", high, highest(x.dtype))):
            if bound != loosest:
                tensor = self.op(name, value, tensor, value.builder.scalar(bound, x.dtype))
        return tensor

    @handles(P.RESHAPE)
    def emit_reshape(self, value: Value, x: Value) -> int:
        return self.op("RESHAPE", value, x, value.shape)

    @handles(P.TRANSPOSE, P.PERMUTE)
    def emit_transpose(self, value: Value, x: Value, order: Sequence[int]) -> int:
        return self.op("TRANSPOSE", value, x, order)

    @handles(P.BROADCAST, P.TILE)
    def emit_broadcast(self, value: Value, x: Value) -> int:
        return self.op("BROADCAST_TO", value, x, value.shape)

    @handles(P.SLICE)
    def emit_slice(self, value: Value, x: Value, starts: Sequence[int], steps: Sequence[int]) -> int:
        if set(steps) == {1}:
            return self.op("SLICE", value, x, starts, value.shape)
        ends = [at + (size - 1) * step + 1 for at, size, step in zip(starts, value.shape, steps, strict=True)]
        return self.op("STRIDED_SLICE", value, x, starts, ends, steps)

    @handles(P.PAD)
    def emit_pad(self, value: Value, x: Value, fill: Value, pads: Pads) -> int:
        """XNNPACK takes only PAD, which fills with a real zero."""
        if x.dtype != torch.bool and uniform(fill) == self.graph.zero_point(self.get(x)):
            return self.op("PAD", value, x, pads)
        return self.op("PADV2", value, x, pads, fill)

    @handles(P.CONCAT)
    def emit_concat(self, value: Value, *parts: Value, axis: int) -> int:
        stored = (self.stored(x) if x.kind == P.BROADCAST and x.is_float else x for x in parts)
        return self.op("CONCATENATION", value, *stored, axis=axis)

    @handles(P.REVERSE)
    def emit_reverse(self, value: Value, x: Value, axis: int) -> int:
        return self.op("REVERSE_V2", value, x, [axis])

    @handles(P.TAKE)
    def emit_take(self, value: Value, x: Value, indices: Value, axis: int) -> int:
        return self.op("GATHER", value, x, indices, axis=axis)

    @handles(P.REDUCE)
    def emit_reduce(self, value: Value, x: Value, combine: str, axes: Sequence[int]) -> int:
        of_bools = "REDUCE_ANY" if combine in ("max", "sum") else "REDUCE_ALL"
        return self.op(of_bools if x.dtype == torch.bool else _REDUCTIONS[combine], value, x, axes, keepDims=True)

    @handles(P.ARGMAX)
    def emit_argmax(self, value: Value, x: Value, axis: int) -> int:
        dropped = self.graph.tensor("argmax", value.shape[:axis] + value.shape[axis + 1 :], value.dtype)
        axes = self.constant(torch.tensor(axis, dtype=torch.int32))
        self.graph.op("ARG_MAX", [self.get(x), axes], [dropped], {"outputType": INT32})
        return self.op("RESHAPE", value, dropped, value.shape)

    @handles(P.MATMUL)
    def emit_matmul(self, value: Value, a: Value, b: Value) -> int:
        swapped = b.kind == P.TRANSPOSE and b.attributes["order"] == (*range(b.rank - 2), b.rank - 1, b.rank - 2)
        operands = (self.with_zero_point(x, 0) for x in (a, b.source if swapped else b))
        return self.op("BATCH_MATMUL", value, *operands, adjY=swapped)

    @handles(P.POOL2D)
    def emit_pool(self, value: Value, x: Value, combine: str, kernel: Any, strides: Any, pads: Pads) -> int:
        window = {"filterHeight": kernel[0], "filterWidth": kernel[1], "strideH": strides[0], "strideW": strides[1]}
        return self.op(
            "MAX_POOL_2D" if combine == "max" else "AVERAGE_POOL_2D", value, x, padding=VALID_PADDING, **window
        )

    @handles(P.COMPOSITE)
    def emit_builtin(self, value: Value, *operands: Value, composite: Builtin) -> int:
        tensors: Sequence[Operand] = operands
        if composite.name in PRODUCTS:
            tensors = self._of_blocks(*operands) if composite.is_blockwise else self._of_product(composite, *operands)
        zero_point = composite.zero_point if composite.name in (*PRODUCTS, "QUANTIZE") else None
        return self.op(composite.name, value, *tensors, zero_point=zero_point, **dict(composite.options))

    def _of_blocks(self, x: Value, codes: Value, scales: Value) -> list[int]:
        assert codes.data is not None and scales.data is not None
        return [self.get(x), self.graph.int4_blocks(codes.data, scales.data), NO_TENSOR]

    def _of_product(self, op: Builtin, x: Value, weight: Value, bias: Value, scales: Value | None = None) -> list[int]:
        if scales is None:
            return [self.get(x), self.stored(weight), self.stored(bias)]
        values, sums, numbers = map(constant_data, (weight, bias, scales))
        assert values is not None and sums is not None and numbers is not None
        axis = 3 if op.name == "DEPTHWISE_CONV_2D" else 0
        stored = [self.graph.quantized(self.constant(values), numbers.tolist(), axis=axis), self.constant(sums)]
        if x.is_float:
            return [self.get(x), *stored]
        self.graph.quantized(stored[1], numbers.tolist())
        return [self.with_zero_point(x, op.input_zero_point), *stored]

    @handles(P.WHILE)
    def emit_while(self, value: Value, *operands: Value, body: Function) -> list[int]:
        inputs, results = list(body.inputs.values()), list(body.outputs.values())
        test, step = (Emitter(Subgraph(self.graph.model, name)) for name in ("condition", "body"))
        passed_on = {str(index): x for index, x in enumerate([*results, *inputs[len(results) :]])}
        parts = {
            "condSubgraphIndex": test.function(inputs, {"condition": inputs[0]}),
            "bodySubgraphIndex": step.function(inputs, passed_on),
        }
        outputs = [self.tensor(x) for x in operands]
        self.graph.op("WHILE", [self.with_zero_point(x, 0) for x in operands], outputs, parts)
        return outputs

    @handles(P.RESULT)
    def emit_result(self, value: Value, loop: Value, index: int) -> int:
        return self.get(loop)[index]
