"""`!quant.uniform` types, in the form that StableHLO's passes fuse: dequantize, the float op, quantize.

Values keep their storage type while the program is built. The emitter gives them a quantized type where they meet a
`quantize` or a `dequantize`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.graph.ir import Node, is_static, map_refs, numel
from compiler.graph.op_sets import DEQUANTIZE, PER_CHANNEL, PER_GROUP, QUANTIZE
from compiler.graph.refusals import Refusal
from compiler.lowering.quantized import UNSIGNED_OFFSET, is_fractional, signed, unsigned
from compiler.lowering.walker import Walker
from compiler.primitives.dag import constant_data
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Function, Value, in_order
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.emitter import StablehloEmitter

_VIEWS = (P.TRANSPOSE, P.RESHAPE)
_REMEDY = "so it has no quantized type. Turn `stablehlo.quantized_types` off, or use int8-weight or int8-static"


@dataclass(frozen=True)
class QuantizedType:
    storage: torch.dtype
    low: int
    high: int
    scales: tuple[float, ...]
    zeros: tuple[int, ...]
    axis: int | None

    def suits(self, x: Value) -> bool:
        """The passes that remove quantized types for XLA fail on scales along any axis but the last."""
        return self.axis in (None, x.rank - 1)

    def __str__(self) -> str:
        all_qparams = ",".join(f"{scale:.17e}:{zero}" for scale, zero in zip(self.scales, self.zeros, strict=True))
        storage = f"i{self.storage.itemsize * 8}<{min(self.low, *self.zeros)}:{max(self.high, *self.zeros)}>"
        return f"!quant.uniform<{storage}:f32" + (
            f",{all_qparams}>" if self.axis is None else f":{self.axis},{{{all_qparams}}}>"
        )


def _through(view: Value, kind: QuantizedType, backwards: bool = False) -> QuantizedType | None:
    """The type on the other side of a transpose or a reshape, if the axis of its scales survives."""
    if kind.axis is None:
        return kind
    if view.kind == P.TRANSPOSE:
        order = view.attributes["order"]
        return replace(kind, axis=order[kind.axis] if backwards else order.index(kind.axis))
    old, new = (view.shape, view.source.shape) if backwards else (view.source.shape, view.shape)
    place = numel(old[: kind.axis]), old[kind.axis]
    return next((replace(kind, axis=axis) for axis, size in enumerate(new) if (numel(new[:axis]), size) == place), None)


class TypedBuilder(StablehloBuilder):
    title = "StableHLO with quantized types"

    def quantize(self, x: Value, kind: QuantizedType) -> Value:
        if not kind.suits(x):
            return self._with_axis_last(self.quantize, x, kind)
        if x.kind in _VIEWS and kind.axis is None:
            return self._viewed(self.quantize(x.source, kind), x)
        if x.kind == P.DEQUANTIZE and x.attributes["type"] == kind:
            return x.source
        return self.node(P.QUANTIZE, [x], x.shape, kind.storage, type=kind)

    def dequantize(self, x: Value, kind: QuantizedType) -> Value:
        if not kind.suits(x):
            return self._with_axis_last(self.dequantize, x, kind)
        if x.kind in _VIEWS and kind.axis is None and not x.fixed:
            return self._viewed(self.dequantize(x.source, kind), x)
        return self.node(P.DEQUANTIZE, [x], x.shape, torch.float32, type=kind)

    def _with_axis_last(self, convert: Callable[..., Value], x: Value, kind: QuantizedType) -> Value:
        assert kind.axis is not None
        return self.move_axis(convert(self.move_axis(x, kind.axis, -1), replace(kind, axis=x.rank - 1)), -1, kind.axis)

    def legalize(self, value: Value) -> Value | None:
        if value.kind in (P.MATMUL, P.CONVOLUTION, P.POOL):
            operands = tuple(map(self._dequantized_last, value.operands))
            if operands != value.operands:
                return self.node(value.kind, operands, value.shape, value.dtype, **value.attributes)
        return super().legalize(value)

    def _dequantized_last(self, x: Value) -> Value:
        """A view between a dequantize and its float op would keep the two from fusing, so view the integers."""
        if x.kind not in _VIEWS:
            return x
        source = self._dequantized_last(x.source)
        kind = _through(x, source.attributes["type"]) if source.kind == P.DEQUANTIZE else None
        if kind is None or not kind.suits(x):
            return x
        return self.node(P.DEQUANTIZE, [self._viewed(source.source, x)], x.shape, x.dtype, type=kind)

    def _viewed(self, x: Value, view: Value) -> Value:
        return self.reshape(x, view.shape) if view.kind == P.RESHAPE else self.transpose(x, view.attributes["order"])


class TypedWalker(Walker):
    """Keeps quantize and dequantize ops as they are."""

    b: TypedBuilder

    def apply(self, node: Node) -> Any:
        family = node.op.overloadpacket
        if family not in QUANTIZE | DEQUANTIZE:
            return super().apply(node)
        if family in PER_GROUP:
            raise Refusal(f"it has a scale for each group of weights, {_REMEDY}")
        b = self.b
        x, scale, zero, *rest = map_refs(self.value, node.args)
        axis = x.axis(rest.pop(0)) if family in PER_CHANNEL else None
        low, high, dtype = rest[:3]
        scales, zeros = _numbers(scale), _numbers(0 if zero is None else zero)
        if is_fractional(zero):
            raise Refusal(f"its zero points are not integers, {_REMEDY}")
        if dtype == torch.int32:  # a bias, which the float op takes as a float
            return super().apply(node)
        offset = UNSIGNED_OFFSET if dtype == torch.uint8 else 0
        zeros = tuple(int(zero) - offset for zero in zeros) * (len(scales) // len(zeros))
        storage = torch.int8 if offset else dtype
        kind = QuantizedType(storage, low - offset, high - offset, scales, zeros, axis if len(scales) > 1 else None)
        if family in DEQUANTIZE:
            return b.dequantize(signed(b, x) if offset else x, kind)
        result = b.quantize(b.cast(x, torch.float32), kind)
        return unsigned(b, result) if offset else result


def _numbers(part: Any) -> tuple[Any, ...]:
    data = constant_data(part) if isinstance(part, Value) else torch.tensor(part)
    if data is None:
        raise Refusal(f"its scale is found at run time, {_REMEDY}")
    return tuple(data.flatten().tolist())


class TypedEmitter(StablehloEmitter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.arguments: dict[Value, QuantizedType] = {}
        weights = set(function.weights.values())
        for value in in_order(function.outputs.values()):
            x, kind = value, value.attributes["type"] if value.kind == P.DEQUANTIZE else None
            while kind and (x := x.source).kind in _VIEWS:
                kind = _through(x, kind, backwards=True)
            if kind and x in weights:
                self.arguments.setdefault(x, kind)

    def type_of(self, value: Value) -> Any:
        return self.tensor_type(value.shape, str(self.arguments[value]) if value in self.arguments else value.dtype)

    def is_lazy(self, value: Value) -> bool:
        is_stored = value.kind in (P.QUANTIZE, *_VIEWS) and value.dtype in (torch.int8, torch.int16)
        return is_stored or super().is_lazy(value)

    def get(self, value: Value) -> Any:
        if value not in self.arguments:
            return super().get(value)
        return self.once(("bare", value), lambda: self._bare(value, self.emitted[value]))

    def _bare(self, value: Value, typed: Any) -> Any:
        return self.hlo("bitcast_convert", self.tensor_type(value.shape, value.dtype), typed)

    @handles(P.QUANTIZE)
    def emit_quantize(self, value: Value, x: Value, type: QuantizedType) -> Any:
        return self._bare(value, self.typed(value, type))

    @handles(P.DEQUANTIZE)
    def emit_dequantize(self, value: Value, x: Value, type: QuantizedType) -> Any:
        return self.hlo("uniform_dequantize", value, self.typed(x, type))

    def typed(self, x: Value, kind: QuantizedType) -> Any:
        return self.once((x, kind), lambda: self._typed(x, kind, self.tensor_type(x.shape, str(kind))))

    def _typed(self, x: Value, kind: QuantizedType, result: Any) -> Any:
        if self.arguments.get(x) == kind:
            return self.emitted[x]
        if x.kind == P.QUANTIZE and x.attributes["type"] == kind:
            return self.hlo("uniform_quantize", result, x.source)
        if x.data is not None and x not in self.function.weights.values():
            return self.hlo("constant", result, value=self.dense(x.data))
        if x.kind in _VIEWS and (inner := _through(x, kind, backwards=True)):
            if x.kind == P.TRANSPOSE:
                return self.hlo("transpose", result, self.typed(x.source, inner), permutation=x.attributes["order"])
            if is_static((*x.shape, *x.source.shape)):
                return self.hlo("reshape", result, self.typed(x.source, inner))
        return self.hlo("bitcast_convert", result, x)
