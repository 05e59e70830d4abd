"""Real tensors as integers with scales.

An op gives its result in as many bits as it has, and each user narrows that to what it needs. Every value carries a
bound that holds for any input, so that int32 arithmetic can be shown not to overflow.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.formats.int8 import scale_and_zero_point
from compiler.graph.passes.folding import without_repeats
from compiler.graph.refusals import Refusal
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.primitives.fixed_point import RESCALE_LIMIT
from compiler.primitives.value import Value

Tensor = torch.Tensor
Range = tuple[float, float]
# A scale, a zero point and a type.
QParams = tuple[float, int, torch.dtype]
Narrowing = Callable[[Tensor, int, torch.dtype], Value | None]

WIDE = RESCALE_LIMIT // 2
# How far beyond what calibration saw a value may go before it saturates.
HEADROOM = {torch.int16: 4, torch.int32: 8}
_STORED_HEADROOM = 2
# A constant this low stands for minus infinity, where it is used as a mask is.
MASK_LEVEL = -9999.0
_SURELY_A_MASK = -1e8


@dataclass(frozen=True)
class Fixed:
    """The real numbers `(values - zero) * scale`, where `abs(values - zero) <= limit`. Only int8 has a zero point.

    `scale` and `limit` are float64, and are one number or vary along one axis.
    """

    values: Value
    scale: Tensor
    limit: Tensor
    zero: int = 0
    # The lowest and highest value in calibration.
    observed: Range | None = None
    # Where a mask has put minus infinity.
    masked: Value | None = None
    # A cheaper way to get these numbers in fewer bits: a view, say, can narrow first.
    narrowing: Narrowing | None = None
    # Of a table's result: how far the table is from its function, at most, over the calibrated range.
    error: float = 0.0
    # How many bits the plan stores this tensor in, its key there, and whether that has been done.
    bits: int = 32
    key: str = ""
    is_stored: bool = False

    @property
    def bound(self) -> float:
        return float((self.scale * self.limit).max())

    @property
    def is_int8(self) -> bool:
        return self.values.dtype == torch.int8 and self.scale.numel() == 1

    def reach(self, headroom: float) -> float:
        """The largest magnitude to represent: the calibrated peak times `headroom`, and at most the proved bound."""
        peak = max(map(abs, self.observed)) if self.observed else 0
        return min(self.bound, peak * headroom or math.inf) or 1.0


def number(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64)


def fixed(values: Value, scale: Any, limit: Any = None, zero: int = 0) -> Fixed:
    limit = -torch.iinfo(values.dtype).min + abs(zero) if limit is None else limit
    return Fixed(values, number(scale), number(limit), zero)


def power_of_two_above(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(value, 1e-30)))


def as_fixed(b: IntegerBuilder, x: Any, scale: float | None = None) -> Fixed:
    """Any operand as a `Fixed`: also a number, a constant or a tensor of integers.

    `scale` is the preferred scale for a constant.
    """
    if isinstance(x, Fixed):
        return x
    if isinstance(x, Value) and x.data is None:
        if x.dtype != torch.int32:
            return fixed(b.cast(x, torch.int32), 1, 1 if x.dtype == torch.bool else 256**x.dtype.itemsize)
        return fixed(b.clamp(x, -(2**20), 2**20), 1, 2**20)
    whole = number(x.data if isinstance(x, Value) else x) if not isinstance(x, Tensor) else x
    data = without_repeats(whole).double()
    is_masked = (data <= MASK_LEVEL) & (data.min() < _SURELY_A_MASK or data.max() == 0)
    data = data.masked_fill(is_masked, 0)
    if not data.isfinite().all():
        raise Refusal("integers cannot hold its infinite constant")
    scale = scale or power_of_two_above(float(data.abs().max()) / WIDE)
    steps = (data / scale).round()
    result = fixed(b.const(steps.int().expand(whole.shape)), scale, steps.abs().max())
    masked = b.const(is_masked) if is_masked.any() else None
    return replace(result, observed=(float(data.min()), float(data.max())), masked=masked)


def unmasked(x: Fixed) -> Fixed:
    if x.masked is not None:
        raise Refusal("it reads a mask's minus infinity, which only a softmax can do in integers")
    return x


def centered(b: IntegerBuilder, x: Fixed) -> Value:
    """The int32 steps from zero."""
    return b.widen(x.values, x.zero)


def union(ranges: Iterable[Range | None]) -> Range | None:
    """The smallest range that holds all the known ones."""
    known = [ends for ends in ranges if ends]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


def qparams(observed: Range, bits: int) -> QParams:
    """The scale, the zero point and the type in which a tensor of this range is stored between two ops."""
    if bits == 8:
        return *scale_and_zero_point(min(observed[0], 0), max(observed[1], 0)), torch.int8
    return (max(map(abs, observed)) or 1) * _STORED_HEADROOM / 32767, 0, torch.int16


def stored(b: IntegerBuilder, x: Fixed, bits: int = 8) -> Fixed:
    """`x` in the 8 or 16 bits that the plan gives it, or in `bits` if that is more.

    A tensor that has been stored already is returned as it is.
    """
    bits = max(bits, x.bits)
    if x.is_int8 or x.is_stored or bits > 16 or x.observed is None or x.masked is not None:
        return x
    scale, zero, dtype = qparams(x.observed, bits)
    if bits == x.bits:
        b.rounded[x.key] = x.observed, bits
    result = fixed(rescaled(b, x, scale, zero, dtype), scale, zero=zero)
    return replace(result, observed=x.observed, bits=x.bits, key=x.key, is_stored=True)


def from_sums(b: IntegerBuilder, sums: Value, scale: Tensor, limit: Tensor) -> Fixed:
    """The sums of a product. Those of int16 have 48 bits, and can only be rescaled."""
    exact = Fixed(sums, scale, limit)
    if sums.dtype != torch.int64:
        return exact

    def narrowing(wanted: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        ratios = scale / wanted
        fits = sum(size > 1 for size in ratios.shape) <= 1 and float((limit * ratios).max()) < 2**31
        return rescaled(b, exact, wanted, zero, dtype, math.inf) if fits else None

    step = power_of_two_above(exact.bound / WIDE)
    return replace(fixed(rescaled(b, exact, step, 0, torch.int32), step, exact.bound / step + 1), narrowing=narrowing)


def rescaled(b: IntegerBuilder, x: Fixed, scale: Any, zero: int, dtype: torch.dtype, cap: float = WIDE) -> Value:
    """`x` with another scale and zero point. It saturates at the type's limits, and at about `cap` steps."""
    scale = number(scale)
    if dtype != torch.int32 and x.narrowing and (direct := x.narrowing(scale, zero, dtype)) is not None:
        return direct
    ratios, rank = (x.scale / scale).clamp(max=WIDE), x.values.rank
    axes = [axis - ratios.dim() for axis, size in enumerate(ratios.shape) if size > 1]
    if len(axes) > 1:
        return rescaled(b, per_tensor(b, x), scale, zero, dtype, cap)
    values, old_zero = x.values, x.zero
    if float((x.limit * ratios).max()) > cap * 1.001:
        most = b.const((cap / ratios).clamp(max=2**31 - 1).int())
        values, old_zero = b.maximum(b.minimum(centered(b, x), most), -most), 0
    if old_zero == zero and values.dtype == dtype and bool(((ratios - 1).abs() < 1e-7).all()):
        return values
    axis = rank + axes[0] if axes else -1
    return b.move_axis(b.requantize(b.move_axis(values, axis, -1), ratios.flatten(), zero, dtype, old_zero), -1, axis)


