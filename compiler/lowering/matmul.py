"""Matrix products and attention."""

import math
from typing import Any

import torch

from compiler.graph.ir import is_static
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering import wrapping
from compiler.lowering.activations import safe_softmax, softmax
from compiler.lowering.quantized_values import integer_product, moved, with_bias
from compiler.lowering.registry import rule
from compiler.lowering.shapes import transpose
from compiler.primitives.builder import Builder, narrowest_type
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

HALVES = (torch.float16, torch.bfloat16)


def in_16_bits_if_exact(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    dtype = narrowest_type(x)
    return (b.cast(x, dtype), b.cast(y, dtype)) if dtype in HALVES and narrowest_type(y) == dtype else (x, y)


@rule(aten.mm.default, aten.bmm.default, aten.matmul.default)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    x, y = b.with_rank(x, max(x.rank, 2)), b.along(y, 0, 2) if y.rank == 1 else y
    if (integer := integer_product(b, x, y)) is not None:
        return integer
    return float_product(b, x, y)


def float_product(b: Builder, x: Value, y: Value) -> Value:
    """`x @ y` on the operands as they are, whatever integers lie behind them."""
    if grouped := with_shared_heads(b, x, y):
        return b.reshape(matmul(b, *grouped), (*x.shape[:-1], y.shape[-1]))
    return wrapping.product(b, *in_16_bits_if_exact(b, x, y))


def with_shared_heads(b: Builder, x: Value, y: Value) -> tuple[Value, Value] | None:
    """Operands in which the queries that share a head are rows of one product, so that no head is copied."""
    if (shared := without_repeated_heads(b, y)) is None or x.shape[:-2] != y.shape[:-2]:
        return None
    return b.reshape(x, (*shared.shape[:-2], x.shape[-3] // shared.shape[-3] * x.shape[-2], x.shape[-1])), shared


def without_repeated_heads(b: Builder, x: Value) -> Value | None:
    """[..., heads, rows, columns] of which `x`, or its transpose, repeats each head for grouped queries."""
    if x.kind == P.TRANSPOSE and x.attributes["order"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
        shared = without_repeated_heads(b, x.source)
        return None if shared is None else transpose(b, shared, -2, -1)
    if x.rank < 3 or x.kind != P.RESHAPE or x.source.kind != P.BROADCAST or x.source.rank <= x.rank:
        return None
    copies, single, batch = x.source, x.source.source, (*[1] * (x.source.rank - x.rank - 1), *x.shape[:-3])
    repeats_heads = single.shape == replaced(copies.shape, copies.rank - 3, 1) and is_static(copies.shape[-4:-2])
    if not repeats_heads or (*copies.shape[:-4], *copies.shape[-2:]) != (*batch, *x.shape[-2:]):
        return None
    return b.reshape(single, replaced(x.shape, x.rank - 3, single.shape[-4]))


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
        key, value = (share_heads(b, x, query.shape[-3]) for x in (key, value))
    scores = matmul(b, query, transpose(b, key, -2, -1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = b.select(b.iota(scores.shape[-2], 0, 2) >= b.iota(scores.shape[-1], 1, 2), scores, -math.inf)
    if mask is not None:
        scores = b.select(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = (softmax if mask is None else safe_softmax)(b, scores, -1)
    if (dtype := narrowest_type(value)) in HALVES and narrowest_type(query) == dtype:
        weights = b.cast(b.cast(weights, dtype), weights.dtype)
    return matmul(b, weights, value)


def share_heads(b: Builder, x: Value, heads: int) -> Value:
    axis, own = x.rank - 3, x.shape[-3]
    copies = b.broadcast(b.reshape(x, replaced(x.shape, axis, own, 1)), replaced(x.shape, axis, own, heads // own))
    return b.reshape(copies, replaced(x.shape, axis, heads))
