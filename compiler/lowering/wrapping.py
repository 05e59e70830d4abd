"""int32 arithmetic that wraps around as PyTorch's does.

One overflowing sum makes a whole TOSA program unpredictable, even on the side of a `where` that is not taken. So a sum
that cannot be shown to fit is computed in a way that never overflows.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from compiler.graph.ir import numel
from compiler.lowering.dtypes import INT32
from compiler.primitives.builder import Builder, highest, lowest
from compiler.primitives.primitive import VIEWS, P
from compiler.primitives.value import Value

Span = tuple[int, int]

_ANY = INT32.min, INT32.max
_KEEP_VALUES = VIEWS | {P.BROADCAST, P.REVERSE, P.TAKE, P.GATHER, P.TILE, P.PERMUTE}
_MONOTONE: dict[P, Any] = {P.ADD: operator.add, P.SUB: operator.sub, P.MUL: operator.mul, P.MAX: max, P.MIN: min}
_MAX_DEPTH = 64
_spans: WeakKeyDictionary[Value, Span] = WeakKeyDictionary()


def _span(x: Value, depth: int = _MAX_DEPTH) -> Span:
    """The least and the greatest value that an integer tensor may hold."""
    if x not in _spans:
        whole = _ANY if x.is_float else (int(lowest(x.dtype)), int(highest(x.dtype)))
        low, high = (_derived(x, depth - 1) if depth and not x.is_float else None) or whole
        _spans[x] = (low, high) if whole[0] <= low and high <= whole[1] else whole
    return _spans[x]


def _derived(x: Value, depth: int) -> Span | None:
    if x.data is not None:
        return (int(x.data.min()), int(x.data.max())) if x.data.numel() else (0, 0)
    if x.kind in (P.ARGMAX, P.ARGSORT):
        return 0, numel(x.source.shape)
    if x.kind in _KEEP_VALUES or x.kind == P.CAST:
        return _span(x.source, depth)
    if x.kind in (P.SELECT, P.CONCAT, P.PAD):
        lows, highs = zip(*(_span(part, depth) for part in x.operands[x.kind == P.SELECT :]), strict=True)
        return min(lows), max(highs)
    if x.kind == P.REDUCE and x.attributes["combine"] != "prod":
        count = numel(x.source.shape) // numel(x.shape) if x.attributes["combine"] == "sum" else 1
        return _span(x.source, depth)[0] * count, _span(x.source, depth)[1] * count
    if x.kind == P.AND and (masks := [span[1] for part in x.operands if (span := _span(part, depth))[0] >= 0]):
        return 0, min(masks)
    if x.kind == P.SHR:
        (low, high), least = _span(x.source, depth), max(_span(x.operands[1], depth)[0], 0)
        return min(low >> least, 0), max(high >> least, 0)
    if x.kind == P.DIV:
        largest = max(map(abs, _span(x.source, depth)))
        return -largest, largest
    return _corners(x.kind, *(_span(part, depth) for part in x.operands)) if x.kind in _MONOTONE else None


def _corners(kind: P, *spans: Span) -> Span:
    ends = list(itertools.starmap(_MONOTONE[kind], itertools.product(*spans)))
    return min(ends), max(ends)


def _is_safe(b: Builder, x: Value, span: Callable[[], Span]) -> bool:
    if x.dtype != torch.int32 or b.wraps_integers:
        return True
    low, high = span()
    return INT32.min <= low and high <= INT32.max


def add(b: Builder, x: Value, y: Any) -> Value:
    y = b.value(y, x.dtype)
    if _is_safe(b, x, lambda: _corners(P.ADD, _span(x), _span(y))):
        return x + y
    flip = ~(x ^ y) & INT32.min  # numbers of opposite signs cannot overflow, and the top bit is put back afterwards
    return ((x ^ flip) + y) ^ flip


def subtract(b: Builder, x: Value, y: Any) -> Value:
    y = b.value(y, x.dtype)
    if _is_safe(b, x, lambda: _corners(P.SUB, _span(x), _span(y))):
        return x - y
    flip = (x ^ y) & INT32.min
    return ((x ^ flip) - y) ^ flip


def negate(b: Builder, x: Value) -> Value:
    return -x if _is_safe(b, x, lambda: (0, -_span(x)[0])) else x * -1  # a product wraps on every target


def absolute(b: Builder, x: Value) -> Value:
    return b.abs(x) if _is_safe(b, x, lambda: (0, -_span(x)[0])) else b.maximum(x, negate(b, x))


def quotient(b: Builder, x: Value, y: Value) -> Value:
    """Truncated. Only the least number, divided by -1, overflows."""
    if _is_safe(b, x, lambda: (0, -_span(x)[0] * (_span(y)[0] <= -1 <= _span(y)[1]))):
        return x / y
    by_minus_one = b.equal(y, -1)
    return b.select(by_minus_one, negate(b, x), x / b.select(by_minus_one, 1, y))


def _in_parts(b: Builder, x: Value, count: int, summed: Callable[[Value], Value]) -> Value:
    """A sum that wraps at 32 bits.

    `summed` adds up to `count` of the numbers in `x`. It is given a few of their bits at a time.
    """
    bits, result = INT32.bits - 1 - count.bit_length(), b.scalar(0, x.dtype)
    for shift in range(0, INT32.bits, bits):
        result = add(b, summed((x >> shift) & ((1 << bits) - 1)) << shift, result)
    return result


def _sums_fit(b: Builder, x: Value, count: int) -> bool:
    return _is_safe(b, x, lambda: (_span(x)[0] * count, _span(x)[1] * count))


def total(b: Builder, x: Value, axes: Iterable[int]) -> Value:
    axes = sorted({x.axis(axis) for axis in axes}) if x.rank else []
    if _sums_fit(b, x, count := numel(x.shape[axis] for axis in axes)):
        return b.reduce("sum", x, axes)
    return _in_parts(b, x, count, lambda part: b.reduce("sum", part, axes))


def put_sums(b: Builder, x: Value, indices: Value, rows: Value) -> Value:
    """Adds the rows to `x` at the indices, wrapping at 32 bits."""
    count = rows.shape[1]
    if _is_safe(b, x, lambda: _corners(P.ADD, _span(x), _corners(P.MUL, _span(rows), (0, count)))):
        return b.put(x, indices, rows, "sum")
    return add(b, x, _in_parts(b, rows, count, lambda part: b.put(b.full(x.shape, 0, x.dtype), indices, part, "sum")))


def product(b: Builder, x: Value, y: Value) -> Value:
    """An integer matrix product that wraps at 32 bits."""
    if _is_safe(b, x, lambda: _corners(P.MUL, _corners(P.MUL, _span(x), _span(y)), (0, x.shape[-1]))):
        return b.matmul(x, y)
    terms = b.reshape(x, (*x.shape, 1)) * b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return b.reshape(total(b, terms, [-2]), (*terms.shape[:-2], terms.shape[-1]))
