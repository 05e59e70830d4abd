"""Softmax and norms."""

import math
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer import narrow
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.fixed import WIDE, Fixed, Tensor, fixed, multiply, number, total, unmasked, widened
from compiler.lowering.integer.shapes import moved
from compiler.lowering.integer.tables import exponential, inverse_root, logarithm
from compiler.lowering.registry import integer_rule
from compiler.primitives.builder import broadcast_shapes
from compiler.primitives.primitive import P

# The exponential of anything this far below a row's maximum is zero.
_FAR = 16.0
# The exponential of anything this far below it is less than half a step of 8 bits.
_FAR_IN_8_BITS = 6.25
# In a longer row, a value is too small a share of the sum for its square to keep any bits.
_LONGEST_SUMMED_ROW = 2048


def with_mask(b: IntegerBuilder, scores: Fixed, mask: Any) -> Fixed:
    """Their sum. A mask that is only zeros and minus infinities leaves the scores as they are."""
    addend = real.as_fixed(b, mask)
    if b.device is None or addend.bound or scores.masked is not None or addend.masked is None:
        return real.add(b, scores, mask)
    same_shape = broadcast_shapes(scores.values.shape, addend.values.shape) == scores.values.shape
    return replace(scores, masked=addend.masked) if same_shape else real.add(b, scores, mask)


def _narrow_weights(b: IntegerBuilder, x: Fixed, dim: int) -> Fixed:
    """For an NPU: scores in int16, and their distance from each row's largest as the index of one table."""
    assert x.observed is not None
    one, peak = torch.ones(1), max(map(abs, x.observed))
    scale = (2 * peak + _FAR) / 32767
    scores = real.rescaled(b, replace(x, masked=None), scale, 0, torch.int16)
    if x.masked is not None:
        lowered = b.requantize(b.select(x.masked, -32768, 0, torch.int16), 2 * one, 0, torch.int32)
        scores = b.requantize(b.widen(scores) + lowered, one, 0, torch.int16)
    below = fixed(b.widen(scores) - b.widen(b.reduce("max", scores, [dim])), scale, 65535)
    if b.is_wide:
        return exponential(b, below)
    step = _FAR_IN_8_BITS / 255
    table = (((torch.arange(256) - 255) * step).exp() * 255).round() - 128
    index = real.rescaled(b, below, step, 127, torch.int8)
    return fixed(b.lookup(index, table.to(torch.int8)), 1 / 255, 255, -128)


def below_maximum(b: IntegerBuilder, x: Fixed, dim: int) -> Fixed:
    if x.scale.numel() > 1 or x.bound + _FAR > WIDE * float(x.scale):
        x = widened(b, x, (x.bound + _FAR) / WIDE)
    values, lowest = real.centered(b, x), math.ceil(float(x.limit.max() + _FAR / x.scale))
    if x.masked is not None:
        values = b.select(x.masked, -lowest, values)
    return fixed(values - b.reduce("max", values, [dim]), x.scale, 2 * lowest)


def weights_and_norm(b: IntegerBuilder, x: Fixed, dim: int) -> tuple[Fixed, Fixed]:
    """Softmax in two factors: weights of which the largest in each row is 1, and one over their sum."""
    is_narrow = b.device is not None and x.observed is not None and x.bits <= 16
    weights = _narrow_weights(b, x, dim) if is_narrow else exponential(b, below_maximum(b, x, dim))
    weights = replace(weights, observed=(0.0, 1.0))
    return weights, inverse_root(b, total(b, weights, [dim]), 1, 0.99)


@integer_rule(aten.softmax, aten._softmax, aten._safe_softmax)
def softmax(b: IntegerBuilder, x: Fixed, dim: int, *_: Any) -> Fixed:
    b.is_wide = max(x.bits, b.bits) > 8
    return narrow.by_rows(b, *weights_and_norm(b, x, dim), bound=1.02)


@integer_rule(aten.log_softmax, aten._log_softmax)
def log_softmax(b: IntegerBuilder, x: Fixed, dim: int, *_: Any) -> Fixed:
    shifted = below_maximum(b, unmasked(x), dim)
    log_sum = logarithm(b, total(b, exponential(b, shifted), [dim]))
    return real.add(b, shifted, multiply(b, log_sum, -1))


