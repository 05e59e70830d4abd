"""Arithmetic, comparisons and casts, and the quantize ops of a model that arrived quantized."""

import math
from dataclasses import replace
from typing import Any

import torch

from compiler.graph.op_sets import PER_CHANNEL
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten, quantized
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder, Overridable
from compiler.lowering.integer.fixed import Fixed, Tensor, as_fixed, centered, multiply, number, rescaled, unmasked
from compiler.lowering.integer.norms import with_mask
from compiler.lowering.integer.tables import inverse_root, logarithm, periodic, spans_many_turns
from compiler.lowering.quantized import UNSIGNED_OFFSET, signed, unsigned
from compiler.lowering.registry import RULES, integer_rule
from compiler.primitives.builder import highest, lowest, uniform
from compiler.primitives.primitive import P, Primitive
from compiler.primitives.value import Value

# How far below what calibration saw a divisor may go before the quotient saturates.
_DIVISOR_HEADROOM = 64


def _scaled(b: IntegerBuilder, x: Any, factor: float) -> Any:
    return x * factor if isinstance(x, Tensor | int | float) else x if factor == 1 else multiply(b, x, factor)


@integer_rule(aten.add)
@Overridable
def add(b: IntegerBuilder, x: Any, y: Any, alpha: float = 1) -> Fixed:
    if alpha == 1 and isinstance(x, Fixed) and as_fixed(b, y).masked is not None:
        return with_mask(b, x, y)
    return real.add(b, x, _scaled(b, y, alpha))


@integer_rule(aten.sub)
def sub(b: IntegerBuilder, x: Any, y: Any, alpha: float = 1) -> Fixed:
    return add(b, x, y, -alpha)


@integer_rule(aten.rsub)
def rsub(b: IntegerBuilder, x: Any, y: Any, alpha: float = 1) -> Fixed:
    return add(b, y, x, -alpha)


@integer_rule(aten.neg)
def neg(b: IntegerBuilder, x: Fixed) -> Fixed:
    return multiply(b, x, -1)


@integer_rule(aten.abs)
def magnitude(b: IntegerBuilder, x: Fixed) -> Fixed:
    return Fixed(b.abs(centered(b, unmasked(x))), x.scale, x.limit)


@integer_rule(aten.mul)
def mul(b: IntegerBuilder, x: Any, y: Any) -> Fixed:
    return multiply(b, x, y)


def _inverse(b: IntegerBuilder, x: Any, degree: int) -> Fixed:
    x = as_fixed(b, x)
    if x.observed is None:
        raise Refusal("the range of its divisor is not known, so that needs `calibration`")
    if x.observed[1] < 0 and degree == 1:
        return neg(b, _inverse(b, replace(neg(b, x), observed=(-x.observed[1], -x.observed[0])), 1))
    if x.observed[0] <= 0:
        raise Refusal("its divisor reaches zero, so its result has no range")
    return inverse_root(b, real.fitted(b, x), degree, x.observed[0] / _DIVISOR_HEADROOM)


@integer_rule(aten.reciprocal)
def reciprocal(b: IntegerBuilder, x: Fixed) -> Fixed:
    return _inverse(b, x, 1)


@integer_rule(aten.rsqrt)
def rsqrt(b: IntegerBuilder, x: Fixed) -> Fixed:
    return _inverse(b, x, 2)


@integer_rule(aten.sqrt)
def sqrt(b: IntegerBuilder, x: Fixed) -> Fixed:
    x = real.fitted(b, x)
    x = Fixed(b.maximum(x.values, 0), x.scale, x.limit, masked=x.masked)
    return multiply(b, x, inverse_root(b, x, 2, 0), bound=math.sqrt(x.bound) * 1.01)


@integer_rule(aten.log)
def log(b: IntegerBuilder, x: Fixed) -> Fixed:
    return logarithm(b, real.fitted(b, x))


@integer_rule(aten.sin, aten.cos)
def sine(b: IntegerBuilder, x: Fixed) -> Fixed | None:
    """A sine over many turns. Over a few, it is left to the table of its whole chain of pointwise ops."""
    return periodic(b, x, b.op) if spans_many_turns(x.observed) else None


@integer_rule(aten.div)
def div(b: IntegerBuilder, x: Any, y: Any, rounding_mode: str | None = None) -> Fixed:
    if rounding_mode:
        raise Refusal("it has no integer form with a `rounding_mode`")
    return multiply(b, x, 1 / y if isinstance(y, Tensor | int | float) else _inverse(b, y, 1))


@integer_rule(aten.pow)
def power(b: IntegerBuilder, x: Any, exponent: Any) -> Fixed:
    rules = {0.5: sqrt, -0.5: rsqrt, -1: reciprocal, 1: lambda b, x: x, 2: lambda b, x: multiply(b, x, x)}
    if not isinstance(exponent, int | float) or exponent not in rules:
        raise Refusal("it has no integer form for this exponent")
    return rules[exponent](b, x)


