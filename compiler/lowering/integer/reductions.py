"""Sums, extremes and pools."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder, Overridable
from compiler.lowering.integer.elementwise import sqrt
from compiler.lowering.integer.fixed import Fixed, Tensor, as_fixed, fixed, multiply, rescaled, times, unmasked
from compiler.lowering.integer.matmul import bytes_of
from compiler.lowering.integer.shapes import accumulated, by_rule, joined, moved
from compiler.lowering.pooling import Windows
from compiler.lowering.qdq_fusion import ADAPTIVE_AVERAGE_POOLS, AVERAGE_POOLS, MAX_POOLS, window_divisors, window_sums
from compiler.lowering.reductions import axes_of, scan
from compiler.lowering.registry import integer_rule
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# Enough that no axis is resized to nothing.
_LINE_WIDTH = 16
_MAX_POOLS = MAX_POOLS | {getattr(aten, f"max_pool{rank}d_with_indices"): rank for rank in (1, 2, 3)}


@integer_rule(aten.sum)
def sum_of(b: IntegerBuilder, x: Any, dims: Any = None, *_: Any, **__: Any) -> Fixed:
    x = as_fixed(b, x)
    return sum_over(b, x, [x.values.axis(axis) for axis in axes_of(x.values, dims)])


@Overridable
def sum_over(b: IntegerBuilder, x: Fixed, axes: list[int]) -> Fixed:
    return real.total(b, real.stored(b, x), axes)


@integer_rule(aten.mean)
def mean(b: IntegerBuilder, x: Fixed, dims: Any = None, *_: Any, **__: Any) -> Fixed:
    result = sum_of(b, x, dims)
    return times(b, result, math.prod(result.values.shape) / math.prod(x.values.shape))


@integer_rule(aten.var)
def variance(b: IntegerBuilder, x: Fixed, dims: Any, correction: Any = None, keepdim: bool = False) -> Fixed:
    deviations = real.add(b, x, times(b, mean(b, x, dims), -1))
    spread = x.observed and x.observed[1] - x.observed[0]
    deviations = replace(deviations, observed=(-spread, spread) if spread else None)
    result = sum_of(b, multiply(b, deviations, deviations), dims)
    count = math.prod(x.values.shape) // math.prod(result.values.shape)
    return times(b, result, 1 / max(count - (1 if correction is None else correction), 1))


@integer_rule(aten.var_mean)
def variance_and_mean(b: IntegerBuilder, x: Fixed, dims: Any, **how: Any) -> list[Fixed]:
    return [variance(b, x, dims, **how), mean(b, x, dims)]


@integer_rule(aten.cumsum)
def running_sum(b: IntegerBuilder, x: Any, dim: int, **_: Any) -> Fixed:
    x = unmasked(as_fixed(b, x))
    count = x.values.shape[dim] if x.values.rank else 1
    x = real.fitted(b, x, real.WIDE / count)
    return fixed(scan(b, P.ADD, x.values, dim, 0), x.scale, x.limit * count)


@integer_rule(aten.index_add, aten.scatter_add, aten.index_reduce, aten.scatter_reduce)
def combine_by_index(
    b: IntegerBuilder, x: Any, dim: int, indices: Value, source: Any, *how: str, **options: Any
) -> Fixed:
    source = multiply(b, source, options.pop("alpha")) if "alpha" in options else source
    lower = by_rule(b, *how, **options)

    def write(old: Value, new: Value) -> Value:
        return b.cast(lower(b.cast(old, torch.int32), dim, indices, b.cast(new, torch.int32)), old.dtype)

    if how in (("amax",), ("amin",)):
        return joined(b, [unmasked(as_fixed(b, part)) for part in (x, source)], lambda values: write(*values))
    if how == ("prod",):
        raise Refusal("its products have no bound")
    return accumulated(b, x, source, indices.shape[dim] if indices.rank > 1 else math.prod(indices.shape), write)


@integer_rule(aten.linalg_vector_norm)
def vector_norm(b: IntegerBuilder, x: Fixed, order: float, dims: Any, *_: Any, **__: Any) -> Fixed:
    if order != 2:
        raise Refusal("only the Euclidean norm has an integer form")
    return sqrt(b, sum_of(b, multiply(b, x, x), dims))


@integer_rule(aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin)
@integer_rule(aten.topk, aten.sort, aten.kthvalue, aten.median, aten.nanmedian, aten.cummax, aten.cummin)
@integer_rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def by_order(b: IntegerBuilder, x: Fixed, *args: Any, **kwargs: Any) -> list[Any]:
    x = real.per_tensor(b, unmasked(x))
    results = [by_rule(b, *args, index=index, **kwargs)(real.centered(b, x)) for index in range(len(b.results))]
    return [
        fixed(v, x.scale, x.limit) if r.dtype.is_floating_point else v for v, r in zip(results, b.results, strict=True)
    ]


@integer_rule(*_MAX_POOLS)
def max_pool(b: IntegerBuilder, x: Fixed, kernel: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Fixed:
    rank, shape = _MAX_POOLS[b.op.overloadpacket], b.out.shape
    geometry = Windows.of(b, unmasked(x).values, rank, kernel, stride, padding, dilation)

    def pool(values: Value) -> Value:
        windows = replace(geometry, x=b.move_axis(b.with_rank(values, rank + 2), 1, -1))
        if max(windows.dilations) == 1 and (
            values.dtype == torch.int8 or (values.dtype == torch.int16 and b.has_int16)
        ):
            best = b.pool("max", windows.x, windows.kernel, windows.strides, windows.pads)
        else:
            taps = windows.taps(b, b.cast(windows.x, torch.int32), torch.iinfo(values.dtype).min)
            best = b.cast(functools.reduce(b.maximum, taps), values.dtype)
        return b.reshape(b.move_axis(best, -1, 1), shape)

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        return pool(rescaled(b, x, scale, zero, dtype)) if math.prod(scale.shape[-rank:]) == 1 else None

    if x.is_int8 or x.is_stored:
        return replace(x, values=pool(x.values), narrowing=narrowing)
    scale = x.reach(real.HEADROOM[torch.int16]) / 32767
    return replace(fixed(pool(rescaled(b, x, scale, 0, torch.int16)), scale), narrowing=narrowing)


@integer_rule(*AVERAGE_POOLS)
def average_pool(b: IntegerBuilder, x: Fixed, kernel: Any, stride: Any, padding: Any, _: bool, *divisor: Any) -> Fixed:
    rank, terms = AVERAGE_POOLS[b.op.overloadpacket], []
    for part in bytes_of(b, real.stored(b, x), is_wide=True):
        windows = Windows.of(b, part.values, rank, kernel, stride, padding)
        sums = b.reshape(b.move_axis(window_sums(b, windows, part.zero), -1, 1), b.out.shape)
        terms.append(fixed(sums, part.scale, part.limit * math.prod(windows.kernel)))
    shares = 1 / window_divisors(windows, *divisor).double()
    return multiply(b, real.summed(b, terms), float(shares.max()) if shares.min() == shares.max() else shares)


@integer_rule(*ADAPTIVE_AVERAGE_POOLS)
def adaptive_average_pool(b: IntegerBuilder, x: Fixed, sizes: list[int]) -> Fixed:
    axes = range(-len(sizes), 0)
    if whole := [axis for axis in axes if b.out.shape[axis] == 1]:
        x = mean(b, x, whole)
    for axis in axes:
        size, count = x.values.shape[axis], b.out.shape[axis]
        if size != count:
            bounds = [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
            parts = [mean(b, _sliced(b, x, axis, first, end - first), [axis]) for first, end in bounds]
            x = replace(joined(b, parts, functools.partial(b.concat, axis=axis)), observed=x.observed)
    return x


@integer_rule(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d)
def interpolate(b: IntegerBuilder, x: Fixed, *args: Any) -> Fixed:
    """One axis at a time, with the weights that PyTorch's own op gives to a single bright line."""
    rank = x.values.rank
    for axis in range(2, rank):
        length = x.values.shape[axis]
        lines = torch.eye(length).reshape(length, 1, *(length if other == axis else 1 for other in range(2, rank)))
        lines = lines.expand(-1, -1, *(-1 if other == axis else _LINE_WIDTH for other in range(2, rank)))
        matrix = b.op(lines.contiguous(), *args).movedim(axis, 1).flatten(2)[..., 0]
        places = matrix.abs().topk(int(matrix.count_nonzero(0).max()), 0).indices
        terms = [
            multiply(
                b,
                moved(b, x, functools.partial(b.take, indices=b.const(at.int()), axis=axis)),
                weights.reshape(-1, *[1] * (rank - 1 - axis)),
            )
            for at, weights in zip(places, matrix.gather(0, places), strict=True)
        ]
        x = replace(real.summed(b, terms), observed=x.observed)
    return x


def _sliced(b: IntegerBuilder, x: Fixed, axis: int, start: int, length: int) -> Fixed:
    return moved(b, x, lambda values: b.slice(values, axis, start, length))
