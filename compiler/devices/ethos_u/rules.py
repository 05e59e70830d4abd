"""The rules that an Ethos-U overrides: ops on tensors of 8 or 16 bits, in the forms that Vela makes the fewest ops of.

Each gives None where an operand is wider than that, and the common rule takes over.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.passes.folding import without_repeats
from compiler.graph.torch_internals import aten
from compiler.lowering.integer import elementwise, norms, reductions
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.fixed import (
    WIDE,
    Fixed,
    Tensor,
    as_fixed,
    centered,
    fixed,
    in_16_bits,
    number,
    power_of_two_above,
    rescaled,
    stored,
)
from compiler.lowering.integer.shapes import moved
from compiler.lowering.integer.tables import exponential, inverse_root
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# A multiplier this large can be rounded to a whole number, which an Ethos-U55 needs in order to fuse it.
_ROUNDABLE = 256
# The limits on a kernel that every device shares.
_MAX_KERNEL_HEIGHT, _MAX_KERNEL = 64, 4096
# The longest row that an Ethos-U55 finds the largest of in one op.
_LONGEST_ARGMAX = 127
# The exponential of anything this far below a row's maximum is less than half a step of 8 bits.
_FAR_IN_8_BITS = 6.25
SCORE_STEP = _FAR_IN_8_BITS / 255
# In a longer row, a value is too small a share of the sum for its square to keep any bits.
_LONGEST_SUMMED_ROW = 2048


def _pair(b: IntegerBuilder, x: Any, y: Any) -> tuple[Fixed, Fixed] | None:
    """The two operands in one type, as the device's elementwise ops take them, or None if that cannot be."""
    if b.precision.bits > 16 or not all(isinstance(v, Fixed) or (isinstance(v, Tensor) and v.dim()) for v in (x, y)):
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


def affine(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any) -> Fixed | None:
    """The user's scales go into the constants, so smoothing costs nothing."""
    is_bounded = not x.key  # the result of a norm, which has a range without calibration
    if (b.precision.bits if is_bounded else x.bits) > 16 or Fixed in (type(weight), type(bias)):
        return None
    if not is_bounded and x.observed is None:
        return None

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

    return replace(norms.affine.common(b, x, weight, bias), narrowing=narrowing)


def by_rows(b: IntegerBuilder, x: Fixed, factor: Fixed, bound: float) -> Fixed:
    """The user's scale goes into the factor, and costs no op."""

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        if scale.numel() > 1 or x.scale.numel() > 1:
            return None
        mantissa, exponent = math.frexp(float(x.scale * factor.scale / scale))
        if not 2 <= -exponent <= 62 or bound / float(scale) > real.WIDE:
            return None
        scaled = b.scaled_product(factor.values, b.scalar(round(mantissa * 2**30), torch.int32), 30)
        return b.requantize(b.scaled_product(centered(b, x), scaled, -exponent), torch.ones(1), zero, dtype)

    return replace(norms.by_rows.common(b, x, factor, bound), narrowing=narrowing)


def spatial_sum(b: IntegerBuilder, x: Fixed, axes: list[int]) -> Fixed | None:
    """A sum over the spatial axes as a depthwise convolution, since the device sums only over channels."""
    kept = [axis for axis in range(1, x.values.rank) if axis not in axes]
    if 0 in axes or len(kept) != 1 or x.bits > 8 or not (x := stored(b, x)).is_int8:
        return None
    image = b.move_axis(x.values, kept[0], -1)
    height, width, channels = math.prod(image.shape[1:-2]), *image.shape[-2:]
    if not axes or height > _MAX_KERNEL_HEIGHT or height * width > _MAX_KERNEL or kept[0] == 1 == len(axes):
        return None
    image, ones = b.reshape(image, (image.shape[0], height, width, channels)), torch.ones(channels, height, width, 1)
    sums = b.conv(image, b.literal(ones.to(torch.int8)), None, (1, 1), [(0, 0)] * 2, (1, 1), channels, x.zero)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.values.shape)]
    return fixed(b.reshape(sums, shape), x.scale, x.limit * height * width)


