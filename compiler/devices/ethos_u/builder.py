"""The builder for every Ethos-U, which gives the forms that Vela compiles well.

Vela folds a `rescale` into the convolution or the elementwise op next to it, where it costs nothing. One that stands
alone costs several times as much as an elementwise op.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from compiler.devices.generic import GenericBuilder
from compiler.graph.ir import Size, numel
from compiler.primitives.dag import constant_data
from compiler.primitives.fixed_point import multiplier_and_shift
from compiler.primitives.layout import is_pending, replaced
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Value

_FUSED_WITH_RESCALE = {P.DENSE_CONV: P.SCALED_CONV, P.DEPTHWISE_CONV: P.SCALED_CONV, P.OFFSET_MATMUL: P.SCALED_MATMUL}
# The device works on this many channels at once, so a convolution of fewer wastes the rest.
_LANES = 8
# It stores channels in blocks of this many.
_BLOCK = 16
# Vela makes an op for each output pixel of a convolution with a longer stride.
_MAX_STRIDE = 3
# Up to this length, the largest of a row is cheaper to find in one op than by halving the row.
_SHORT_ROW = 8


class EthosBuilder(GenericBuilder):
    @cached_property
    def _largest(self) -> int:
        """The number of elements in the model's largest tensor."""
        return max((numel(ref.shape) for node in self.graph.nodes for ref in node.results), default=0)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """Flattening the pixels of an image need not bring its channels to the front first."""
        is_image = is_pending(x) and x.attributes["order"] == (0, x.rank - 1, *range(1, x.rank - 1))
        if is_image and x.rank > len(shape) == 3 and tuple(shape[:2]) == x.shape[:2]:
            return self.transpose(self.reshape(x.source, (shape[0], shape[2], shape[1])), (0, 2, 1))
        return super().reshape(x, shape)

    def widen(self, x: Value, zero: int = 0) -> Value:
        is_narrow = x.dtype in (torch.int8, torch.int16)
        return self.requantize(x, torch.ones(1), 0, torch.int32, zero) if is_narrow else super().widen(x, zero)

    def requantize(
        self, x: Value, scales: torch.Tensor, zero_point: int, dtype: torch.dtype, input_zero_point: int = 0
    ) -> Value:
        def inner(source: Value, scales: torch.Tensor = scales) -> Value:
            return self.requantize(source, scales, zero_point, dtype, input_zero_point)

        if x.dtype.itemsize <= dtype.itemsize and x.dtype != torch.int32:
            return super().requantize(x, scales, zero_point, dtype, input_zero_point)
        # Narrow right where the wide tensor is made: the two ops then fuse, and the move is of fewer bytes.
        if x.kind == P.RESHAPE and (scales.numel() == 1 or x.shape[-1:] == x.source.shape[-1:]):
            return self.reshape(inner(x.source), x.shape)
        if is_pending(x) and (scales.numel() == 1 or x.attributes["order"][-1] == x.rank - 1):
            return self.transpose(inner(x.source), x.attributes["order"])
        if x.kind == P.CONCAT and x.attributes["axis"] == x.rank - 1 and x.dtype.itemsize > 2:
            shares = scales.expand(x.shape[-1]).split([part.shape[-1] for part in x.operands])
            return self.concat(list(map(inner, x.operands, shares)), -1)
        consumer, self.origin = self.origin, x.origin if x.operands else self.origin
        if x.dtype == torch.int64:
            multipliers, shifts = zip(*(multiplier_and_shift(s, 16) for s in scales.flatten().tolist()), strict=True)
            how: Any = x.attributes | {"multipliers": multipliers, "shifts": shifts, "zero_point": zero_point}
            how |= {"depthwise": True} if x.kind == P.DEPTHWISE_CONV else {}
            result = self.node(_FUSED_WITH_RESCALE[x.kind], x.operands, x.shape, dtype, **how)
        else:
            result = super().requantize(*self._as_product(x, scales), zero_point, dtype, input_zero_point)
        self.origin = consumer
        return result

    def _as_product(self, x: Value, scales: torch.Tensor) -> tuple[Value, torch.Tensor]:
        """Moves a rescale's multiplier into a product of its own, since only a shift fuses with a product of int32."""
        if x.kind != P.SCALED_MUL or x.fixed or (scales.numel() == 1 and math.frexp(float(scales))[0] == 0.5):
            return x, scales
        exponent = math.frexp(float(scales.max()))[1]
        if exponent > 0 or scales.min() < scales.max() / 2**12:
            return x, scales
        factors = self.const((scales.double() * 2.0 ** (30 - exponent)).round().int())
        return self.scaled_product(x, factors, min(30 - exponent, 62)), torch.ones(1)

    def shift_right(self, x: Value, bits: Value) -> Value:
        return self.elementwise(P.ROUNDED_SHR, [x, bits], x.dtype)

    @handles(P.CONCAT)
    def _concat(self, value: Value, *parts: Value, axis: int) -> Value | None:
        """TOSA cannot join int16, and the sum of two padded tensors is cheaper than a detour through int32."""
        if value.dtype != torch.int16 or len(parts) != 2:
            return super()._concat(value, *parts, axis=axis)
        padded = []
        for part, ends in zip(parts, ((0, parts[1].shape[axis]), (parts[0].shape[axis], 0)), strict=True):
            if (data := constant_data(part)) is not None:
                padded.append(self.const(F.pad(data, (0, 0) * (part.rank - 1 - axis) + ends)))
            else:
                padded.append(self.pad(part, replaced([(0, 0)] * part.rank, axis, ends)))
        first, second = map(self.widen, padded)
        return self.requantize(first + second, torch.ones(1), 0, torch.int16)

    @handles(P.REDUCE)
    def _reduce(self, value: Value, x: Value, combine: str, axes: tuple[int, ...]) -> Value | None:
        is_extreme = combine in ("max", "min") and x.dtype in (torch.int8, torch.int16, torch.int32)
        if not (is_extreme and len(axes) == 1 and self.halves_for_extreme(x, *axes)):
            return super()._reduce(value, x, combine, axes)
        (axis,), length = axes, x.shape[axes[0]]
        half = (length + 1) // 2
        halves = (self.widen(self.slice(x, axis, start, half)) for start in (0, length - half))
        best = self.binary(P.MAX if combine == "max" else P.MIN, *halves)
        best = best if x.dtype == torch.int32 else self.requantize(best, torch.ones(1), 0, x.dtype)
        return self.reduce(combine, best, axes)

    def halves_for_extreme(self, x: Value, axis: int) -> bool:
        """The device finds an extreme along the channels one element at a time, so halving the rows is faster."""
        return axis == x.rank - 1 and x.shape[axis] > _SHORT_ROW

    @handles(P.CONV)
    def _conv(self, value: Value, x: Value, weight: Value, bias: Value, **geometry: Any) -> Value:
        x, geometry = self.without_padding(self._in_halves(x), geometry)
        if geometry["groups"] == 1 and (kernel := constant_data(weight)) is not None:
            for axis in range(x.rank - 2, 0, -1):
                stride, is_last = geometry["strides"][axis - 1], axis == x.rank - 2
                pays = is_last and x.shape[-1] < _LANES and kernel.shape[axis] > 1 and x.shape[axis] % stride == 0
                if stride > 1 and geometry["dilations"][axis - 1] == 1 and (pays or stride > _MAX_STRIDE):
                    x, kernel, geometry = self._stride_into_channels(x, kernel, geometry, axis, value.shape[axis])
                    weight = self.const(kernel.contiguous())
        return super()._conv(value, x, weight, bias, **geometry)

    @handles(P.POOL)
    def _pool(self, value: Value, x: Value, **geometry: Any) -> Value:
        return self._in_halves(super()._pool(value, x, **geometry))

    def _in_halves(self, x: Value) -> Value:
        """The peak of SRAM is often a convolution that a pool or a depthwise convolution shrinks again, as in a stem
        or an inverted bottleneck. Half of the channels at a time takes no more work."""
        window, half = _before_activation(x), x.shape[-1] // (2 * _BLOCK) * _BLOCK
        if window.kind not in (P.DEPTHWISE_CONV, P.POOL2D) or window.source.shape[-1] != x.shape[-1] or not half:
            return x
        wide = _before_activation(window.source)
        if wide.kind != P.DENSE_CONV or numel(wide.shape) < max(self._largest, 4 * numel(wide.source.shape)):
            return x
        return self.concat([self._channels(x, 0, half), self._channels(x, half, x.shape[-1] - half)], -1)

    def _channels(self, x: Value, start: int, count: int) -> Value:
        """Some channels of `x`, computed alone from the last dense convolution on."""
        (source, *constants), attributes = x.operands, x.attributes.copy()
        if x.kind in (P.DENSE_CONV, P.DEPTHWISE_CONV):
            weight, bias = constants[0], self.broadcast(constants[1], x.shape[-1:])
            constants = [
                self.slice(weight, 0 if x.kind == P.DENSE_CONV else 2, start, count),
                self.slice(bias, 0, start, count),
            ]
        elif len(attributes.get("shifts", ())) > 1:
            attributes["multipliers"] = attributes["multipliers"][start : start + count]
            attributes["shifts"] = attributes["shifts"][start : start + count]
        source = source if x.kind == P.DENSE_CONV else self._channels(source, start, count)
        consumer, self.origin = self.origin, x.origin
        part, self.origin = (
            self.node(x.kind, [source, *constants], (*x.shape[:-1], count), x.dtype, **attributes),
            consumer,
        )
        return part

    def _stride_into_channels(
        self, x: Value, kernel: torch.Tensor, geometry: Any, axis: int, count: int
    ) -> tuple[Value, torch.Tensor, Any]:
        """The same convolution with a stride of 1 along the axis, over pixels that each hold a whole step."""
        stride, (before, _) = geometry["strides"][axis - 1], geometry["pads"][axis - 1]
        x = self.pad(x, replaced([(0, 0)] * x.rank, axis, (0, -x.shape[axis] % stride)), geometry["zero_point"])
        lead, size = -before % stride, x.shape[axis] // stride
        ends = (lead, -(lead + kernel.shape[axis]) % stride)
        kernel = F.pad(kernel, (0, 0) * (x.rank - 1 - axis) + ends).unflatten(axis, (-1, stride))
        kernel = kernel.movedim(axis + 1, -2).flatten(-2)
        between, before = x.shape[axis + 1 : -1], (before + lead) // stride
        steps = self.reshape(x, (numel(x.shape[:axis]) * size, stride, numel(between), x.shape[-1]))
        x = self.reshape(self.transpose(steps, (0, 2, 1, 3)), (*x.shape[:axis], size, *between, kernel.shape[-1]))
        after = count + kernel.shape[axis] - 1 - before - size
        x = self.slice(x, axis, 0, size + min(after, 0))
        pads = replaced(geometry["pads"], axis - 1, (before, max(after, 0)))
        return x, kernel, geometry | {"strides": replaced(geometry["strides"], axis - 1, 1), "pads": pads}


def _before_activation(x: Value) -> Value:
    while x.kind in (P.RESCALE, P.CLAMP, P.TABLE):
        x = x.source
    return x
