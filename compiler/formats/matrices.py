"""Round a weight to the form in which it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from compiler.errors import UnsupportedError
from compiler.formats.gptq import Compensation
from compiler.graph.weights import loaded, row_chunks
from compiler.spec.recipes import (
    BF16,
    FP8_CHANNELS,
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


@dataclass(eq=False)
class QuantizedMatrix:
    """Output channels (or an embedding's rows) are along the first axis.

    int4 is flattened to a matrix and packed: a group's first half is in the low nibbles, and its second in the high.
    """

    scheme: Scheme
    values: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    # Each input channel of the original was multiplied by this.
    smoothing: torch.Tensor | None = None
    checksum: list[float] = field(default_factory=list)


def require_supported(recipe: Recipe) -> Scheme:
    """The scheme of the recipe's weights."""
    weights = recipe.weights
    even = max((weights and weights.group) or 0, 2) // 2 * 2
    if weights is None or weights not in (FP16, BF16, FP8_CHANNELS, INT8_CHANNELS, replace(INT4_GROUPS, group=even)):
        raise UnsupportedError(f"the recipe {recipe.name} has weights that nothing rounds to: {weights}")
    if recipe.activations not in (None, FP16, BF16, INT8_DYNAMIC, INT8_STATIC):
        raise UnsupportedError(f"the recipe {recipe.name} has activations that nothing rounds to: {recipe.activations}")
    return weights


def group_size(columns: int, scheme: Scheme) -> int | None:
    """None for a scheme without groups, and where int4 groups would save nothing over int8."""
    return scheme.group and next((size for size in (scheme.group, *_GROUP_SIZES) if columns % size == 0), None)


def smoothed(matrix: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    return matrix if smoothing is None else matrix * smoothing.reshape(-1, *[1] * (matrix.dim() - 2))


def quantize_matrix(
    matrix: torch.Tensor,
    scheme: Scheme,
    smoothing: torch.Tensor | None = None,
    importance: torch.Tensor | None = None,
    compensation: Sequence[Compensation] = (),
) -> QuantizedMatrix:
    """`importance` weighs each input channel's error, before smoothing."""
    chunks = (smoothed(rows, smoothing).flatten(1) for rows in row_chunks(matrix))
    if scheme.is_cast:
        limit = torch.finfo(dtype := HALF_TYPES[scheme.dtype]).max
        values = torch.cat([rows.clamp(-limit, limit).to(dtype) for rows in chunks])
        return QuantizedMatrix(scheme, values.reshape(matrix.shape), checksum=checksum(matrix))
    columns = matrix.shape[1:].numel()
    if (size := group_size(columns, scheme)) is None:
        scheme = scheme if scheme == FP8_CHANNELS else INT8_CHANNELS
        values, peaks = map(torch.cat, zip(*(to_bytes(rows, scheme) for rows in chunks), strict=True))
        scales = channel_scales(torch.where(peaks > 0, peaks, peaks.max().clamp(min=1e-8)), scheme)
        return QuantizedMatrix(scheme, values.reshape(matrix.shape), scales, None, smoothing, checksum(matrix))

    weights = torch.ones(matrix.shape[1]) if importance is None else importance + 0.01 * importance.mean() + 1e-20
    weights = weights if smoothing is None else weights / smoothing.square()
    weights = weights.repeat_interleave(columns // len(weights)).reshape(-1, size)
    values, scales, zeros = map(torch.cat, zip(*(_to_int4(rows, weights) for rows in chunks), strict=True))
    for part in compensation:
        span = slice(part.first, part.first + len(part.order))
        unrounded = smoothed(loaded(matrix[:, span]), None if smoothing is None else smoothing[span])
        values[:, span] = part.rounded(unrounded, scales, zeros, size)
    halves = values.reshape(len(values), -1, 2, size // 2)
    packed = ((halves[:, :, 0] & 15) | (halves[:, :, 1] << 4)).flatten(1)
    return QuantizedMatrix(replace(scheme, group=size), packed, scales.half(), zeros, smoothing, checksum(matrix))


def unpacked(weight: QuantizedMatrix) -> torch.Tensor:
    """The values, one to an element."""
    if weight.scheme.group is None:
        return weight.values
    pairs = weight.values.reshape(len(weight.values), -1, weight.scheme.group // 2)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], 2).flatten(1)


def restored(weight: QuantizedMatrix) -> torch.Tensor:
    """The float matrix that a stored weight stands for, flattened to [outputs, rest], smoothing included."""
    values, scales, zeros = loaded((unpacked(weight).flatten(1), weight.scales, weight.zeros))
    if scales is None:
        return values.float()
    if zeros is None:
        return values.float().mul_(scales[:, None])
    return values.float().reshape(*scales.shape, -1).sub_(zeros[..., None]).mul_(scales.float()[..., None]).flatten(1)


def checksum(matrix: torch.Tensor) -> list[float]:
    """Enough to tell a weight from a constant that took its place in a trace of another shape."""
    return [*matrix.shape, *matrix[:: max(len(matrix) // 8, 1)].flatten(1)[:, -1].tolist()]


def channel_scales(peaks: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    return (peaks / (448 if scheme == FP8_CHANNELS else 127)).clamp(min=1e-20)


def to_bytes(rows: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 or float8 values, and each row's largest magnitude."""
    peaks = rows.abs().amax(1)
    steps = rows / channel_scales(peaks, scheme)[:, None]
    return steps.to(torch.float8_e4m3fn) if scheme == FP8_CHANNELS else steps.round_().to(torch.int8), peaks


def _to_int4(rows: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Values, scales and zero points: for each group, those with the least weighted error among a few clippings."""
    # Groups lie along the last axis, since PyTorch is slow on short rows.
    groups, weights = rows.reshape(len(rows), *weights.shape).movedim(-1, 0).contiguous(), weights.t()[:, None]
    weights = weights.expand_as(groups).contiguous()
    low, high = groups.amin(0).clamp(max=0), groups.amax(0).clamp(min=0)
    ratios = torch.tensor(_CLIP_RATIOS)[:, None, None]
    scales = ((high - low) * ratios / 15).clamp(1e-7, 6e4).half().float()
    zeros = (-8 - (low * ratios / scales).round()).clamp(-8, 7)
    errors, steps, nearest = torch.empty_like(scales), torch.empty_like(groups), torch.empty_like(groups)
    for scale, least, most, error in zip(scales, -8 - zeros, 7 - zeros, errors, strict=True):
        torch.round(torch.div(groups, scale, out=steps), out=nearest).clamp_(least, most)
        torch.sum(nearest.sub_(steps).square_().mul_(weights), 0, out=error)
    best = (errors * scales.square()).min(0, keepdim=True).indices
    scale, zero = scales.gather(0, best)[0], zeros.gather(0, best)[0]
    values = torch.div(groups, scale, out=steps).round_().add_(zero).clamp_(-8, 7).to(torch.int8)
    return values.movedim(0, -1).flatten(1), scale, zero.to(torch.int8)
