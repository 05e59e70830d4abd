"""Quantize a layer's weight in any format, a few rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.formats.base import FORMATS, QuantizedTensor, format_of, in_groups
from compiler.formats.gptq import GPTQ_WEIGHTS, Compensation, compensated_rows
from compiler.graph.weights import loaded, row_chunks
from compiler.spec.recipes import BF16, FP16, INT8_DYNAMIC, INT8_STATIC, Recipe, Scheme


@dataclass(eq=False)
class QuantizedMatrix(QuantizedTensor):
    """A weight as a plan holds it."""

    # Each input channel of the original was multiplied by this.
    smoothing: torch.Tensor | None = None
    checksum: list[float] = field(default_factory=list)

    def is_of(self, matrix: torch.Tensor) -> bool:
        """Whether it was made from this matrix. A rotated one may differ in its last bits from machine to machine."""
        found, rank = checksum(matrix), matrix.dim()
        if len(found) != len(self.checksum) or found[:rank] != self.checksum[:rank]:
            return False
        now, then = torch.tensor(found[rank:]), torch.tensor(self.checksum[rank:])
        return bool((now - then).abs().max() <= 1e-4 * then.abs().max())


def require_supported(recipe: Recipe) -> Scheme:
    """The scheme of the recipe's weights. Raises if no format quantizes to one of its schemes."""
    weights = recipe.weights
    if weights is None or weights.dtype not in FORMATS or not format_of(weights).can_quantize(weights):
        raise UnsupportedError(f"the recipe {recipe.name} has weights that no format quantizes to: {weights}")
    if recipe.activations not in (None, FP16, BF16, INT8_DYNAMIC, INT8_STATIC):
        raise UnsupportedError(
            f"the recipe {recipe.name} has activations that no format quantizes to: {recipe.activations}"
        )
    return weights


def scheme_for(matrix: torch.Tensor, scheme: Scheme) -> Scheme:
    """The scheme that this weight gets when a recipe asks for `scheme`."""
    return format_of(scheme).for_columns(scheme, matrix.shape[1:].numel())


def smoothed(matrix: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    return matrix if smoothing is None else matrix * smoothing.reshape(-1, *[1] * (matrix.dim() - 2))


def quantize_matrix(
    matrix: torch.Tensor,
    scheme: Scheme,
    smoothing: torch.Tensor | None = None,
    importance: torch.Tensor | None = None,
    compensation: Sequence[Compensation] = (),
    output_gram: torch.Tensor | None = None,
) -> QuantizedMatrix:
    """Quantizes a weight by the scheme.

    `importance` weighs each input channel's error, before smoothing. With `compensation`, rounding is GPTQ's, and
    with `output_gram` too, rows make up for each other.
    """
    scheme, columns = scheme_for(matrix, scheme), matrix.shape[1:].numel()
    format, size = format_of(scheme), scheme.group or columns
    importance = torch.ones(matrix.shape[1]) if importance is None else importance + 0.01 * importance.mean() + 1e-20
    importance = importance if smoothing is None else importance / smoothing.square()
    importance = torch.cat([part.importance for part in compensation]) if compensation else importance
    importance = importance.repeat_interleave(columns // len(importance)).reshape(-1, size)

    if compensation and output_gram is not None:
        shares = compensated_rows(smoothed(loaded(matrix), smoothing), output_gram)
        found = [(rows, *_rounded(values, scheme, importance, compensation)) for rows, values in shares]
        order, codes, scales, zeros = _joined(found)
        back = order.argsort()
        codes, scales, zeros = codes[back], scales[back], None if zeros is None else zeros[back]
    else:
        # GPTQ takes a step in Python for each column, so it gets more rows at a time.
        chunks = row_chunks(matrix, GPTQ_WEIGHTS) if compensation else row_chunks(matrix)
        pieces = (smoothed(rows.clone() if compensation else rows, smoothing).flatten(1) for rows in chunks)
        codes, scales, zeros = _joined([_rounded(rows, scheme, importance, compensation) for rows in pieces])
    stored = format.pack(scheme, codes.reshape(matrix.shape), scales, zeros)
    return QuantizedMatrix(**vars(stored), smoothing=smoothing, checksum=checksum(matrix))


def _rounded(
    rows: torch.Tensor, scheme: Scheme, importance: torch.Tensor, compensation: Sequence[Compensation] = ()
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The codes, scales and zero points of some rows. With `compensation`, their errors take their place."""
    format, groups = format_of(scheme), in_groups(rows, scheme)
    scales, zeros = format.parameters(groups, scheme, importance)
    offsets = None if zeros is None else zeros[..., None]
    codes = format.encode(format.nearest(groups / scales[..., None], offsets), offsets).flatten(1)
    for part in compensation:
        span = slice(part.first, part.first + len(part.order))
        codes[:, span], rows[:, span] = part.codes(rows[:, span], format, scales, zeros, groups.shape[-1])
    return codes, scales, zeros


def _joined(shares: Sequence[tuple[torch.Tensor | None, ...]]) -> list[Any]:
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*shares, strict=True)]


def restored(weight: QuantizedTensor) -> torch.Tensor:
    """The float matrix that a stored weight stands for, flattened to [outputs, rest], smoothing included."""
    format = format_of(weight.scheme)
    in_memory = type(weight)(**loaded(vars(weight)))
    return format.dequantize(format.unpack(in_memory)).reshape(len(weight.values), -1)


def stored_bits(weight: QuantizedTensor, count: int) -> int:
    """The size of a weight of `count` values, with its quantization parameters."""
    format = format_of(weight.scheme)
    return count * format.bits + format.parameter_bits(weight)


def checksum(matrix: torch.Tensor) -> list[float]:
    """Enough to tell a weight from a constant that took its place in a trace of another shape."""
    return [*matrix.shape, *matrix[:: max(len(matrix) // 8, 1)].flatten(1)[:, -1].tolist()]
