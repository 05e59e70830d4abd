"""Ops that move elements."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from compiler.graph.assumptions import NOT_SQUEEZED
from compiler.graph.ir import Ref, Shape, Size, numel, simplify
from compiler.graph.passes.building import Term, replaced
from compiler.graph.passes.padding import Padding
from compiler.graph.passes.padding_rules.registry import RULES, Dims, Rule, axes_of, padding_rule
from compiler.graph.torch_internals import aten


def reshaped(p: Padding, x: Ref, shape: Shape) -> Term:
    old, new = ([size for size in sizes if size != 1] for sizes in (x.shape, shape))
    before, after = list[Size](), list[Size]()
    while old and new and old[0] == new[0]:
        before, old, new = [*before, old[0]], old[1:], new[1:]
    while old and new and old[-1] == new[-1]:
        after, old, new = [old[-1], *after], old[:-1], new[:-1]
    rows = p[x].reshape([numel(p.capacity(part)) for part in (before, old, after)])
    if not p.unknowns((old[1:], new[1:])):  # the padding stays at the end
        return p.fit(rows, replaced(rows.shape, 1, numel(p.capacity(new)))).reshape(p.capacity(shape))
    flat = p.g.term(0)
    for axis, size in enumerate(new):
        flat = flat * p.number(size) + p.g.arange(p.capacity(size)).along(axis, len(new))
    places, stride = p.g.term(0), 1
    for size in reversed(old[1:]) if p.unknowns(old[1:]) else ():
        length = p.number(size).at_least(1)
        places, flat, stride = places + flat % length * stride, flat // length, simplify(stride * p.capacity(size))
    return rows.take(1, places + flat * stride).reshape(p.capacity(shape))


@padding_rule(aten.reshape, aten.flatten, aten.unflatten, aten.unsqueeze)
def _reshape(p: Padding, x: Ref, *_: Any) -> Term:
    return reshaped(p, x, p.out.shape)


@padding_rule(aten.squeeze)
def _squeeze(p: Padding, x: Ref, dims: Dims = None) -> Term:
    """The trace keeps an axis whose size depends on the data, where PyTorch drops it if that size is 1."""
    for axis in set(p.varying_axes(x)).intersection([] if dims == [] else axes_of(x, dims)):
        p.assume(NOT_SQUEEZED, p.number(x.shape[axis]).differs(1))
    return reshaped(p, x, p.out.shape)


def flattened(p: Padding, x: Ref) -> Ref:
    return p.tensor((numel(x.shape),), reshaped(p, x, (numel(x.shape),)))


def _from_start(p: Padding, place: Size, length: Size) -> Term:
    """A negative place counts from the end."""
    if not isinstance(place, sympy.Basic):
        return p.number(place if place >= 0 else length + place)
    at = p.number(place)
    return at.where(at >= 0, at + p.number(length))


def _span(p: Padding, length: Size, start: Size | None, end: Size | None, step: int) -> tuple[Term, Term]:
    """Where a Python slice starts, and how many elements it has."""
    whole = p.number(length)
    first = _from_start(p, start or 0, length).at_least(0).at_most(whole) if start else p.number(0)
    is_open = end is None or (isinstance(end, int) and end > torch.iinfo(torch.int32).max)
    last = whole if is_open else _from_start(p, end, length).at_most(whole)
    return first, (last - first + (step - 1)).at_least(0) // step


@padding_rule(aten.slice)
def _slice(p: Padding, x: Ref, dim: int, start: Size | None, end: Size | None, step: int) -> list[Term] | Term:
    axis = dim % len(x.shape)
    length, size = x.shape[axis], p.out.shape[axis]
    if not p.unknowns((length, start, end)):
        return p.again()
    first, count = _span(p, length, start, end, step)
    if isinstance(size, sympy.Symbol) and p.unknowns(size) and size not in p.numbers:
        possible = p.capacity(length)
        with_known_bounds = p.unknowns(end) | p.unknowns(start) <= set(p.limits)
        if end is not None and with_known_bounds and sympy.sympify(p.extreme(end, False)).is_nonnegative:
            possible = sympy.Min(possible, p.capacity(simplify(end - (start or 0))))
        p.define(size, count, simplify((possible + step - 1) // step))
        if p.unknowns((length, start, end)) & set(p.bounded):  # `size_bound` has done its work on those
            p.limits[size] = p.possible[size]
    if not start and step == 1:
        return p[x]
    return p[x].take(axis, p.g.arange(p.capacity(size)) * step + first)


@padding_rule(aten.select)
def _select(p: Padding, x: Ref, dim: int, index: Size) -> Term:
    return p[x].take(dim % len(x.shape), _from_start(p, index, x.shape[dim])).reshape(p.capacity(p.out.shape))


@padding_rule(aten.split_with_sizes, aten.split, aten.chunk)
def _split(p: Padding, x: Ref, sizes: Any, dim: int) -> list[Term]:
    axis, lengths = dim % len(x.shape), [ref.shape[dim] for ref in p.node.results]
    if not p.unknowns(lengths):
        return p.again(p.fit(p[x], replaced(p[x].shape, axis, simplify(sum(lengths)))))
    for length in lengths:
        if isinstance(length, sympy.Symbol):
            p.possible.setdefault(length, p[x].shape[axis])
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    return [p[x].take(axis, p.g.arange(p.capacity(n)) + p.number(at)) for at, n in zip(starts, lengths, strict=True)]


@padding_rule(aten.slice_scatter)
def _slice_scatter(p: Padding, x: Ref, source: Ref, dim: int, start: Size, end: Size, step: int) -> Term:
    axis, target = dim % len(x.shape), p[x]
    first, count = _span(p, x.shape[axis], start, end, step)
    offsets = p.g.arange(target.shape[axis]) - first
    written = (offsets >= 0) & (offsets < count * step) & (offsets % step).equals(0)
    spread = p.fit(p[source].to(x.dtype).take(axis, offsets // step), target.shape)
    return spread.where(written.along(axis, target.rank), target)


@padding_rule(aten.select_scatter)
def _select_scatter(p: Padding, x: Ref, source: Ref, dim: int, index: Size) -> Term:
    axis, target = dim % len(x.shape), p[x]
    written = p.g.arange(target.shape[axis]).equals(_from_start(p, index, x.shape[axis]))
    row = p.fit(p[source].to(x.dtype), replaced(target.shape, axis)).reshape(replaced(target.shape, axis, 1))
    return row.where(written.along(axis, target.rank), target)


@padding_rule(aten.cat)
def _cat(p: Padding, parts: list[Ref], dim: int) -> Term:
    axis, capacity = dim % len(p.out.shape), p.capacity(p.out.shape)
    parts = [part for part in parts if 0 not in part.shape]
    padded = [p.fit(p[part].to(p.out.dtype), replaced(capacity, axis, p[part].shape[axis])) for part in parts]
    joined, lengths = p.g.cat(padded, axis), [part.shape[axis] for part in parts]
    if not p.unknowns(lengths[:-1]):
        return joined
    places = wanted = p.g.arange(capacity[axis])
    for index, length in enumerate(lengths[:-1]):  # skip the padding of the parts that come before
        gap = p.number(simplify(p.capacity(length) - length))
        places = places + gap.where(wanted >= p.number(sum(lengths[: index + 1])), 0)
    return joined.take(axis, places)


@padding_rule(aten.flip)
def _flip(p: Padding, x: Ref, dims: list[int]) -> Term:
    padded = p[x]
    for axis in axes_of(x, dims) if dims else ():
        padded = padded.take(axis, p.number(x.shape[axis] - 1) - p.g.arange(padded.shape[axis]))
    return padded


@padding_rule(aten.repeat)
def _repeat(p: Padding, x: Ref, repeats: list[Size]) -> Term:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    padded = p[x].reshape(p.capacity(shape))
    for axis in (axis for axis, count in enumerate(repeats) if count != 1):
        padded = padded.take(axis, p.g.arange(p.capacity(p.out.shape[axis])) % p.number(shape[axis]).at_least(1))
    return padded


def _edge_padding(source_of: Callable[[Term, Term], Term] | None) -> Rule:
    """A rule for an op that pads at the edges.

    `source_of` maps a place, which may lie outside, and the last real one to the element that goes there.
    """

    def rule(p: Padding, x: Ref, amounts: list[Size], fill: Any = 0) -> Term:
        padded = p[x]
        for axis, before, after in zip(range(padded.rank)[::-1], amounts[::2], amounts[1::2], strict=False):
            if before != 0 or after != 0:
                at, last = p.g.arange(p.capacity(p.out.shape[axis])) - p.number(before), p.number(x.shape[axis] - 1)
                padded = padded.take(axis, source_of(at, last) if source_of else at)
                if source_of is None:
                    filler = p.number(fill).to(x.dtype) if p.unknowns(fill) else fill
                    padded = padded.where(((at >= 0) & (at <= last)).along(axis, padded.rank), filler)
        return padded

    return rule


def _reflected(at: Term, last: Term) -> Term:
    return last - (last - at.apply(aten.abs.default)).apply(aten.abs.default)


RULES[aten.constant_pad_nd] = _edge_padding(None)
for _rank in (1, 2, 3):
    RULES[getattr(aten, f"reflection_pad{_rank}d")] = _edge_padding(_reflected)
    RULES[getattr(aten, f"replication_pad{_rank}d")] = _edge_padding(Term.at_most)
