"""Round a weight to the form in which it is stored."""

from dataclasses import replace

import torch

from compiler.errors import UnsupportedError
from compiler.quantize.plan import RoundedWeight
from compiler.spec.recipes import (
    BF16,
    FP16,
    INT4_GROUPS,
    INT8_CHANNELS,
    INT8_DYNAMIC,
    INT8_STATIC,
    Dtype,
    Recipe,
    Scheme,
)

HALF_TYPES = {Dtype.FP16: torch.float16, Dtype.BF16: torch.bfloat16}
_GROUP_SIZES = (32, 24, 16, 40, 48, 20, 28, 36, 12, 8)
_CLIP_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_BLOCK = 128
_DAMPING = 0.02
_CHUNK = 1 << 22


def require_supported(recipe: Recipe) -> Scheme:
    """The scheme of the recipe's weights."""
    weights = recipe.weights
    if weights is None or weights not in (FP16, BF16, INT8_CHANNELS, replace(INT4_GROUPS, group=weights.group or 1)):
        raise UnsupportedError(f"the recipe {recipe.name} has weights that nothing rounds to: {weights}")
    if recipe.activations not in (None, FP16, BF16, INT8_DYNAMIC, INT8_STATIC):
        raise UnsupportedError(f"the recipe {recipe.name} has activations that nothing rounds to: {recipe.activations}")
    return weights


def group_size(columns: int, scheme: Scheme) -> int | None:
    """None for a scheme without groups, and where int4 groups would save nothing over int8."""
    return scheme.group and next((size for size in (scheme.group, *_GROUP_SIZES) if columns % size == 0), None)


def smoothed(matrix: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    return matrix if smoothing is None else matrix * smoothing.reshape(-1, *[1] * (matrix.dim() - 2))


def rounded(
    matrix: torch.Tensor,
    scheme: Scheme,
    smoothing: torch.Tensor | None = None,
    importance: torch.Tensor | None = None,
    hessian: torch.Tensor | None = None,
) -> RoundedWeight:
    """`importance` weighs each input channel's error, and `hessian` is the inputs' Gram matrix, both unsmoothed."""
    if scheme.is_cast:
        limit = torch.finfo(dtype := HALF_TYPES[scheme.dtype]).max
        return RoundedWeight(scheme, matrix.clamp(-limit, limit).to(dtype).contiguous(), checksum=checksum(matrix))
    rows = smoothed(matrix, smoothing).flatten(1)
    if (size := group_size(rows.shape[1], scheme)) is None:
        peaks = rows.abs().amax(1)
        scales = torch.where(peaks > 0, peaks, peaks.max().clamp(min=1e-8)).div(127).clamp(min=1e-20)
        values = (rows / scales[:, None]).round_().to(torch.int8).contiguous().reshape(matrix.shape)
        return RoundedWeight(INT8_CHANNELS, values, scales, None, smoothing, checksum(matrix))

    divisors = torch.ones(matrix.shape[1]) if smoothing is None else smoothing
    weights = (
        torch.ones_like(divisors) if importance is None else importance + 0.01 * importance.mean() + 1e-20
    ) / divisors.square()
    weights = weights.repeat_interleave(rows.shape[1] // len(weights)).reshape(-1, size)
    chunks = rows.reshape(len(rows), -1, size).split(max(_CHUNK // rows.shape[1], 1))
    scales, zeros = map(torch.cat, zip(*(_group_grids(chunk, weights) for chunk in chunks), strict=True))
    steps, offsets = (part.repeat_interleave(size, 1) for part in (scales, zeros))
    if hessian is None:
        values = _nearest(rows, steps, offsets)
    else:
        values = _compensating(rows, steps, offsets, hessian / divisors / divisors[:, None])
    parts = values.to(torch.int8).contiguous(), scales.half(), zeros.to(torch.int8)
    return RoundedWeight(replace(scheme, group=size), *parts, smoothing, checksum(matrix))


def restored(weight: RoundedWeight) -> torch.Tensor:
    """The float matrix that a stored weight stands for, flattened to [outputs, rest], smoothing included."""
    values = weight.values.flatten(1).float()
    if weight.scales is None:
        return values
    if weight.zeros is None:
        return values.mul_(weight.scales[:, None])
    groups = values.reshape(*weight.scales.shape, -1)
    return groups.sub_(weight.zeros[..., None]).mul_(weight.scales.float()[..., None]).flatten(1)


def checksum(matrix: torch.Tensor) -> list[float]:
    """Enough to tell a weight from a constant that took its place in a trace of another shape."""
    return [*matrix.shape, *matrix[:: max(len(matrix) // 8, 1)].flatten(1)[:, -1].tolist()]


def _nearest(values: torch.Tensor, steps: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return (values / steps).round_().add_(zeros).clamp_(-8, 7)


def _group_grids(groups: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each group, the scale and zero point with the least weighted error among a few clippings."""
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales, zeros, errors = [], [], []
    for ratio in _CLIP_RATIOS:
        scale = ((high - low) * ratio / 15).clamp(1e-7, 6e4).half().float()
        zero = (-8 - (low * ratio / scale).round()).clamp(-8, 7)
        error = _nearest(groups, scale[..., None], zero[..., None]).sub_(zero[..., None]).mul_(scale[..., None])
        scales.append(scale)
        zeros.append(zero)
        errors.append(error.sub_(groups).square_().mul_(weights).sum(-1))
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    return torch.stack(scales, -1).gather(-1, best)[..., 0], torch.stack(zeros, -1).gather(-1, best)[..., 0]


def _compensating(rows: torch.Tensor, steps: torch.Tensor, zeros: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """GPTQ (Frantar et al., 2022): round a column at a time, and let the later columns make up for its error."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order].double()
    hessian.diagonal().add_(_DAMPING * (hessian.diagonal() + hessian.diagonal().median()) + 1e-12)
    factor, failed = torch.linalg.cholesky_ex(hessian)
    if failed:
        return _nearest(rows, steps, zeros)
    spread = torch.linalg.cholesky(torch.cholesky_inverse(factor), upper=True).float()
    spread = spread / spread.diagonal()[:, None]
    columns, steps, zeros = (part.t()[order].contiguous() for part in (rows, steps, zeros))
    values, errors = torch.empty_like(columns), torch.empty_like(columns[:_BLOCK])
    for first in range(0, len(columns), _BLOCK):
        end = min(first + _BLOCK, len(columns))
        for at in range(first, end):
            column = columns[at] - spread[first:at, at] @ errors[: at - first]
            values[at] = _nearest(column, steps[at], zeros[at])
            errors[at - first] = column - (values[at] - zeros[at]) * steps[at]
        columns[end:].addmm_(spread[first:end, end:].t(), errors[: end - first], alpha=-1)
    return values[order.argsort()].t()
