"""Tensors made from numbers. These rules are reached only for symbolic sizes, or results too large to fold."""

from typing import Any

from compiler.graph.torch_internals import aten
from compiler.lowering.dtypes import promoted, result_type
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.value import Value


@rule(aten.full.default, aten.full_like.default, moves=True)
def full(b: Builder, like: Any, fill: Any, **_: Any) -> Value:
    return b.full(b.out.shape, fill, result_type(b))


@rule(aten.scalar_tensor.default)
def scalar_tensor(b: Builder, number: Any, **_: Any) -> Value:
    return b.scalar(number, result_type(b))


@rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, moves=True)
@rule(aten.empty.memory_format, aten.empty_like.default, moves=True)
@rule(aten.empty_strided.default, aten.empty_permuted.default, moves=True)
def zeros(b: Builder, *_: Any, **__: Any) -> Value:
    return full(b, None, 0)


@rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default, moves=True)
def ones(b: Builder, *_: Any, **__: Any) -> Value:
    return full(b, None, 1)


@rule(aten.arange.start_step, aten.arange.start)
def arange(b: Builder, start: Any, end: Any, step: Any = 1, **_: Any) -> Value:
    steps, start, step = promoted(b, b.iota(b.out.shape[0]), start, step)
    return steps * step + start


@rule(aten.arange.default)
def arange_from_zero(b: Builder, end: Any, **_: Any) -> Value:
    return arange(b, 0, end)