def standardized(b: IntegerBuilder, x: Fixed, axes: list[int], eps: float, centers: bool) -> Fixed:
    count = math.prod(x.values.shape[axis] for axis in axes)
    limit, floor = min(2**30 / count, WIDE) if centers else WIDE, math.sqrt(eps)
    # Room for a sum would take from a wide tensor the bits that it was widened for, and only a mean needs that room.
    if b.device and count <= _LONGEST_SUMMED_ROW and (centers or x.bits <= 16):
        return _standardized_by_sums(b, real.unmasked(x), axes, eps, centers)
    x = real.fitted(b, unmasked(x), limit)
    if floor > limit * float(x.scale):
        x = widened(b, x, floor / limit)
    values, floor = x.values, max(round(floor / float(x.scale)), 1)
    if centers:
        values = values - b.requantize(b.reduce("sum", values, axes), number([1 / count]), 0, torch.int32)
    # The result does not depend on a row's scale, so each row is shifted to fill 30 bits. That takes eps with it.
    shift = b.unary(P.CLZ, b.maximum(b.reduce("max", b.abs(values), axes), floor)) - 2
    values, epsilon = values << shift, b.scalar(floor, torch.int32) << shift
    bits = 30 + count.bit_length()
    squares = b.reduce("sum", b.scaled_product(values, values, bits), axes)
    squares = squares + b.requantize(
        b.scaled_product(epsilon, epsilon, 32), number([count * 2.0 ** (32 - bits)]), 0, torch.int32
    )
    variance = fixed(squares, 2**bits / count, 2**31 - 1)
    factor = inverse_root(b, variance, 2, 2**58 / count * 0.99)
    return multiply(b, fixed(values, 1, 2**30), factor, bound=math.sqrt(count) * 1.1)


def _standardized_by_sums(b: IntegerBuilder, x: Fixed, axes: list[int], eps: float, centers: bool) -> Fixed:
    """For an NPU, which sums along channels quickly and finds their largest slowly."""
    count = math.prod(x.values.shape[axis] for axis in axes)
    x, room = real.stored(b, x), WIDE / count
    if not (x.is_int8 or x.is_stored):
        x = real.fitted(b, x, room)
    if math.sqrt(eps) > room * float(x.scale):
        x = real.widened(b, x, math.sqrt(eps) / room)
    values = real.centered(b, x)
    if centers:
        mean = b.requantize(b.reduce("sum", values, axes), real.number([1 / count]), x.zero, x.values.dtype)
        values = values - b.widen(mean, x.zero)
    # Each row is shifted until its absolute values sum to 30 bits, which bounds the sum of squares. eps goes with it.
    floor = max(round(math.sqrt(eps * count) / float(x.scale)), 1)
    shift = b.unary(P.CLZ, b.maximum(b.reduce("sum", b.abs(values), axes), floor)) - 2
    values, epsilon = values << shift, b.scalar(floor, torch.int32) << shift
    squares = b.reduce("sum", b.scaled_product(values, values, 31), axes) + b.scaled_product(epsilon, epsilon, 31)
    factor = inverse_root(b, fixed(squares, 2**31 / count, 2**31 - 1), 2, 2**57 / count**2)
    return narrow.by_rows(b, fixed(values, 1, 2**30), factor, math.sqrt(count) * 1.1)


def _affine(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any) -> Fixed:
    scaled = x if weight is None else multiply(b, x, weight)
    return narrow.affine(b, x, weight, bias, scaled if bias is None else real.add(b, scaled, bias))


@integer_rule(aten.layer_norm, aten.native_layer_norm)
def layer_norm(b: IntegerBuilder, x: Any, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any) -> Fixed:
    return _affine(b, standardized(b, real.as_fixed(b, x), list(range(-len(shape), 0)), eps, True), weight, bias)


@integer_rule(aten.rms_norm)
def rms_norm(b: IntegerBuilder, x: Any, shape: list[int], weight: Any, eps: float | None) -> Fixed:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(b, standardized(b, real.as_fixed(b, x), list(range(-len(shape), 0)), eps, False), weight, None)


@integer_rule(aten.native_group_norm)
def native_group_norm(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any, *sizes_and_eps: Any) -> Fixed:
    return group_norm(b, x, sizes_and_eps[-2], weight, bias, sizes_and_eps[-1])


@integer_rule(aten.group_norm)
def group_norm(b: IntegerBuilder, x: Fixed, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Fixed:
    shape = x.values.shape
    grouped = moved(b, x, lambda v: b.reshape(v, (shape[0], groups, math.prod(shape[1:]) // groups)))
    normal = moved(b, standardized(b, grouped, [2], eps, True), lambda v: b.reshape(v, shape))
    return _affine(b, normal, *_per_channel(x, weight, bias))


@integer_rule(aten._native_batch_norm_legit)
def instance_norm(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any, training: bool, _: float, eps: float) -> Fixed:
    normal = standardized(b, x, [0, *range(2, x.values.rank)], eps, True)
    return _affine(b, normal, *_per_channel(x, weight, bias))


def _per_channel(x: Fixed, *vectors: Any) -> list[Tensor | None]:
    if any(isinstance(vector, Fixed) for vector in vectors):
        raise Refusal("its weights are not constants")
    return [None if vector is None else vector.reshape(-1, *[1] * (x.values.rank - 2)) for vector in vectors]


@integer_rule(aten.batch_norm, aten._native_batch_norm_legit_no_training)
def batch_norm(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Fixed:
    training, _, eps = rest[:3] if len(rest) > 2 else (False, *rest)
    if training or not all(part is None or isinstance(part, Tensor) for part in (weight, bias, mean, variance)):
        raise Refusal("its statistics are not constants")
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return _affine(b, x, *_per_channel(x, scale, shift))
