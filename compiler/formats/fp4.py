"""Floats of four bits (E2M1). With a power of two as the scale of each 32, that is OCP's MXFP4."""

import math

import torch

from compiler.formats.base import Format, Parameters, QuantizedTensor, Tensor, register_format
from compiler.spec.recipes import INT8_CHANNELS, MXFP4, Dtype, Scheme

_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
# Twice each of those, as the nibbles of one int32.
_DOUBLED_MAGNITUDES = torch.tensor(0xC8643210 - 2**32, dtype=torch.int32)
_NIBBLES = torch.tensor([0, 4], dtype=torch.int32)
_EXPONENT_BIAS = 127
_POWERS = torch.tensor([2.0 ** (code - _EXPONENT_BIAS) for code in range(255)] + [math.nan])
# Far enough from the subnormals, which some runtimes flush to zero.
_LEAST_EXPONENT = -100


class Float4(Format):
    dtype, bits = Dtype.FP4, 4

    def can_quantize(self, scheme: Scheme) -> bool:
        return scheme == MXFP4

    def for_columns(self, scheme: Scheme, columns: int) -> Scheme:
        return INT8_CHANNELS if columns % (scheme.group or 1) else scheme

    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        """OCP's own choice of exponent clips values between 6 and 8 steps, so the next one up is tried too."""
        exponents = (groups.abs().amax(-1).log2().floor() - 2).clamp(min=_LEAST_EXPONENT)
        return self.least_error(groups, importance, torch.stack([exponents, exponents + 1]).exp2())

    def nearest(self, steps: Tensor, zeros: Tensor | None) -> Tensor:
        spacing = (steps.abs() / 2).floor_().clamp_(0.5, 2)
        return (steps / spacing).round_().mul_(spacing).clamp_(-6, 6)

    def encode(self, levels: Tensor, zeros: Tensor | None) -> Tensor:
        return (torch.bucketize(levels.abs().contiguous(), _MAGNITUDES) + 8 * (levels < 0)).to(torch.uint8)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        codes, exponents = codes.flatten(1), scales.log2().round() + _EXPONENT_BIAS
        return QuantizedTensor(scheme, codes[:, ::2] | (codes[:, 1::2] << 4), exponents.to(torch.uint8))

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        """Values are two to a byte, low nibble first. Scales are floats, or bytes that stand for powers of two."""
        assert x.scales is not None and x.scheme.group is not None
        # Arithmetic, which a runtime can fuse with the product, as it cannot a lookup.
        codes = (x.values.reshape(len(x.values), -1, x.scheme.group // 2, 1).int() >> _NIBBLES) & 15
        doubled = ((_DOUBLED_MAGNITUDES >> ((codes & 7) << 2)) & 15) * (1 - ((codes >> 2) & 2))
        scales = powers_of_two(x.scales) if x.scales.dtype == torch.uint8 else x.scales
        return doubled.float() * 0.5 * scales.reshape(len(x.values), -1, 1, 1)


def powers_of_two(exponents: Tensor) -> Tensor:
    """The values of E8M0 bytes, each of which is an exponent plus 127. The last code is NaN."""
    return _POWERS[exponents.int()]


register_format(Float4())
