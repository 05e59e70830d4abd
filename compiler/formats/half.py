"""16-bit floats, which need no scales."""

import torch

from compiler.formats.base import Format, Parameters, QuantizedTensor, Tensor, register_format
from compiler.spec.recipes import Dtype, Scheme

HALF_TYPES: dict[str, torch.dtype] = {Dtype.FP16: torch.float16, Dtype.BF16: torch.bfloat16}


class Half(Format):
    bits, wider = 16, None

    def __init__(self, dtype: str) -> None:
        self.dtype, self.storage = dtype, HALF_TYPES[dtype]

    def can_quantize(self, scheme: Scheme) -> bool:
        return scheme == Scheme(self.dtype)

    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        return torch.ones(groups.shape[:2]), None

    def nearest(self, steps: Tensor, zeros: Tensor | None) -> Tensor:
        largest = torch.finfo(self.storage).max
        return steps.clamp(-largest, largest).to(self.storage).float()

    def encode(self, levels: Tensor, zeros: Tensor | None) -> Tensor:
        return levels.to(self.storage)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        return QuantizedTensor(scheme, codes)

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        return x.values.float()


for _dtype in HALF_TYPES:
    register_format(Half(_dtype))
