"""Complex tensors inside a model, as pairs of real ones. A program's inputs and outputs are always real."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compiler.graph.ir import Size, is_static
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import Op, aten
from compiler.lowering.elementwise import CASTS
from compiler.lowering.functions import hypot
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# A Fourier transform is a product with a matrix, whose side is the signal's length.
_MAX_TRANSFORM = 4096


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def each(self, function: Callable[[Value], Value]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


# Tried for an op that has a complex operand or result. Ops that only move data need no entry.
COMPLEX_RULES: dict[Op, Callable[..., Any]] = {}


def _complex_rule(*ops: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX_RULES.update(dict.fromkeys(ops, lower))
        return lower

    return register


def as_complex(b: Builder, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    real = b.value(x.real if isinstance(x, complex) else x, torch.float32)
    return Complex(real, b.full(real.shape, x.imag if isinstance(x, complex) else 0, torch.float32))


@_complex_rule(aten.view_as_complex.default)
def from_pairs(b: Builder, x: Value) -> Complex:
    return Complex(b.slice(x, -1, 0, 1), b.slice(x, -1, 1, 1))


@_complex_rule(aten.view_as_real.default)
def to_pairs(b: Builder, x: Complex) -> Value:
    return b.concat([b.reshape(part, (*part.shape, 1)) for part in (x.real, x.imag)], -1)


@_complex_rule(aten.complex.default)
def from_parts(b: Builder, real: Value, imag: Value) -> Complex:
    return Complex(real, imag).each(lambda part: b.broadcast(part, b.out.shape))


@_complex_rule(aten.polar.default)
def polar(b: Builder, size: Value, angle: Value) -> Complex:
    return Complex(size * b.unary(P.COS, angle), size * b.unary(P.SIN, angle))


@_complex_rule(*CASTS)
def convert(b: Builder, x: Any, *_: Any, **__: Any) -> Complex | Value:
    if b.out.dtype == torch.bool:
        return b.cast(x.real, torch.bool) | b.cast(x.imag, torch.bool)
    return as_complex(b, x) if b.out.dtype.is_complex else x.real


@_complex_rule(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def conjugate(b: Builder, x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@_complex_rule(aten.abs.default)
def magnitude(b: Builder, x: Complex) -> Value:
    return hypot(b, x.real, x.imag)


@_complex_rule(aten.angle.default)
def angle(b: Builder, x: Complex) -> Value:
    return b.binary(P.ATAN2, x.imag, x.real)


@_complex_rule(aten.exp.default)
def exp(b: Builder, x: Complex) -> Complex:
    return polar(b, b.unary(P.EXP, x.real), x.imag)


@_complex_rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(b: Builder, x: Any, y: Any) -> Complex:
    if not isinstance(y, Complex | complex):
        return as_complex(b, x).each(lambda part: part * b.value(y, torch.float32))
    x, y = as_complex(b, x), as_complex(b, y)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@_complex_rule(aten.div.Tensor, aten.div.Scalar)
def divide(b: Builder, x: Any, y: Any) -> Complex:
    y = as_complex(b, y)
    size = magnitude(b, y)
    return multiply(b, x, conjugate(b, y).each(lambda part: part / size)).each(lambda part: part / size)


@_complex_rule(aten.add.Tensor, aten.add.Scalar)
def add(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Complex:
    x, y = as_complex(b, x), multiply(b, y, alpha)
    return Complex(x.real + y.real, x.imag + y.imag)


@_complex_rule(aten.sub.Tensor, aten.sub.Scalar)
def subtract(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Complex:
    return add(b, x, y, -alpha)


def dft_matrix(inputs: Size, outputs: Size, length: Size, sign: int, normalization: int) -> torch.Tensor:
    if not is_static((inputs, outputs, length)) or length > _MAX_TRANSFORM:
        raise Refusal(f"a Fourier transform needs a fixed length of at most {_MAX_TRANSFORM}")
    steps = torch.arange(inputs)[:, None] * torch.arange(outputs) % length
    turns = torch.exp(steps.double() * (sign * 2j * math.pi / length))
    return turns / length ** (normalization / 2)


def real_dft_matrix(inputs: Size, length: Size, normalization: int) -> torch.Tensor:
    turns = dft_matrix(inputs, length, length, 1, normalization)
    turns[1 : (length + 1) // 2] *= 2  # each of these stands for its conjugate too
    turns[length // 2 + 1 :] = 0
    return turns


def _times(b: Builder, x: Value, dim: int, matrix: torch.Tensor) -> Value:
    rows = b.move_axis(x, dim, -1)
    product = b.matmul(b.with_rank(rows, max(x.rank, 2)), b.const(matrix.float()))
    return b.move_axis(b.reshape(product, (*rows.shape[:-1], matrix.shape[1])), -1, dim)


@_complex_rule(aten._fft_c2c.default)
def transform(b: Builder, x: Complex, dims: list[int], normalization: int, forward: bool) -> Complex:
    for dim in dims:
        length = x.real.shape[dim]
        turns = dft_matrix(length, length, length, -1 if forward else 1, normalization)
        cos, sin = (Complex(_times(b, x.real, dim, m), _times(b, x.imag, dim, m)) for m in (turns.real, turns.imag))
        x = Complex(cos.real - sin.imag, cos.imag + sin.real)
    return x


@_complex_rule(aten._fft_r2c.default)
def transform_real(b: Builder, x: Value, dims: list[int], normalization: int, onesided: bool) -> Complex:
    *others, dim = dims
    turns = dft_matrix(x.shape[dim], b.out.shape[dim], x.shape[dim], -1, normalization)
    first = Complex(_times(b, x, dim, turns.real), _times(b, x, dim, turns.imag))
    return transform(b, first, others, normalization, True)


@_complex_rule(aten._fft_c2r.default)
def transform_to_real(b: Builder, x: Complex, dims: list[int], normalization: int, length: Size) -> Value:
    *others, dim = dims
    x = transform(b, x, others, normalization, False)
    turns = real_dft_matrix(x.real.shape[dim], length, normalization)
    return _times(b, x.real, dim, turns.real) - _times(b, x.imag, dim, turns.imag)
