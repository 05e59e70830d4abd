"""Quantized weights as modules, which keep the stored numbers and give the real ones by ops that stay in a graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from compiler.graph.torch_internals import quantized
from compiler.spec.recipes import Dtype, Granularity, Scheme

Tensor = torch.Tensor

FLOAT8_TYPES = {Dtype.FP8: torch.float8_e4m3fn, Dtype.FP8_E5M2: torch.float8_e5m2}
INT8_RANGE, _INT4_RANGE = (-128, 127), (-8, 7)
# The attribute that holds a module's quantized `weight`. Names leave out the parts that start with "_packed_".
HOLDER = "_packed_weight"
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class InputRounding:
    """How a layer rounds its input. A static scheme has a scale and a zero point, and a dynamic one finds its own."""

    scheme: Scheme
    scale: float = 1.0
    zero_point: int = 0
    limits: tuple[int, int] = INT8_RANGE
    smallest_scale: float = 1e-30
    largest_scale: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.scheme.granularity is Granularity.GROUP:
            return self._rounded(x.unflatten(-1, (-1, self.scheme.group))).flatten(-2)
        return self._rounded(x)

    def _rounded(self, x: Tensor) -> Tensor:
        scale, zero_point = self._grid(x) if self.scheme.dynamic else (self.scale, self.zero_point)
        if float8 := FLOAT8_TYPES.get(self.scheme.dtype):
            largest = torch.finfo(float8).max
            return (x / scale).clamp(-largest, largest).to(float8).float() * scale
        grid = scale, zero_point, *self.limits, torch.int8
        if self.scheme.granularity is Granularity.TENSOR:
            return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *grid), *grid)
        return quantized.dequantize_per_token(quantized.quantize_per_token(x, *grid), *grid, torch.float32)

    def _grid(self, x: Tensor) -> tuple[Tensor, Tensor]:
        per_token = self.scheme.granularity is not Granularity.TENSOR
        axes, (low, high) = [-1] if per_token else list(range(x.dim())), self.limits
        if self.scheme.symmetric:
            float8 = FLOAT8_TYPES.get(self.scheme.dtype)
            scale = x.abs().amax(axes, per_token) / (torch.finfo(float8).max if float8 else (high - low) / 2)
            return scale.clamp(self.smallest_scale, self.largest_scale), torch.zeros(scale.shape, dtype=torch.int32)
        least, most = x.amin(axes, per_token).clamp(max=0), x.amax(axes, per_token).clamp(min=0)
        scale = ((most - least) / (high - low)).clamp(self.smallest_scale, self.largest_scale)
        return scale, (low - (least / scale).round()).clamp(low, high).int()


class QuantizedWeight(torch.nn.Module):
    """Its last axis is the layer's input channels."""

    weight: Tensor
    # What a linear layer does to its input first: multiply each channel, then round.
    input_factors: Tensor | None
    input_rounding: InputRounding | None = None
    # The input channel of each stored column, where the columns are not stored in order.
    column_order: Tensor | None

    def __init__(self, shape: Sequence[int], **stored: Tensor | None) -> None:
        super().__init__()
        self.shape, self.training = tuple(shape), False
        for name, tensor in {"input_factors": None, "column_order": None, **stored}.items():
            self.register_buffer(name, tensor)

    def as_stored(self) -> Tensor:
        """The float32 values, with the columns in their stored order."""
        raise NotImplementedError

    def dequantized(self) -> Tensor:
        real = self.as_stored()
        return real if self.column_order is None else real.index_select(-1, self.column_order.argsort())

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        inputs = x.float() if self.input_factors is None else x.float() * self.input_factors
        if self.input_rounding is not None:
            inputs = self.input_rounding(inputs)
        if self.column_order is not None:  # an input is far smaller than the weight
            inputs = inputs.index_select(-1, self.column_order)
        return F.linear(inputs, self.as_stored(), None if bias is None else bias.float()).to(x.dtype)


