"""Attention over a long KV cache, as a loop that stops after the last slot that the mask allows."""

import math
from typing import Any

import torch

from compiler.graph.ir import Node, is_static, map_refs
from compiler.graph.torch_internals import aten
from compiler.lowering.matmul import matmul, share_heads, without_repeated_heads
from compiler.lowering.shapes import transpose
from compiler.lowering.walker import Walker
from compiler.primitives.builder import Builder
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import P
from compiler.primitives.value import Function, Value
from compiler.targets.stablehlo.builder import StablehloBuilder
from compiler.targets.stablehlo.weight_forms import leaves, with_leaves

# Up to this many slots, reading them all costs no more than the loop does.
_SHORT_CACHE = 512
# Slots for each turn of the loop, the best first. One must divide the cache.
_BLOCKS = range(256, 31, -1)


class FilledAttentionWalker(Walker):
    def apply(self, node: Node) -> Any:
        if node.op is aten.scaled_dot_product_attention.default:
            args, kwargs = map_refs(self.value, (node.args, node.kwargs))
            if (result := _over_filled_slots(self.b, *args, **kwargs)) is not None:
                return result
        return super().apply(node)


def _over_filled_slots(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value | None:
    key, value = (x if (shared := without_repeated_heads(b, x)) is None else shared for x in (key, value))
    slots = key.shape[-2]
    if mask is None or mask.dtype != torch.bool or dropout or is_causal or not is_static((*query.shape, *key.shape)):
        return None
    # A query that a recipe has rounded takes part in an integer or a 16-bit product.
    is_plain = query.dtype == torch.float32 and query.kind != P.CAST and query not in b.integers
    block = next((size for size in _BLOCKS if slots % size == 0), None)
    if not (is_plain and _is_cache(key) and _is_cache(value) and block and mask.shape[-1] == slots > _SHORT_CACHE):
        return None

    last = b.reshape(b.reduce("max", b.select(mask, b.iota(slots), 0), range(mask.rank)), ())
    rows = replaced(query.shape, query.rank - 1, 1)
    carried = {
        "goes_on": b.scalar(True, torch.bool),
        "index": b.scalar(0, torch.int32),
        "peak": b.full(rows, torch.finfo(torch.float32).min, torch.float32),
        "total": b.full(rows, 0, torch.float32),
        "weighted": b.full((*query.shape[:-1], value.shape[-1]), 0, torch.float32),
    }
    stored = {f"cache.{number}": x for number, x in enumerate(dict.fromkeys([*leaves(key), *leaves(value)]))}
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    operands = carried | {"last": last, "query": scaled, "mask": mask} | stored
    body = _one_block(operands, key, value, block)
    loop = b.node(P.WHILE, list(operands.values()), (), torch.bool, body=body)
    total, weighted = (
        b.node(P.RESULT, [loop], carried[name].shape, torch.float32, index=list(carried).index(name))
        for name in ("total", "weighted")
    )
    return weighted / b.maximum(total, 1)  # a row's largest weight is 1, unless its mask allows nothing


def _is_cache(x: Value) -> bool:
    """Whether `x` is tensors that this call has written rows to, or what they dequantize to."""
    sources = [leaf.source if leaf.kind == P.RESHAPE else leaf for leaf in leaves(x)]
    return all(source.kind == P.SCATTER_ROWS for source in sources)


def _one_block(operands: dict[str, Value], key: Value, value: Value, block: int) -> Function:
    """Adds one block to a running softmax, whose sums are relative to the highest score so far."""
    b = StablehloBuilder()
    b.origin = key.builder.origin
    given = {name: b.input(name, x.shape, x.dtype) for name, x in operands.items()}
    inside, query = {x: given[name] for name, x in operands.items()}, given["query"]

    def block_of(x: Value, axis: int) -> Value:
        in_blocks = b.reshape(x, replaced(x.shape, x.axis(axis), x.shape[axis] // block, block))
        return b.take(in_blocks, given["index"], x.axis(axis))

    keys, values = (
        share_heads(b, with_leaves(b, x, lambda leaf: block_of(inside[leaf], -2)), query.shape[-3])
        for x in (key, value)
    )
    scores = b.select(block_of(given["mask"], -1), matmul(b, query, transpose(b, keys, -2, -1)), -math.inf)
    peak = b.maximum(given["peak"], b.reduce("max", scores, [-1]))
    weights, earlier = b.unary(P.EXP, scores - peak), b.unary(P.EXP, given["peak"] - peak)
    index = given["index"] + 1
    outputs = {
        "goes_on": index * block <= given["last"],
        "index": index,
        "peak": peak,
        "total": given["total"] * earlier + b.reduce("sum", weights, [-1]),
        "weighted": given["weighted"] * earlier + matmul(b, weights, values),
    }
    return Function(given, outputs)
