"""The ATen ops that LiteRT has a fused kernel for, or a better form than the common rule gives."""

import math
from typing import Any

import torch

from compiler.devices.litert.builder import LitertBuilder
from compiler.devices.litert.builtin import Builtin
from compiler.devices.litert.int4_blocks import Int4Blocks
from compiler.devices.litert.products import ProductBuilder
from compiler.formats.int4 import INT4_RANGE
from compiler.graph.torch_internals import aten, quantized
from compiler.lowering import matmul
from compiler.lowering.dtypes import promoted
from compiler.lowering.elementwise import convert
from compiler.lowering.quantized import dequantize_groups, quantize, quantize_per_channel
from compiler.lowering.quantized_values import dequantized, integers_of, per_tensor_int8, requantized
from compiler.lowering.registry import RULES, Rule
from compiler.primitives.builder import narrowest_type, uniform
from compiler.primitives.dag import constant_data
from compiler.primitives.layout import replaced
from compiler.primitives.value import Integers, Value

_LARGEST_BIAS = 2**29


def _gelu(b: LitertBuilder, x: Value, approximate: str = "none") -> Value:
    return b.on_each(Builtin("GELU", (("approximate", approximate == "tanh"),)), x)


def _softmax(b: LitertBuilder, x: Value, dim: int, *_: Any) -> Value:
    (x,) = promoted(b, x)
    return b.softmax(b.with_rank(x, max(x.rank, 1)), dim)