class IntegerWeight(QuantizedWeight):
    """`(values - zero_points) * scales`. The values are signed, one to an int8, and the others are [rows, groups]."""

    scales: Tensor
    zero_points: Tensor | None

    def __init__(self, scheme: Scheme, values: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> None:
        rows, columns = math.prod(values.shape[:-1]), values.shape[-1]
        self.is_int4, self.group = scheme.dtype is Dtype.INT4, min(scheme.group or columns, columns)
        groups = -(-columns // self.group)

        def by_row(part: Tensor) -> Tensor:
            return part.reshape(1, 1).expand(rows, groups) if part.numel() == 1 else part.reshape(rows, groups)

        if zero_points is not None:
            # The op subtracts in the wider of the two types, which must hold the difference.
            zero_points = by_row(zero_points.to(torch.int8 if self.is_int4 else torch.int16))
            zero_points = zero_points if zero_points.any() else None
        stored = _padded(values.reshape(rows, columns), [1, self.group])
        super().__init__(values.shape, weight=stored, scales=by_row(scales), zero_points=zero_points)

    def as_stored(self) -> Tensor:
        scales, zero_points = self.scales.float(), self.zero_points
        if self.is_int4 or scales.shape[1] > 1:
            storage = *(_INT4_RANGE if self.is_int4 else INT8_RANGE), torch.int8
            real = quantized.dequantize_per_channel_group(
                self.weight, scales, zero_points, *storage, self.group, torch.float32
            )
        else:
            zero_points = None if zero_points is None else zero_points.flatten().long()
            real = quantized.dequantize_per_channel(
                self.weight, scales.flatten(), zero_points, 0, *INT8_RANGE, torch.int8
            )
        return _cropped(real, (real.shape[0], self.shape[-1])).reshape(self.shape)


class Float8Weight(QuantizedWeight):
    """`values * scales`, with one scale for each `block` of the last two axes."""

    scales: Tensor

    def __init__(self, values: Tensor, scales: Tensor, block: Sequence[int]) -> None:
        self.block = [min(size, whole) for size, whole in zip(block, values.shape[-2:], strict=True)]
        super().__init__(values.shape, weight=values, scales=scales)

    def as_stored(self) -> Tensor:
        real, scales = self.weight.float(), self.scales.float()
        pairs = zip(self.block, self.shape[-2:], strict=True)
        if all(size in (1, whole) for size, whole in pairs):
            return real * scales
        blocks = _padded(real, self.block).unflatten(-1, (-1, self.block[1])).unflatten(-3, (-1, self.block[0]))
        return _cropped((blocks * scales[..., :, None, :, None]).flatten(-2).flatten(-3, -2), self.shape)


class CodebookWeight(QuantizedWeight):
    """Each byte stands for a row of `table`, and each run of `group` bytes has a scale, which may be quantized too."""

    table: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        codes: Tensor,
        table: Tensor,
        group: int,
        scales: Tensor | QuantizedWeight | None = None,
        offset: float = 0.0,
    ) -> None:
        super().__init__(shape, weight=_padded(codes.reshape(1, -1), [1, group]).reshape(-1, group), table=table)
        self.offset = offset
        if isinstance(scales, QuantizedWeight):
            self.scales: Tensor | QuantizedWeight | None = scales
        else:
            self.register_buffer("scales", scales)

    def as_stored(self) -> Tensor:
        real = F.embedding(self.weight.int(), self.table).flatten(1)
        if self.scales is not None:
            scales = self.scales.dequantized() if isinstance(self.scales, QuantizedWeight) else self.scales
            real = real * scales.reshape(-1, 1)
        real = real + self.offset if self.offset else real
        return _cropped(real.flatten(), [math.prod(self.shape)]).reshape(self.shape)


class AdaptedWeight(QuantizedWeight):
    """A quantized weight plus `up @ down`. Merging the two would round the weight again, so they stay apart."""

    down: Tensor
    up: Tensor

    def __init__(self, base: QuantizedWeight, up: Tensor, down: Tensor) -> None:
        super().__init__(base.shape, up=up, down=down)
        self._packed_base = base

    def as_stored(self) -> Tensor:
        return self._packed_base.dequantized().addmm(self.up, self.down)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._packed_base.linear(x, bias) + F.linear(F.linear(x, self.down), self.up)


def nibble_table(codebook: Tensor, high_first: bool) -> Tensor:
    """The two values of each byte."""
    byte = torch.arange(256)
    pairs = torch.stack([codebook[byte & 15], codebook[byte >> 4]], 1).float()
    return pairs.flip(1) if high_first else pairs


def e2m1_weight(shape: Sequence[int], codes: Tensor, group: int, scales: QuantizedWeight) -> CodebookWeight:
    """Four-bit floats, low nibble first, with a scale for each `group` of them."""
    table = nibble_table(torch.tensor([*_E2M1, *(-value for value in _E2M1)]), high_first=False)
    return CodebookWeight(shape, codes, table, group // 2, scales)


def e8m0_scales(exponents: Tensor) -> CodebookWeight:
    """Powers of two, each stored as its exponent plus 127. The last code is NaN."""
    powers = torch.tensor([[2.0 ** (code - 127)] for code in range(255)] + [[math.nan]])
    return CodebookWeight(exponents.shape, exponents.view(torch.uint8), powers, exponents.shape[-1])


def _padded(x: Tensor, multiples: Sequence[int]) -> Tensor:
    rows, columns = (-size % multiple for size, multiple in zip(x.shape[-2:], multiples, strict=True))
    return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _cropped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else x[tuple(map(slice, shape))]


def quantized_count(module: torch.nn.Module) -> int:
    """How many values the quantized weights under a module stand for."""
    found, pending = set(), [module]
    while pending:
        if isinstance(part := pending.pop(), QuantizedWeight):
            found.add(part)
        else:
            pending += part.children()
    return sum(math.prod(weight.shape) for weight in found)


def install(module: torch.nn.Module, name: str, weight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> bool:
    """Puts `weight` in the place of the module's tensor `name`. Tells whether the layer's input is handled too."""
    holder = HOLDER if name == "weight" else f"{name}_quantized"
    delattr(module, name)
    module.add_module(holder, weight)
    members: dict[str, object] = {name: property(lambda self: getattr(self, holder).dequantized().to(dtype))}
    is_linear = name == "weight" and type(module).forward is torch.nn.Linear.forward
    if is_linear:
        members["forward"] = lambda self, input: getattr(self, holder).linear(input, self.bias)
    module.__class__ = type(type(module).__name__, (type(module),), members)
    return is_linear or (weight.input_rounding is None and weight.input_factors is None)
