"""Views, joins and selections, which keep their operands' numbers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.torch_internals import aten
from compiler.lowering import shapes
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.fixed import MASK_LEVEL, Fixed, Tensor, aligned, as_fixed, per_tensor, rescaled, union
from compiler.lowering.qdq_fusion import SELECTIONS
from compiler.lowering.registry import RULES, integer_rule
from compiler.primitives.builder import highest, lowest
from compiler.primitives.value import Value

_COPIES = {op.overloadpacket for op in shapes.COPIES} | {aten.dropout}
_VIEWS = {op.overloadpacket for op in shapes.RESHAPES} | {aten.permute, aten.transpose, aten.t}
_VIEWS |= {aten.take, aten._unsafe_index}
_NEAREST = [getattr(aten, f"{kind}{n}d") for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)]


def moved(b: IntegerBuilder, x: Fixed, move: Callable[[Value], Value]) -> Fixed:
    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        return move(rescaled(b, x, scale, zero, dtype)) if scale.numel() == 1 else None

    source = per_tensor(b, x)
    masked = None if x.masked is None else move(b.broadcast(x.masked, x.values.shape))
    return replace(source, values=move(source.values), masked=masked, narrowing=narrowing)


def by_rule(b: IntegerBuilder, *args: Any, index: int = 0, **kwargs: Any) -> Callable[..., Value]:
    """The current op's ordinary rule, as a function of its first operands that can be called later."""
    op, results = b.op, b.results

    def lower(x: Value, *first: Any) -> Value:
        current = b.results
        b.results = [replace(ref, dtype=x.dtype) if ref.dtype.is_floating_point else ref for ref in results]
        try:
            lowered = RULES[op].lower(b, x, *first, *args, **kwargs)
        finally:
            b.results = current
        return b.reshape(lowered if isinstance(lowered, Value) else lowered[index], results[index].shape)

    return lower


@integer_rule(*_COPIES)
def copy(b: IntegerBuilder, x: Fixed, *_: Any, **__: Any) -> Fixed:
    return x


@integer_rule(*_VIEWS, *(set(SELECTIONS) - _COPIES), *_NEAREST)
def selection(b: IntegerBuilder, x: Any, *args: Any, **kwargs: Any) -> list[Fixed]:
    x = as_fixed(b, x)
    return [moved(b, x, by_rule(b, *args, index=index, **kwargs)) for index in range(len(b.results))]


def joined(b: IntegerBuilder, parts: list[Any], join: Callable[[list[Value]], Value]) -> Fixed:
    """Joins tensors that may have different scales. `join` makes a tensor out of elements of the parts."""
    sources = [as_fixed(b, part) for part in parts]

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        if scale.numel() > 1:
            return None

        def narrowed(part: Any, x: Fixed) -> Value:
            if isinstance(part, Tensor | int | float):
                steps = (torch.as_tensor(part) / float(scale) + zero).round()
                return b.const(steps.clamp(lowest(dtype), highest(dtype)).to(dtype))
            return rescaled(b, x, scale, zero, dtype)

        return join(list(map(narrowed, parts, sources)))

    all_qparams = {(float(x.scale), x.zero) if x.is_int8 else None for x in sources}
    wide = sources if len(all_qparams) == 1 and None not in all_qparams else aligned(b, parts)
    masked = None
    if any(x.masked is not None for x in wide):
        masks = [b.scalar(False, torch.bool) if x.masked is None else x.masked for x in wide]
        masked = join([b.broadcast(mask, x.values.shape) for mask, x in zip(masks, wide, strict=True)])
    observed = union(x.observed for x in sources) if all(x.observed for x in sources) else None
    limit = torch.stack([x.limit.max() for x in wide]).max()
    return Fixed(join([x.values for x in wide]), wide[0].scale, limit, wide[0].zero, observed, masked, narrowing)


@integer_rule(aten.cat)
def cat(b: IntegerBuilder, parts: list[Any], dim: int) -> Fixed:
    parts = [part for part in parts if 0 not in (part.values if isinstance(part, Fixed) else part).shape]
    return joined(b, parts, lambda values: b.concat(values, dim))


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, Tensor) and x.numel() == 1)


@integer_rule(aten.where)
def where(b: IntegerBuilder, condition: Value, x: Any, y: Any) -> Fixed:
    choices = [-math.inf if _is_number(part) and part <= MASK_LEVEL else part for part in (x, y)]
    return joined(b, choices, lambda values: b.select(b.cast(condition, torch.bool), values[0], values[1]))


@integer_rule(aten.masked_fill)
def masked_fill(b: IntegerBuilder, x: Any, mask: Value, fill: Any) -> Fixed:
    return where(b, mask, fill, x)


@integer_rule(aten.constant_pad_nd)
def pad(b: IntegerBuilder, x: Fixed, amounts: list[int], fill: float) -> Fixed:
    def join(values: list[Value]) -> Value:
        assert values[1].data is not None
        return shapes.constant_pad(b, values[0], amounts, values[1].data.item())

    return (
        replace(x, values=shapes.constant_pad(b, x.values, amounts, x.zero), narrowing=None)
        if x.is_int8 and not fill
        else joined(b, [x, fill], join)
    )


def accumulated(b: IntegerBuilder, x: Any, source: Any, count: int, write: Callable[..., Value]) -> Fixed:
    """`write` adds elements of the source to those of `x`. The scale leaves room for all `count` in one place."""
    x, source = (real.unmasked(as_fixed(b, part)) for part in (x, source))
    reaches = [part.bound if part.bound == 0 else part.reach(real.HEADROOM[torch.int32]) for part in (x, source)]
    scale = real.power_of_two_above((reaches[0] + count * reaches[1]) / real.WIDE)
    x, source = (real.widened(b, part, scale, reach) for part, reach in zip((x, source), reaches, strict=True))
    return real.fixed(write(x.values, source.values), scale, x.limit + count * source.limit)


@integer_rule(aten.index_put, aten._unsafe_index_put)
def index_put(b: IntegerBuilder, x: Any, indices: Any, source: Any, accumulate: bool) -> Fixed:
    lower = by_rule(b)
    if accumulate:
        count = math.prod(map(math.prod, {index.shape for index in indices if index is not None}))
        return accumulated(b, x, source, count, lambda old, new: lower(old, indices, new, True))
    return joined(b, [x, source], lambda values: lower(values[0], indices, values[1], False))


@integer_rule(aten.index_copy)
def index_copy(b: IntegerBuilder, x: Any, dim: int, indices: Value, source: Any) -> Fixed:
    lower = by_rule(b)
    return joined(b, [x, source], lambda values: lower(values[0], dim, indices, values[1]))


@integer_rule(aten.slice_scatter, aten.select_scatter)
def scatter(b: IntegerBuilder, x: Any, source: Any, *args: Any) -> Fixed:
    lower = by_rule(b)
    return joined(b, [x, source], lambda values: lower(*values, *args))


@integer_rule(aten.copy)
def overwrite(b: IntegerBuilder, destination: Any, source: Any, *_: Any) -> Fixed:
    shape = b.out.shape
    return moved(b, as_fixed(b, source), lambda v: b.broadcast(v, shape))
