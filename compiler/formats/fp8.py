"""Floats of eight bits, with a scale for each output channel or for each block."""

import torch

from compiler.formats.base import (
    Format,
    Parameters,
    QuantizedTensor,
    Tensor,
    by_channel,
    cropped,
    padded,
    peak_scales,
    register_format,
)
from compiler.spec.recipes import FP8_CHANNELS, FP16, Dtype, Scheme

FLOAT8_TYPES: dict[str, torch.dtype] = {Dtype.FP8: torch.float8_e4m3fn, Dtype.FP8_E5M2: torch.float8_e5m2}


class Float8(Format):
    bits, wider = 8, FP16

    def __init__(self, dtype: str) -> None:
        self.dtype, self.storage = dtype, FLOAT8_TYPES[dtype]
        self.largest = torch.finfo(self.storage).max

    def can_quantize(self, scheme: Scheme) -> bool:
        return scheme == FP8_CHANNELS

    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        return peak_scales(groups, self.largest), None

    def nearest(self, steps: Tensor, zeros: Tensor | None) -> Tensor:
        return steps.clamp(-self.largest, self.largest).to(self.storage).float()

    def encode(self, levels: Tensor, zeros: Tensor | None) -> Tensor:
        return levels.to(self.storage)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        return by_channel(scheme, codes, scales, self.largest)

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        """Scales are a vector along the first axis, or have the values' rank and cover blocks of the last two axes."""
        assert x.scales is not None
        real, scales = x.values.float(), x.scales.float()
        if scales.dim() == 1:
            return real * scales.reshape(-1, *[1] * (real.dim() - 1))
        if all(count in (1, whole) for count, whole in zip(scales.shape[-2:], real.shape[-2:], strict=True)):
            return real * scales
        rows = real.shape[-2] if scales.shape[-2] == 1 else x.scheme.block_rows
        columns = min(x.scheme.group or real.shape[-1], real.shape[-1])
        blocks = padded(real, rows, columns).unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
        return cropped((blocks * scales[..., :, None, :, None]).flatten(-2).flatten(-3, -2), real.shape)


for _dtype in FLOAT8_TYPES:
    register_format(Float8(_dtype))
