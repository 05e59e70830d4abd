"""Arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from typing import Any

import torch

from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import Op, aten
from compiler.lowering import wrapping
from compiler.lowering.dtypes import INT32, common_type, promoted, result_type, stored_type, working_type
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder, uniform
from compiler.primitives.primitive import UNARY, P, Primitive
from compiler.primitives.value import Value

_MAX_UNROLLED_POWER = 64


def _unary(kind: Primitive) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.unary(kind, *promoted(b, x))


def _rounding(kind: Primitive) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.unary(kind, b.to_last_bit(x)) if x.is_float else x


def _shifts(direction: str, operator: str) -> list[Op]:
    named, special = getattr(aten, f"bitwise_{direction}_shift"), getattr(aten, operator)
    return [named.Tensor, named.Tensor_Scalar, named.Scalar_Tensor, special.Tensor, special.Scalar]


def _binary(kind: Primitive) -> Callable[[Builder, Any, Any], Value]:
    return lambda b, x, y: b.binary(kind, *promoted(b, x, y))


def _logical(kind: Primitive) -> Callable[[Builder, Value, Value], Value]:
    return lambda b, x, y: b.binary(kind, b.cast(x, torch.bool), b.cast(y, torch.bool))


def _comparison(compare: Callable[[Value, Value], Value]) -> Callable[[Builder, Value, Any], Value]:
    def lower(b: Builder, x: Value, y: Any) -> Value:
        dtype = common_type(x, y)
        if x.dtype.itemsize < 4 and dtype == working_type(x.dtype):  # a scalar takes on the tensor's type
            if isinstance(y, int | float):
                y = torch.tensor(y).to(x.dtype).item()
            elif isinstance(y, Value) and x.rank and not y.rank:
                y = b.cast(y, x.dtype)
        if isinstance(y, int) and not x.is_float and not INT32.min <= y <= INT32.max:
            dtype, y = torch.float32, math.copysign(math.inf, y)  # beyond every value that `x` can have
        return compare(*(b.to_last_bit(b.value(v, dtype)) for v in (x, y)))

    return lower


for _kind in UNARY - {P.NOT, P.CLZ, P.NEG, P.ABS}:  # these have their ATen op's name
    rule(getattr(aten, _kind.value).default)((_rounding if _kind in (P.FLOOR, P.CEIL, P.ROUND) else _unary)(_kind))
for _kind in (P.AND, P.OR, P.XOR):
    _bitwise, _operator = getattr(aten, f"bitwise_{_kind}"), getattr(aten, f"__{_kind}__")
    rule(_bitwise.Tensor, _bitwise.Scalar, _bitwise.Scalar_Tensor, _operator.Tensor, _operator.Scalar)(_binary(_kind))
    rule(getattr(aten, f"logical_{_kind}").default)(_logical(_kind))
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": lambda x, y: x.builder.equal(x, y),
    "ne": lambda x, y: ~x.builder.equal(x, y),
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "lt": Value.__lt__,
    "le": Value.__le__,
}
for _name, _compare in _COMPARISONS.items():
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar, moves=True)(_comparison(_compare))
rule(aten.neg.default)(wrapping.negate)
rule(aten.abs.default)(wrapping.absolute)
rule(aten.bitwise_not.default)(_unary(P.NOT))
rule(aten.mul.Tensor, aten.mul.Scalar)(_binary(P.MUL))
rule(aten.maximum.default)(_binary(P.MAX))
rule(aten.minimum.default)(_binary(P.MIN))
rule(aten.atan2.default)(_binary(P.ATAN2))
rule(aten.fmod.Tensor, aten.fmod.Scalar)(_binary(P.REM))


@rule(aten.add.Tensor, aten.add.Scalar)
def add(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    x, y, alpha = promoted(b, x, y, alpha)
    return wrapping.add(b, x, y * alpha)


@rule(aten.sub.Tensor, aten.sub.Scalar)
def sub(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Value:
    x, y, alpha = promoted(b, x, y, alpha)
    return wrapping.subtract(b, x, y * alpha)


@rule(aten.rsub.Scalar)
def rsub(b: Builder, x: Value, y: Any, alpha: Any = 1) -> Value:
    return sub(b, y, x, alpha)


def _remainder_and_shift(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """The truncating remainder, and where flooring the quotient instead moves it by one divisor."""
    rest = b.binary(P.REM, x, y)
    return rest, ~b.equal(rest, 0) & ((rest < 0) ^ (y < 0))


@rule(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(b: Builder, x: Any, y: Any) -> Value:
    x, y = map(b.to_last_bit, promoted(b, x, y))
    rest, shifted = _remainder_and_shift(b, x, y)
    return b.select(shifted, wrapping.add(b, rest, y), rest)


@rule(aten.floor_divide.default)
def floor_divide(b: Builder, x: Any, y: Any) -> Value:
    x, y = promoted(b, x, y)
    rest, shifted = _remainder_and_shift(b, x, y)
    whole = b.unary(P.ROUND, b.rounded_quotient(x - rest, y)) if x.is_float else wrapping.quotient(b, x, y)
    whole = b.select(shifted, wrapping.subtract(b, whole, 1), whole)
    return b.select(b.equal(y, 0), x / y, whole) if x.is_float else whole


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(b: Builder, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    x, y = promoted(b, x, y)
    quotient = wrapping.quotient(b, x, y)
    return quotient if rounding_mode is None else trunc(b, quotient)


def _shift_counts(b: Builder, counts: Value) -> tuple[Value, Value]:
    """Counts that the targets define, and where they were so. PyTorch shifts everything out for the others."""
    defined = (counts >= 0) & (counts < INT32.bits)
    return b.select(defined, counts, INT32.bits - 1), defined


@rule(*_shifts("left", "__lshift__"))
def shift_left(b: Builder, x: Any, counts: Any) -> Value:
    x, counts = promoted(b, x, counts)
    counts, defined = _shift_counts(b, counts)
    return b.select(defined, x << counts, 0)


@rule(*_shifts("right", "__rshift__"))
def shift_right(b: Builder, x: Any, counts: Any) -> Value:
    x, counts = promoted(b, x, counts)
    return x >> _shift_counts(b, counts)[0]


@rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(b: Builder, x: Any, y: Any) -> Value:
    x, y = promoted(b, x, y)
    exponent = uniform(y)
    if exponent is not None and x.is_float and abs(exponent) == 0.5:
        return b.broadcast(b.unary(P.SQRT if exponent > 0 else P.RSQRT, x), b.out.shape)
    is_small_whole = exponent is not None and abs(exponent) <= _MAX_UNROLLED_POWER and exponent % 1 == 0
    if is_small_whole and (x.is_float or exponent >= 0):
        result = b.scalar(1, x.dtype)
        for bit in bin(abs(int(exponent)))[2:]:
            result = result * result * x if bit == "1" else result * result
        return b.broadcast(b.unary(P.RECIPROCAL, result) if exponent < 0 else result, b.out.shape)
    if x.is_float:
        return b.binary(P.POW, x, y)
    if x.dtype == torch.bool:
        return x | ~y
    result, square = b.scalar(1, x.dtype), x
    for position in range(31):
        result, square = b.select(b.equal((y >> position) & 1, 1), result * square, result), square * square
    return b.select((y < 0) & ~b.equal(wrapping.absolute(b, x), 1), 0, result)


@rule(aten.round.decimals)
def round_to_decimals(b: Builder, x: Value, decimals: int) -> Value:
    unit = b.scalar(10 ** abs(decimals), torch.float32)
    if not x.is_float:
        raise Refusal("PyTorch does not round integers to decimals")
    if decimals < 0:
        return b.unary(P.ROUND, b.rounded_quotient(x, unit)) * unit
    return b.rounded_quotient(b.unary(P.ROUND, x * unit), unit)


@rule(aten.trunc.default)
def trunc(b: Builder, x: Value) -> Value:
    x = b.to_last_bit(x)
    return b.select(x < 0, b.unary(P.CEIL, x), b.unary(P.FLOOR, x)) if x.is_float else x


@rule(aten.sign.default)
def sign(b: Builder, x: Value) -> Value:
    return x if x.dtype == torch.bool else b.select(x > 0, 1, b.select(x < 0, -1, 0, x.dtype))


@rule(aten.log2.default)
def log2(b: Builder, x: Value) -> Value:
    return b.unary(P.LOG, *promoted(b, x)) * math.log2(math.e)


@rule(aten.log10.default)
def log10(b: Builder, x: Value) -> Value:
    return b.unary(P.LOG, *promoted(b, x)) * math.log10(math.e)


@rule(aten.angle.default)
def angle(b: Builder, x: Value) -> Value:
    (x,) = promoted(b, x)
    return b.select(x < 0, math.pi, b.select(x >= 0, 0, x))


@rule(aten.isnan.default)
def isnan(b: Builder, x: Value) -> Value:
    return ~b.equal(x, x)


@rule(aten.isinf.default)
def isinf(b: Builder, x: Value) -> Value:
    return b.equal(b.abs(x), math.inf) if x.is_float else b.full(x.shape, False, torch.bool)


@rule(aten.logical_not.default)
def logical_not(b: Builder, x: Value) -> Value:
    return ~b.cast(x, torch.bool)


@rule(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar)
def where(b: Builder, condition: Value, x: Any, y: Any) -> Value:
    x, y = promoted(b, x, y)
    return b.select(b.cast(condition, torch.bool), x, y)


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: Value, mask: Value, fill: Any) -> Value:
    is_truth = x.dtype == torch.bool and isinstance(fill, int | float)  # also of an infinity, which no integer holds
    return where(b, mask, bool(fill) if is_truth else fill, x)


@rule(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(b: Builder, x: Value, low: Any, high: Any) -> Value:
    x = b.cast(x, result_type(b))
    if all(isinstance(bound, int | float | None) and bound == bound for bound in (low, high)):
        if not x.is_float:
            low, high = (None if bound is None else int(bound) for bound in (low, high))
            if b.out.dtype == torch.uint8:  # PyTorch lets a negative bound wrap around
                low, high = (bound if bound is None or bound >= 0 else bound % 256 for bound in (low, high))
            if (low or 0) > INT32.max or (high or 0) < INT32.min:
                raise Refusal("its bounds do not fit in 32 bits")
        return b.clamp(x, low, high)
    x = x if low is None else b.maximum(x, *promoted(b, low))
    return x if high is None else b.minimum(x, *promoted(b, high))


CASTS = (aten._to_copy.default, aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.type_as.default)


@rule(*CASTS, aten.to.other, moves=True)
def convert(b: Builder, x: Value, *_: Any, **__: Any) -> Value:
    dtype = stored_type(b.out.dtype)
    x = x if dtype.is_floating_point else b.to_last_bit(x)
    wraps = x.is_float and dtype in (torch.uint8, torch.int8, torch.int16)
    return b.cast(b.cast(x, torch.int32) if wraps else x, dtype)
