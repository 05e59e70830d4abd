"""Whether two results of one op, on the same operands, differ by more than rounding explains.

Values are compared one by one, so that neither a mask's huge values nor many right ones hide a few wrong ones. How
far rounding can move a value is measured, by running the reference on operands that are off in their last bits. That
covers a sum that cancels, and a value that lies on the edge between two integers.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

# An error this many times the allowance cannot be a runtime's own way to compute a function such as exp.
CERTAIN = 10.0

# By the size of a float: the relative error that is always allowed, and the one that operands are given.
_ALLOWED = {4: 3e-5}
_NUDGE = {4: 2.0**-19}
_MARGIN = 4
_MASK = 1e30


def is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def nudged(arrays: Sequence[np.ndarray], direction: int) -> list[np.ndarray]:
    """Each float a little larger or smaller, at random. The other `direction`, 1 or -1, moves each the other way."""
    generator, moved = np.random.default_rng(0), []
    for array in arrays:
        if is_float(array):
            limits = ml_dtypes.finfo(array.dtype)
            step = np.float32(direction * _NUDGE.get(array.itemsize, float(limits.eps)))
            with np.errstate(over="ignore"):
                factors = np.where(generator.integers(0, 2, array.shape, bool), 1 + step, 1 - step)
                changed = (array.astype(np.float32) * factors).astype(array.dtype)
            array = np.where(np.isfinite(changed), changed, array)
        moved.append(array)
    return moved


def excess(expected: np.ndarray, actual: np.ndarray, neighbours: Sequence[np.ndarray] = ()) -> float:
    """The worst error as a multiple of what is allowed. `neighbours` are the results on nudged operands."""
    differs = np.flatnonzero(expected != actual)
    want, got = (np.ravel(array)[differs].astype(np.float64) for array in (expected, actual))
    with np.errstate(all="ignore"):
        spread = np.zeros_like(want)
        for neighbour in neighbours:
            spread = np.maximum(spread, np.nan_to_num(abs(np.ravel(neighbour)[differs] - want), nan=np.inf))
        if not is_float(expected):
            return np.inf if (abs(want - got) > spread).any() else 0.0
        limits = ml_dtypes.finfo(expected.dtype)
        relative = _ALLOWED.get(expected.itemsize, 2 * float(limits.eps))
        # By chance, nudges may cancel in one sum. They do not in most.
        usual_spread = float(np.median(finite)) if (finite := spread[spread < _MASK]).size else 0.0
        allowed = relative * (abs(want) + _typical(expected)) + _MARGIN * (spread + usual_spread)
        ratios = np.nan_to_num(abs(want - got) / (allowed + float(limits.tiny)), nan=np.inf, posinf=np.inf)
    excused = (np.isnan(want) & np.isnan(got)) | (np.isinf(spread) & np.isfinite(want))
    return float(np.where(excused, 0, ratios).max(initial=0))


def _typical(array: np.ndarray) -> float:
    """A low quantile of the magnitudes that are not zero, since most of a tensor may be a mask."""
    flat = np.ravel(array)
    sizes = abs(flat[:: 1 + flat.size // 65521].astype(np.float64))
    sizes = sizes[(sizes > 0) & (sizes < _MASK)]
    return float(np.quantile(sizes, 0.25)) if sizes.size else 0.0
