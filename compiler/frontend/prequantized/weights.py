"""Quantized weights as modules, which keep the stored numbers and give the real ones by ops that stay in a graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from compiler.formats.base import QuantizedTensor, cropped, format_of, padded
from compiler.formats.fp8 import FLOAT8_TYPES
from compiler.formats.int8 import INT8_RANGE
from compiler.graph.torch_internals import quantized
from compiler.spec.recipes import Dtype, Granularity, Scheme

Tensor = torch.Tensor

# The attribute that holds a module's quantized `weight`. Names leave out the parts that start with "_packed_".
HOLDER = "_packed_weight"


@dataclass(frozen=True)
class InputQuantizer:
    """How a layer quantizes its input. A static scheme has a scale and a zero point, and a dynamic one finds them."""

    scheme: Scheme
    scale: float = 1.0
    zero_point: int = 0
    limits: tuple[int, int] = INT8_RANGE
    smallest_scale: float = 1e-30
    largest_scale: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.scheme.granularity is Granularity.GROUP:
            return self._quantized(x.unflatten(-1, (-1, self.scheme.group))).flatten(-2)
        return self._quantized(x)

    def _quantized(self, x: Tensor) -> Tensor:
        scale, zero_point = self._parameters(x) if self.scheme.dynamic else (self.scale, self.zero_point)
        if float8 := FLOAT8_TYPES.get(self.scheme.dtype):
            largest = torch.finfo(float8).max
            return (x / scale).clamp(-largest, largest).to(float8).float() * scale
        parameters = scale, zero_point, *self.limits, torch.int8
        if self.scheme.granularity is Granularity.TENSOR:
            return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *parameters), *parameters)
        return quantized.dequantize_per_token(quantized.quantize_per_token(x, *parameters), *parameters, torch.float32)

    def _parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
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
    """A checkpoint's quantized weight. Its last axis is the layer's input channels."""

    weight: Tensor
    # What a linear layer does to its input first: multiply each channel, then quantize.
    input_factors: Tensor | None
    input_quantizer: InputQuantizer | None = None
    # The input channel of each stored column, where the columns are not stored in order.
    column_order: Tensor | None

    def __init__(self, shape: Sequence[int], **stored: Tensor | None) -> None:
        super().__init__()
        self.shape, self.training = tuple(shape), False
        for name, tensor in {"input_factors": None, "column_order": None, **stored}.items():
            self.register_buffer(name, tensor)

    def hold_scales(self, scales: "Tensor | QuantizedWeight") -> None:
        if isinstance(scales, QuantizedWeight):
            self.scales: Tensor | QuantizedWeight = scales
        else:
            self.register_buffer("scales", scales)

    def real_scales(self) -> Tensor:
        return self.scales.dequantized() if isinstance(self.scales, QuantizedWeight) else self.scales

    def as_stored(self) -> Tensor:
        """The float32 values, with the columns in their stored order."""
        raise NotImplementedError

    def dequantized(self) -> Tensor:
        real = self.as_stored()
        return real if self.column_order is None else real.index_select(-1, self.column_order.argsort())

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        inputs = x.float() if self.input_factors is None else x.float() * self.input_factors
        if self.input_quantizer is not None:
            inputs = self.input_quantizer(inputs)
        if self.column_order is not None:  # an input is far smaller than the weight
            inputs = inputs.index_select(-1, self.column_order)
        return F.linear(inputs, self.as_stored(), None if bias is None else bias.float()).to(x.dtype)


class FormattedWeight(QuantizedWeight):
    """A weight in one of the number formats. Its scales may be quantized too, and its rows padded to whole groups."""

    zero_points: Tensor | None

    def __init__(
        self,
        scheme: Scheme,
        shape: Sequence[int],
        values: Tensor,
        scales: Tensor | QuantizedWeight,
        zero_points: Tensor | None = None,
    ) -> None:
        super().__init__(shape, weight=values, zero_points=zero_points)
        self.scheme = scheme
        self.hold_scales(scales)

    def as_stored(self) -> Tensor:
        stored = QuantizedTensor(self.scheme, self.weight, self.real_scales(), self.zero_points)
        real, rows = format_of(self.scheme).dequantize(stored), math.prod(self.shape[:-1])
        if real.numel() > math.prod(self.shape):
            real = real.reshape(rows, -1)[:, : self.shape[-1]]
        return real.reshape(self.shape)


def integer_weight(scheme: Scheme, values: Tensor, scales: Tensor, zero_points: Tensor | None) -> FormattedWeight:
    """`(values - zero_points) * scales`. The values are signed, one to an int8. The others are one for each group."""
    rows, columns = math.prod(values.shape[:-1]), values.shape[-1]
    size = min(scheme.group or columns, columns)
    groups = -(-columns // size)

    def by_row(part: Tensor) -> Tensor:
        return part.reshape(1, 1).expand(rows, groups) if part.numel() == 1 else part.reshape(rows, groups)

    if zero_points is not None:
        # The op subtracts in the wider of the two types, which must hold the difference.
        zero_points = by_row(zero_points.to(torch.int8 if scheme.dtype == Dtype.INT4 else torch.int16))
        zero_points = zero_points if zero_points.any() else None
    matrix = padded(values.reshape(rows, columns), 1, size)
    return FormattedWeight(scheme, values.shape, matrix, by_row(scales), zero_points)


class CodebookWeight(QuantizedWeight):
    """Each byte stands for a row of a table that the checkpoint holds, and each run of `group` bytes has a scale."""

    table: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        codes: Tensor,
        table: Tensor,
        group: int,
        scales: Tensor | QuantizedWeight,
        offset: float = 0.0,
    ) -> None:
        super().__init__(shape, weight=padded(codes.reshape(1, -1), 1, group).reshape(-1, group), table=table)
        self.offset = offset
        self.hold_scales(scales)

    def as_stored(self) -> Tensor:
        real = F.embedding(self.weight.int(), self.table).flatten(1) * self.real_scales().reshape(-1, 1)
        real = real + self.offset if self.offset else real
        return cropped(real.flatten(), [math.prod(self.shape)]).reshape(self.shape)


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
    return is_linear or (weight.input_quantizer is None and weight.input_factors is None)
