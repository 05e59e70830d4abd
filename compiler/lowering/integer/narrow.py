"""For an NPU: ops on tensors that are stored in 8 or 16 bits, each in the one form that Vela makes a single op of.

Each gives None where an operand is wider than that, and the op's general rule takes over.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.passes.folding import without_repeats
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.fixed import (
    Fixed,
    Tensor,
    as_fixed,
    centered,
    fixed,
    number,
    power_of_two_above,
    rescaled,
    stored,
)
from compiler.primitives.value import Value

# A multiplier this large can be rounded to a whole number, which an Ethos-U55 needs in order to fuse it.
_ROUNDABLE = 256
# The limits on a kernel that every device shares.
_MAX_KERNEL_HEIGHT, _MAX_KERNEL = 64, 4096


def _pair(b: IntegerBuilder, x: Any, y: Any) -> tuple[Fixed, Fixed] | None:
    """Both in one type, as the device's elementwise ops take them."""
    if b.bits > 16 or not all(isinstance(v, Fixed) or (isinstance(v, Tensor) and v.dim()) for v in (x, y)):
        return None
    parts = [as_fixed(b, v) for v in (x, y)]
    if any(part.masked is not None or not (part.observed or part.is_int8) for part in parts):
        return None
    bits = max(part.bits if isinstance(v, Fixed) else 16 for v, part in zip((x, y), parts, strict=True))
    if bits > 16:
        return None
    first, second = (stored(b, v, bits) if isinstance(v, Fixed) else _words(b, v) for v in (x, y))
    if first.values.dtype != second.values.dtype:
        first, second = (in_16_bits(b, part) for part in (first, second))
    return first, second


def _words(b: IntegerBuilder, constant: Tensor) -> Fixed:
    scale = float(constant.abs().max()) / 32767 or 1.0
    return fixed(b.const((without_repeats(constant) / scale).round().short().expand(constant.shape)), scale)


def in_16_bits(b: IntegerBuilder, x: Fixed) -> Fixed:
    if x.values.dtype == torch.int16:
        return x
    return fixed(b.requantize(x.values, number([128]), 0, torch.int16, x.zero), x.scale / 128)


def add(b: IntegerBuilder, x: Any, y: Any, alpha: float = 1) -> Fixed | None:
    if not alpha or (pair := _pair(b, x, y)) is None:
        return None
    scales = float(pair[0].scale), float(pair[1].scale) * abs(alpha)
    step = max(scales) / 2**14
    factors = [round(scale / step) if scale / step >= _ROUNDABLE else scale / step for scale in scales]
    first, second = (
        b.requantize(v.values, number([f]), 0, torch.int32, v.zero) for v, f in zip(pair, factors, strict=True)
    )
    limit = sum(float(v.limit) * factor for v, factor in zip(pair, factors, strict=True))
    return fixed(first + second if alpha > 0 else first - second, step, limit + 1)


def multiply(b: IntegerBuilder, x: Any, y: Any) -> Fixed | None:
    if (pair := _pair(b, x, y)) is None:
        return None
    x, y = pair
    return fixed(centered(b, x) * centered(b, y), x.scale * y.scale, x.limit * y.limit)


def affine(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any, general: Fixed) -> Fixed:
    """`general`, which is `x * weight + bias`. Its user's scales go into the constants, so smoothing costs nothing."""
    is_bounded = not x.key  # the result of a norm, which has a range without calibration
    if b.device is None or (b.bits if is_bounded else x.bits) > 16 or Fixed in (type(weight), type(bias)):
        return general
    if not is_bounded and x.observed is None:
        return general

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        step = float(x.scale) * power_of_two_above(float(x.limit) / 32767) if is_bounded else None
        source = fixed(rescaled(b, x, step, 0, torch.int16), step) if step else in_16_bits(b, stored(b, x, 16))
        finer = 32 if dtype == torch.int8 else 1
        factors = number(1 if weight is None else weight) * source.scale / scale
        offsets = number(0 if bias is None else bias) / scale * finer
        # Beyond this, the product could saturate where the sum would not.
        if offsets.abs().max() > 16384 or not factors.any():
            return None
        factor = _words(b, factors)
        product = centered(b, source) * centered(b, factor)
        if not offsets.round().any():
            return rescaled(b, fixed(product, factor.scale, 2**30), 1, zero, dtype)
        product = rescaled(b, fixed(product, factor.scale * finer, 2**30), 1, 0, torch.int16)
        total = b.widen(product) + b.widen(b.const(offsets.round().short()))
        return b.requantize(total, number([1 / finer]), zero, dtype)

    return replace(general, narrowing=narrowing)


def by_rows(b: IntegerBuilder, x: Fixed, factor: Fixed, bound: float) -> Fixed:
    """`x * factor`, for a factor of many bits for each row. Its user's scale goes into the factor, and costs no op."""
    general = real.multiply(b, x, factor, bound)

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        if scale.numel() > 1 or x.scale.numel() > 1:
            return None
        mantissa, exponent = math.frexp(float(x.scale * factor.scale / scale))
        if not 2 <= -exponent <= 62 or bound / float(scale) > real.WIDE:
            return None
        scaled = b.scaled_product(factor.values, b.scalar(round(mantissa * 2**30), torch.int32), 30)
        return b.requantize(b.scaled_product(centered(b, x), scaled, -exponent), torch.ones(1), zero, dtype)

    return replace(general, narrowing=narrowing) if b.device else general


def spatial_sum(b: IntegerBuilder, x: Fixed, axes: list[int]) -> Fixed | None:
    """Over every axis but the batch and the channels, as a depthwise convolution: the device sums only channels."""
    kept = [axis for axis in range(1, x.values.rank) if axis not in axes]
    if b.device is None or 0 in axes or len(kept) != 1 or x.bits > 8 or not (x := stored(b, x)).is_int8:
        return None
    image = b.move_axis(x.values, kept[0], -1)
    height, width, channels = math.prod(image.shape[1:-2]), *image.shape[-2:]
    if not axes or height > _MAX_KERNEL_HEIGHT or height * width > _MAX_KERNEL or kept[0] == 1 == len(axes):
        return None
    image, ones = b.reshape(image, (image.shape[0], height, width, channels)), torch.ones(channels, height, width, 1)
    sums = b.conv(image, b.literal(ones.to(torch.int8)), None, (1, 1), [(0, 0)] * 2, (1, 1), channels, x.zero)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.values.shape)]
    return fixed(b.reshape(sums, shape), x.scale, x.limit * height * width)
