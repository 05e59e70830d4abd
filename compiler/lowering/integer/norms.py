"""Softmax and norms."""

import math
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder, Overridable
from compiler.lowering.integer.fixed import WIDE, Fixed, Tensor, fixed, multiply, number, total, unmasked, widened
from compiler.lowering.integer.shapes import moved
from compiler.lowering.integer.tables import exponential, inverse_root, logarithm
from compiler.lowering.registry import integer_rule
from compiler.primitives.builder import broadcast_shapes
from compiler.primitives.dag import constant_data
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# The exponential of anything this far below a row's maximum is zero.
FAR = 16.0


def with_mask(b: IntegerBuilder, scores: Fixed, mask: Any) -> Fixed:
    """The scores plus the mask. A mask that is only zeros and minus infinities leaves the scores as they are."""
    addend = real.as_fixed(b, mask)
    if addend.bound or scores.masked is not None or addend.masked is None:
        return real.add(b, scores, mask)
    same_shape = broadcast_shapes(scores.values.shape, addend.values.shape) == scores.values.shape
    return replace(scores, masked=addend.masked) if same_shape else real.add(b, scores, mask)


def below_maximum(b: IntegerBuilder, x: Fixed, dim: int, keeps_masked: bool = False) -> Fixed:
    """`x` minus the maximum of each row.

    With `keeps_masked`, a row that is masked throughout stays far below zero too.
    """
    if x.scale.numel() > 1 or x.bound + FAR > WIDE * float(x.scale):
        x = widened(b, x, (x.bound + FAR) / WIDE)
    values, lowest = real.centered(b, x), math.ceil(float(x.limit.max() + FAR / x.scale))
    if x.masked is not None:
        values = b.select(x.masked, -lowest, values)
    largest = b.reduce("max", values, [dim])
    largest = b.maximum(largest, -math.ceil(float(x.limit.max()))) if keeps_masked else largest
    return fixed(values - largest, x.scale, 2 * lowest)


@Overridable
def exponentials(b: IntegerBuilder, x: Fixed, dim: int, is_wide: bool, keeps_masked: bool) -> Fixed:
    """The exponential of each value minus its row's maximum. Unless `is_wide`, 8 bits of them are enough."""
    return exponential(b, below_maximum(b, x, dim, keeps_masked))


def weights_and_norm(b: IntegerBuilder, x: Fixed, dim: int, is_wide: bool, keeps_masked: bool) -> tuple[Fixed, Fixed]:
    """Softmax in two factors: weights of which the largest in each row is 1, and one over their sum.

    A row that is masked throughout gets zeros if it `keeps_masked`, as in PyTorch's attention, or else equal weights.
    """
    keeps_masked = keeps_masked and x.masked is not None and _may_mask_a_row(x.masked, dim - x.values.rank * (dim >= 0))
    weights = replace(exponentials(b, x, dim, is_wide, keeps_masked), observed=(0.0, 1.0))
    return weights, inverse_root(b, total(b, weights, [dim]), 1, 0.99)


def _may_mask_a_row(masked: Value, axis_from_end: int) -> bool:
    data = constant_data(masked)
    return data is None or bool((data.all(axis_from_end) if data.dim() >= -axis_from_end else data).any())


@Overridable
def by_rows(b: IntegerBuilder, x: Fixed, factor: Fixed, bound: float) -> Fixed:
    """`x * factor`, for a factor of many bits for each row. `bound` is a limit on the product."""
    return multiply(b, x, factor, bound)


@integer_rule(aten.softmax, aten._softmax, aten._safe_softmax)
def softmax(b: IntegerBuilder, x: Fixed, dim: int, *_: Any) -> Fixed:
    is_wide, is_safe = max(x.bits, b.precision.bits) > 8, b.op.overloadpacket is aten._safe_softmax
    return by_rows(b, *weights_and_norm(b, x, dim, is_wide, is_safe), bound=1.02)


@integer_rule(aten.log_softmax, aten._log_softmax)
def log_softmax(b: IntegerBuilder, x: Fixed, dim: int, *_: Any) -> Fixed:
    shifted = below_maximum(b, unmasked(x), dim)
    log_sum = logarithm(b, total(b, exponential(b, shifted), [dim]))
    return real.add(b, shifted, multiply(b, log_sum, -1))


@Overridable
def standardized(b: IntegerBuilder, x: Fixed, axes: list[int], eps: float, centers: bool) -> Fixed:
    """`x` over its root mean square along the axes, after its mean is taken off if it `centers`."""
    count = math.prod(x.values.shape[axis] for axis in axes)
    x, floor = real.fitted(b, unmasked(x)), math.sqrt(eps)
    if floor > WIDE * float(x.scale):
        x = widened(b, x, floor / WIDE)
    values, floor = x.values, max(round(floor / float(x.scale)), 1)
    if centers:
        values = values - _mean(b, values, axes)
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


def _mean(b: IntegerBuilder, values: Value, axes: list[int]) -> Value:
    """The mean of values whose sum would overflow: their high bits and their low bits are summed apart."""
    count = math.prod(values.shape[axis] for axis in axes)
    shift = (count - 1).bit_length()
    high = b.requantize(values, number([2.0**-shift]), 0, torch.int32)

    def share(part: Value, unit: int) -> Value:
        return b.requantize(b.reduce("sum", part, axes), number([unit / count]), 0, torch.int32)

    if shift > 15:  # the low bits would have no room either, and so many roundings average out
        return share(high, 2**shift)
    return share(high, 2**shift) + share(values - (high << shift), 1)


@Overridable
def affine(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any) -> Fixed:
    """`x * weight + bias`, of which either may be None."""
    scaled = x if weight is None else multiply(b, x, weight)
    return scaled if bias is None else real.add(b, scaled, bias)


@integer_rule(aten.layer_norm, aten.native_layer_norm)
def layer_norm(b: IntegerBuilder, x: Any, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any) -> Fixed:
    return affine(b, standardized(b, real.as_fixed(b, x), list(range(-len(shape), 0)), eps, True), weight, bias)


@integer_rule(aten.rms_norm)
def rms_norm(b: IntegerBuilder, x: Any, shape: list[int], weight: Any, eps: float | None) -> Fixed:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return affine(b, standardized(b, real.as_fixed(b, x), list(range(-len(shape), 0)), eps, False), weight, None)


@integer_rule(aten.native_group_norm)
def native_group_norm(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any, *sizes_and_eps: Any) -> Fixed:
    return group_norm(b, x, sizes_and_eps[-2], weight, bias, sizes_and_eps[-1])


@integer_rule(aten.group_norm)
def group_norm(b: IntegerBuilder, x: Fixed, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Fixed:
    shape = x.values.shape
    grouped = moved(b, x, lambda v: b.reshape(v, (shape[0], groups, math.prod(shape[1:]) // groups)))
    normal = moved(b, standardized(b, grouped, [2], eps, True), lambda v: b.reshape(v, shape))
    return affine(b, normal, *_per_channel(x, weight, bias))


@integer_rule(aten._native_batch_norm_legit)
def instance_norm(b: IntegerBuilder, x: Fixed, weight: Any, bias: Any, training: bool, _: float, eps: float) -> Fixed:
    normal = standardized(b, x, [0, *range(2, x.values.rank)], eps, True)
    return affine(b, normal, *_per_channel(x, weight, bias))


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
    return affine(b, x, *_per_channel(x, scale, shift))