def widened(b: IntegerBuilder, x: Fixed, scale: float, reach: float = math.inf) -> Fixed:
    """`x` in int32 with one scale, saturated at `reach`."""
    limit = min(min(x.bound, reach) / scale, WIDE * 1.99)
    values = rescaled(b, x, scale, 0, torch.int32, limit)
    return Fixed(values, number(scale), number(limit * 1.001 + 1), 0, x.observed, x.masked)


def per_tensor(b: IntegerBuilder, x: Fixed) -> Fixed:
    if x.scale.numel() == 1:
        return replace(x, scale=x.scale.reshape(()), limit=x.limit.max())
    return widened(b, x, power_of_two_above(x.bound / WIDE))


def fitted(b: IntegerBuilder, x: Fixed, limit: float = WIDE) -> Fixed:
    """`x` in int32 with one scale, chosen so that the values that calibration expects reach up to `limit`."""
    reach = x.reach(HEADROOM[torch.int32])
    reach = x.bound if x.bound / reach * 2**17 < limit else reach  # with bits to spare, do without the clamp
    return widened(b, x, max(reach, 1e-30) / (limit * 0.99), reach)


def aligned(b: IntegerBuilder, operands: Sequence[Any], are_summed: bool = False) -> list[Fixed]:
    """The operands in int32 with one shared scale, at which each of them fits, or their sum if `are_summed`."""
    parts = [as_fixed(b, x) for x in operands]
    bound = (sum if are_summed else max)(part.bound for part in parts)
    # An operand that is wide already, as a residual stream is, can often stay as it is.
    own = [float(x.scale) for x in operands if isinstance(x, Fixed) and x.scale.numel() == 1]
    scale = next((s for s in own if WIDE / 8 < bound / s < WIDE * 1.9), power_of_two_above(bound / WIDE))
    return [
        as_fixed(b, x, scale) if isinstance(x, Tensor | int | float) else widened(b, part, scale)
        for x, part in zip(operands, parts, strict=True)
    ]


