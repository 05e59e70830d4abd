"""The rules for ops that make tensors or move their elements."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import sympy
import torch

from compiler.graph.intervals import families
from compiler.graph.ir import Node, Ref, Size, numel, simplify
from compiler.graph.padding_proof.analysis import Analysis, rule
from compiler.graph.padding_proof.facts import PLAIN, VALID, Axis, Fact, Layout, Reached, Region, combined, joined
from compiler.graph.padding_proof.spans import FINITE, Span, finite_from, join, of_data
from compiler.graph.torch_internals import aten


def axis_of(x: Ref, dim: int) -> Axis:
    return dim if dim < 0 else dim - len(x.shape)


def without_axes(fact: Fact, removed: list[Axis]) -> Fact:
    return fact.moved(lambda axis: axis + sum(other > axis for other in removed))


@rule(*families("zeros zeros_like new_zeros empty empty_like empty_strided empty_permuted ones ones_like new_ones"))
def _blank(a: Analysis, node: Node, *_: Any) -> Fact:
    return a["ones" in node.op.name()]


@rule(aten.full, aten.full_like, aten.scalar_tensor)
def _full(a: Analysis, node: Node, *args: Any) -> Fact:
    value, dtype = args[node.op.overloadpacket is not aten.scalar_tensor], node.results[0].dtype
    return a[value if isinstance(value, sympy.Basic) else torch.tensor(value, dtype=torch.float64).to(dtype).item()]


@rule(aten.arange)
def _arange(a: Analysis, node: Node, *numbers: Any) -> Fact:
    start, _, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    (length,) = node.results[0].shape
    first = a[start][VALID].low if a[step][VALID].low > 0 else -math.inf
    if not a.varies(length):
        return Fact.uniform(Span(first))
    if a.on_left:
        raise Reached
    if step != 1 or not isinstance(start, int) or (excess := a.excess(length)) is None:
        return Fact.uniform(Span(first))
    valid, padding = (-math.inf, start + excess - 1), (start + excess, math.inf)
    return Fact({-1: PLAIN}, {VALID: Span(first, past_end=valid), frozenset({-1}): Span(first, past_end=padding)})


@rule(*families("alias clone contiguous detach detach_copy lift_fresh_copy expand dropout"))
def _same(a: Analysis, node: Node, x: Ref, *_: Any) -> Fact:
    return a[x] if node.op.overloadpacket is not aten.expand else replace(a[x], table=None)


@rule(aten.copy)
def _copy(a: Analysis, node: Node, _: Ref, source: Ref, *__: Any) -> Fact:
    fact = replace(a[source], table=None)
    return fact if source.dtype == node.results[0].dtype else fact.mapped(finite_from)


@functools.lru_cache(maxsize=1024)
def _quotient(a: Size, b: Size) -> Size | None:
    quotient = sympy.cancel(sympy.sympify(a) / b)
    return simplify(quotient) if quotient.is_integer else None


@rule(*families("reshape view _unsafe_view flatten unflatten squeeze unsqueeze"))
def _reshape(a: Analysis, node: Node, x: Ref, *_: Any) -> Fact:
    """Varying axes keep their order, and may be merged with fixed ones or split from them."""
    fact, shape, axes = a[x], node.results[0].shape, a.varying_axes(node.results[0])
    if len(axes) != len(fact.layouts):
        raise Reached
    new_axes, layouts = dict(zip(sorted(fact.layouts), axes, strict=True)), {}
    for old, new in new_axes.items():
        blocks = _quotient(numel(x.shape[:old]) * fact.layouts[old].blocks, numel(shape[:new]))
        if blocks is None or a.varies(blocks) or _quotient(shape[new], blocks) is None:
            raise Reached
        if fact.layouts[old].spoiled and shape[new] != x.shape[old]:
            raise Reached
        layouts[new] = Layout(blocks, fact.layouts[old].spoiled)
    return Fact(layouts, fact.moved(new_axes.__getitem__).spans)


@rule(aten.permute, aten.transpose, aten.t)
def _permute(a: Analysis, node: Node, x: Ref, *dims: Any) -> Fact:
    order = list(range(-len(x.shape), 0))
    if node.op.overloadpacket is aten.permute:
        order = [axis_of(x, dim) for dim in dims[0]]
    elif order:
        first, second = dims or (0, -1)
        order[first], order[second] = order[second], order[first]
    return a[x].moved(lambda axis: order.index(axis) - len(order))


def _plain(fact: Fact, axis: Axis) -> Layout:
    if fact.layouts[axis].blocks != 1:
        raise Reached
    return fact.layouts[axis]


@rule(aten.slice)
def _slice(a: Analysis, node: Node, x: Ref, dim: int, start: Any, end: Any, step: Any) -> Fact:
    fact, axis, start = a[x], axis_of(x, dim), start or 0
    size, length = x.shape[axis], node.results[0].shape[axis]
    if length == size:
        return fact
    if axis not in fact.layouts and not a.varies((start, end, step)):
        return replace(fact, table=None)
    if a.varies(step) or (sign := sympy.sympify(start).is_negative) is None:
        raise Reached
    first = simplify(start + size if sign else start)
    # How many elements are dropped at the end that is away from the padding, and at the other.
    near, far = first, simplify(size - first - length)
    near, far = (far, near) if a.on_left else (near, far)
    if a.varies(near) or (step != 1 and a.on_left):
        raise Reached
    if axis not in fact.layouts:
        return _start_of_table(a, node, fact, axis) if first == 0 and step == 1 else replace(fact, table=None)
    return shortened(fact, axis, far if step == 1 else None, keeps_axis=a.varies(length))


def shortened(fact: Fact, axis: Axis, dropped: Size | None, keeps_axis: bool = True) -> Fact:
    """The fact once `dropped` elements next to the padding are cut off.

    The padded call then has valid ones in its padding.
    """
    spoiled = _plain(fact, axis).spoiled
    if spoiled and not (keeps_axis and isinstance(dropped, int)):
        raise Reached
    if not keeps_axis:
        return fact.reduced(axis, lambda *_: True, lambda valid, _: valid)
    layout = Layout(spoiled=max(spoiled - dropped, 0) if isinstance(dropped, int) else 0)
    return fact.along(axis, layout, lambda valid, padding: (valid, padding if dropped == 0 else join(valid, padding)))


def _start_of_table(a: Analysis, node: Node, fact: Fact, axis: Axis) -> Fact:
    """The fact about a slice from the start of a stored table, such as a causal mask.

    In a stored square, a padded column meets a valid row only above the diagonal.
    """
    table, shape = fact.table, node.results[0].shape
    if table is None or a.on_left or len(fact.layouts) != 1 or shape[(other := min(fact.layouts))] != shape[axis]:
        return replace(fact, table=None if fact.layouts else table)
    square = table.movedim((other, axis), (-2, -1))
    rows, columns = torch.arange(square.shape[-2])[:, None], torch.arange(square.shape[-1])
    parts = {frozenset({axis}): columns > rows, frozenset({other}): rows > columns}
    layouts = {other: PLAIN, axis: PLAIN}
    return Fact.by_region(layouts, lambda region: of_data(square[..., parts[region]] if region in parts else square))


@rule(aten.select)
def _select(a: Analysis, node: Node, x: Ref, dim: int, index: Any) -> Fact:
    fact, axis = a[x], axis_of(x, dim)
    if axis in fact.layouts:
        distance = simplify(index if sympy.sympify(index).is_nonnegative else index + x.shape[axis])
        if a.varies(simplify(x.shape[axis] - distance) if a.on_left else distance):
            raise Reached
        fact = shortened(fact, axis, None, keeps_axis=False)
    elif a.varies(index):
        raise Reached
    return without_axes(fact, [axis])


def lengthened(fact: Fact, axis: Axis, near: list[Fact], far: list[Fact], added: Size) -> Fact:
    """The fact once `near` is put before the valid part, and `added` elements of `far` after the padding."""
    layout, valid = _plain(fact, axis), fact.along(axis, PLAIN, lambda valid, _: (valid, valid))
    padding = joined(fact.along(axis, PLAIN, lambda _, padding: (padding, padding)), *far)
    # The unpadded call has `far` where the padded one has its padding, so these must be one and the same value.
    if far and (layout.spoiled or padding[VALID].value is None):
        if not isinstance(added, int):
            raise Reached
        layout, far = Layout(spoiled=layout.spoiled + added), []
    valid = joined(valid, *near, *far)
    layouts = {**joined(valid, padding).layouts, axis: layout}
    return Fact.by_region(layouts, lambda region: (padding if axis in region else valid)[region])


@rule(aten.cat)
def _cat(a: Analysis, node: Node, parts: list[Ref], dim: int) -> Fact:
    axis = axis_of(node.results[0], dim)
    parts = [x for x in (parts[::-1] if a.on_left else parts) if 0 not in x.shape]
    facts = [a[x] for x in parts]
    varying = [place for place, fact in enumerate(facts) if axis in fact.layouts]
    if not varying:
        return joined(*facts) if facts else a[0]
    if len(varying) > 1:
        raise Reached
    (at,) = varying
    return lengthened(facts[at], axis, facts[:at], facts[at + 1 :], sum(x.shape[axis] for x in parts[at + 1 :]))


@rule(aten.constant_pad_nd)
def _pad(a: Analysis, node: Node, x: Ref, amounts: list[Any], value: Any) -> Fact:
    fact, fill = a[x], a[value]
    if a.varies(amounts) or not all(isinstance(amount, int) for amount in amounts):
        raise Reached
    for axis, ends in zip(itertools.count(-1, -1), zip(amounts[::2], amounts[1::2], strict=True)):
        near, far = ends[::-1] if a.on_left else ends
        if axis not in fact.layouts:
            fact = joined(fact, fill) if max(ends) > 0 else replace(fact, table=None)
            continue
        fact = shortened(fact, axis, -far) if far < 0 else fact
        fact = lengthened(fact, axis, [fill] * (near > 0), [fill] * (far > 0), far)
    return fact


@rule(aten.split, aten.split_with_sizes, aten.chunk)
def _split(a: Analysis, node: Node, x: Ref, sizes: Any, dim: int) -> Fact:
    if a.varies(sizes):
        raise Reached
    return joined(a[x].beside([axis_of(x, dim)]))


@rule(aten.flip)
def _flip(a: Analysis, node: Node, x: Ref, dims: list[int]) -> Fact:
    return joined(a[x].beside(axis_of(x, dim) for dim in dims))


@rule(aten.repeat)
def _repeat(a: Analysis, node: Node, x: Ref, counts: list[Any]) -> Fact:
    fact, layouts = a[x], dict(a[x].layouts)
    for axis, count in enumerate(counts, -len(counts)):
        if a.varies(count) and -axis <= len(x.shape) and x.shape[axis] != 1 and (axis in layouts or a.on_left):
            raise Reached
        if axis in layouts:
            layouts[axis] = layouts[axis]._replace(blocks=simplify(layouts[axis].blocks * count))
    return Fact(layouts, fact.spans)


@rule(aten.slice_scatter, aten.select_scatter)
def _scatter_slice(a: Analysis, node: Node, x: Ref, source: Ref, dim: int, *place: Any) -> Fact:
    axis = axis_of(x, dim)
    if source.shape == x.shape:
        return joined(a[source])
    if a.varies(place):
        raise Reached
    written = a[source]
    if node.op.overloadpacket is aten.select_scatter:
        written = written.moved(lambda other: other - (other <= axis))
    return joined(a[x].beside([axis]), written)


def _looked_up(a: Analysis, x: Ref, indices: dict[Axis, Fact], new_axis: Any, wraps: bool = False) -> Fact:
    """The fact about a lookup in `x`.

    `indices` has, for some axes of `x`, facts in the result's axes. `new_axis` says where the other axes go.
    """
    source = a[x]
    for axis in indices.keys() & source.layouts.keys():
        # An index that is valid in the unpadded call reads the valid part, unless it counts from the end.
        if a.on_left or source.layouts[axis] != PLAIN or (wraps and indices[axis][VALID].low < 0):
            raise Reached
    kept = {new_axis(axis): axis for axis in source.layouts if axis not in indices}
    others = Fact.by_region({new: source.layouts[old] for new, old in kept.items()}, lambda _: FINITE)

    def in_padding(axis: Axis, region: Region) -> set[bool]:
        if axis not in source.layouts or not region & indices[axis].layouts.keys():
            return {False}
        index, end = indices[axis][region], a.excess(x.shape[axis])
        if end is None or index.low < 0:
            return {False, True}
        return {True} if index.past_end[0] >= end else {False} if index.past_end[1] < end else {False, True}

    def span(region: Region) -> Span:
        fixed = [old for new, old in kept.items() if new in region]
        choices = itertools.product(*(in_padding(axis, region) for axis in indices))
        return join(*(source[[*fixed, *itertools.compress(indices, choice)]] for choice in choices))

    return Fact.by_region(joined(others, *indices.values()).layouts, span)


@rule(aten.embedding)
def _embedding(a: Analysis, node: Node, table: Ref, indices: Ref, *_: Any) -> Fact:
    return _looked_up(a, table, {-2: a[indices].moved(lambda axis: axis - 1)}, lambda axis: axis)


@rule(aten.index_select)
def _index_select(a: Analysis, node: Node, x: Ref, dim: int, index: Ref) -> Fact:
    axis = axis_of(x, dim)
    return _looked_up(a, x, {axis: a[index].moved(lambda _: axis)}, lambda other: other)


def _require_same_rows(a: Analysis, axis: Axis, *tensors: Ref) -> None:
    """An index may be smaller than its tensor along the other axes, and then meets only that tensor's start."""
    for other, sizes in enumerate(zip(*(x.shape for x in tensors), strict=True), -len(tensors[0].shape)):
        if other != axis and a.varies(sizes) and len(set(sizes)) > 1:
            raise Reached


