"""Sums, extremes and running totals."""

import math
from collections.abc import Callable
from typing import Any

import torch

from compiler.graph.ir import numel
from compiler.graph.torch_internals import aten
from compiler.lowering import wrapping
from compiler.lowering.dtypes import promoted, stored_type
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder, highest, lowest
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import P, Primitive
from compiler.primitives.value import Value

Dims = int | list[int] | None

# A running total of up to this many floats drifts too little to correct.
_MAX_PLAIN_SUM = 1024
_LARGEST_SPLIT = 1e37
# Up to this symbolic length, a running total may take memory in its square.
_MAX_PAIRED = 1024


def axes_of(x: Value, dims: Dims) -> list[int]:
    """A reduction's `dims` as a list, which has every axis if none is given."""
    return [dims] if isinstance(dims, int) else list(dims or range(x.rank))


def _accumulated(b: Builder, x: Value) -> Value:
    """`x` in the type that the reduction sums in: with `dtype`, PyTorch casts before it reduces."""
    return promoted(b, b.cast(x, stored_type(b.out.dtype)) if not b.out.dtype.is_floating_point else x)[0]


@rule(aten.sum.dim_IntList, aten.sum.default)
def total(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x = _accumulated(b, x)
    return b.reduce("max", x, axes_of(x, dims)) if x.dtype == torch.bool else wrapping.total(b, x, axes_of(x, dims))


@rule(aten.prod.dim_int, aten.prod.default)
def product(b: Builder, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x = _accumulated(b, x)
    return b.reduce("min" if x.dtype == torch.bool else "prod", x, axes_of(x, dim))


@rule(aten.mean.dim, aten.mean.default)
def mean(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return b.mean(promoted(b, x)[0], axes_of(x, dims))


@rule(aten.var.correction)
def variance(b: Builder, x: Value, dims: Dims, correction: Any = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dims)
    centered = x - b.mean(x, axes)
    count = numel(x.shape[axis] for axis in axes) if x.rank else 1
    freedom = b.maximum(b.scalar(count, x.dtype) - (1 if correction is None else correction), 0)
    return b.reduce("sum", centered * centered, axes) / freedom


@rule(aten.var_mean.correction)
def variance_and_mean(b: Builder, x: Value, dims: Dims, correction: Any = None, keepdim: bool = False) -> list[Value]:
    return [variance(b, x, dims, correction), b.mean(x, axes_of(x, dims))]


@rule(aten.amax.default, aten.max.default)
def amax(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return b.reduce("max", x, axes_of(x, dims))


@rule(aten.amin.default, aten.min.default)
def amin(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return b.reduce("min", x, axes_of(x, dims))


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return b.reduce("max", b.cast(x, torch.bool), [] if dims == [] else axes_of(x, dims))


def reversed_order(x: Value) -> Value:
    """Values that sort the other way round. Unlike negation, `not` cannot overflow."""
    return -x if x.is_float else ~x


@rule(aten.argmax.default)
def argmax(b: Builder, x: Value, dim: int | None, keepdim: bool = False) -> Value:
    return b.argmax(b.reshape(x, (numel(x.shape),)), 0) if dim is None else b.argmax(x, dim)


@rule(aten.argmin.default)
def argmin(b: Builder, x: Value, dim: int | None, keepdim: bool = False) -> Value:
    return argmax(b, reversed_order(x), dim)


@rule(aten.max.dim)
def max_along(b: Builder, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amax(b, x, dim), argmax(b, x, dim)


@rule(aten.min.dim)
def min_along(b: Builder, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amin(b, x, dim), argmin(b, x, dim)


def scan(b: Builder, kind: Primitive, x: Value, dim: int, identity: Any) -> Value:
    """Running totals, in log2(n) shifted combinations."""
    if not x.rank:
        return x
    axis, shift = x.axis(dim), 1
    length = x.shape[axis]
    if not isinstance(length, int) and b.largest(length) <= _MAX_PAIRED:  # one op compares all pairs
        earlier = b.iota(length, axis, x.rank + 1) >= b.iota(length, axis + 1, x.rank + 1)
        pairs = b.select(earlier, b.reshape(x, replaced(x.shape, axis, 1, length)), identity)
        return b.reshape(b.reduce({P.ADD: "sum", P.MUL: "prod"}.get(kind, kind.value), pairs, [axis + 1]), x.shape)
    while shift < b.largest(length):
        before = _delayed(b, x, axis, shift, identity)
        x, shift = wrapping.add(b, x, before) if kind == P.ADD else b.binary(kind, x, before), shift * 2
    return x


def _delayed(b: Builder, x: Value, axis: int, shift: int, fill: Any) -> Value:
    if not isinstance(length := x.shape[axis], int):  # which may be less than the shift
        earlier = b.take(x, b.maximum(b.iota(length) - shift, 0), axis)
        return b.select(b.iota(length, axis, x.rank) >= shift, earlier, fill)
    return b.pad(b.slice(x, axis, 0, x.shape[axis] - shift), replaced([(0, 0)] * x.rank, axis, (shift, 0)), fill)


@rule(aten.cumsum.default)
def cumsum(b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    x = _accumulated(b, x)
    if not (x.is_float and x.rank and b.largest(x.shape[dim]) > _MAX_PLAIN_SUM):
        return scan(b, P.ADD, x, dim, 0)
    x = b.to_last_bit(x)  # the errors of a product with one reciprocal would all add up
    # PyTorch keeps the total in float64. Adding a large number and taking it off again leaves multiples of one small
    # step, whose totals are exact. The rest is too small for its rounding to matter.
    large = b.reduce("sum", b.abs(x), [dim]) * 4
    splits = large < _LARGEST_SPLIT
    large = b.select(splits, large, 0)
    coarse = (x + large) - large
    return scan(b, P.ADD, coarse, dim, 0) + scan(b, P.ADD, b.select(splits, x - coarse, 0), dim, 0)


@rule(aten.cumprod.default)
def cumprod(b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    return scan(b, P.MUL, _accumulated(b, x), dim, 1)


def _running_extreme(kind: Primitive, identity: Callable[[torch.dtype], float]) -> Callable[..., list[Value]]:
    def lower(b: Builder, x: Value, dim: int) -> list[Value]:
        x = b.with_rank(x, max(x.rank, 1))
        best, places = scan(b, kind, x, dim, identity(x.dtype)), b.iota(x.shape[dim], dim, x.rank)
        return [best, scan(b, P.MAX, b.select(b.equal(x, best) | ~b.equal(x, x), places, 0), dim, 0)]

    return lower


rule(aten.cummax.default)(_running_extreme(P.MAX, lowest))
rule(aten.cummin.default)(_running_extreme(P.MIN, highest))


@rule(aten.logcumsumexp.default)
def log_cumsum_exp(b: Builder, x: Value, dim: int) -> Value:
    length = b.largest(x.shape[dim]) if x.rank else 1
    for step in range((length - 1).bit_length()):
        before = _delayed(b, x, x.axis(dim), 1 << step, -math.inf)
        gap = b.select(b.equal(x, before), 0, b.abs(x - before))  # two equal infinities have no difference
        x = b.maximum(x, before) + b.unary(P.LOG1P, b.unary(P.EXP, -gap))
    return x


@rule(aten._cdist_forward.default)
def distances(b: Builder, x: Value, y: Value, p: float, mode: int | None = None) -> Value:
    x, y = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return _norm(b, b.abs(x - y), p)


@rule(aten._pdist_forward.default)
def distances_within(b: Builder, x: Value, p: float) -> Value:
    first, second = (b.take(x, b.const(rows), 0) for rows in torch.triu_indices(x.shape[0], x.shape[0], 1).int())
    return _norm(b, b.abs(first - second), p)


def _norm(b: Builder, sizes: Value, p: float) -> Value:
    if p == math.inf:
        return b.maximum(b.reduce("max", sizes, [-1]), 0)
    if p == 2:
        return b.unary(P.SQRT, b.reduce("sum", sizes * sizes, [-1]))
    if p in (0, 1):
        return b.reduce("sum", sizes if p else b.minimum(b.unary(P.CEIL, sizes), 1), [-1])
    return b.binary(P.POW, b.reduce("sum", b.binary(P.POW, sizes, p), [-1]), 1 / p)