@integer_rule(aten.maximum, aten.minimum)
def extreme(b: IntegerBuilder, x: Any, y: Any, kind: Primitive | None = None) -> Fixed:
    kind = kind or (P.MAX if b.op.overloadpacket is aten.maximum else P.MIN)
    if kind == P.MAX and isinstance(y, Tensor | int | float) and number(y).max() <= real.MASK_LEVEL:
        return x  # it keeps a mask finite
    x, y = map(unmasked, real.aligned(b, [x, y]))
    return Fixed(b.binary(kind, x.values, y.values), x.scale, torch.maximum(x.limit, y.limit))


@integer_rule(aten.relu, aten.clamp, aten.hardtanh)
def clamp(b: IntegerBuilder, x: Fixed, low: Any = 0, high: Any = None) -> Fixed:
    if not all(bound is None or isinstance(bound, int | float) for bound in (low, high)):
        x = x if low is None else extreme(b, x, low, P.MAX)
        return x if high is None else extreme(b, x, high, P.MIN)
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if low <= real.MASK_LEVEL and high >= x.bound:
        return x

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        ends = [(end / scale + zero).round().clamp(lowest(dtype), highest(dtype)).unique() for end in (low, high)]
        if (dtype != torch.int8 and not b.takes_int16(P.CLAMP)) or any(len(end) > 1 for end in ends):
            return None
        return b.clamp(rescaled(b, x, scale, zero, dtype), *map(int, ends))

    if unmasked(x).is_int8 and (low, high) == (0, math.inf):
        return replace(x, values=b.clamp(x.values, x.zero), narrowing=narrowing)
    reach = max(x.bound, low, -high)
    wide = x if (low, high) == (0, math.inf) else real.widened(b, x, real.power_of_two_above(reach / real.WIDE))
    values, scale = centered(b, wide), float(wide.scale.max())
    values = values if low < -reach else b.maximum(values, round(low / scale))
    values = values if high > reach else b.minimum(values, round(high / scale))
    limit = wide.limit if wide is x else number(min(max(-low, high, low, -high), reach) / scale + 2)
    return Fixed(values, wide.scale, limit, narrowing=narrowing)


@integer_rule(aten.eq, aten.ne, aten.gt, aten.ge, aten.lt, aten.le)
def compare(b: IntegerBuilder, x: Any, y: Any) -> Value:
    x, y = map(unmasked, real.aligned(b, [x, y]))
    return RULES[b.op].lower(b, x.values, y.values)


@integer_rule(aten.isnan, aten.isinf)
def is_not_finite(b: IntegerBuilder, x: Fixed) -> Value:
    return b.full(unmasked(x).values.shape, False, torch.bool)


@integer_rule(aten._to_copy, aten.to, aten.type_as)
def convert(b: IntegerBuilder, x: Any, *_: Any, **__: Any) -> Any:
    if b.out.dtype.is_floating_point:
        return as_fixed(b, x)
    if b.out.dtype != torch.bool:
        raise Refusal("truncating a float to an integer would magnify its rounding")
    return b.cast(centered(b, unmasked(x)), torch.bool)


def _qparams(b: IntegerBuilder, rank: int, scale: Any, zero: Any, *rest: Any) -> tuple[Tensor, int, tuple[Any, ...]]:
    """A quantize or dequantize op's scale and zero point, and its `low`, `high` and `dtype`."""
    zero = uniform(zero) if isinstance(zero, Value) else zero or 0
    if isinstance(scale, Fixed) or not isinstance(zero, int):
        raise Refusal("it needs a constant scale, and one zero point")
    if b.op.overloadpacket not in PER_CHANNEL:
        return number(scale), zero, rest[:3]
    return number(scale).reshape(-1, *[1] * (rank - 1 - rest[0] % rank)), zero, rest[1:4]


@integer_rule(quantized.quantize_per_tensor, quantized.quantize_per_channel)
def quantize(b: IntegerBuilder, x: Fixed, *args: Any) -> Value:
    scale, zero, (low, high, dtype) = _qparams(b, x.values.rank, *args)
    if dtype == torch.int16 and not zero and (low, high) == (lowest(dtype), highest(dtype)):
        return rescaled(b, unmasked(x), scale, 0, dtype)
    if dtype.itemsize > 1:
        return b.cast(b.clamp(rescaled(b, unmasked(x), scale, 0, torch.int32) + zero, low, high), dtype)
    offset = UNSIGNED_OFFSET if dtype == torch.uint8 else 0
    values = b.clamp(rescaled(b, unmasked(x), scale, zero - offset, torch.int8), low - offset, high - offset)
    return unsigned(b, values) if offset else values


@integer_rule(quantized.dequantize_per_tensor, quantized.dequantize_per_channel)
def dequantize(b: IntegerBuilder, x: Value, *args: Any, **_: Any) -> Fixed:
    scale, zero, (low, high, dtype) = _qparams(b, x.rank, *args)
    if dtype.itemsize > 1:
        is_word = dtype == torch.int16 and not zero and scale.numel() == 1
        result = real.fixed(
            x if is_word else b.cast(x, torch.int32) - zero, scale, min(max(high - zero, zero - low), 2**31 - 1)
        )
        ends = (low - zero) * float(scale.max()), (high - zero) * float(scale.max())
        return replace(result, observed=ends if high - low < 2**16 else None, is_stored=is_word)
    offset = UNSIGNED_OFFSET if dtype == torch.uint8 else 0
    return real.fixed(signed(b, x) if offset else x, scale, zero=zero - offset)
