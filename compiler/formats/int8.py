"""Signed bytes."""

from dataclasses import replace

import torch

from compiler.formats.base import (
    Format,
    Parameters,
    QuantizedTensor,
    Tensor,
    by_channel,
    peak_scales,
    register_format,
)
from compiler.graph.torch_internals import quantized
from compiler.spec.recipes import FP16, INT8_CHANNELS, Dtype, Scheme

INT8_RANGE = (-128, 127)


class Int8(Format):
    dtype, bits, wider = Dtype.INT8, 8, FP16
    largest = 127

    def can_quantize(self, scheme: Scheme) -> bool:
        return scheme == INT8_CHANNELS

    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        return peak_scales(groups, self.largest), None

    def nearest(self, steps: Tensor, zeros: Tensor | None) -> Tensor:
        return steps.round().clamp_(-self.largest, self.largest)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        return replace(by_channel(scheme, codes, scales, self.largest), is_narrow_range=True)

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        assert x.scales is not None
        if x.scales.numel() > len(x.values):
            return dequantize_groups(x.values, x.scales, x.zeros, INT8_RANGE)
        zeros = None if x.zeros is None else x.zeros.flatten().long()
        limits = (-127, 127) if x.is_narrow_range else INT8_RANGE
        return quantized.dequantize_per_channel(x.values, x.scales.float().flatten(), zeros, 0, *limits, torch.int8)

    def squared_errors(self, rows: Tensor, scheme: Scheme) -> Tensor:
        return (rows.abs().amax(1, keepdim=True) / self.largest).square() / 12


class Int7(Int8):
    dtype, bits, largest = Dtype.INT7, 7, 63

    def can_quantize(self, scheme: Scheme) -> bool:
        return False


def dequantize_groups(values: Tensor, scales: Tensor, zeros: Tensor | None, limits: tuple[int, int]) -> Tensor:
    """Integers within `limits`, one to a byte. Lowering stores them two to a byte if the limits allow it."""
    size = values.shape[1] // scales.shape[1]
    return quantized.dequantize_per_channel_group(
        values, scales.float(), zeros, *limits, torch.int8, size, torch.float32
    )


def scale_and_zero_point(low: float, high: float) -> tuple[float, int]:
    """The int8 quantization parameters of a tensor with this range. The scale is a float32, as in the program."""
    scale = float(torch.tensor((high - low) / 255 or 1.0).clamp(min=1e-12))
    return scale, min(max(-128 - round(low / scale), -128), 127)


register_format(Int8())
register_format(Int7())
