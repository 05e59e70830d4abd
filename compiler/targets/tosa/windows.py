"""Convolutions and pools in the forms that TOSA has: two or three dimensions, no groups, and no remainder."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.graph.ir import Shape, numel
from compiler.graph.refusals import Refusal
from compiler.primitives.builder import Builder, Pads, accumulator_type, lowest
from compiler.primitives.layout import pairs, replaced
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# Level 8k's limit on a window's extent, its stride and its padding.
_MAX_WINDOW = 8192


def _fit(
    b: Builder, x: Value, extents: Sequence[int], strides: Sequence[int], pads: Pads, fill: float
) -> tuple[Value, Pads, list[int]]:
    """Trim what the last window does not reach. Gives the input, its padding and the output's sizes."""
    if (largest := max(*extents, *strides, *map(max, pads))) > _MAX_WINDOW:
        raise Refusal(f"TOSA limits a window, its stride and its padding to {_MAX_WINDOW}, and it needs {largest}")
    fitted, counts = [], []
    for axis, (extent, stride, (before, after)) in enumerate(zip(extents, strides, pads, strict=True), start=1):
        count, unused = divmod(x.shape[axis] + before + after - extent, stride)
        if unused - after >= x.shape[axis]:  # the windows see only padding
            x, before = b.pad(x, replaced([(0, 0)] * x.rank, axis, (before, 0)), fill), 0
        if unused > after:
            x = b.slice(x, axis, 0, x.shape[axis] - (unused - after))
        fitted.append((before, max(after - unused, 0)))
        counts.append(count + 1)
    return x, tuple(fitted), counts


def as_2d(b: Builder, x: Value, weight: Value, geometry: dict[str, Any]) -> tuple[Value, Value, dict[str, Any]]:
    """A convolution along one axis, as that of an image of one row."""
    x, weight = (b.reshape(v, (v.shape[0], 1, *v.shape[1:])) for v in (x, weight))
    firsts = {"strides": 1, "pads": (0, 0), "dilations": 1}
    return x, weight, geometry | {name: (first, *geometry[name]) for name, first in firsts.items()}


def conv(b: Builder, x: Value, weight: Value, bias: Value, groups: int, **geometry: Any) -> Value:
    strides, pads, dilations, zero_point = (geometry[name] for name in ("strides", "pads", "dilations", "zero_point"))
    if x.rank == 3:
        x, weight, geometry = as_2d(b, x, weight, geometry)
        return conv(b, x, weight, bias, groups, **geometry)
    outputs, *kernel, inputs = weight.shape
    depthwise = groups > 1 and inputs == 1 and x.rank == 4 and x.dtype != torch.int32
    if groups > 1 and not depthwise:
        each, bias = outputs // groups, b.broadcast(bias, (outputs,))
        parts = [
            (b.slice(x, -1, g * inputs, inputs), b.slice(weight, 0, g * each, each), b.slice(bias, 0, g * each, each))
            for g in range(groups)
        ]
        return b.concat([conv(b, *part, 1, **geometry) for part in parts], -1)

    extents = [dilation * (size - 1) + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    x, pads, counts = _fit(b, x, extents, strides, pads, zero_point)
    if x.dtype == torch.int32:  # TOSA convolves no integers this wide
        x = b.pad(x, [(0, 0), *pads, (0, 0)])
        patches = b.patches(x, kernel, counts, strides, dilations)
        return b.matmul(patches, b.transpose(b.reshape(weight, (outputs, patches.shape[-1])), (1, 0))) + bias
    if depthwise:
        weight = b.reshape(b.transpose(weight, (1, 2, 0, 3)), (*kernel, groups, outputs // groups))
    kind, shape = P.DEPTHWISE_CONV if depthwise else P.DENSE_CONV, (x.shape[0], *counts, outputs)
    geometry |= {"pads": pads}
    if x.dtype in (torch.float16, torch.bfloat16):
        # The sum is in f32, but TOSA gives it, and takes the bias, in the operands' type.
        zero = b.full((1,), 0, x.dtype)
        return b.cast(b.node(kind, [x, weight, zero], shape, x.dtype, **geometry), bias.dtype) + bias
    return b.node(kind, [x, weight, bias], shape, accumulator_type(x.dtype), **geometry)


def pool(
    b: Builder, x: Value, shape: Shape, combine: str, kernel: tuple[int, ...], strides: tuple[int, ...], pads: Pads
) -> Value:
    if max(kernel) > _MAX_WINDOW and kernel == x.shape[1:-1] and not any(map(any, pads)):
        return b.mean(x, range(1, x.rank - 1)) if combine == "mean" else b.reduce("max", x, range(1, x.rank - 1))
    if len(kernel) == 1:
        flat = b.pool(
            combine, b.reshape(x, (x.shape[0], 1, *x.shape[1:])), (1, *kernel), (1, *strides), ((0, 0), *pads)
        )
        return b.reshape(flat, shape)
    if len(kernel) == 3:  # over each plane, then across planes
        batch, depth, *rest = x.shape
        planes = b.pool(combine, b.reshape(x, (batch * depth, *rest)), kernel[1:], strides[1:], pads[1:])
        stacked = b.reshape(planes, (batch, depth, numel(planes.shape[1:])))
        return b.reshape(b.pool(combine, stacked, kernel[:1], strides[:1], pads[:1]), shape)
    if combine == "max" and any(max(pad) >= size for pad, size in zip(pads, kernel, strict=True)):
        x, pads = b.pad(x, [(0, 0), *pads, (0, 0)], lowest(x.dtype)), ((0, 0), (0, 0))
    x, pads, _ = _fit(b, x, kernel, strides, pads, lowest(x.dtype))
    return b.node(P.POOL2D, [x], shape, x.dtype, combine=combine, kernel=kernel, strides=strides, pads=pairs(pads))