def exponentials(b: IntegerBuilder, x: Fixed, dim: int, is_wide: bool, keeps_masked: bool) -> Fixed | None:
    """Scores in int16, and their distance from each row's largest as the index of one table."""
    if x.observed is None or x.bits > 16:
        return None
    one, peak = torch.ones(1), max(map(abs, x.observed))
    scale = (2 * peak + norms.FAR) / 32767
    scores = real.rescaled(b, replace(x, masked=None), scale, 0, torch.int16)
    if x.masked is not None:
        lowered = b.requantize(b.select(x.masked, -32768, 0, torch.int16), 2 * one, 0, torch.int32)
        scores = b.requantize(b.widen(scores) + lowered, one, 0, torch.int16)
    largest = b.reduce("max", scores, [dim])
    if keeps_masked:
        floor = -round(2 * peak / scale)
        if b.takes_int16(P.CLAMP):  # which Vela fuses with the op before it
            largest = b.clamp(largest, floor)
        else:
            largest = b.requantize(b.maximum(b.widen(largest), floor), one, 0, torch.int16)
    below = fixed(b.widen(scores) - b.widen(largest), scale, 65535)
    if is_wide:
        return exponential(b, below)
    table = (((torch.arange(256) - 255) * SCORE_STEP).exp() * 255).round() - 128
    index = real.rescaled(b, below, SCORE_STEP, 127, torch.int8)
    return fixed(b.lookup(index, table.to(torch.int8)), 1 / 255, 255, -128)


def standardized(b: IntegerBuilder, x: Fixed, axes: list[int], eps: float, centers: bool) -> Fixed | None:
    """The device sums along channels quickly and finds their largest slowly."""
    count = math.prod(x.values.shape[axis] for axis in axes)
    # Room for a sum would take from a wide tensor the bits that it was widened for.
    if count > _LONGEST_SUMMED_ROW or x.bits > 16:
        return None
    x, room = stored(b, real.unmasked(x)), WIDE / count
    if not (x.is_int8 or x.is_stored):
        x = real.fitted(b, x, room)
    if math.sqrt(eps) > room * float(x.scale):
        x = real.widened(b, x, math.sqrt(eps) / room)
    values = real.centered(b, x)
    if centers:
        mean = b.requantize(b.reduce("sum", values, axes), real.number([1 / count]), x.zero, x.values.dtype)
        values = values - b.widen(mean, x.zero)
    # Each row is shifted until its absolute values sum to 30 bits, which bounds the sum of squares. eps goes with it.
    floor = max(round(math.sqrt(eps * count) / float(x.scale)), 1)
    shift = b.unary(P.CLZ, b.maximum(b.reduce("sum", b.abs(values), axes), floor)) - 2
    values, epsilon = values << shift, b.scalar(floor, torch.int32) << shift
    squares = b.reduce("sum", b.scaled_product(values, values, 31), axes) + b.scaled_product(epsilon, epsilon, 31)
    factor = inverse_root(b, fixed(squares, 2**31 / count, 2**31 - 1), 2, 2**57 / count**2)
    return by_rows(b, fixed(values, 1, 2**30), factor, math.sqrt(count) * 1.1)


def _first_largest(b: IntegerBuilder, x: Fixed, dim: int) -> Value:
    """An argmax without comparisons.

    Each value's low bits count down its index, so the largest value says where it is.
    """
    axis = x.values.axis(dim)
    bits = (x.values.shape[axis] - 1).bit_length()
    countdown = 2**bits - 1 - b.iota(x.values.shape[axis], axis, x.values.rank)
    packed = real.fitted(b, real.unmasked(x), WIDE / 2**bits).values * 2**bits + countdown
    return 2**bits - 1 - (b.reduce("max", packed, [axis]) & 2**bits - 1)


def place_of_extreme(b: IntegerBuilder, x: Fixed, dim: int | None, *_: Any) -> Value:
    if dim is None or not x.values.rank:
        x, dim = moved(b, x, lambda values: b.reshape(values, (math.prod(values.shape),))), 0
    if b.op.overloadpacket is aten.argmin:
        return _first_largest(b, replace(real.times(b, x, -1), observed=x.observed), dim)
    if x.bits == 8 and x.values.shape[dim] <= _LONGEST_ARGMAX and (x := stored(b, x)).is_int8:
        return b.move_axis(b.argmax(b.move_axis(x.values, dim, -1), -1), -1, dim)
    return _first_largest(b, x, dim)


def extreme_with_place(b: IntegerBuilder, x: Fixed, *args: Any) -> list[Any] | None:
    if len(b.results) == 1:
        return None
    signed = x if b.op.overloadpacket is aten.max else replace(real.times(b, x, -1), observed=x.observed)
    return [reductions.by_order(b, x, *args)[0], _first_largest(b, signed, args[0])]


RULES: dict[Any, Callable[..., Any]] = {
    aten.mul: multiply,
    elementwise.add: add,
    reductions.sum_over: spatial_sum,
    norms.affine: affine,
    norms.by_rows: by_rows,
    norms.exponentials: exponentials,
    norms.standardized: standardized,
}
U55_RULES: dict[Any, Callable[..., Any]] = {
    **RULES,
    **dict.fromkeys((aten.argmax, aten.argmin), place_of_extreme),
    **dict.fromkeys((aten.max, aten.min), extreme_with_place),
}
