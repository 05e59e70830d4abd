"""Ops whose size depends on the data, and reading and writing by index."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from compiler.graph.ir import Ref, Shape, Size, numel, simplify
from compiler.graph.passes.building import Term, broadcast_shapes, replaced
from compiler.graph.passes.padding import Padding
from compiler.graph.passes.padding_rules.registry import NO_RULE, aligned, last_in_order, padding_rule, worst
from compiler.graph.passes.padding_rules.shapes import flattened, reshaped
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten

Indices = Sequence[Ref | None]


def _owners(p: Padding, counts: Term, size: Size, possible: Size | None) -> Term:
    """Each place of the vector `counts`, as often as it says. That makes `size` places."""
    p.define(size, counts.sum(), possible)
    ends, wanted = counts.apply(aten.cumsum.default, 0, dtype=torch.int64), p.g.arange(p.capacity(size))
    return p.g.op(aten.searchsorted.Tensor, (ends, wanted), wanted.shape, torch.int64, right=True)


def _chosen(p: Padding, mask: Term, size: Size) -> Term:
    return _owners(p, mask.flatten(), size, numel(mask.shape))


def _coordinates(p: Padding, mask: Ref, size: Size) -> list[Term]:
    padded = p.filled(mask, 0).to(torch.bool)
    places, shape = _chosen(p, padded, size), padded.shape
    if len(shape) == 1:
        return [places]
    return [places // numel(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]


@padding_rule(aten.nonzero)
def _nonzero(p: Padding, x: Ref) -> Term:
    if not x.shape:
        raise Refusal(NO_RULE)
    return p.g.cat([column.along(0, 2) for column in _coordinates(p, x, p.out.shape[0])], 1)


@padding_rule(aten.masked_select)
def _masked_select(p: Padding, x: Ref, mask: Ref) -> Term:
    shape = broadcast_shapes(x.shape, mask.shape)
    values, chosen = (aligned(p, ref, shape).expand(p.capacity(shape)) for ref in (x, mask))
    return values.flatten().take(0, _chosen(p, p.filled(p.tensor(shape, chosen), False), p.out.shape[0]))


@padding_rule(aten.repeat_interleave)
def _repeat_interleave(p: Padding, repeats: Ref, output_size: Size | None = None) -> Term:
    return _owners(p, p.filled(repeats, 0).at_least(0), p.out.shape[0], None)


@padding_rule(aten.bincount)
def _bincount(p: Padding, x: Ref, weights: Ref | None, least: int) -> Term:
    largest = p.filled(x, -1).apply(aten.max.default, shape=())
    p.define(p.out.shape[0], (largest + 1).at_least(least).to(torch.int64))
    hits = p.filled(x, -1).along(0, 2).equals(p.g.arange(p.capacity(p.out.shape[0])))
    return (hits if weights is None else p[weights].along(0, 2).where(hits, 0)).sum([0]).flatten()


@padding_rule(aten.unique_consecutive)
def _unique_consecutive(p: Padding, x: Ref, inverse: bool, counts: bool, dim: int | None) -> list[Term]:
    if dim is not None and len(x.shape) > 1:
        raise Refusal(NO_RULE)
    flat = flattened(p, x)
    return _runs(p, flat, p[flat], None, inverse)


@padding_rule(aten._unique2)
def _unique(p: Padding, x: Ref, is_sorted: bool, inverse: bool, counts: bool) -> list[Term]:
    flat = flattened(p, x)
    values, order = _sorted(p, p.filled(flat, last_in_order(x.dtype, False)))
    return _runs(p, flat, values, order, inverse)


def _sorted(p: Padding, x: Term) -> list[Term]:
    return p.g.call(aten.sort.stable, [x], {"stable": True}, [Ref(x.shape, x.dtype), Ref(x.shape, torch.int64)])


def _runs(p: Padding, x: Ref, values: Term, order: Term | None, wants_inverse: bool) -> list[Term]:
    """Each run of equal values: its value, the run of each element of `x`, and its length."""
    places, (size,), length = p.g.arange(values.shape[0]), p.out.shape, p.number(x.shape[0])
    opens = (places.equals(0) | values.differs(values.take(0, places - 1))) & (places < length)
    starts = _chosen(p, opens, size)
    following = p.g.arange(starts.shape[0]) + 1
    counts = starts.take(0, following).where(following < p.number(size), length) - starts
    inverse = p.g.full((0,), 0, torch.int64)
    if wants_inverse:
        runs = opens.apply(aten.cumsum.default, 0, dtype=torch.int64) - 1
        runs = runs if order is None else runs.take(0, _sorted(p, order)[1])
        inverse = reshaped(p, p.tensor(x.shape, runs), p.node.results[1].shape)
    if (counted := p.node.results[2].shape[0]) != 0:
        p.define(counted, opens.sum(), values.shape[0])
    return [values.take(0, starts), inverse, counts]


def is_mask(index: Ref) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _picks(p: Padding, x: Ref, indices: Indices, count: Size) -> tuple[list[Term | None], Shape]:
    """An index from 0 for each axis that has one, and the shape that they broadcast to. A mask picks `count`."""
    expanded: list[Ref | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            expanded += [p.tensor((count,), column) for column in _coordinates(p, index, count)]
        else:
            expanded.append(index)
    shape = broadcast_shapes(*(index.shape for index in expanded if index is not None))
    picks = [None if index is None else aligned(p, index, shape).to(torch.int64) for index in expanded]
    return [pick and pick.where(pick >= 0, pick + p.number(n)) for pick, n in zip(picks, x.shape, strict=False)], shape


@padding_rule(aten.index, aten._unsafe_index)
def _index(p: Padding, x: Ref, indices: Indices) -> list[Term]:
    given = [(place, index) for place, index in enumerate(indices) if index is not None]
    adjacent = given[-1][0] - given[0][0] == len(given) - 1
    last_picked = (given[0][0] if adjacent else 0) + max(1 if is_mask(i) else len(i.shape) for _, i in given) - 1
    return p.again(x, _picks(p, x, indices, p.out.shape[last_picked] if p.out.shape else 1)[0])


@padding_rule(aten.take)
def _take(p: Padding, x: Ref, index: Ref) -> list[Term]:
    flat = flattened(p, x)
    return p.again(flat, _picks(p, flat, [index], 1)[0][0])


def _with_spare_slot(p: Padding, x: Ref, axis: int, index: Term, shape: Shape) -> tuple[Term, Term]:
    """`x` with one more slice, and an index of the given shape whose padding writes there. `fit` cuts it off."""
    slots, real = p[x].shape[axis], p.is_valid(shape)
    longer = p.fit(p[x], replaced(p[x].shape, axis, simplify(slots + 1)))
    return longer, index if real is None else index.where(real, slots)


@padding_rule(aten.index_put, aten._unsafe_index_put)
def _index_put(p: Padding, x: Ref, indices: Indices, values: Ref, accumulate: bool) -> list[Term]:
    picks, shape = _picks(p, x, indices, sympy.Dummy(integer=True))
    axes = [axis for axis, pick in enumerate(picks) if pick is not None]
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    written = aligned(p, values, (*others[:first], *shape, *others[first:]))
    longer, picks[axes[0]] = _with_spare_slot(p, x, axes[0], picks[axes[0]], shape)  # type: ignore[arg-type]
    return p.again(longer, picks, written, shapes=[longer.shape])


@padding_rule(aten.index_copy, aten.index_add, aten.index_reduce)
def _write_slices(p: Padding, x: Ref, dim: int, index: Ref, source: Ref, *_: Any, **__: Any) -> list[Term]:
    axis = dim % len(x.shape)
    longer, places = _with_spare_slot(p, x, axis, p[index], index.shape)
    slices = p.fit(p[source], replaced(longer.shape, axis, numel(places.shape)))
    return p.again(longer, dim, places, slices, shapes=[longer.shape])


def _covering(p: Padding, x: Term, index: Term, axis: int) -> Term:
    """`x` padded to at least the index's size on every axis but the indexed one."""
    sizes = [simplify(sympy.Max(*pair)) for pair in zip(x.shape, index.shape, strict=True)]
    return p.fit(x, replaced(tuple(sizes), axis, x.shape[axis]))


