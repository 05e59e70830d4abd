"""PyTorch's `quantized_decomposed` ops, and the views that pass integers on between them."""

from typing import Any

import torch

from compiler.formats.int4 import as_bytes
from compiler.graph.ir import numel
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten, quantized
from compiler.lowering import shapes
from compiler.lowering.quantized_values import Integers, dequantized, integers_of, moved, note, requantized
from compiler.lowering.registry import RULES, fusion, rule
from compiler.primitives.builder import Builder, narrowest_type, uniform
from compiler.primitives.dag import constant_data
from compiler.primitives.layout import is_pending
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# Targets multiply signed bytes, so uint8 is worked on as int8, with its values and zero point this much lower.
UNSIGNED_OFFSET = 128


def _zero(b: Builder, zero_point: Any) -> Value:
    zero = b.value(0 if zero_point is None else zero_point, torch.int32)
    return zero if uniform(zero) is None else b.scalar(uniform(zero), torch.int32)


def is_fractional(zero_point: Any) -> bool:
    """Quantized embeddings have zero points that lie between integers."""
    data = constant_data(zero_point) if isinstance(zero_point, Value) and zero_point.is_float else None
    return data is not None and not torch.equal(data, data.round())


def unsigned(b: Builder, x: Value) -> Value:
    result = b.cast(b.cast(x, torch.int32) + UNSIGNED_OFFSET, torch.uint8)
    b.signed[result] = x
    return result


def signed(b: Builder, x: Value) -> Value:
    if x in b.signed:
        return b.signed[x]
    if (data := constant_data(x)) is not None:
        return b.const((data ^ UNSIGNED_OFFSET).view(torch.int8), x.attributes.get("name", ""))
    return b.cast(b.cast(x, torch.int32) - UNSIGNED_OFFSET, torch.int8)


