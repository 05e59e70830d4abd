"""How much of what an output says survives quantization, where nothing is known of its use.

A cosine is blind to damage that is small beside an output's offset, or beside its largest part. So each slice of an
output is judged apart, against how much it varies from one input to the next.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

# Each index of an axis this short is a quantity of its own, such as a coordinate.
_SHORT_AXIS = 8
# Along a longer axis, a slice ends where the next larger index is this many times its size.
_GAP = 8
# A smaller share of an axis is taken for dead channels, and counts with the next larger slice.
_LEAST_SHARE = 0.1
# An element that hardly varies, as in a pooled vector, is judged against this share of its slice's variance.
_SLICE_SHARE = 0.1
# A slice that varies by less than this share of its power is taken for constant, as a saturated sigmoid is.
_CONSTANT = 1e-9


def unexplained_variance(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], least: int = 0) -> np.ndarray:
    """A row for each sample: its count of observations, then each slice's squared error over that slice's variance.

    A sample is an array of observations, which are its tokens or else the one whole sample. Fewer than `least`
    observations do not show how an element varies, so a slice is then judged against how its elements differ.
    """
    count = sum(map(len, expected))
    mean = np.asarray(sum(sample.sum(0, dtype=np.float64) for sample in expected)) / count
    variance = np.asarray(sum(np.square(sample - mean).sum(0) for sample in expected)) / max(count - 1, 1)
    masks = slices(mean, variance)
    if count < least:
        masks = [np.ones(mean.shape, bool), *(mask for mask in masks if mask.sum() >= least)]
        spreads = np.array([_pooled_spread(mean[mask], variance[mask], least) for mask in masks])
    else:
        spreads = np.array([_spread(mean[mask], variance[mask]) for mask in masks])
    table = []
    for want, got in zip(expected, actual, strict=True):
        error = np.square(want.astype(np.float64) - got).sum(0)
        table.append([len(want), *np.array([error[mask].mean() for mask in masks]) / spreads])
    return np.array(table)


def _spread(mean: np.ndarray, variance: np.ndarray) -> float:
    power = float((variance + mean**2).mean())
    spread = max(float(variance.mean()), _SLICE_SHARE * float(variance.mean() + mean.var()))
    return spread if spread > _CONSTANT * power else power or 1.0


def _pooled_spread(mean: np.ndarray, variance: np.ndarray, least: int) -> float:
    """The variance of all the slice's values together, or their power where they are few or all alike."""
    power, spread = float((variance + mean**2).mean()), float(variance.mean() + mean.var())
    return spread if mean.size >= least and spread > _CONSTANT * power else power or 1.0


def slices(mean: np.ndarray, variance: np.ndarray) -> list[np.ndarray]:
    """Masks that cover the elements, along each axis on which they differ in kind."""
    power, masks = variance + mean**2, []
    for axis, length in enumerate(power.shape):
        is_distribution = (mean >= 0).all() and np.allclose(mean.sum(axis), 1, atol=1e-3)
        sizes = np.sqrt(np.moveaxis(power, axis, 0).reshape(length, -1).mean(1))
        groups = [] if is_distribution else _groups(sizes)
        for group in groups if len(groups) > 1 else ():
            masks.append(np.zeros(power.shape, bool))
            np.moveaxis(masks[-1], axis, 0)[group] = True
    return masks or [np.ones(power.shape, bool)]


def _groups(sizes: np.ndarray) -> list[np.ndarray]:
    """The indices, in groups of like size. Those that are always zero count with the smallest of the others."""
    order = np.argsort(sizes, kind="stable")
    cuts, ordered = [0], sizes[order]
    for at in range(1, len(order)):
        is_apart = len(order) <= _SHORT_AXIS or ordered[at] > _GAP * ordered[at - 1]
        if is_apart and np.count_nonzero(ordered[cuts[-1] : at]) >= max(_LEAST_SHARE * len(order), 1):
            cuts.append(at)
    return [order[start:end] for start, end in pairwise([*cuts, len(order)])]


def box_overlaps(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """For each sample, each box's intersection over union. None if the float model's rows are not boxes.

    Rows are corners if the second corner is never before the first, and otherwise a centre and a size.
    """
    are_corners = all((sample[..., 2:] >= sample[..., :2]).all() for sample in expected)
    if not are_corners and any((sample[..., 2:] < 0).any() for sample in expected):
        return None

    def corners(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = np.split(boxes.reshape(-1, 4).astype(np.float64), 2, 1)
        return (first, second) if are_corners else (first - second / 2, first + second / 2)

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.maximum(high - low, 0).prod(1)

    overlaps = []
    for want, got in zip(map(corners, expected), map(corners, actual), strict=True):
        shared = area(np.maximum(want[0], got[0]), np.minimum(want[1], got[1]))
        real = area(*want) > 0  # the others are padding
        overlaps.append(np.nan_to_num(shared[real] / (area(*want) + area(*got) - shared)[real]))
    return overlaps if any(map(len, overlaps)) else None
