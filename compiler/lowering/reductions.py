"""Sums, extremes and running totals."""

from typing import Any

import torch

from compiler.graph.ir import numel
from compiler.lowering.registry import rule
from compiler.lowering.types import promoted, stored_type
from compiler.targets.builder import Builder
from compiler.targets.layout import replaced
from compiler.targets.value import Value
from compiler.torch_internals import aten

Dims = int | list[int] | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """No dims means all of them."""
    return [dims] if isinstance(dims, int) else list(dims or range(x.rank))


def _accumulated(b: Builder, x: Value) -> Value:
    """With `dtype`, PyTorch casts before it reduces."""
    return promoted(b, b.cast(x, stored_type(b.out.dtype)) if not b.out.dtype.is_floating_point else x)[0]


@rule(aten.sum.dim_IntList, aten.sum.default)
def total(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x = _accumulated(b, x)
    return b.reduce("max" if x.dtype == torch.bool else "sum", x, axes_of(x, dims))


@rule(aten.prod.dim_int, aten.prod.default)
def product(b: Builder, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x = _accumulated(b, x)
    return b.reduce("min" if x.dtype == torch.bool else "prod", x, axes_of(x, dim))


@rule(aten.mean.dim, aten.mean.default)
def mean(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return b.mean(*promoted(b, x), axes_of(x, dims))


@rule(aten.var.correction)
def variance(b: Builder, x: Value, dims: Dims, correction: Any = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dims)
    centered = x - b.mean(x, axes)
    count = numel(x.shape[axis] for axis in axes) if x.rank else 1
    freedom = b.maximum(b.scalar(count, x.dtype) - (1 if correction is None else correction), 0)
    return b.reduce("sum", centered * centered, axes) / freedom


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


def scan(b: Builder, kind: str, x: Value, dim: int, identity: Any) -> Value:
    """Running totals, in log2(n) shifted combinations."""
    if not x.rank:
        return x
    axis, shift = x.axis(dim), 1
    length = x.shape[axis]
    if not isinstance(length, int):  # the number of steps is unknown, so compare all pairs
        earlier = b.iota(length, axis, x.rank + 1) >= b.iota(length, axis + 1, x.rank + 1)
        pairs = b.select(earlier, b.reshape(x, replaced(x.shape, axis, 1, length)), identity)
        return b.reshape(b.reduce({"add": "sum", "mul": "prod"}.get(kind, kind), pairs, [axis + 1]), x.shape)
    while shift < length:
        before = b.pad(b.slice(x, axis, 0, length - shift), replaced([(0, 0)] * x.rank, axis, (shift, 0)), identity)
        x, shift = b.binary(kind, x, before), shift * 2
    return x


@rule(aten.cumsum.default)
def cumsum(b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    return scan(b, "add", _accumulated(b, x), dim, 0)


@rule(aten.cumprod.default)
def cumprod(b: Builder, x: Value, dim: int, dtype: Any = None) -> Value:
    return scan(b, "mul", _accumulated(b, x), dim, 1)
