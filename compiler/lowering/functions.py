"""Mathematical functions that neither target has, in forms that keep their relative accuracy near zero."""

import math
from collections.abc import Callable
from typing import Any

from compiler.graph.torch_internals import Op, aten
from compiler.lowering.dtypes import promoted
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# Beyond this, x * x + 1 is x * x in f32.
_LARGE = 1e4
# Where erfc turns from 1 - erf to its continued fraction, and the terms that this needs from there on.
_ERFC_TAIL, _ERFC_TERMS = 1.25, 32


def _function(*ops: Op) -> Callable[[Callable[..., Value]], Any]:
    """A rule whose operands are all promoted to the result's type."""

    def register(compute: Callable[..., Value]) -> Callable[..., Value]:
        rule(*ops)(lambda b, *operands: compute(b, *promoted(b, *operands)))
        return compute

    return register


def _odd(b: Builder, x: Value, of_size: Value) -> Value:
    return b.select(x < 0, -of_size, of_size)


def _cosine_of_arcsine(b: Builder, x: Value) -> Value:
    return b.unary(P.SQRT, (1 - x) * (1 + x))


@_function(aten.tan.default)
def tan(b: Builder, x: Value) -> Value:
    return b.unary(P.SIN, x) / b.unary(P.COS, x)


@_function(aten.atan.default)
def atan(b: Builder, x: Value) -> Value:
    return b.binary(P.ATAN2, x, 1)


@_function(aten.asin.default)
def asin(b: Builder, x: Value) -> Value:
    return b.binary(P.ATAN2, x, _cosine_of_arcsine(b, x))


@_function(aten.acos.default)
def acos(b: Builder, x: Value) -> Value:
    return b.binary(P.ATAN2, _cosine_of_arcsine(b, x), x)


@_function(aten.cosh.default)
def cosh(b: Builder, x: Value) -> Value:
    root = b.unary(P.EXP, b.abs(x) * 0.5)  # exp(x) overflows before cosh(x) does
    return root * 0.5 * root + 0.5 / (root * root)


@_function(aten.sinh.default)
def sinh(b: Builder, x: Value) -> Value:
    near_zero = (b.unary(P.EXPM1, x) - b.unary(P.EXPM1, -x)) * 0.5
    return b.select(b.abs(x) < 10, near_zero, _odd(b, x, cosh(b, x)))


@_function(aten.asinh.default)
def asinh(b: Builder, x: Value) -> Value:
    size, square = b.abs(x), x * x
    usual = b.unary(P.LOG1P, size + square / (1 + b.unary(P.SQRT, square + 1)))
    return _odd(b, x, b.select(size > _LARGE, b.unary(P.LOG, size) + math.log(2), usual))


@_function(aten.acosh.default)
def acosh(b: Builder, x: Value) -> Value:
    usual = b.unary(P.LOG1P, x - 1 + b.unary(P.SQRT, x - 1) * b.unary(P.SQRT, x + 1))
    return b.select(x > _LARGE, b.unary(P.LOG, x) + math.log(2), usual)


@_function(aten.atanh.default)
def atanh(b: Builder, x: Value) -> Value:
    return (b.unary(P.LOG1P, x) - b.unary(P.LOG1P, -x)) * 0.5


@_function(aten.exp2.default)
def exp2(b: Builder, x: Value) -> Value:
    return b.binary(P.POW, 2, x)


@_function(aten.erfc.default)
def erfc(b: Builder, x: Value) -> Value:
    fraction = x
    for term in range(_ERFC_TERMS, 0, -1):
        fraction = x + (term / 2) / fraction
    tail = b.unary(P.EXP, -(x * x)) / (fraction * math.sqrt(math.pi))
    return b.select(x > _ERFC_TAIL, tail, 1 - b.unary(P.ERF, x))


@_function(aten.hypot.default)
def hypot(b: Builder, x: Value, y: Value) -> Value:
    x, y = b.abs(x), b.abs(y)
    low, high = b.minimum(x, y), b.maximum(x, y)
    ratio = b.select(b.equal(high, 0), 0, low / high)
    return b.select(b.equal(x, math.inf) | b.equal(y, math.inf), math.inf, high * b.unary(P.SQRT, 1 + ratio * ratio))


@rule(aten.signbit.default)
def sign_bit(b: Builder, x: Value) -> Value:
    return b.is_negative(x)


@_function(aten.copysign.Tensor, aten.copysign.Scalar)
def copy_sign(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.is_negative(y), -b.abs(x), b.abs(x))


@_function(aten.fmax.default)
def fmax(b: Builder, x: Value, y: Value) -> Value:
    return b.select((x >= y) | ~b.equal(y, y), x, y)


@_function(aten.fmin.default)
def fmin(b: Builder, x: Value, y: Value) -> Value:
    return b.select((x <= y) | ~b.equal(y, y), x, y)
