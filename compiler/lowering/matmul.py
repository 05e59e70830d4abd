"""Matrix products and attention."""

import math
from typing import Any

import torch

from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.activations import safe_softmax, softmax
from compiler.lowering.quantized_values import integer_product, moved, with_bias
from compiler.lowering.registry import rule
from compiler.lowering.shapes import transpose
from compiler.primitives.builder import Builder, narrowest_type
from compiler.primitives.layout import replaced
from compiler.primitives.value import Value

HALVES = (torch.float16, torch.bfloat16)


def in_16_bits_if_exact(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    dtype = narrowest_type(x)
    return (b.cast(x, dtype), b.cast(y, dtype)) if dtype in HALVES and narrowest_type(y) == dtype else (x, y)


@rule(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    x, y = b.with_rank(x, max(x.rank, 2)), b.along(y, 0, 2) if y.rank == 1 else y
    integer = integer_product(b, x, y)
    return b.matmul(*in_16_bits_if_exact(b, x, y)) if integer is None else integer


@rule(aten.linear.default)
def linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(b, x, moved(b, weight, lambda w: transpose(b, w)))
    return with_bias(b, b.reshape(product, b.out.shape) if weight.rank == 1 else product, bias)


@rule(aten.addmm.default, aten.baddbmm.default)
def addmm(b: Builder, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return with_bias(b, matmul(b, x, y) * alpha, bias * beta if beta else None)


@rule(aten.scaled_dot_product_attention.default)
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout:
        raise Refusal("it draws random numbers")
    if enable_gqa:
        key, value = (_share_heads(b, x, query.shape[-3]) for x in (key, value))
    scores = matmul(b, query, transpose(b, key, -2, -1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = b.select(b.iota(scores.shape[-2], 0, 2) >= b.iota(scores.shape[-1], 1, 2), scores, -math.inf)
    if mask is not None:
        scores = b.select(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = (softmax if mask is None else safe_softmax)(b, scores, -1)
    if (dtype := narrowest_type(value)) in HALVES:
        weights = b.cast(b.cast(weights, dtype), weights.dtype)
    return matmul(b, weights, value)


def _share_heads(b: Builder, x: Value, heads: int) -> Value:
    axis, own = x.rank - 3, x.shape[-3]
    copies = b.broadcast(b.reshape(x, replaced(x.shape, axis, own, 1)), replaced(x.shape, axis, own, heads // own))
    return b.reshape(copies, replaced(x.shape, axis, heads))
