"""Normalization layers."""

from typing import Any

from compiler.graph.torch_internals import aten
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardize(b: Builder, x: Value, axes: list[int], eps: float) -> tuple[Value, Value, Value]:
    mean = b.mean(x, axes)
    centered = x - mean  # two passes: E[x^2] - E[x]^2 cancels badly in f32
    scale = b.unary(P.RSQRT, b.mean(centered * centered, axes) + eps)
    return centered * scale, mean, scale


@rule(aten.native_layer_norm.default)
def native_layer_norm(
    b: Builder, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    normal, mean, scale = _standardize(b, x, list(range(x.rank - len(shape), x.rank)), eps)
    return _affine(normal, weight, bias), mean, scale


@rule(aten.layer_norm.default)
def layer_norm(
    b: Builder, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    return native_layer_norm(b, x, shape, weight, bias, eps)[0]


@rule(aten.native_group_norm.default)
def native_group_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, *sizes_and_eps: Any
) -> tuple[Value, Value, Value]:
    """A group norm in which only the statistics are grouped, so that a channels-last tensor stays so."""
    (groups, eps), (batch, channels), spatial = sizes_and_eps[-2:], x.shape[:2], range(2, x.rank)

    def group_mean(v: Value) -> Value:
        return b.mean(b.reshape(b.mean(v, spatial), (batch, groups, channels // groups)), [2])

    def by_channel(v: Value) -> Value:
        return b.reshape(b.broadcast(v, (batch, groups, channels // groups)), (batch, channels, *[1] * len(spatial)))

    mean = group_mean(x)
    centered = x - by_channel(mean)
    scale = b.unary(P.RSQRT, group_mean(centered * centered) + eps)
    return _affine(centered * by_channel(scale), *_per_channel(b, x, weight, bias)), mean, scale


@rule(aten.group_norm.default)
def group_norm(
    b: Builder, x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    return native_group_norm(b, x, weight, bias, groups, eps)[0]


def _per_channel(b: Builder, x: Value, *vectors: Value | None) -> list[Value | None]:
    return [None if vector is None else b.along(vector, 1, x.rank) for vector in vectors]


@rule(aten.batch_norm.default)
def batch_norm(
    b: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if training:
        return _batch_statistics(b, x, weight, bias, training, momentum, eps)[0]
    scale = _affine(b.unary(P.RSQRT, variance + eps), weight, None)
    return x * b.along(scale, 1, x.rank) + b.along(_affine(-mean, scale, bias), 1, x.rank)


@rule(aten._native_batch_norm_legit.no_stats)
def _batch_statistics(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> tuple[Value, Value, Value]:
    normal, mean, scale = _standardize(b, x, [0, *range(2, x.rank)], eps)
    return _affine(normal, *_per_channel(b, x, weight, bias)), mean, scale


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm_no_training(b: Builder, x: Value, *rest: Any) -> tuple[Value, Value, Value]:
    weight, bias, mean, variance, momentum, eps = rest
    return batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps), mean, b.unary(P.RSQRT, variance + eps)
