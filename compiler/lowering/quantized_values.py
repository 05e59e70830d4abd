"""Keeping quantized tensors in integers.

Dequantizing gives an ordinary float value, with a note of the integers behind it. A rule that can work on those does,
and notes its own result in turn. Float values that nothing then uses are never emitted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.graph.ir import numel
from compiler.primitives.builder import Builder, Pads, uniform
from compiler.primitives.dag import constant_data
from compiler.primitives.value import Integers, Value

# Sums of int8 products over a longer axis could overflow int32.
_MAX_DEPTH = 2**15
_MAX_BIAS = 2**30
# `rescale` is undefined for results beyond 2**30, and sums of products come nowhere near the limit of int32.
_MAX_RATIO = {torch.int8: 2**20, torch.int32: 16}


def integers_of(b: Builder, x: Value) -> Integers | None:
    return b.integers.get(x)


def note(b: Builder, x: Value, integers: Integers) -> Value:
    b.integers[x] = integers
    return x


def dequantized(b: Builder, integers: Integers) -> Value:
    values = b.cast(integers.values, torch.float32) - b.cast(integers.zero, torch.float32)
    return note(b, values * integers.scale, integers)


def moved(b: Builder, x: Value, transpose: Callable[[Value], Value]) -> Value:
    """Reorder the axes of `x`, and of the integers and scales behind it."""
    if (integers := integers_of(b, x)) is None:
        return transpose(x)
    parts = (transpose(b.with_rank(part, x.rank)) for part in (integers.values, integers.scale, integers.zero))
    return note(b, transpose(x), Integers(*parts))


def per_tensor_int8(b: Builder, x: Any) -> tuple[Value, float, int] | None:
    """The int8 behind `x`, with its scale and zero point, if those are known numbers."""
    integers = integers_of(b, x) if isinstance(x, Value) else None
    if integers is None or integers.values.dtype != torch.int8:
        return None
    scale, zero = uniform(integers.scale), uniform(integers.zero)
    return None if scale is None or zero is None else (integers.values, scale, zero)


def with_numbers(b: Builder, values: Value, scale: float, zero: int = 0) -> Value:
    return dequantized(b, Integers(values, b.scalar(scale, torch.float32), b.scalar(zero, torch.int32)))


def defer(b: Builder, x: Value, quantize: Callable[[float, int], Value | None]) -> Value:
    """Note how to compute `x` in int8 once its scale and zero point are known, as they are where it is quantized."""
    b.deferred[x] = quantize
    return x


def requantized(b: Builder, x: Value, scale: float | None, zero: int | None) -> Value | None:
    """`x` as int8, straight from the integers behind it, where all scales are known."""
    if scale is None or zero is None:
        return None
    if (known := per_tensor_int8(b, x)) is not None and known[1:] == (scale, zero):
        return known[0]
    if x in b.deferred:
        return b.deferred[x](scale, zero)
    source = integers_of(b, x)
    if source is None or source.values.dtype not in (torch.int8, torch.int32):
        return None
    old, old_zero = constant_data(source.scale), uniform(source.zero)
    if old is None or old_zero is None or (old_zero and source.values.dtype != torch.int8):
        return None
    ratios = (old.double() / scale).reshape((1,) * (x.rank - old.dim()) + old.shape)
    axes = [axis for axis, size in enumerate(ratios.shape) if size > 1]
    if len(axes) > 1 or not 0 < float(ratios.min()) <= float(ratios.max()) <= _MAX_RATIO[source.values.dtype]:
        return None
    axis = axes[0] if axes else -1
    result = b.requantize(b.move_axis(source.values, axis, -1), ratios.flatten(), zero, torch.int8, old_zero)
    return b.move_axis(result, -1, axis)


def _int8_along(b: Builder, x: Value, shared_axes: Sequence[int]) -> Integers | None:
    """The int8 behind `x`, if one scale and zero point serve all of the axes that a product sums over."""
    integers = integers_of(b, x)
    if integers is None or integers.values.dtype != torch.int8:
        return None
    scale, zero = (b.with_rank(part, x.rank) for part in (integers.scale, integers.zero))
    shared = all(part.shape[axis] == 1 for part in (scale, zero) for axis in shared_axes)
    return Integers(integers.values, scale, zero) if shared else None


def _scaled(b: Builder, total: Value, x_scale: Value, y_scale: Value) -> Value:
    if x_scale.fixed and y_scale.fixed:
        return dequantized(b, Integers(total, x_scale * y_scale, b.scalar(0, torch.int32)))
    return b.cast(total, torch.float32) * x_scale * y_scale


def integer_product(b: Builder, x: Value, y: Value) -> Value | None:
    left, right, depth = _int8_along(b, x, [-1]), _int8_along(b, y, [-2]), x.shape[-1]
    if left is None or right is None or (isinstance(depth, int) and depth > _MAX_DEPTH):
        return None
    total = b.matmul(left.values, right.values)
    if uniform(left.zero) != 0:
        total = total - left.zero * b.reshape(b.weight_sums(right.values, [-2]), (*y.shape[:-2], 1, y.shape[-1]))
    if uniform(right.zero) != 0:
        total = total - right.zero * (b.reduce("sum", b.cast(left.values, torch.int32), [-1]) - left.zero * depth)
    return _scaled(b, total, left.scale, right.scale)


def integer_convolution(
    b: Builder, x: Value, weight: Value, strides: Sequence[int], pads: Pads, dilations: Sequence[int], groups: int
) -> Value | None:
    """The convolution in int8, or None unless both operands are quantized to suit. Both are channels-last."""
    image, kernel = _int8_along(b, x, range(1, x.rank)), _int8_along(b, weight, range(1, x.rank))
    if image is None or kernel is None or uniform(image.zero) is None or numel(weight.shape[1:]) > _MAX_DEPTH:
        return None

    def convolve(values: Value) -> Value:
        return b.conv(image.values, values, None, strides, pads, dilations, groups, uniform(image.zero))

    total = convolve(kernel.values)
    if uniform(kernel.zero) != 0:
        ones = b.full((weight.shape[0] if groups > 1 else 1, *weight.shape[1:]), 1, torch.int8)
        total = total - convolve(ones) * b.along(kernel.zero, -1, x.rank)
    return _scaled(b, total, image.scale, b.along(kernel.scale, -1, x.rank))


def with_bias(b: Builder, product: Value, bias: Value | None) -> Value:
    """The sum in float, noted in integers too in case that it is quantized next."""
    if bias is None:
        return product
    integers, data = integers_of(b, product), constant_data(bias)
    scale = None if integers is None else constant_data(integers.scale)
    if integers is None or data is None or scale is None or integers.values.dtype != torch.int32:
        return product + bias
    steps = (data.double() / scale.double()).round()
    if not steps.abs().max() < _MAX_BIAS:
        return product + bias
    return note(b, product + bias, Integers(integers.values + b.const(steps.int()), integers.scale, integers.zero))
