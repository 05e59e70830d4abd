"""The arithmetic of TOSA's `rescale`, `mul` and `table`, as pure functions."""

import math
from collections.abc import Sequence

import torch

from compiler.graph.refusals import Refusal

Tensor = torch.Tensor

MIN_SHIFT, MAX_SHIFT = 2, 62
# `rescale` is defined wherever its result is smaller than this, whatever the multiplier.
RESCALE_LIMIT = 2**29
TABLE_FRACTION_BITS = 7
# 64-bit arithmetic is much faster on as many values as stay in the processor's cache.
_CACHED_VALUES = 32768


def multiplier_and_shift(scale: float, bits: int = 32) -> tuple[int, int]:
    """The closest `multiplier / 2**shift` to a positive scale, with a signed multiplier of that many bits."""
    mantissa, exponent = math.frexp(scale)
    multiplier, shift = round(mantissa * 2 ** (bits - 1)), bits - 1 - exponent
    if multiplier == 2 ** (bits - 1):
        multiplier, shift = multiplier // 2, shift - 1
    if shift > MAX_SHIFT:
        return round(scale * 2**MAX_SHIFT), MAX_SHIFT
    if shift < MIN_SHIFT or scale < 0:
        raise Refusal(f"a ratio of scales of {scale:g} is beyond what `rescale` can apply")
    return multiplier, shift


def rescale(
    x: Tensor, multipliers: Sequence[int], shifts: Sequence[int], input_zero: int, zero: int, dtype: torch.dtype
) -> Tensor:
    """TOSA's `rescale`, with one multiplier and shift, or one for each index of the last axis.

    Ties round up, and results saturate.
    """
    multiplier, shift = torch.tensor(multipliers), torch.tensor(shifts)
    offset = (1 << (shift - 1)) - input_zero * multiplier
    rows, limits = x.reshape(-1, x.shape[-1] if len(shifts) > 1 else 1), torch.iinfo(dtype)
    result, count = torch.empty(rows.shape, dtype=dtype), max(_CACHED_VALUES // rows.shape[1], 1)
    for part, out in zip(rows.split(count), result.split(count), strict=True):
        wide = torch.addcmul(offset, part.long(), multiplier).bitwise_right_shift_(shift)
        out.copy_((wide.add_(zero) if zero else wide).clamp_(limits.min, limits.max))
    return result.reshape(x.shape)


def scaled_product(a: Tensor, b: Tensor, shift: int) -> Tensor:
    """`mul` with a shift above zero: the 64-bit product, rounded."""
    return (a.long() * b.long()).add_(1 << (shift - 1)).bitwise_right_shift_(shift).int()


def leading_zeros(x: Tensor) -> Tensor:
    return torch.where(x < 0, 0, 32 - torch.frexp(x.double()).exponent).int()


def table_points() -> Tensor:
    """The int16 inputs at which a table has its entries."""
    return torch.arange(513, dtype=torch.float64) * 2**TABLE_FRACTION_BITS - 32768


def table_entries(values: Tensor) -> Tensor:
    """The nearest legal table: int16, with neighbours no further apart than an int16 can say."""
    entries = values.nan_to_num(0).round().clamp(-32767, 32767).long().tolist()
    for index in range(1, len(entries)):
        entries[index] = min(max(entries[index], entries[index - 1] - 32767), entries[index - 1] + 32767)
    return torch.tensor(entries, dtype=torch.int16)


def table(x: Tensor, entries: Tensor) -> Tensor:
    """A lookup for int8. For int16, an interpolation whose int32 result has 7 more bits than the entries."""
    if x.dtype == torch.int16:
        base = entries.int()[:, None]
        entries = (base[:-1] << TABLE_FRACTION_BITS) + base.diff(dim=0) * torch.arange(2**TABLE_FRACTION_BITS).int()
    return entries.flatten().index_select(0, x.flatten().int().sub_(torch.iinfo(x.dtype).min)).reshape(x.shape)
