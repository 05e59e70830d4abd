"""Primitives that TOSA 1.0 lacks, or has only for some types, in terms of those that it has."""

import math
from typing import Any

import torch

from compiler.graph.ir import is_static, numel
from compiler.graph.refusals import Refusal
from compiler.primitives.builder import is_power_of_two
from compiler.primitives.fixed_point import multiplier_and_shift
from compiler.primitives.layout import is_pending, replaced
from compiler.primitives.primitive import Attributes, P, handles
from compiler.primitives.sorting import ComparingBuilder, are_distinct
from compiler.primitives.value import Value
from compiler.targets.tosa import windows
from compiler.targets.tosa.ranks import MAX_RANK, at_lower_rank

_MAX_CONCAT = 64
_HALVES = (torch.float16, torch.bfloat16)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class TosaBuilder(ComparingBuilder):
    title = "TOSA"
    has_tables = True
    wraps_integers = False

    def legalize(self, value: Value) -> Value | None:
        if not is_static(value.shape) or value.kind == P.SIZE:
            raise Refusal("TOSA has no symbolic sizes")
        limit = self.max_rank(value)
        too_high = value.kind not in (P.RESHAPE, P.INPUT) and max(x.rank for x in (value, *value.operands)) > limit
        if too_high and (lower := at_lower_rank(self, value, limit)) is not None:
            return lower
        return super().legalize(value)

    def max_rank(self, value: Value) -> int:
        return MAX_RANK

    def requantize(
        self, x: Value, scales: torch.Tensor, zero_point: int, dtype: torch.dtype, input_zero_point: int = 0
    ) -> Value:
        if is_pending(x) and scales.numel() == 1:
            inner = self.requantize(x.source, scales, zero_point, dtype, input_zero_point)
            return self.transpose(inner, x.attributes["order"])
        multipliers, shifts = zip(*map(multiplier_and_shift, scales.flatten().tolist()), strict=True)
        how = Attributes(
            multipliers=multipliers, shifts=shifts, input_zero_point=input_zero_point, zero_point=zero_point
        )
        rows = x if 0 < x.rank <= MAX_RANK else self.reshape(x, (numel(x.shape[:-1]), numel(x.shape[-1:])))
        result = self.node(P.RESCALE, [rows], rows.shape, dtype, **how)
        return self.reshape(result, x.shape)

    @handles(P.CAST)
    def _cast(self, value: Value, x: Value) -> Value | None:
        dtype = value.dtype
        if x.dtype == torch.uint8:  # TOSA's integers are signless, and its casts read them as signed
            return self.cast(self.node(P.CAST_SIGNED, [x], x.shape, torch.int32) & 255, dtype)
        if x.dtype == torch.bool and dtype.is_floating_point and dtype not in _FLOAT8:
            return self.select(x, 1, 0, dtype)
        is_narrow = x.dtype in _HALVES or x.dtype in _FLOAT8 or dtype in _FLOAT8
        if is_narrow and torch.float32 not in (x.dtype, dtype):
            return self.elementwise(P.CAST, [self.cast(x, torch.float32)], dtype)
        if x.is_float and not dtype.is_floating_point:
            return self.cast(self.round_to(self._truncate(x), torch.int32), dtype)
        if x.dtype == torch.int8 and dtype == torch.uint8:
            return self.node(P.CAST, [self.cast(x, torch.int32)], x.shape, dtype)
        return None

    def _truncate(self, x: Value) -> Value:
        if x.kind in (P.FLOOR, P.CEIL):
            return x
        return self.select(x < 0, self.unary(P.CEIL, x), self.unary(P.FLOOR, x))

    @handles(P.ROUND_TO)
    def _round_to(self, value: Value, x: Value) -> Value | None:
        """A NaN would become the least int32, and adding a zero point to that makes the program unpredictable."""
        if value.dtype != torch.int32 or (x.kind == P.SELECT and x.source.operands == (x.operands[1],) * 2):
            return None
        is_number = self.node(P.EQ, [x, x], x.shape, torch.bool)
        zero = self.with_rank(self.scalar(0, x.dtype), x.rank)
        numbers = self.node(P.SELECT, [is_number, x, zero], x.shape, x.dtype)
        return self.node(P.ROUND_TO, [numbers], x.shape, value.dtype)

    @handles(P.ROUND)
    def _round(self, value: Value, x: Value) -> Value:
        has_fraction = self.abs(x) < 2**23
        rounded = self.round_to(self.select(has_fraction, x, 0), torch.int32)
        return self.select(has_fraction, self.cast(rounded, x.dtype), x)

    @handles(P.DIV)
    def _div(self, value: Value, a: Value, b: Value) -> Value | None:
        if value.is_float:
            product = a * self.unary(P.RECIPROCAL, b)
            if not is_power_of_two(b):
                self.quotients[product] = a, b
            return product
        # Dividing by zero kills the reference model; PyTorch raises there, so any value will do.
        if b.data is None and not (b.kind == P.SELECT and b.source.kind == P.EQ):
            return a / self.select(self.equal(b, 0), 1, b)
        return None

    def _halves_of(self, x: Value) -> tuple[Value, Value]:
        """Two floats of 12 bits each that sum to `x`, so that products of such halves are exact (Veltkamp)."""
        scale = self.select(self.abs(x) > 2**100, 2**-16, 1, x.dtype)
        spread = x * scale * 4097
        high = (spread - (spread - x * scale)) / scale
        return high, x - high

    @handles(P.ROUNDED_DIV)
    def _rounded_div(self, value: Value, a: Value, b: Value) -> Value:
        """TOSA multiplies by a reciprocal, which makes 41 / 41 less than 1. Add what the exact residual says."""
        rough = a / b
        (p, q), (r, s), product = self._halves_of(rough), self._halves_of(b), rough * b
        correction = (a - product - (p * r - product + p * s + q * r + q * s)) / b
        return self.select(self.abs(correction) < math.inf, rough + correction, rough)

    @handles(P.REM)
    def _rem(self, value: Value, a: Value, b: Value) -> Value:
        if not value.is_float:
            return a - a / b * b
        size, step = self.abs(a), self.abs(b)
        if is_power_of_two(step):
            rest = size - self.unary(P.FLOOR, size / step) * step
        else:  # take off ten bits of the quotient at a time, so that nothing is ever rounded
            rest, (high, low) = size, self._halves_of(step)
            for bits in range(120, -1, -10):
                multiple = self.unary(P.FLOOR, rest / step * 2.0**-bits + 0.5) * 2.0**bits
                rest = rest - multiple * high - multiple * low
            rest = self.select(rest < 0, rest + step, rest)
        return self.select(size < step, a, self.select(a < 0, -rest, rest))

    @handles(P.SQRT)
    def _sqrt(self, value: Value, x: Value) -> Value:
        return self.unary(P.RECIPROCAL, self.unary(P.RSQRT, x))

    @handles(P.LOG1P)
    def _log1p(self, value: Value, x: Value) -> Value:
        series = x * (1 - x * (0.5 - x * (1 / 3 - x * (0.25 - x * 0.2))))
        return self.select(self.abs(x) < 0.05, series, self.unary(P.LOG, x + 1))

    @handles(P.EXPM1)
    def _expm1(self, value: Value, x: Value) -> Value:
        series = x * (1 + x * (0.5 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
        return self.select(self.abs(x) < 0.1, series, self.unary(P.EXP, x) - 1)

    @handles(P.POW)
    def _pow(self, value: Value, x: Value, y: Value) -> Value:
        """`tosa.pow` is undefined for negative, non-finite and 0^0 operands, so they never reach it."""
        size = self.abs(x)
        defined = (size > 0) & (size < math.inf) & (self.abs(y) < math.inf)
        operands = [self.select(defined, size, 1), self.select(defined, y, 1)]
        limit = self.unary(P.EXP, y * self.unary(P.LOG, size))
        result = self.select(defined, self.elementwise(P.DEFINED_POW, operands, x.dtype), limit)
        whole = self.equal(self.unary(P.FLOOR, y), y)
        odd = whole & ~self.equal(self.unary(P.FLOOR, y * 0.5) * 2, y)
        negative = self.select(odd, -result, self.select(whole | self.equal(size, math.inf), result, math.nan))
        is_one = self.equal(y, 0) | self.equal(x, 1) | (self.equal(x, -1) & self.equal(self.abs(y), math.inf))
        return self.select(is_one, 1, self.select((x < 0) | (odd & self.is_negative(x)), negative, result))

    @handles(P.ATAN2)
    def _atan2(self, value: Value, y: Value, x: Value) -> Value:
        low, high = self.minimum(self.abs(x), self.abs(y)), self.maximum(self.abs(x), self.abs(y))
        ratio = self.select(self.equal(low, high), self.select(high > 0, 1, 0, x.dtype), low / high)
        for _ in range(2):  # halve the angle until its series converges quickly
            ratio = ratio / (1 + self.unary(P.SQRT, 1 + ratio * ratio))
        square = ratio * ratio
        angle = 4 * ratio * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square * (1 / 9)))))
        angle = self.select(self.abs(y) > self.abs(x), math.pi / 2 - angle, angle)
        angle = self.select(self.is_negative(x), math.pi - angle, angle)
        return self.select(self.is_negative(y), -angle, angle)

    @handles(P.CLAMP)
    def _clamp(self, value: Value, x: Value, low: float, high: float) -> Value | None:
        if x.dtype != torch.int32:
            return None
        limits = torch.iinfo(torch.int32)
        x = self.maximum(x, low) if low > limits.min else x
        return self.minimum(x, high) if high < limits.max else x

    @handles(P.ARGMAX)
    def _argmax(self, value: Value, x: Value, axis: int) -> Value | None:
        return (
            None if x.is_float or x.dtype == torch.int8 else self.argmax_by_comparing(self.cast(x, torch.int32), axis)
        )

    @handles(P.REDUCE)
    def _reduce(self, value: Value, x: Value, combine: str, axes: tuple[int, ...]) -> Value | None:
        if combine == "prod" and not x.is_float:
            for axis in axes:
                while (length := x.shape[axis]) > 1:
                    x = self.pad(x, replaced([(0, 0)] * x.rank, axis, (0, length % 2)), 1)
                    half = x.shape[axis] // 2
                    x = self.slice(x, axis, 0, half) * self.slice(x, axis, half, half)
            return x
        return self.reduce(combine, self.reduce(combine, x, axes[1:]), axes[:1]) if len(axes) > 1 else None

    @handles(P.SLICE)
    def _slice(self, value: Value, x: Value, starts: tuple[int, ...], steps: tuple[int, ...]) -> Value | None:
        """A step becomes a new axis, of which only the first index is kept."""
        axis = next((axis for axis, step in enumerate(steps) if step > 1), None)
        if axis is None:
            return None
        count, step = value.shape[axis], steps[axis]
        # Back up, or failing that pad, so that the last step is whole.
        lead = min(max(starts[axis] + count * step - x.shape[axis], 0), starts[axis])
        first = starts[axis] - lead
        x = self.pad(x, replaced([(0, 0)] * x.rank, axis, (0, max(first + count * step - x.shape[axis], 0))))
        x = self.reshape(self.slice(x, axis, first, count * step), replaced(x.shape, axis, count, step))
        x = self.reshape(
            self.slice(x, axis + 1, lead, 1), replaced(x.shape[: axis + 1] + x.shape[axis + 2 :], axis, count)
        )
        return self.window(x, replaced(starts, axis, 0), value.shape, replaced(steps, axis, 1))

    @handles(P.CONCAT)
    def _concat(self, value: Value, *parts: Value, axis: int) -> Value | None:
        if value.dtype == torch.int16:  # the base profile concatenates every integer type but this
            return self.cast(self.concat([self.cast(part, torch.int32) for part in parts], axis), torch.int16)
        if len(parts) <= _MAX_CONCAT:
            return None
        return self.concat(
            [self.concat(parts[i : i + _MAX_CONCAT], axis) for i in range(0, len(parts), _MAX_CONCAT)], axis
        )

    @handles(P.TAKE)
    def _take(self, value: Value, x: Value, indices: Value, axis: int) -> Value:
        if x.dtype == torch.bool:
            return self.cast(self.take(self.cast(x, torch.int8), indices, axis), torch.bool)
        outer, inner, count = numel(x.shape[:axis]), numel(x.shape[axis + 1 :]), numel(indices.shape)
        table = self.reshape(x, (outer, x.shape[axis], inner))
        rows = self.broadcast(self.reshape(indices, (1, count)), (outer, count))
        return self.reshape(self.node(P.GATHER, [table, rows], (outer, count, inner), x.dtype), value.shape)

    @handles(P.PUT)
    def _put(self, value: Value, x: Value, indices: Value, rows: Value, combine: str | None) -> Value:
        if combine or x.dtype == torch.bool or not are_distinct(indices):  # `tosa.scatter` forbids repeats
            return super()._put(value, x, indices, rows, combine)
        return self.node(P.SCATTER, [x, self.broadcast(indices, rows.shape[:2]), rows], x.shape, x.dtype)

    @handles(P.MATMUL)
    def _matmul(self, value: Value, a: Value, b: Value) -> Value | None:
        if a.dtype == torch.int32:
            products = self.reshape(a, (*a.shape, 1)) * self.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
            return self.reshape(self.reduce("sum", products, [-2]), value.shape)
        if a.rank == b.rank == 3:
            return None
        batch = numel(b.shape[:-2])
        a = self.reshape(a, (batch, numel(a.shape[:-1]) // batch, a.shape[-1]))
        b = self.reshape(b, (batch, *b.shape[-2:]))
        return self.reshape(self.node(P.MATMUL, [a, b], (*a.shape[:2], b.shape[2]), value.dtype), value.shape)

    @handles(P.CONV)
    def _conv(self, value: Value, x: Value, weight: Value, bias: Value, **geometry: Any) -> Value:
        return self.reshape(windows.conv(self, x, weight, bias, **geometry), value.shape)

    @handles(P.POOL)
    def _pool(self, value: Value, x: Value, **geometry: Any) -> Value:
        return windows.pool(self, x, value.shape, **geometry)
