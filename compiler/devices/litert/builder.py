"""The primitives in the forms that LiteRT's kernels take. Its ops are close to TOSA's, so most rewrites are those."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.devices.litert.builtin import Builtin
from compiler.graph.ir import Size, numel
from compiler.graph.refusals import Refusal
from compiler.primitives.builder import Builder, highest, lowest, uniform
from compiler.primitives.primitive import ELEMENTWISE, P, handles
from compiler.primitives.sorting import ComparingBuilder
from compiler.primitives.value import Value
from compiler.targets.stablehlo.builder import polynomial_erf
from compiler.targets.tosa.builder import TosaBuilder

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_MAX_RANK, _MAX_BROADCAST_RANK = 5, 4
# The largest float32 that an int32 holds.
_LARGEST_INT32 = 2**31 - 128


class LitertBuilder(TosaBuilder):
    title = "LiteRT"
    has_tables = False

    def max_rank(self, value: Value) -> int:
        return _MAX_BROADCAST_RANK if value.kind in ELEMENTWISE else _MAX_RANK

    def builtin(self, op: Builtin, operands: Sequence[Value], shape: Sequence[Size], dtype: torch.dtype) -> Value:
        return self.node(P.COMPOSITE, operands, shape, dtype, composite=op)

    def on_each(self, op: Builtin, x: Value, dtype: torch.dtype = torch.float32) -> Value:
        """An elementwise builtin op."""
        if x.rank > _MAX_RANK:
            return self.reshape(self.on_each(op, self.reshape(x, (numel(x.shape),)), dtype), x.shape)
        return self.elementwise(P.COMPOSITE, [x], dtype, composite=op)

    def softmax(self, x: Value, axis: int) -> Value:
        rows = self.move_axis(x, axis, -1)
        flat = self.reshape(rows, (numel(rows.shape[:-1]), rows.shape[-1])) if x.rank > _MAX_RANK else rows
        weights = self.builtin(Builtin("SOFTMAX", (("beta", 1.0),)), [flat], flat.shape, x.dtype)
        return self.move_axis(self.reshape(weights, rows.shape), -1, axis)

    @handles(P.ROUND, P.SQRT, P.POW, P.TAKE, P.SLICE, P.CONCAT, P.REDUCE)
    def _native(self, value: Value, *operands: Value, **attributes: Any) -> None:
        """LiteRT has these as they are, where TOSA does not."""

    @handles(P.CLZ, P.TABLE)
    def _lacking(self, value: Value, *operands: Value) -> None:
        raise Refusal(f"LiteRT has no op for the {value.kind} that it needs")

    @handles(P.CAST)
    def _cast(self, value: Value, x: Value) -> Value | None:
        if value.dtype in FLOAT8:
            raise Refusal("LiteRT cannot round to 8-bit floats")
        if x.dtype in FLOAT8:
            table = self.literal(torch.arange(256, dtype=torch.uint8).view(x.dtype).float())
            places = self.builtin(Builtin("CAST"), [x], x.shape, torch.int32)
            return self.cast(self.builtin(Builtin("GATHER"), [table, places], x.shape, table.dtype), value.dtype)
        return None

    @handles(P.ROUND_TO)
    def _round_to(self, value: Value, x: Value) -> Value:
        if value.dtype == torch.int8:
            return self.on_each(Builtin("QUANTIZE"), x, torch.int8)
        limits = lowest(value.dtype), min(highest(value.dtype), _LARGEST_INT32)
        return self.cast(self.clamp(self.unary(P.ROUND, x), *limits), value.dtype)

    @handles(P.DIV, P.ROUNDED_DIV)
    def _div(self, value: Value, a: Value, b: Value) -> Value | None:
        return None if value.is_float else super()._div(value, a, b)

    @handles(P.RECIPROCAL)
    def _reciprocal(self, value: Value, x: Value) -> Value:
        return 1 / x

    @handles(P.RSQRT)
    def _rsqrt(self, value: Value, x: Value) -> Value:
        """XNNPACK's own gives NaN at zero."""
        return 1 / self.unary(P.SQRT, x)

    @handles(P.ERF)
    def _erf(self, value: Value, x: Value) -> Value:
        return polynomial_erf(self, x)

    @handles(P.NOT)
    def _not(self, value: Value, x: Value) -> Value | None:
        return None if x.dtype == torch.bool else x ^ -1

    @handles(P.OR)
    def _or(self, value: Value, a: Value, b: Value) -> Value | None:
        return None if a.dtype == torch.bool else a ^ b ^ (a & b)

    @handles(P.AND)
    def _and(self, value: Value, a: Value, b: Value) -> Value | None:
        mask = uniform(b)
        if a.dtype == torch.int32 and mask and 0 < mask < highest(a.dtype) and not mask & (mask + 1):
            return self.elementwise(P.COMPOSITE, [a, b + 1], a.dtype, composite=Builtin("FLOOR_MOD"))
        return None

    @handles(P.PUT)
    def _put(self, value: Value, x: Value, indices: Value, rows: Value, combine: str | None) -> Value:
        if combine or indices.shape != (1, 1):
            return ComparingBuilder._put(self, value, x, indices, rows, combine)
        start = self.pad(self.reshape(indices, (1,)), [(1, 1)])
        return self.builtin(Builtin("DYNAMIC_UPDATE_SLICE"), [x, rows, start], x.shape, x.dtype)

    @handles(P.POOL2D)
    def _pool2d(self, value: Value, x: Value, combine: str, pads: Any, **geometry: Any) -> Value | None:
        """LiteRT's pools take no padding of their own."""
        if not any(map(any, pads)):
            return None

        def pooled(image: Value) -> Value:
            padded = self.pad(image, [(0, 0), *pads, (0, 0)], lowest(x.dtype) if combine == "max" else 0)
            return self.pool(combine, padded, geometry["kernel"], geometry["strides"], [(0, 0)] * 2)

        return pooled(x) if combine == "max" else pooled(x) / pooled(self.full((1, *x.shape[1:3], 1), 1, x.dtype))

    def requantize(
        self, x: Value, scales: torch.Tensor, zero_point: int, dtype: torch.dtype, input_zero_point: int = 0
    ) -> Value:
        return Builder.requantize(self, x, scales, zero_point, dtype, input_zero_point)