@rule(quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor, moves=True)
@rule(quantized.dequantize_per_token.default, moves=True)
def dequantize(b: Builder, x: Value, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Value:
    scale = b.value(scale, torch.float32)
    if is_fractional(zero_point):
        return (b.cast(x, torch.float32) - zero_point) * scale
    zero = _zero(b, zero_point)
    if x.dtype == torch.uint8:
        x, zero = signed(b, x), zero - UNSIGNED_OFFSET
    return dequantized(b, Integers(x, scale, zero))


@rule(quantized.quantize_per_tensor.default, quantized.quantize_per_tensor.tensor, moves=True)
def quantize(b: Builder, x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    scale, zero = b.value(scale, torch.float32), _zero(b, zero_point)
    if dtype == torch.uint8:
        limits = low - UNSIGNED_OFFSET, high - UNSIGNED_OFFSET
        return unsigned(b, quantize(b, x, scale, zero - UNSIGNED_OFFSET, *limits, torch.int8))
    if dtype == torch.int8 and (result := requantized(b, x, uniform(scale), uniform(zero))) is not None:
        return b.clamp(result, low, high)
    steps = b.cast(x, torch.float32) * b.unary(P.RECIPROCAL, scale)
    if dtype == torch.int8 and uniform(zero) == 0:
        return b.clamp(b.round_to(steps, dtype), low, high)
    # Rounding comes first, because adding an odd zero point would move the ties.
    whole = b.round_to(b.clamp(steps, -(2**30), 2**30), torch.int32) + zero
    return b.cast(b.clamp(whole, low, high), dtype)


@rule(quantized.quantize_per_token.default, moves=True)
def quantize_per_token(b: Builder, x: Value, scales: Value, zero_points: Value, *storage: Any) -> Value:
    if (tokens := _unflattened(x)) is not x:
        scales, zero_points = (b.along(part, 0, tokens.rank) for part in (scales, zero_points))
    return b.reshape(quantize(b, tokens, scales, zero_points, *storage), x.shape)


def _unflattened(tokens: Value) -> Value:
    """A convolution's token is a whole image. Flattening it would take a net out of channels-last at each layer."""
    is_image = tokens.rank == 2 and tokens.kind == P.RESHAPE and is_pending(tokens.source)
    return tokens.source if is_image and tokens.source.shape[0] == tokens.shape[0] else tokens


@rule(quantized.quantize_per_channel.default, moves=True)
def quantize_per_channel(
    b: Builder, x: Value, scales: Value, zero_points: Value, axis: int, low: int, high: int, dtype: torch.dtype
) -> Value:
    return quantize(b, x, b.along(scales, axis, x.rank), b.along(zero_points, axis, x.rank), low, high, dtype)


@rule(quantized.dequantize_per_channel.default, moves=True)
def dequantize_per_channel(
    b: Builder, x: Value, scales: Value, zero_points: Value | None, axis: int, *_: Any, **__: Any
) -> Value:
    zeros = None if zero_points is None else b.along(zero_points, axis, x.rank)
    return dequantize(b, x, b.along(scales, axis, x.rank), zeros)


@rule(quantized.dequantize_per_channel_group.default, moves=True)
def dequantize_groups(b: Builder, x: Value, scales: Value, zero_points: Value | None, *storage: Any) -> Value:
    (rows, columns), (low, high, _, group_size, _) = x.shape, storage
    group_size = min(group_size, columns)
    groups, data = columns // group_size, constant_data(x)
    if data is not None and low >= -8 and high <= 7 and group_size % 2 == 0:
        halves = data.reshape(rows, groups, 2, group_size // 2)
        packed = b.const((halves[:, :, :1] & 15) | (halves[:, :, 1:] << 4), x.attributes.get("name", ""))
        # Shifting a nibble to the top and back extends its sign.
        values = (b.cast(packed, torch.int32) << b.const(torch.tensor([[28], [24]], dtype=torch.int32))) >> 28
    else:
        values = b.cast(b.reshape(x, (rows, groups, 1, group_size)), torch.int32)
    if groups == 1:  # a product can then take the integers themselves
        return dequantize_per_channel(b, b.cast(b.reshape(values, x.shape), torch.int8), scales, zero_points, 0)
    if zero_points is not None:
        values = values - b.reshape(b.cast(zero_points, torch.int32), (rows, groups, 1, 1))
    return b.reshape(b.cast(values, torch.float32) * _group_scales(b, scales, rows, groups), x.shape)


def _group_scales(b: Builder, scales: Value, rows: int, groups: int) -> Value:
    """In float32 and as [rows, groups, 1, 1], from the fewest bytes that hold them exactly."""
    stored = b.cast(scales, narrowest_type(scales))
    data = constant_data(stored) if stored.dtype == torch.float16 else None
    if data is None or (levels := as_bytes(data.reshape(rows, groups))) is None:
        return b.cast(b.reshape(stored, (rows, groups, 1, 1)), torch.float32)
    multiples, units = (b.cast(b.const(part.reshape(rows, -1, 1, 1)), torch.float32) for part in levels)
    return multiples * units


@rule(quantized.choose_qparams_per_token.default)
def token_scales(b: Builder, x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    tokens = _unflattened(x)
    peaks = b.reshape(b.reduce("max", b.abs(tokens), range(x.rank - 1, tokens.rank)), (*x.shape[:-1], 1))
    scales = b.maximum(peaks, 1e-5) / torch.iinfo(dtype).max
    return scales, b.full(scales.shape, 0, torch.int32)


@rule(quantized.choose_qparams.tensor)
def tensor_scale(b: Builder, x: Value, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Value, Value]:
    least, most = b.minimum(b.reduce("min", x, range(x.rank)), 0), b.maximum(b.reduce("max", x, range(x.rank)), 0)
    scale = b.maximum((most - least) / (high - low), eps)
    return scale, b.clamp(low - b.round_to(least / scale, torch.int32), low, high)


@rule(quantized.choose_qparams_symmetric.tensor)
def symmetric_scale(b: Builder, x: Value, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Value, Value]:
    scale = b.maximum(b.reduce("max", b.abs(x), range(x.rank)) / ((high - low) / 2), eps)
    return scale, b.scalar(UNSIGNED_OFFSET if dtype == torch.uint8 else 0, torch.int32)


@rule(aten._int_mm.default, moves=True)
def int8_matmul(b: Builder, x: Value, y: Value) -> Value:
    if (x.dtype, y.dtype) == (torch.uint8, torch.int8):
        return b.matmul(signed(b, x), y) + b.reshape(b.weight_sums(y, [0]), (1, y.shape[1])) * UNSIGNED_OFFSET
    return b.matmul(*(b.cast(z, torch.int8 if x.dtype == y.dtype == torch.int8 else torch.int32) for z in (x, y)))


@rule(aten._scaled_mm.default)
def scaled_matmul(b: Builder, x: Value, y: Value, x_scale: Value, y_scale: Value, bias: Value | None, *_: Any) -> Value:
    """Float8 operands, which float32 holds exactly. As on PyTorch's CPU, `scale_result` does nothing."""
    if numel(x_scale.shape) not in (1, x.shape[0]) or numel(y_scale.shape) not in (1, y.shape[1]):
        raise Refusal("its scales are for blocks, not for the tensor or for each row and column")
    x_scale, y_scale = b.reshape(x_scale, (numel(x_scale.shape), 1)), b.reshape(y_scale, (1, numel(y_scale.shape)))
    product = b.matmul(x, y) * x_scale * y_scale
    return product if bias is None else product + bias


@fusion(*shapes.COPIES, *shapes.RESHAPES)
def reshape(b: Builder, x: Value, *_: Any) -> Value | None:
    if (integers := integers_of(b, x)) is None:
        return None
    scale, zero = (_follow_reshape(b, b.with_rank(part, x.rank), x) for part in (integers.scale, integers.zero))
    if scale is None or zero is None:
        return None
    return note(b, b.reshape(x, b.out.shape), Integers(b.reshape(integers.values, b.out.shape), scale, zero))


def _follow_reshape(b: Builder, part: Value, x: Value) -> Value | None:
    """Scales of `x` in the shape that suits the result, if the axes that they vary along are kept together."""
    varying = [axis for axis, size in enumerate(part.shape) if size != 1]
    if not varying:
        return b.reshape(part, ())
    shape, before, span = b.out.shape, numel(x.shape[: varying[0]]), numel(x.shape[varying[0] : varying[-1] + 1])
    for first in range(len(shape)):
        for end in range(first + 1, len(shape) + 1):
            if numel(shape[:first]) == before and numel(shape[first:end]) == span == numel(part.shape):
                return b.reshape(part, (*shape[first:end], *[1] * (len(shape) - end)))
    return None


def _transposing(op: Any) -> None:
    fusion(op)(lambda b, x, *args: moved(b, x, lambda part: RULES[op].lower(b, part, *args)))


for _op in (aten.permute.default, aten.transpose.int, aten.t.default):
    _transposing(_op)
