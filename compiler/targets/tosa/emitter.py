"""Primitives as TOSA ops, one for one."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.graph.ir import numel
from compiler.primitives.builder import Pads
from compiler.primitives.dag import constant_data
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Function, Value
from compiler.runtime.mlir import ir
from compiler.targets.mlir import ELEMENT_TYPES, Emitter, as_words
from compiler.targets.tosa.ranks import MAX_RANK

_SAME_NAME = [P.ABS, P.CLZ, P.FLOOR, P.CEIL, P.EXP, P.LOG, P.RSQRT, P.RECIPROCAL, P.SIN, P.COS, P.TANH, P.SIGMOID]
_SAME_NAME += [P.ERF, P.ADD, P.SUB, P.SELECT, P.CAST, P.GATHER, P.SCATTER, P.TABLE]
_PLAIN = {kind: kind.value for kind in _SAME_NAME} | {P.DIV: "intdiv", P.DEFINED_POW: "pow", P.MAX: "maximum"}
_PLAIN |= {P.MIN: "minimum", P.EQ: "equal", P.GT: "greater", P.GE: "greater_equal", P.SHL: "logical_left_shift"}
_PLAIN |= {P.ROUND_TO: "cast", P.CAST_SIGNED: "cast"}
_MAX_TENSOR_BYTES = 2**31 - 1


class TosaEmitter(Emitter):
    element_types = ELEMENT_TYPES | {torch.uint8: "i8"}

    def __init__(self, function: Function, is_integer_only: bool = False) -> None:
        super().__init__(function)
        self.is_integer_only = is_integer_only
        # Each constant that is a resource, with its contents.
        self.resources: list[tuple[Any, Any]] = []

    def is_lazy(self, value: Value) -> bool:
        return self._is_repeated(value) or super().is_lazy(value)

    def get(self, value: Value) -> Any:
        result = super().get(value)
        if self._is_repeated(value):
            del self.emitted[value]
        return result

    def _is_repeated(self, value: Value) -> bool:
        """Each reader of a widening gets its own copy, since an NPU's compiler fuses only one that has one reader."""
        return self.is_integer_only and value.kind == P.RESCALE and value.dtype == torch.int32 != value.source.dtype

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

    def int48(self, numbers: list[int]) -> Any:
        tensor = self.tensor_type([len(numbers)], "i48")
        return self.once(
            ("i48", *numbers), lambda: self.op("tosa.const", tensor, values=f"dense<{numbers}> : {tensor}")
        )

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

    @handles(P.SHR, P.ROUNDED_SHR)
    def emit_shr(self, value: Value, a: Value, b: Value) -> Any:
        return self.op("tosa.arithmetic_right_shift", value, a, b, round=value.kind == P.ROUNDED_SHR)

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

    @handles(P.WHILE)
    def emit_while(self, value: Value, *operands: Value, body: Function) -> Any:
        return self.loop("tosa.while_loop", "tosa.yield", operands, body)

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

    @handles(P.SCALED_MATMUL)
    def emit_scaled_matmul(self, value: Value, a: Value, b: Value, **how: Any) -> Any:
        zero = self.numbers([0], a.dtype)
        return self.emit_rescale(
            value, self.op("tosa.matmul", self.tensor_type(value.shape, "i48"), a, b, zero, zero), **how
        )

    @handles(P.DENSE_CONV, P.DEPTHWISE_CONV)
    def emit_conv(self, value: Value, x: Value, weight: Value, bias: Value, **how: Any) -> Any:
        name = f"tosa.{'depthwise_' * (value.kind == P.DEPTHWISE_CONV)}conv{x.rank - 2}d"
        zeros = self.numbers([how["zero_point"]], x.dtype), self.numbers([0], weight.dtype)
        return self.op(name, value, x, weight, bias, *zeros, **_geometry(how), acc_type="f32" if x.is_float else "i32")

    @handles(P.SCALED_CONV)
    def emit_scaled_conv(self, value: Value, x: Value, weight: Value, bias: Value, **how: Any) -> Any:
        offsets = constant_data(bias)
        assert offsets is not None
        name = f"tosa.{'depthwise_' * how.get('depthwise', False)}conv{x.rank - 2}d"
        operands = (
            x,
            weight,
            self.int48(offsets.tolist()),
            self.numbers([0], x.dtype),
            self.numbers([0], weight.dtype),
        )
        sums = self.op(name, self.tensor_type(value.shape, "i48"), *operands, **_geometry(how), acc_type="i48")
        return self.emit_rescale(value, sums, **how)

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
    def emit_rescale(self, value: Value, x: Any, **how: Any) -> Any:
        is_int48 = value.kind != P.RESCALE
        return self.op(
            "tosa.rescale",
            value,
            x,
            self.numbers(how["multipliers"], torch.int16 if is_int48 else torch.int32),
            self.numbers(how["shifts"], torch.int8),
            self.int48([0]) if is_int48 else self.numbers([how["input_zero_point"]], x.dtype),
            self.numbers([how["zero_point"]], value.dtype),
            scale32=not is_int48,
            rounding_mode="#tosa.rounding_mode<SINGLE_ROUND>",
            per_channel=len(how["shifts"]) > 1,
            input_unsigned=False,
            output_unsigned=False,
        )


def _geometry(how: Any) -> dict[str, Sequence[int]]:
    return {"pad": _flat(how["pads"]), "stride": how["strides"], "dilation": how["dilations"]}


def _flat(pads: Pads) -> list[int]:
    return [amount for pair in pads for amount in pair]
