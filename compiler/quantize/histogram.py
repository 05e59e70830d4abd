"""Weighted histograms over logarithmic bins, which need no range in advance, and the range that suits one best."""

import torch

_PER_OCTAVE = 8
_LOWEST_OCTAVE, _HIGHEST_OCTAVE = -16, 20
# Bins for one sign. Zero has none, since it is always exact.
_SIDE = (_HIGHEST_OCTAVE - _LOWEST_OCTAVE) * _PER_OCTAVE
BINS = 2 * _SIDE
_MAGNITUDES = 2 ** (_LOWEST_OCTAVE + (torch.arange(_SIDE) + 0.5) / _PER_OCTAVE)
CENTERS = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_SHRINKS = 2 ** (-torch.arange(25) / 4)


def add(histogram: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> None:
    """Count [rows, channels] values into a [channels, BINS] histogram."""
    bins = rows.abs().log2_().sub_(_LOWEST_OCTAVE).mul_(_PER_OCTAVE).nan_to_num_(0).clamp_(0, _SIDE - 1).int()
    bins += (rows < 0).int() * _SIDE + torch.arange(rows.shape[1], dtype=torch.int32) * BINS
    histogram.view(-1).scatter_add_(0, bins.reshape(-1).long(), (weights * (rows != 0)).reshape(-1))


def extremes(histogram: torch.Tensor) -> tuple[float, float]:
    """The lowest and the highest value counted, zero included."""
    values = CENTERS * (histogram > 0)
    return min(float(values.min()), 0.0), max(float(values.max()), 0.0)


def pooled(histogram: torch.Tensor, divisors: torch.Tensor | None = None) -> torch.Tensor:
    """All channels in one histogram, after each is divided. An error there counts by the divisor's square."""
    if divisors is None:
        return histogram.sum(0)
    shifts, groups = (divisors.log2() * _PER_OCTAVE).round().long().unique(return_inverse=True)
    by_shift = torch.zeros(len(shifts), BINS).index_add_(0, groups, histogram * divisors.square()[:, None])
    bins = (torch.arange(_SIDE) - shifts[:, None]).clamp(0, _SIDE - 1)
    return torch.zeros(BINS).index_add_(0, torch.cat([bins, bins + _SIDE], 1).flatten(), by_shift.flatten())


def range_error(histogram: torch.Tensor, low: torch.Tensor, high: torch.Tensor, steps: int = 255) -> torch.Tensor:
    """The weighted squared error of rounding to `steps` steps between each pair of bounds, and of clipping to them."""
    used = histogram.nonzero().flatten()
    centers, low, high = CENTERS[used], low[..., None], high[..., None]
    rounding = torch.minimum(((high - low) / steps).square() / 12, centers.square())
    return (torch.maximum((centers - centers.clamp(low, high)).square(), rounding) * histogram[used]).sum(-1)


def best_range(histogram: torch.Tensor, low: float, high: float, steps: int = 255) -> tuple[float, float]:
    """The part of the observed range, zero included, with the least error."""
    lows, highs = torch.meshgrid(min(low, 0) * _SHRINKS, max(high, 0) * _SHRINKS, indexing="ij")
    best = range_error(histogram, lows, highs, steps).argmin()
    return float(lows.flatten()[best]), float(highs.flatten()[best])
