"""Sorting, selection and searching. Equal elements keep their order, and a NaN is larger than any number."""

from typing import Any

import torch

from compiler.graph.ir import Size, numel
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.dtypes import common_type
from compiler.lowering.reductions import scan
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value


def _lists(b: Builder, x: Value) -> Value:
    return b.reshape(x, (numel(x.shape[:-1]), numel(x.shape[-1:])))


def _picked(b: Builder, lists: Value, indices: Value) -> Value:
    return b.reshape(b.take_each(b.reshape(lists, (*lists.shape, 1)), indices), (lists.shape[0], indices.shape[1]))


@rule(aten.topk.default)
def top(b: Builder, x: Value, count: Size | None, dim: int, descending: bool, *_: Any) -> list[Value]:
    x = b.with_rank(x, max(x.rank, 1))
    last = b.move_axis(x, dim, -1)
    lists = _lists(b, last)
    order = b.argsort(b.cast(lists, torch.int32) if x.dtype == torch.bool else lists, descending, count)
    shape = (*last.shape[:-1], order.shape[1])
    return [b.move_axis(b.reshape(v, shape), -1, dim) for v in (_picked(b, lists, order), order)]


@rule(aten.sort.default, aten.sort.stable)
def sort(b: Builder, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    return top(b, x, None, dim, descending)


@rule(aten.kthvalue.default)
def kth_value(b: Builder, x: Value, k: Size, dim: int, keepdim: bool = False) -> list[Value]:
    return [b.slice(v, dim, k - 1, 1) for v in top(b, x, k, dim, False)]


@rule(aten.median.dim)
def median_along(b: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    value, index = kth_value(b, x, (numel(x.shape[x.axis(dim) :][:1]) + 1) // 2, dim)
    if not x.is_float:
        return [value, index]
    spoiled = b.reduce("max", ~b.equal(x, x), [dim])
    return [b.select(spoiled, float("nan"), value), b.select(spoiled, b.argmax(x, dim), index)]


@rule(aten.median.default)
def median(b: Builder, x: Value) -> Value:
    if 0 in x.shape:
        raise Refusal("an empty tensor has no median")
    return median_along(b, b.reshape(x, (numel(x.shape),)), 0)[0]


@rule(aten.nanmedian.dim)
def median_of_numbers(b: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """NaN sorts last, so the numbers come first."""
    last = b.move_axis(b.with_rank(x, max(x.rank, 1)), dim, -1)
    lists = _lists(b, last)
    numbers = b.reduce("sum", b.cast(b.equal(lists, lists), torch.int32), [1])
    index = _picked(b, b.argsort(lists), b.maximum(numbers - 1, 0) >> 1)
    return [_picked(b, lists, index), index]


@rule(aten.nanmedian.default)
def median_of_all_numbers(b: Builder, x: Value) -> Value:
    if 0 in x.shape:
        raise Refusal("an empty tensor has no median")
    return median_of_numbers(b, b.reshape(x, (numel(x.shape),)), 0)[0]


@rule(aten.mode.default)
def most_frequent(b: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """The least of the most frequent values, with the last place that has it."""
    lists = _lists(b, b.move_axis(b.with_rank(x, max(x.rank, 1)), dim, -1))
    lists = b.cast(lists, torch.int32) if x.dtype == torch.bool else lists
    order = b.argsort(lists)
    ordered = _picked(b, lists, order)
    starts, ends = (b.count_below(ordered, ordered, inclusive) for inclusive in (False, True))
    index = _picked(b, order, _picked(b, ends, b.reshape(b.argmax(ends - starts, 1), (lists.shape[0], 1))) - 1)
    return [_picked(b, lists, index), index]


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search_sorted(
    b: Builder,
    ordered: Value,
    x: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = common_type(ordered, x, 0)
    lists, x = _lists(b, b.cast(ordered, dtype)), b.value(x, dtype)
    lists = lists if sorter is None else _picked(b, lists, _lists(b, sorter))
    wanted = b.reshape(x, (1, numel(x.shape))) if ordered.rank == 1 else _lists(b, x)
    return b.count_below(lists, wanted, inclusive=right or side == "right")


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(b: Builder, x: Any, boundaries: Value, out_int32: bool = False, right: bool = False) -> Value:
    return search_sorted(b, boundaries, x, right=right)


@rule(aten.repeat_interleave.Tensor)
def repeated_indices(b: Builder, repeats: Value, output_size: Size | None = None) -> Value:
    return search_sorted(b, scan(b, P.ADD, repeats, 0, 0), b.iota(b.out.shape[0]), right=True)