@padding_rule(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def _scatter(p: Padding, x: Ref, dim: int, index: Ref, source: Any, *_: Any, **__: Any) -> list[Term]:
    if p.unknowns(source):
        raise Refusal(NO_RULE)
    axis = dim % len(x.shape)
    longer, places = _with_spare_slot(p, x, axis, p[index], index.shape)
    longer = _covering(p, longer, places, axis)
    values = p.fit(p[source], places.shape) if isinstance(source, Ref) else source
    return p.again(longer, dim, places, values, shapes=[longer.shape])


@padding_rule(aten.gather)
def _gather(p: Padding, x: Ref, dim: int, index: Ref, **_: Any) -> list[Term]:
    if not (x.shape and index.shape):
        return p.again()
    return p.again(_covering(p, p[x], p[index], dim % len(x.shape)))


@padding_rule(aten.masked_scatter)
def _masked_scatter(p: Padding, x: Ref, mask: Ref, source: Ref) -> list[Term]:
    everywhere = p.tensor(x.shape, aligned(p, mask, x.shape).expand(p[x].shape))
    return p.again(x, p.filled(everywhere, False), flattened(p, source))


@padding_rule(aten.searchsorted)
def _search(p: Padding, ordered: Ref, wanted: Any, **options: Any) -> Term:
    if options.get("sorter") is not None or p.unknowns(wanted):
        raise Refusal(NO_RULE)
    return p.again(p.filled(ordered, worst(ordered.dtype, False), [-1]))[0].at_most(p.number(ordered.shape[-1]))
