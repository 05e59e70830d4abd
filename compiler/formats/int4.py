"""Integers of four bits: in groups with a zero point each, or with one scale for each output channel."""

from dataclasses import replace

import torch

from compiler.formats.base import (
    Format,
    Parameters,
    QuantizedTensor,
    Tensor,
    by_channel,
    in_groups,
    peak_scales,
    register_format,
)
from compiler.formats.int8 import dequantize_groups
from compiler.graph.weights import loaded
from compiler.spec.recipes import INT4_CHANNELS, INT4_GROUPS, INT8_CHANNELS, Dtype, Scheme

INT4_RANGE = (-8, 7)
# The shares of a group's range, and of a whole row's, that are tried. The values beyond are clipped.
_GROUP_CLIPPINGS = (1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.8, 0.7)
_ROW_CLIPPINGS = (1.0, 0.9, 0.82, 0.75, 0.68, 0.62, 0.56, 0.5, 0.42, 0.33)
# A shorter row, such as a depthwise kernel, takes hardly more room than its scale and its bias.
_SHORT_ROW = 32


class Int4(Format):
    dtype: str = Dtype.INT4
    bits = 4

    def can_quantize(self, scheme: Scheme) -> bool:
        return scheme == INT4_CHANNELS or has_even_groups(scheme, INT4_GROUPS)

    def for_columns(self, scheme: Scheme, columns: int) -> Scheme:
        return INT8_CHANNELS if scheme.group is None and columns < _SHORT_ROW else super().for_columns(scheme, columns)

    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        if scheme.symmetric:
            candidates = peak_scales(groups, 7) * torch.tensor(_ROW_CLIPPINGS)[:, None, None]
            return self.least_error(groups, importance, candidates.clamp(min=1e-20))
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        shares = torch.tensor(_GROUP_CLIPPINGS)[:, None, None]
        scales = ((high - low) * shares / 15).clamp(max=5e4)
        units = _units(scales[0])
        # A group far below its row's largest keeps a scale of its own, which costs the weight its `as_bytes`.
        is_apart = (scales[0] > 2**-24) & (scales[0] < units / 2)
        scales = torch.where(is_apart, scales.bfloat16().half().float(), (scales / units).round().clamp(min=1) * units)
        zeros = (-0.5 - (low + high) / 2 / scales).round().clamp(*INT4_RANGE)
        return self.least_error(groups, importance, scales, zeros)

    def nearest(self, steps: Tensor, zeros: Tensor | None) -> Tensor:
        return steps.round().clamp_(*INT4_RANGE) if zeros is None else steps.round().clamp_(-8 - zeros, 7 - zeros)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        if zeros is None:  # one to a byte, as integer lowering takes them
            return by_channel(scheme, codes, scales, 7)
        return QuantizedTensor(scheme, two_to_a_byte(codes, scheme), scales.half(), zeros.to(torch.int8))

    def unpack(self, stored: QuantizedTensor) -> QuantizedTensor:
        if stored.scheme.group is None:
            return stored
        pairs = stored.values.reshape(len(stored.values), -1, stored.scheme.group // 2)
        return replace(stored, values=torch.stack([pairs << 4 >> 4, pairs >> 4], 2).flatten(1))

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        assert x.scales is not None
        return dequantize_groups(x.values.flatten(1), x.scales.reshape(len(x.values), -1), x.zeros, INT4_RANGE)

    def parameter_bits(self, stored: QuantizedTensor) -> int:
        if stored.scales is None or stored.zeros is None or (levels := as_bytes(stored.scales)) is None:
            return super().parameter_bits(stored)
        return 8 * sum(part.nbytes for part in (*levels, stored.zeros))

    def squared_errors(self, rows: Tensor, scheme: Scheme) -> Tensor:
        if scheme.group is None:  # clipping takes a step part of the way from a seventh of the peak to 0.3 deviations
            return rows.abs().amax(1, keepdim=True) / 7 * 0.3 * rows.square().mean(1, keepdim=True).sqrt() / 12
        groups = in_groups(rows, scheme)
        return ((groups.amax(-1) - groups.amin(-1)) / 15).square() / 12


def as_bytes(scales: Tensor) -> tuple[Tensor, Tensor] | None:
    """Scales of [rows, groups] as a byte for each group and a float for each row, if that is exact and smaller."""
    scales = loaded(scales).float()
    multiples = (scales / (units := _units(scales))).to(torch.uint8)
    return (multiples, units) if scales.shape[1] > 4 and torch.equal(multiples * units, scales) else None


def _units(scales: Tensor) -> Tensor:
    """For each row, the least power of two in float16 of which its largest scale is at most 255.

    A whole number of those is exact in both 16-bit floats, and LiteRT's kernel needs a bfloat16.
    """
    return (scales.amax(1, keepdim=True).double() / 255).log2().ceil().clamp(min=-24).exp2().float()


def has_even_groups(scheme: Scheme, usual: Scheme) -> bool:
    """Whether the scheme is the usual one with groups of any size that fills whole bytes."""
    size = scheme.group or 0
    return size > 0 and size % 2 == 0 and scheme == usual.with_group(size)


def two_to_a_byte(codes: Tensor, scheme: Scheme) -> Tensor:
    """A group's first half goes in the low nibbles, and its second in the high."""
    low, high = in_groups(codes.flatten(1), scheme).chunk(2, -1)
    return ((low & 15) | (high << 4)).flatten(1)


register_format(Int4())
