"""PyTorch's `quantized_decomposed` ops, and the ops that pass integers on between them."""

from typing import Any

import torch

from compiler.graph.ir import numel
from compiler.lowering import shapes
from compiler.lowering.integers import Integers, dequantized, integers_of, moved, note
from compiler.lowering.registry import RULES, fusion, rule
from compiler.targets.builder import Builder, narrowest_type, uniform
from compiler.targets.dag import constant_data
from compiler.targets.value import Value
from compiler.torch_internals import aten, quantized

# Targets multiply signed bytes, so uint8 is worked on as int8, with its values and zero point this much lower.
_UNSIGNED_OFFSET = 128


def _zero(b: Builder, zero_point: Any) -> Value:
    zero = b.value(0 if zero_point is None else zero_point, torch.int32)
    return zero if uniform(zero) is None else b.scalar(uniform(zero), torch.int32)


def _signed(b: Builder, x: Value) -> Value:
    if ("signed", x) in b.notes:
        return b.notes["signed", x]
    if (data := constant_data(x)) is not None:
        return b.const((data ^ _UNSIGNED_OFFSET).view(torch.int8))
    return b.cast(b.cast(x, torch.int32) - _UNSIGNED_OFFSET, torch.int8)


def _dequantize(b: Builder, x: Value, scale: Any, zero_point: Any) -> Value:
    scale, zero = b.value(scale, torch.float32), _zero(b, zero_point)
    if x.dtype == torch.uint8:
        x, zero = _signed(b, x), zero - _UNSIGNED_OFFSET
    return dequantized(b, Integers(x, scale, zero))


def _quantize(b: Builder, x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    scale, zero = b.value(scale, torch.float32), _zero(b, zero_point)
    if dtype == torch.uint8:
        signed = _quantize(
            b, x, scale, zero - _UNSIGNED_OFFSET, low - _UNSIGNED_OFFSET, high - _UNSIGNED_OFFSET, torch.int8
        )
        unsigned = b.cast(b.cast(signed, torch.int32) + _UNSIGNED_OFFSET, dtype)
        b.notes["signed", unsigned] = signed
        return unsigned
    result = _requantized(b, x, scale, zero, dtype)
    if result is None:
        steps = b.cast(x, torch.float32) * b.unary("reciprocal", scale)
        if uniform(zero) == 0:
            result = b.round_to(steps, dtype)
        else:  # rounding comes first, because adding an odd zero point would move the ties
            whole = b.cast(b.round_to(b.clamp(steps, -(2**30), 2**30), torch.int32), torch.int32) + zero
            return b.cast(b.clamp(whole, low, high), dtype)
    return b.clamp(result, low, high)


def _requantized(b: Builder, x: Value, scale: Value, zero: Value, dtype: torch.dtype) -> Value | None:
    """Straight from the integers behind `x`, where all scales are known."""
    source = integers_of(b, x)
    if source is None or dtype != torch.int8 or source.values.dtype not in (torch.int8, torch.int32):
        return None
    old, new, old_zero, new_zero = constant_data(source.scale), uniform(scale), uniform(source.zero), uniform(zero)
    if old is None or None in (new, old_zero, new_zero) or (old_zero and source.values.dtype != torch.int8):
        return None
    ratios = (old.double() / new).reshape((1,) * (x.rank - old.dim()) + old.shape)
    axes = [axis for axis, size in enumerate(ratios.shape) if size > 1]
    if len(axes) > 1:
        return None
    if source.values.dtype == dtype and old_zero == new_zero and bool((ratios == 1).all()):
        return source.values
    axis = axes[0] if axes else -1
    result = b.requantize(b.move_axis(source.values, axis, -1), ratios.flatten(), new_zero, dtype, old_zero)
    return b.move_axis(result, -1, axis)


@rule(quantized.quantize_per_tensor.default, quantized.quantize_per_tensor.tensor, moves=True)
@rule(quantized.quantize_per_token.default, moves=True)
def quantize(b: Builder, x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    return _quantize(b, x, scale, zero_point, low, high, dtype)


@rule(quantized.dequantize_per_tensor.default, quantized.dequantize_per_tensor.tensor, moves=True)
@rule(quantized.dequantize_per_token.default, moves=True)
def dequantize(b: Builder, x: Value, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Value:
    return _dequantize(b, x, scale, zero_point)


@rule(quantized.quantize_per_channel.default, moves=True)
def quantize_per_channel(
    b: Builder, x: Value, scales: Value, zero_points: Value, axis: int, low: int, high: int, dtype: torch.dtype
) -> Value:
    return _quantize(b, x, b.along(scales, axis, x.rank), b.along(zero_points, axis, x.rank), low, high, dtype)


@rule(quantized.dequantize_per_channel.default, moves=True)
def dequantize_per_channel(
    b: Builder, x: Value, scales: Value, zero_points: Value | None, axis: int, *_: Any, **__: Any
) -> Value:
    zeros = None if zero_points is None else b.along(zero_points, axis, x.rank)
    return _dequantize(b, x, b.along(scales, axis, x.rank), zeros)


@rule(quantized.dequantize_per_channel_group.default, moves=True)
def dequantize_groups(
    b: Builder,
    x: Value,
    scales: Value,
    zero_points: Value | None,
    low: int,
    high: int,
    dtype: torch.dtype,
    group_size: int,
    *_: Any,
) -> Value:
    rows, columns = x.shape
    group_size = min(group_size, columns)
    groups, data = columns // group_size, constant_data(x)
    if data is not None and low >= -8 and high <= 7 and group_size % 2 == 0:
        halves = data.reshape(rows, groups, 2, group_size // 2)
        packed = b.const((halves[:, :, :1] & 15) | (halves[:, :, 1:] << 4), x.attributes.get("name", ""))
        # Shifting a nibble to the top and back extends its sign.
        values = (b.cast(packed, torch.int32) << b.const(torch.tensor([[28], [24]], dtype=torch.int32))) >> 28
    else:
        values = b.cast(b.reshape(x, (rows, groups, 1, group_size)), torch.int32)
    if zero_points is not None:
        values = values - b.reshape(b.cast(zero_points, torch.int32), (rows, groups, 1, 1))
    return b.reshape(
        b.cast(values, torch.float32)
        * b.cast(b.reshape(b.cast(scales, narrowest_type(scales)), (rows, groups, 1, 1)), torch.float32),
        x.shape,
    )


@rule(quantized.choose_qparams_per_token.default)
def token_scales(b: Builder, x: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    scales = b.maximum(b.reduce("max", b.abs(x), [-1]), 1e-5) / torch.iinfo(dtype).max
    return scales, b.full(scales.shape, 0, torch.int32)


@fusion(aten.relu.default)
def relu(b: Builder, x: Value) -> Value | None:
    integers = integers_of(b, x)
    if integers is None or (zero := uniform(integers.zero)) is None:
        return None
    return note(b, b.clamp(x, 0), Integers(b.clamp(integers.values, zero), integers.scale, integers.zero))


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
