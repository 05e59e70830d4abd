"""Activation functions that are worth more than their decompositions."""

import math
from typing import Any

import torch

from compiler.graph.torch_internals import aten
from compiler.lowering.dtypes import promoted
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value


@rule(aten.relu.default)
def relu(b: Builder, x: Value) -> Value:
    return b.clamp(x, 0)


@rule(aten.leaky_relu.default)
def leaky_relu(b: Builder, x: Value, slope: float) -> Value:
    return b.select(x > 0, x, x * slope)


@rule(aten.elu.default)
def elu(b: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return b.select(x > 0, x * scale, b.unary(P.EXPM1, x * input_scale) * (alpha * scale))


@rule(aten.silu.default)
def silu(b: Builder, x: Value) -> Value:
    return x * b.unary(P.SIGMOID, x)


@rule(aten.mish.default)
def mish(b: Builder, x: Value) -> Value:
    growth = b.unary(P.EXP, b.clamp(x, high=20))
    above = growth * (growth + 2)  # tanh(softplus(x)), multiplied out
    return x * (above / (above + 2))


@rule(aten.gelu.default)
def gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        step = b.unary(P.TANH, (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        step = b.unary(P.ERF, x * math.sqrt(0.5))
    return x * 0.5 * (step + 1)


@rule(aten._softmax.default, aten.softmax.int)
def softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    (x,) = promoted(b, x)
    weights = b.unary(P.EXP, x - b.reduce("max", x, [dim]))
    return weights / b.reduce("sum", weights, [dim])


@rule(aten._safe_softmax.default)
def safe_softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    """A row that is -inf throughout gives zeros, where softmax gives NaN."""
    (x,) = promoted(b, x)
    weights = b.unary(P.EXP, x - b.maximum(b.reduce("max", x, [dim]), torch.finfo(torch.float32).min))
    return weights / b.maximum(b.reduce("sum", weights, [dim]), 1)  # any other row's largest weight is 1


@rule(aten._log_softmax.default, aten.log_softmax.int)
def log_softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    (x,) = promoted(b, x)
    shifted = x - b.reduce("max", x, [dim])
    return shifted - b.unary(P.LOG, b.reduce("sum", b.unary(P.EXP, shifted), [dim]))