def add(b: IntegerBuilder, x: Any, y: Any) -> Fixed:
    x, y = aligned(b, [x, y], are_summed=True)
    masked = x.masked if y.masked is None else y.masked if x.masked is None else x.masked | y.masked
    return Fixed(x.values + y.values, x.scale, x.limit + y.limit, masked=masked)


def summed(b: IntegerBuilder, terms: Sequence[Fixed]) -> Fixed:
    return functools.reduce(functools.partial(add, b), terms)


def times(b: IntegerBuilder, x: Fixed, factor: float) -> Fixed:
    """`x` times a number, which only changes the scale."""
    if factor <= MASK_LEVEL:  # as in `(1 - mask) * -10000`
        mask, threshold = aligned(b, [unmasked(x), 1e-3])
        return replace(as_fixed(b, torch.zeros(()).expand(x.values.shape)), masked=mask.values > threshold.values)
    if factor == 0:
        return as_fixed(b, torch.zeros(()).expand(x.values.shape))
    if factor < 0:
        return Fixed(0 - centered(b, unmasked(x)), x.scale * -factor, x.limit)

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value:
        return rescaled(b, x, scale / factor, zero, dtype)

    observed = x.observed and (x.observed[0] * factor, x.observed[1] * factor)
    return replace(x, scale=x.scale * factor, observed=observed, narrowing=narrowing)


def multiply(b: IntegerBuilder, x: Any, y: Any, bound: float | None = None) -> Fixed:
    """The elementwise product.

    `bound` is a limit on the product, for a caller that knows a lower one than the operands show.
    """
    for factor, other in ((y, x), (x, y)):
        if isinstance(factor, int | float) or (isinstance(factor, Tensor) and factor.dim() == 0):
            return times(b, as_fixed(b, other), float(factor))
    x, y = (unmasked(as_fixed(b, operand)) for operand in (x, y))
    x, y = (fitted(b, v) if v.bound > 4 * v.reach(HEADROOM[torch.int32]) else per_tensor(b, v) for v in (x, y))
    limit = float(x.limit * y.limit) if bound is None else bound / float(x.scale * y.scale)
    shift = max(math.ceil(math.log2(max(limit, 1) / WIDE)), 0)
    values = b.scaled_product(centered(b, x), centered(b, y), shift)
    return fixed(values, x.scale * y.scale * 2**shift, limit / 2**shift + 1)


def total(b: IntegerBuilder, x: Fixed, axes: Sequence[int]) -> Fixed:
    count = math.prod(x.values.shape[axis] for axis in axes) if x.values.rank else 1
    fits = x.scale.numel() == 1 and float(x.limit.max()) * count < 2**30
    x = per_tensor(b, x) if fits else fitted(b, x, min(2**30 / count, WIDE))
    return fixed(b.reduce("sum", centered(b, unmasked(x)), axes), x.scale, x.limit * count)


def in_16_bits(b: IntegerBuilder, x: Fixed) -> Fixed:
    if x.values.dtype == torch.int16:
        return x
    return fixed(b.requantize(x.values, number([128]), 0, torch.int16, x.zero), x.scale / 128)