def _attention(
    b: LitertBuilder, query: Value, key: Value, value: Value, mask: Value | None, *rest: Any, **options: Any
) -> Value:
    """Attention in ops that XNNPACK takes. The mask is added, and all layers share what depends on it alone."""
    dropout, is_causal = rest
    if dropout or narrowest_type(value) in matmul.HALVES:
        return matmul.attention(b, query, key, value, mask, *rest, **options)
    if options.get("enable_gqa"):
        key, value = (matmul.share_heads(b, x, query.shape[-3]) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    scores = matmul.float_product(b, query * scale, b.move_axis(key, -1, -2))
    if is_causal:
        scores += b.select(b.iota(scores.shape[-2], 0, 2) >= b.iota(scores.shape[-1], 1, 2), 0, -math.inf, scores.dtype)
    if mask is None:
        return matmul.float_product(b, b.softmax(scores, -1), value)
    mask = b.with_rank(mask.source if mask.kind == "broadcast" else mask, scores.rank)
    mask = b.select(mask, 0, -math.inf, scores.dtype) if mask.dtype == torch.bool else mask
    # A query that may see no key gives zeros, as in PyTorch, where softmax would give NaN.
    sees = b.reduce("max", mask, [-1]) > -math.inf
    mixed = matmul.float_product(b, b.softmax(scores + b.select(sees, mask, 0), -1), value)
    return mixed * b.reshape(b.cast(sees, mixed.dtype), replaced(mask.shape, mask.rank - 1, 1))


def _product(b: LitertBuilder, x: Value, y: Value) -> Value:
    """No kernel gives floats from two int8 activations, so those are multiplied as the floats that they stand for."""
    return matmul.matmul(b, x, y) if y.fixed or min(x.rank, y.rank) < 2 else matmul.float_product(b, x, y)


def _quantize(b: LitertBuilder, x: Value, scale: float, zero: int, low: int, high: int, dtype: torch.dtype) -> Value:
    if dtype != torch.int8:
        return quantize(b, x, scale, zero, low, high, dtype)
    if (integers := requantized(b, x, scale, zero)) is None:
        integers = b.on_each(Builtin("QUANTIZE", zero_point=zero), b.cast(x, torch.float32) * (1 / scale), dtype)
    return b.clamp(integers, low, high)


def _quantize_channels(b: LitertBuilder, x: Value, scales: Value, zeros: Value, axis: int, *storage: Any) -> Value:
    """The kernel of a product applies these scales together with its weight's."""
    if (sums := integers_of(b, x)) is None or uniform(zeros) != 0:
        return quantize_per_channel(b, x, scales, zeros, axis, *storage)
    steps = dequantized(b, Integers(sums.values, sums.scale / b.along(scales, axis, x.rank), sums.zero))
    return _quantize(b, steps, 1.0, 0, *storage)


def _dequantize_groups(b: ProductBuilder, x: Value, scales: Value, zeros: Value | None, *storage: Any) -> Value:
    given, (low, high, *_) = [b.cast(y, narrowest_type(y)) for y in (x, scales, zeros) if y is not None], storage
    parts = [data for data in map(constant_data, given) if data is not None]
    is_stored_int4 = len(parts) == len(given) and INT4_RANGE[0] <= low and high <= INT4_RANGE[1]
    if not is_stored_int4 or (blocks := Int4Blocks.of(b, *parts)) is None:
        return dequantize_groups(b, x, scales, zeros, *storage)
    b.int4_blocks[weight := b.reshape(blocks.real(b), x.shape)] = blocks
    return weight


def _convert(b: ProductBuilder, x: Value, **options: Any) -> Value:
    """Int4 values times the whole multipliers of their groups are still those blocks as int8."""
    result = convert(b, x)
    if b.out.dtype == torch.int8 and (blocks := b.int4_blocks.get(x)) and blocks.are_int8():
        b.int4_blocks[result := b.cast(result, torch.int8)] = blocks
    return result


def _linear(b: ProductBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    stored = integers_of(b, weight)
    if blocks := b.int4_blocks.get(weight):
        product = blocks.product(b, x)
    elif stored and uniform(stored.zero) == 0 and stored.scale.shape[-1:] == (1,) and stored.values in b.int4_blocks:
        product = b.int4_blocks[stored.values].product(b, x) * b.along(stored.scale, 1, 2)
    else:
        return _layer(b, x, weight, bias)
    product = b.reshape(product, b.out.shape)
    return product if bias is None else product + bias


def _layer(b: LitertBuilder, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    """A kernel adds its bias in int32 steps of the product, so a dead channel's weights may need a coarser scale."""
    inputs, stored = per_tensor_int8(b, x), integers_of(b, weight)
    if inputs and stored and bias is not None and uniform(stored.zero) == 0:
        weight = _coarse_enough(b, weight, stored, bias / inputs[1])
    return RULES[b.op].lower(b, x, weight, bias, *geometry)


def _coarse_enough(b: LitertBuilder, weight: Value, stored: Integers, bias: Value) -> Value:
    values, scales, offsets = map(constant_data, (stored.values, stored.scale, b.along(bias, 0, weight.rank)))
    if values is None or scales is None or offsets is None:
        return weight
    factors = (offsets.double().abs() / scales / _LARGEST_BIAS).clamp(min=1)
    if factors.max() == 1:
        return weight
    coarser = b.const((values / factors).round().to(values.dtype)), b.const((scales * factors).float())
    return dequantized(b, Integers(*coarser, stored.zero))


OVERRIDES = {
    aten.linear.default: Rule(_linear, moves=False),
    **dict.fromkeys((aten.conv1d.default, aten.conv2d.default), Rule(_layer, moves=False)),
    quantized.dequantize_per_channel_group.default: Rule(_dequantize_groups, moves=True),
    aten._to_copy.default: Rule(_convert, moves=True),
    quantized.quantize_per_channel.default: Rule(_quantize_channels, moves=True),
    aten.gelu.default: Rule(_gelu, moves=False),
    aten.scaled_dot_product_attention.default: Rule(_attention, moves=False),
    quantized.quantize_per_tensor.default: Rule(_quantize, moves=True),
    **dict.fromkeys((aten.softmax.int, aten._softmax.default), Rule(_softmax, moves=False)),
    **dict.fromkeys((aten.matmul.default, aten.bmm.default, aten.mm.default), Rule(_product, moves=False)),
}
