"""Primitives that StableHLO lacks, in terms of those that it has."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from compiler.graph.ir import is_static, numel
from compiler.primitives.builder import Builder, Pads, highest, is_power_of_two, lowest
from compiler.primitives.primitive import P, handles
from compiler.primitives.sorting import are_distinct
from compiler.primitives.value import Value

# Abramowitz and Stegun 7.1.26, highest power first: the error is below 1.5e-7.
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERF_P = 0.3275911
_SMALLEST_FOR_TAPS, _MOST_TAPS = 2**14, 49


class StablehloBuilder(Builder):
    title = "StableHLO"

    @handles(P.RECIPROCAL)
    def _reciprocal(self, value: Value, x: Value) -> Value:
        return 1 / x

    @handles(P.DIV)
    def _div(self, value: Value, a: Value, b: Value) -> None:
        if value.is_float and not is_power_of_two(b) and (b.fixed or b.shape != value.shape):
            self.quotients[value] = a, b

    @handles(P.ROUNDED_DIV)
    def _rounded_div(self, value: Value, a: Value, b: Value) -> Value:
        """XLA multiplies by the reciprocal of a constant or broadcast divisor, so hide that it is one."""
        return a / self.select(self.equal(a, a), b, a)

    @handles(P.ERF)
    def _erf(self, value: Value, x: Value) -> Value:
        return polynomial_erf(self, x)

    @handles(P.ROUND_TO)
    def _round_to(self, value: Value, x: Value) -> Value:
        return self.cast(self.clamp(self.unary(P.ROUND, x), lowest(value.dtype), highest(value.dtype)), value.dtype)

    @handles(P.CLAMP)
    def _clamp(self, value: Value, x: Value, low: float, high: float) -> Value:
        if high == highest(x.dtype):
            return self.maximum(x, low)
        if low == lowest(x.dtype):
            return self.minimum(x, high)
        return self.node(P.BOUND, [self.scalar(low, x.dtype), x, self.scalar(high, x.dtype)], x.shape, x.dtype)

    @handles(P.ARGMAX)
    def _argmax(self, value: Value, x: Value, axis: int) -> Value:
        return self.argmax_by_comparing(x, axis)

    @handles(P.ARGSORT)
    def _argsort(self, value: Value, x: Value, descending: bool) -> Value:
        places = self.broadcast(self.iota(x.shape[1], 1, 2), x.shape)
        order = self.node(P.SORT, [x, places], x.shape, torch.int32, descending=descending)
        return self.slice(order, 1, 0, value.shape[1])

    @handles(P.PUT)
    def _put(self, value: Value, x: Value, indices: Value, rows: Value, combine: str | None) -> Value:
        (tables, length, width), (lists, count) = x.shape, indices.shape
        if combine is None and not are_distinct(indices):
            # The order of a scatter's writes is not defined, so give those that collide the same row.
            last = self.take_each(self.reshape(self.last_writes(indices, length), (lists, length, 1)), indices)
            rows = self.take_each(rows, self.reshape(last, indices.shape))
        if combine is None and (x.source if x.kind == P.RESHAPE else x).kind == P.INPUT and is_static(x.shape):
            # A cache. XLA makes a scatter of one row a slice update, which it repeats for each reader on a copy.
            if tables * count == 1:
                indices, rows, count = self.concat([indices] * 2, 1), self.concat([rows] * 2, 1), 2
            indices, lists = self.broadcast(indices, (tables, count)), tables
        if lists != 1:
            indices = indices + self.iota(lists, 0, 2) * length
            x, rows = self.reshape(x, (1, tables * length, width)), self.reshape(rows, (1, tables * count, width))
        operands = [x, self.reshape(indices, (lists * count,)), rows]
        return self.reshape(self.node(P.SCATTER_ROWS, operands, x.shape, x.dtype, combine=combine), value.shape)

    @handles(P.POOL)
    def _pool(self, value: Value, x: Value, combine: str, **geometry: Any) -> Value | None:
        if combine != "mean":
            return None
        total = self.node(P.POOL, [x], value.shape, x.dtype, combine="sum", **geometry)
        counts = torch.ones(())
        kernels, strides, pads = geometry["kernel"], geometry["strides"], geometry["pads"]
        axes = zip(x.shape[1:-1], value.shape[1:-1], kernels, strides, pads, strict=True)
        for size, count, kernel, stride, (before, _) in axes:
            starts = torch.arange(count) * stride - before
            counts = counts[..., None] * ((starts + kernel).clamp(max=size) - starts.clamp(min=0))
        return total / self.const(counts.amax() if counts.amax() == counts.amin() else counts[..., None])

    @handles(P.CONV)
    def _conv(
        self, value: Value, x: Value, weight: Value, bias: Value, groups: int, zero_point: int, **geometry: Any
    ) -> Value:
        if zero_point:
            x = self.pad(x, [(0, 0), *geometry["pads"], (0, 0)], zero_point)
            geometry["pads"] = ((0, 0),) * (x.rank - 2)
            bias = bias - self.weight_sums(weight, range(1, weight.rank)) * zero_point
        kernel = self.move_axis(weight, 0, -1)
        if not x.is_float and groups == 1:
            return self._conv_as_matmul(x, kernel, value.shape, **geometry) + bias
        if not x.is_float and groups == x.shape[-1] == value.shape[-1] and _suits_taps(x, kernel):
            return self._depthwise_by_taps(x, kernel, value.shape, **geometry) + bias
        return self.node(P.CONVOLUTION, [x, kernel], value.shape, value.dtype, groups=groups, **geometry) + bias

    def _conv_as_matmul(
        self,
        x: Value,
        kernel: Value,
        shape: Sequence[Any],
        strides: Sequence[int],
        pads: Pads,
        dilations: Sequence[int],
    ) -> Value:
        """XLA's integer convolution is many times slower than its integer matmul for few channels or other than 2D."""
        patches = self.patches(self.pad(x, [(0, 0), *pads, (0, 0)]), kernel.shape[:-2], shape[1:-1], strides, dilations)
        return self.matmul(patches, self.reshape(kernel, (numel(kernel.shape[:-1]), kernel.shape[-1])))

    def _depthwise_by_taps(
        self,
        x: Value,
        kernel: Value,
        shape: Sequence[Any],
        strides: Sequence[int],
        pads: Pads,
        dilations: Sequence[int],
    ) -> Value:
        """A depthwise convolution as a sum of shifted copies, which XLA fuses into one loop.

        XLA has no fast grouped convolution.
        """
        padded, weights = (
            self.pad(x, [(0, 0), *pads, (0, 0)]),
            self.reshape(kernel, (numel(kernel.shape[:-1]), shape[-1])),
        )
        terms = []
        for tap, offsets in enumerate(itertools.product(*map(range, kernel.shape[:-2]))):
            starts = [offset * dilation for offset, dilation in zip(offsets, dilations, strict=True)]
            shifted = self.window(padded, (0, *starts, 0), shape, (1, *strides, 1))
            terms.append(self.cast(shifted, torch.int32) * self.cast(self.slice(weights, 0, tap, 1), torch.int32))
        return functools.reduce(operator.add, terms)


def polynomial_erf(b: Builder, x: Value) -> Value:
    t = 1 / (b.abs(x) * _ERF_P + 1)
    polynomial = t * _ERF_COEFFICIENTS[0]
    for coefficient in _ERF_COEFFICIENTS[1:]:
        polynomial = (polynomial + coefficient) * t
    square = x * x
    large = b.elementwise(P.SIGN, [x], x.dtype) * (1 - polynomial * b.unary(P.EXP, -square))
    # Near zero that error is large beside the result, and the series is not.
    return b.select(square < 1e-3, x * (1.1283791671 - square * 0.3761263890), large)


def _suits_taps(x: Value, kernel: Value) -> bool:
    return is_static(x.shape) and numel(x.shape) >= _SMALLEST_FOR_TAPS and numel(kernel.shape[:-1]) <= _MOST_TAPS
