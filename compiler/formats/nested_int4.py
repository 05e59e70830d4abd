"""Integers of four bits whose groups' scales are whole multiples of their channel's, as in QServe (Lin et al., 2024).

A value times its group's multiplier is an int8. So the weight is nearly as exact as with a float scale for each group,
and a product still runs in int8.
"""

import torch

from compiler.formats.base import Parameters, QuantizedTensor, Tensor, register_format
from compiler.formats.int4 import INT4_RANGE, Int4, has_even_groups, two_to_a_byte
from compiler.formats.int8 import INT8_RANGE, dequantize_groups
from compiler.graph.torch_internals import quantized
from compiler.spec.recipes import NESTED_INT4, Dtype, Scheme

_LARGEST_MULTIPLIER = 15
# The levels that are tried for a group's largest value. A multiplier has a sign, so that value can always take -8.
_PEAK_LEVELS = (-8.0, -8.7, -7.5, -7.0, 7.0)


class NestedInt4(Int4):
    dtype = Dtype.NESTED_INT4

    def can_quantize(self, scheme: Scheme) -> bool:
        return has_even_groups(scheme, NESTED_INT4)

    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        peaks = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0]
        peaks = torch.where(peaks.abs() > 1e-18, peaks, 1e-18)
        free, _ = self.least_error(groups, importance, peaks / torch.tensor(_PEAK_LEVELS)[:, None, None])
        unit = _channel_scales(free)
        sizes = (free.abs() / unit).round()
        # The largest stays, since it is what gives the channel its scale.
        sizes = sizes + torch.tensor([0.0, -1.0, 1.0])[:, None, None] * (sizes < _LARGEST_MULTIPLIER)
        return self.least_error(groups, importance, sizes.clamp(min=1) * free.sign() * unit)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        unit = _channel_scales(scales)
        multipliers = (scales / unit).round().to(torch.int8)
        return QuantizedTensor(scheme, two_to_a_byte(codes, scheme), unit.flatten(), multipliers=multipliers)

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        assert x.multipliers is not None
        values = dequantize_groups(x.values, x.multipliers, None, INT4_RANGE).to(torch.int8)
        return quantized.dequantize_per_channel(values, x.scales, None, 0, *INT8_RANGE, torch.int8)


def _channel_scales(group_scales: Tensor) -> Tensor:
    return group_scales.abs().amax(1, keepdim=True) / _LARGEST_MULTIPLIER


register_format(NestedInt4())
