"""How closely two tensors agree."""

import math

import numpy as np

FLOAT_FLOOR_DB = 70.0
# Values this large are masks. They would drown every real error, so they are only checked to be there.
MASK_MAGNITUDE = 1e30


def powers(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """The summed squares of the signal and of the error. Any NaN, or a misplaced infinity, is an infinite error."""
    signal = noise = 0.0
    expected, actual = np.ravel(expected), np.ravel(actual)
    for start in range(0, expected.size, 1 << 20):
        want, got = (part[start : start + (1 << 20)].astype(np.float64) for part in (expected, actual))
        masked = np.abs(want) > MASK_MAGNITUDE
        if masked.any():
            if not np.allclose(got[masked], want[masked], rtol=1e-2):
                return 1.0, math.inf
            want, got = want[~masked], got[~masked]
        signal, noise = signal + float(np.square(want).sum()), noise + float(np.square(want - got).sum())
    return signal, noise if math.isfinite(noise) else math.inf


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(max(signal, 1e-30) / noise) if math.isfinite(noise) else -math.inf


def sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    """Signal-to-noise ratio in dB: infinite for equal tensors, and minus infinity where there is a NaN."""
    return decibels(*powers(expected, actual))


def reported(decibel: float) -> float | None:
    """An agreement in dB as a manifest holds it: rounded, and None for equality."""
    return round(decibel, 1) if math.isfinite(decibel) else None


def shortfall(expected: np.ndarray, actual: np.ndarray, floor: float | None) -> str | None:
    """Why `actual` is not acceptable, if it is not. A floor of None asks for equality."""
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if floor is None:
        wrong = int((actual != expected).sum())
        return f"differs from PyTorch in {wrong} of {expected.size} values" if wrong else None
    found = sqnr(expected, actual)
    if found == -math.inf:
        return "holds NaN or infinity where PyTorch does not"
    return f"agrees with PyTorch to {found:.1f} dB, and needs {floor:g}" if found < floor else None
