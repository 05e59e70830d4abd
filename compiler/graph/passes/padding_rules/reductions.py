"""Ops that combine elements, and so must not read the padding."""

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from compiler.graph import op_sets
from compiler.graph.ir import Ref, Shape, Size, numel
from compiler.graph.passes.building import Term, replaced
from compiler.graph.passes.padding import Padding
from compiler.graph.passes.padding_rules.registry import (
    NO_RULE,
    RULES,
    Dims,
    Rule,
    aligned,
    axes_of,
    last_in_order,
    padding_rule,
    worst,
)
from compiler.graph.passes.padding_rules.shapes import flattened
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten, quantized


def _reduction(fill_for: Callable[[torch.dtype], Any]) -> Rule:
    def rule(p: Padding, x: Ref, dims: Dims = None, *_: Any, **__: Any) -> list[Term]:
        return p.again(p.filled(x, fill_for(x.dtype), axes_of(x, dims)))

    return rule


def _position_of(largest: bool) -> Rule:
    def rule(p: Padding, x: Ref, dim: int | None, keepdim: bool) -> list[Term]:
        x = flattened(p, x) if dim is None else x
        return p.again(p.filled(x, worst(x.dtype, largest), [dim or 0]), dim, keepdim and dim is not None)

    return rule


padding_rule(aten.sum, aten.any)(_reduction(lambda dtype: 0))
padding_rule(aten.prod)(_reduction(lambda dtype: 1))
padding_rule(aten.amax, aten.max)(_reduction(lambda dtype: worst(dtype, True)))
padding_rule(aten.amin, aten.min)(_reduction(lambda dtype: worst(dtype, False)))
padding_rule(aten.softmax, aten._softmax, aten._safe_softmax, aten.log_softmax, aten._log_softmax)(
    _reduction(lambda dtype: -math.inf)
)
RULES[aten.argmax], RULES[aten.argmin] = _position_of(True), _position_of(False)


@padding_rule(*op_sets.CHOOSE_QPARAMS)
def _choose_scales(p: Padding, x: Ref, *_: Any) -> list[Term]:
    is_per_token = p.node.op.overloadpacket is quantized.choose_qparams_per_token
    return p.again(p.filled(x, 0, [-1] if is_per_token else None))  # a range always holds 0


@padding_rule(aten.sort)
def _sort(p: Padding, x: Ref, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Term]:
    keys = p.filled(x, last_in_order(x.dtype, descending), [dim])
    results = [Ref(keys.shape, ref.dtype) for ref in p.node.results]
    return p.g.call(aten.sort.stable, [keys], {"stable": True, "dim": dim, "descending": descending}, results)


@padding_rule(aten.topk)
def _top(p: Padding, x: Ref, count: Size, dim: int, descending: bool, *_: Any) -> list[Term]:
    if isinstance(count, sympy.Symbol):
        p.possible.setdefault(count, p[x].shape[dim])
    return _sort(p, x, dim, descending)


def _mean_of(p: Padding, x: Ref, axes: list[int], correction: float = 0) -> Term:
    count = (p.number(numel(x.shape[axis] for axis in axes)) - correction).at_least(0)
    return p.filled(x, 0, axes).sum(axes) / count


def _moments(p: Padding, x: Ref, axes: list[int], correction: float = 0) -> tuple[Term, Term]:
    mean = _mean_of(p, x, axes)
    centered = p[x] - mean
    return mean, _mean_of(p, p.tensor(x.shape, centered * centered), axes, correction)


@padding_rule(aten.mean)
def _mean(p: Padding, x: Ref, dims: Dims = None, *_: Any, **__: Any) -> Term:
    return _mean_of(p, x, axes_of(x, dims)).reshape(p.capacity(p.out.shape))


@padding_rule(aten.var, aten.var_mean)
def _variance(p: Padding, x: Ref, dims: Dims, correction: float | None = None, keepdim: bool = False) -> list[Term]:
    moments = _moments(p, x, axes_of(x, dims), 1 if correction is None else correction)[::-1]
    return [moment.reshape(p.capacity(ref.shape)) for moment, ref in zip(moments, p.node.results, strict=False)]


def _normalized(p: Padding, x: Ref, axes: list[int], eps: float, weight: Term | None, bias: Term | None) -> list[Term]:
    """The op's results: `x` standardized, in the op's shape, and perhaps the mean and the scale."""
    mean, variance = _moments(p, x, axes)
    scale = (variance + eps).apply(aten.rsqrt.default)
    y = ((p[x] - mean) * scale).reshape(p.capacity(p.out.shape))
    y = y * weight if weight else y
    results = zip((y + bias if bias else y, mean, scale), p.node.results, strict=False)
    return [result.reshape(p.capacity(ref.shape)) for result, ref in results]


@padding_rule(aten.layer_norm, aten.native_layer_norm)
def _layer_norm(p: Padding, x: Ref, shape: Shape, weight: Ref | None, bias: Ref | None, eps: float, *_: Any) -> Any:
    if not p.unknowns(shape):
        return p.again()
    axes = list(range(len(x.shape)))[-len(shape) :]
    return _normalized(p, x, axes, eps, *(None if ref is None else p[ref] for ref in (weight, bias)))


def _per_channel(p: Padding, x: Ref, *vectors: Ref | None) -> list[Term | None]:
    return [None if vector is None else p[vector].along(1, len(x.shape)) for vector in vectors]