@rule(aten.gather)
def _gather(a: Analysis, node: Node, x: Ref, dim: int, index: Ref, *_: Any) -> Fact:
    _require_same_rows(a, axis_of(x, dim), x, index)
    return _looked_up(a, x, {axis_of(x, dim): a[index]}, lambda other: other)


@rule(aten.index, aten._unsafe_index)
def _index(a: Analysis, node: Node, x: Ref, indices: list[Ref | None]) -> Fact:
    given = {axis_of(x, dim): index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype.itemsize == 1 for index in given.values()):
        raise Reached
    kept = [axis for axis in range(-len(x.shape), 0) if axis not in given]
    # The indices' own axes stand in for adjacent indexed axes, and otherwise come first.
    before = sum(axis < min(given) for axis in kept) if max(given) - min(given) < len(given) else 0
    rank, after = len(node.results[0].shape), len(kept) - before

    def new_axis(axis: Axis) -> Axis:
        return kept.index(axis) - (rank if kept.index(axis) < before else len(kept))

    facts = {axis: a[index].moved(lambda own: own - after) for axis, index in given.items()}
    return _looked_up(a, x, facts, new_axis, wraps=True)


@rule(aten.scatter, aten.scatter_add)
def _scatter(a: Analysis, node: Node, x: Ref, dim: int, index: Ref, source: Any, *_: Any) -> Fact:
    axis = axis_of(x, dim)
    _require_same_rows(a, axis, *node.operands)
    facts = (a[each].beside([axis]) for each in (x, source, index))
    return combined(lambda old, new, _: finite_from(old, new), *facts)


@rule(aten.index_copy)
def _index_copy(a: Analysis, node: Node, x: Ref, dim: int, index: Ref, source: Ref) -> Fact:
    axis = axis_of(x, dim)
    if a[index].layouts or (axis in a[x].layouts and (a.on_left or a[x].layouts[axis] != PLAIN)):
        raise Reached
    return joined(a[x], a[source])
