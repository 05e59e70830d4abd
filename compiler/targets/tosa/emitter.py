"""Primitives as TOSA ops, one for one."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.graph.ir import numel
from compiler.primitives.builder import Pads
from compiler.primitives.primitive import P, handles
from compiler.primitives.tosa.ranks import MAX_RANK
from compiler.primitives.value import Function, Value
from compiler.runtime.mlir import ir
from compiler.targets.mlir import ELEMENT_TYPES, Emitter, as_words

_SAME_NAME = [P.ABS, P.CLZ, P.FLOOR, P.CEIL, P.EXP, P.LOG, P.RSQRT, P.RECIPROCAL, P.SIN, P.COS, P.TANH, P.SIGMOID]
_SAME_NAME += [P.ERF, P.ADD, P.SUB, P.SELECT, P.CAST, P.GATHER, P.SCATTER, P.TABLE]
_PLAIN = {kind: kind.value for kind in _SAME_NAME} | {P.DIV: "intdiv", P.DEFINED_POW: "pow", P.MAX: "maximum"}
_PLAIN |= {P.MIN: "minimum", P.EQ: "equal", P.GT: "greater", P.GE: "greater_equal", P.SHL: "logical_left_shift"}
_PLAIN |= {P.ROUND_TO: "cast", P.CAST_SIGNED: "cast"}
_MAX_TENSOR_BYTES = 2**31 - 1


class TosaEmitter(Emitter):
    element_types = ELEMENT_TYPES | {torch.uint8: "i8"}

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        # Each constant that is a resource, with its contents.
        self.resources: list[tuple[Any, Any]] = []

    def naming(self, name: str) -> dict[str, Any]:
        # The prefix keeps a user's name apart from those that the serializer makes up, such as `layer_0`.
        reserved = name.startswith(("layer_", "TosaInput_", "TosaOutput_"))
        return {"tosa.tensor_name": ir.StringAttr.get(f"io_{name}" if reserved else name)}

    def returned(self, results: list[Any]) -> list[Any]:
        seen = [self.emitted[value] for value in (self.function.inputs | self.function.weights).values()]
        distinct = []
        for result, value in zip(results, self.function.outputs.values(), strict=True):
            aliased = result in seen or value.kind == P.CONST
            distinct.append(self.op("tosa.identity", value, result) if aliased else result)
            seen.append(result)
        return distinct

    def type_of(self, value: Value) -> Any:
        size = numel(value.shape) * value.dtype.itemsize
        if value.rank > MAX_RANK or not 0 < size <= _MAX_TENSOR_BYTES:
            raise UnsupportedError(
                f"TOSA cannot hold a tensor of shape {list(value.shape)}, in {value.origin}: it must have at most "
                f"{MAX_RANK} axes, at least one element and less than 2 GiB. Reshape it, or use the stablehlo target."
            )
        return super().type_of(value)

    @handles(*_PLAIN)
    def emit_plain(self, value: Value, *operands: Value) -> Any:
        return self.op(f"tosa.{_PLAIN[value.kind]}", value, *operands)

    @handles(P.AND, P.OR, P.XOR, P.NOT)
    def emit_logic(self, value: Value, *operands: Value) -> Any:
        return self.op(f"tosa.{'logical' if value.dtype == torch.bool else 'bitwise'}_{value.kind}", value, *operands)

    def numbers(self, numbers: Sequence[float], dtype: torch.dtype) -> Any:
        def make() -> Any:
            data = torch.tensor(numbers, dtype=dtype)
            return self.op("tosa.const", self.tensor_type(data.shape, dtype), values=self.dense(data))

        return self.once((tuple(numbers), dtype), make)

    def shape(self, sizes: Sequence[int]) -> Any:
        def make() -> Any:
            values = f"dense<{list(sizes) or ''}> : tensor<{len(sizes)}xindex>"
            return self.op("tosa.const_shape", ir.Type.parse(f"!tosa.shape<{len(sizes)}>"), values=values)

        return self.once(("shape", *sizes), make)

    @handles(P.CONST)
    def emit_const(self, value: Value, name: str) -> Any:
        assert value.data is not None
        if value.data.numel() < 1024 or value.dtype == torch.bool:
            return self.op("tosa.const", value, values=self.dense(value.data))
        # A resource refers to the tensor's memory, where a dense attribute would copy and hash it.
        words, label = as_words(value.data).numpy(), f"weight_{len(self.resources)}"
        resource = ir.DenseResourceElementsAttr.get_from_buffer(words, label, self.type_of(value), words.itemsize)
        result = self.op("tosa.const", value, values=resource)
        self.resources.append((result, words))
        return result

    @handles(P.MUL, P.SCALED_MUL)
    def emit_mul(self, value: Value, a: Value, b: Value, shift: int = 0) -> Any:
        return self.op("tosa.mul", value, a, b, self.numbers([shift], torch.int8))

    @handles(P.NEG)
    def emit_neg(self, value: Value, x: Value) -> Any:
        return self.op("tosa.negate", value, x, *[self.numbers([0], x.dtype)] * 2)

    @handles(P.SHR)
    def emit_shr(self, value: Value, a: Value, b: Value, round: bool = False) -> Any:
        return self.op("tosa.arithmetic_right_shift", value, a, b, round=round)

    @handles(P.CLAMP)
    def emit_clamp(self, value: Value, x: Value, low: float, high: float) -> Any:
        element = self.type_of(x).element_type
        bounds = [
            ir.FloatAttr.get(element, float(n)) if x.is_float else ir.IntegerAttr.get(element, n) for n in (low, high)
        ]
        return self.op("tosa.clamp", value, x, min_val=bounds[0], max_val=bounds[1])

    @handles(P.RESHAPE)
    def emit_reshape(self, value: Value, x: Any) -> Any:
        return self.op("tosa.reshape", value, x, self.shape(value.shape))

    @handles(P.TRANSPOSE, P.PERMUTE)
    def emit_transpose(self, value: Value, x: Value, order: Sequence[int]) -> Any:
        return self.op("tosa.transpose", value, x, perms=ir.DenseI32ArrayAttr.get(list(order)))

    @handles(P.BROADCAST, P.TILE)
    def emit_broadcast(self, value: Value, x: Value) -> Any:
        return self.op("tosa.tile", value, x, self.shape([n // m for n, m in zip(value.shape, x.shape, strict=True)]))

    @handles(P.SLICE)
    def emit_slice(self, value: Value, x: Value, starts: Sequence[int], steps: Sequence[int]) -> Any:
        return self.op("tosa.slice", value, x, self.shape(starts), self.shape(value.shape))

    @handles(P.CONCAT)
    def emit_concat(self, value: Value, *parts: Value, axis: int) -> Any:
        return self.op("tosa.concat", value, *parts, axis=f"{axis} : i32")

    @handles(P.PAD)
    def emit_pad(self, value: Value, x: Value, fill: Value, pads: Pads) -> Any:
        assert fill.data is not None
        return self.op("tosa.pad", value, x, self.shape(_flat(pads)), self.numbers([fill.data.item()], x.dtype))

    @handles(P.REVERSE)
    def emit_reverse(self, value: Value, x: Value, axis: int) -> Any:
        return self.op("tosa.reverse", value, x, axis=f"{axis} : i32")

    @handles(P.REDUCE)
    def emit_reduce(self, value: Value, x: Value, combine: str, axes: Sequence[int]) -> Any:
        names = {"max": "any", "min": "all"} if x.dtype == torch.bool else {"prod": "product"}
        return self.op(f"tosa.reduce_{names.get(combine, combine)}", value, x, axis=f"{axes[0]} : i32")

    @handles(P.ARGMAX)
    def emit_argmax(self, value: Value, x: Value, axis: int) -> Any:
        dropped = self.tensor_type(x.shape[:axis] + x.shape[axis + 1 :], torch.int32)
        return self.emit_reshape(value, self.op("tosa.argmax", dropped, x, axis=f"{axis} : i32"))

    @handles(P.MATMUL, P.OFFSET_MATMUL)
    def emit_matmul(self, value: Value, a: Value, b: Value, zero_points: Sequence[int] = (0, 0)) -> Any:
        return self.op("tosa.matmul", value, a, b, *(self.numbers([zero], a.dtype) for zero in zero_points))

    @handles(P.DENSE_CONV, P.DEPTHWISE_CONV)
    def emit_dense_conv(self, value: Value, x: Value, weight: Value, bias: Value, **geometry: Any) -> Any:
        depthwise = "depthwise_" if value.kind == P.DEPTHWISE_CONV else ""
        return self.op(
            f"tosa.{depthwise}conv{x.rank - 2}d",
            value,
            *(x, weight, bias, self.numbers([geometry["zero_point"]], x.dtype), self.numbers([0], weight.dtype)),
            pad=_flat(geometry["pads"]),
            stride=geometry["strides"],
            dilation=geometry["dilations"],
            acc_type="f32" if x.is_float else self.element_types[value.dtype],
        )

    @handles(P.POOL2D)
    def emit_pool2d(
        self, value: Value, x: Value, combine: str, kernel: Sequence[int], strides: Sequence[int], pads: Pads
    ) -> Any:
        geometry = {"kernel": kernel, "stride": strides, "pad": _flat(pads)}
        if combine == "max":
            return self.op("tosa.max_pool2d", value, x, **geometry)
        zero = self.numbers([0], x.dtype)
        return self.op("tosa.avg_pool2d", value, x, zero, zero, **geometry, acc_type="f32" if x.is_float else "i32")

    @handles(P.RESCALE)
    def emit_rescale(self, value: Value, x: Value, **how: Any) -> Any:
        return self.op(
            "tosa.rescale",
            value,
            *(x, self.numbers(how["multipliers"], torch.int32), self.numbers(how["shifts"], torch.int8)),
            *(self.numbers([how["input_zero_point"]], x.dtype), self.numbers([how["zero_point"]], value.dtype)),
            scale32=True,
            rounding_mode="#tosa.rounding_mode<SINGLE_ROUND>",
            per_channel=len(how["shifts"]) > 1,
            input_unsigned=False,
            output_unsigned=False,
        )


def _flat(pads: Pads) -> list[int]:
    return [amount for pair in pads for amount in pair]