@padding_rule(aten.group_norm)
def _group_norm(p: Padding, x: Ref, groups: int, weight: Ref | None, bias: Ref | None, eps: float, *_: Any) -> Any:
    shape = replaced(x.shape, 1, groups, x.shape[1] // groups)
    grouped = p.tensor(shape, p[x].reshape(p.capacity(shape)))
    return _normalized(p, grouped, list(range(2, len(shape))), eps, *_per_channel(p, x, weight, bias))


@padding_rule(aten.native_group_norm)
def _native_group_norm(p: Padding, x: Ref, weight: Ref | None, bias: Ref | None, *sizes_and_eps: Any) -> Any:
    return _group_norm(p, x, sizes_and_eps[-2], weight, bias, sizes_and_eps[-1])


@padding_rule(aten._native_batch_norm_legit)
def _batch_statistics(p: Padding, x: Ref, weight: Ref | None, bias: Ref | None, *rest: Any) -> list[Term]:
    return _normalized(p, x, [0, *range(2, len(x.shape))], rest[-1], *_per_channel(p, x, weight, bias))


@padding_rule(aten.batch_norm)
def _batch_norm(p: Padding, x: Ref, weight: Ref | None, bias: Ref | None, *rest: Any) -> list[Term]:
    _, _, training, _, eps, _ = rest
    return _batch_statistics(p, x, weight, bias, eps) if training else p.again()


def _contracted(p: Padding, a: Ref, b: Ref, axis_of_b: int) -> tuple[Term, Term]:
    left, right = p.filled(a, 0, [-1]), p.filled(b, 0, [axis_of_b])
    return left, p.fit(right, replaced(right.shape, axis_of_b % right.rank, left.shape[-1]))


@padding_rule(aten.matmul, aten.mm, aten.bmm, aten.linear)
def _product(p: Padding, a: Ref, b: Ref, *_: Any) -> list[Term]:
    return p.again(*_contracted(p, a, b, -1 if p.node.op is aten.linear.default or len(b.shape) == 1 else -2))


@padding_rule(aten.addmm, aten.baddbmm)
def _product_with_bias(p: Padding, bias: Ref, a: Ref, b: Ref, **_: Any) -> list[Term]:
    return p.again(aligned(p, bias, p.out.shape), *_contracted(p, a, b, -2))


@padding_rule(aten.scaled_dot_product_attention)
def _attention(
    p: Padding, query: Ref, key: Ref, value: Ref, mask: Ref | None, dropout: float, is_causal: bool, **_: Any
) -> list[Term]:
    if p.unknowns(query.shape[-1]):
        raise Refusal(NO_RULE)
    scores = (*query.shape[:-1], key.shape[-2])
    given = None if mask is None else aligned(p, mask, scores)
    values = p.fit(p.filled(value, 0, [-2]), (*p[value].shape[:-2], p[key].shape[-2], p[value].shape[-1]))
    if (seen := p.is_valid((1, key.shape[-2]))) is None:
        return p.again(query, key, values, given)
    if is_causal:
        seen &= p.g.arange(p.capacity(scores[-2])).along(0, 2) >= p.g.arange(seen.shape[1])
    if given is not None:
        seen = given.where(seen, False if given.dtype == torch.bool else -math.inf)
    return p.again(query, p.filled(key, 0, [-2]), values, seen, dropout, False)


@padding_rule(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
def _convolution(p: Padding, x: Ref, weight: Ref, *_: Any) -> list[Term]:
    if p.varying_axes(weight):
        raise Refusal(NO_RULE)
    return p.again(p.filled(x, 0, range(2 - len(weight.shape), 0)))


def _pool(rank: int, kind: str) -> Rule:
    def rule(p: Padding, x: Ref, *options: Any) -> list[Term] | Term:
        axes = axes_of(x, list(range(-rank, 0)))
        if not p.unknowns((x.shape[-rank:], options)):
            return p.again()
        if kind == "adaptive_avg" and set(options[0]) == {1}:
            return _mean_of(p, x, axes)
        if kind == "max" and not p.unknowns(options):
            return p.again(p.filled(x, worst(x.dtype, True), axes))
        if kind != "avg" or p.unknowns(options):
            raise Refusal(NO_RULE)
        _, _, padding, ceil_mode, counts_padding = options[:5]
        if ceil_mode or (any(padding) and not counts_padding):
            raise Refusal(NO_RULE)
        return p.again(p.filled(x, 0, axes))

    return rule


def _upsample(p: Padding, x: Ref, *_: Any) -> Term:
    """Upsamples by a whole factor, for which PyTorch's two kinds of nearest neighbour agree."""
    padded = p[x]
    if not p.unknowns((x.shape[2:], p.out.shape[2:])):
        return p.again()[0]
    for axis in range(2, padded.rank):
        if not (factor := sympy.nsimplify(sympy.sympify(p.out.shape[axis]) / x.shape[axis])).is_Integer:
            raise Refusal(NO_RULE)
        padded = padded.take(axis, p.g.arange(p.capacity(p.out.shape[axis])) // int(factor))
    return padded


for _rank in (1, 2, 3):
    padding_rule(getattr(aten, f"upsample_nearest{_rank}d"), getattr(aten, f"_upsample_nearest_exact{_rank}d"))(
        _upsample
    )
    for _kind in ("max", "avg", "adaptive_avg"):
        RULES[getattr(aten, f"{_kind}_pool{_rank}d")] = _pool(_rank, _kind)
