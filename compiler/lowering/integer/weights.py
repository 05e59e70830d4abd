"""int8 for the weights that no plan has rounded, such as those of a model that arrived quantized."""

import torch

from compiler.formats.matrices import QuantizedMatrix, quantize_matrix
from compiler.spec.recipes import INT8_CHANNELS

_SAMPLED_COLUMNS = 32
# The distance from a whole number of steps that float32 explains.
_SLACK = 1e-3


def as_int8(weight: torch.Tensor) -> list[QuantizedMatrix]:
    """int8 matrices that sum to this weight: exactly, if each of its output channels was quantized to 8 bits."""
    weight = weight.float()
    if _steps(weight[:2].flatten(1)) is None or (steps := _steps(weight.flatten(1))) is None:
        return [quantize_matrix(weight, INT8_CHANNELS)]
    values = (weight.flatten(1) / steps[:, None]).round().short().reshape(weight.shape)
    if values.min() >= -128 and values.max() <= 127:
        return [QuantizedMatrix(INT8_CHANNELS, values.to(torch.int8), steps)]
    # A zero point took them up to 255 steps from zero.
    parts = (values >> 1, steps * 2), (values & 1, steps)
    return [QuantizedMatrix(INT8_CHANNELS, part.to(torch.int8), step) for part, step in parts]


def _steps(rows: torch.Tensor) -> torch.Tensor | None:
    """Each row's step. It is read from the values, so that it survives transposes and a folded batch norm."""
    peaks = rows.abs().amax(1)
    shares, steps = rows / peaks.clamp(min=1e-30)[:, None], torch.zeros_like(peaks)
    sample = shares[:, :: max(shares.shape[1] // _SAMPLED_COLUMNS, 1)]
    # Of the counts that fit, the highest below 128 leaves the bias the finest steps.
    for count in (*range(127, 0, -1), *range(128, 256)):
        likely = ((steps == 0) & _is_whole(sample * count)).nonzero().flatten()
        found = likely[_is_whole(shares[likely] * count)]
        steps[found] = torch.where(peaks[found] > 0, peaks[found], peaks.max().clamp(min=1e-8)) / count
    return steps if steps.all() else None


def _is_whole(rows: torch.Tensor) -> torch.Tensor:
    return ((rows - rows.round()).abs() < _SLACK).all(1)
