"""How each op runs on padded tensors. A rule takes the op's own arguments, and gives its padded results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from compiler.graph import op_sets
from compiler.graph.building import Term, broadcast_shapes, replaced
from compiler.graph.ir import Node, Ref, Shape, Size, numel, simplify
from compiler.graph.padding import Padding
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import OpFamily, aten, quantized

Rule = Callable[..., Term | Sequence[Term]]
Dims = int | list[int] | None
Indices = Sequence[Ref | None]

_RULES: dict[OpFamily, Rule] = {}
_NO_RULE = "it has no rule for a size or a number that depends on the data"
_SIZED_BY_DATA = (aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount)
_INTEGER_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


def needs_padding(p: Padding, node: Node) -> bool:
    family, shapes = node.op.overloadpacket, [ref.shape for ref in (*node.operands, *node.results)]
    if p.unknowns((node.args, node.kwargs, shapes)) or family in _SIZED_BY_DATA:
        return True
    if family in (aten.index, aten.index_put):
        given = [index for index in node.args[1] if index is not None]
        return any(_is_mask(index) and index.data is None for index in given) and (
            family is aten.index or len(given) > 1
        )
    return family is aten.repeat_interleave and node.kwargs.get("output_size") is None


def pad(p: Padding, node: Node) -> list[Ref]:
    """Adds the nodes that compute this one, and gives its results."""
    is_pointwise = torch.Tag.pointwise in node.op.tags
    rule = _RULES.get(node.op.overloadpacket, _pointwise if is_pointwise else None)
    if rule is None or (node.op not in p.g.lowered and node.op.overloadpacket not in _SIZED_BY_DATA):
        raise Refusal(_NO_RULE)
    p.node = node
    results = rule(p, *node.args, **node.kwargs)
    pairs = zip(node.results, [results] if isinstance(results, Term) else results, strict=True)
    return [p.tensor(ref.shape, padded.to(ref.dtype)) for ref, padded in pairs]


def _rule(*families: OpFamily) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(families, rule))
        return rule

    return register


def _axes(x: Ref, dims: Dims) -> list[int]:
    return [dim % max(len(x.shape), 1) for dim in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))]


def _worst(dtype: torch.dtype, for_largest: bool) -> Any:
    """What loses every comparison. 64-bit integers are computed in 32 bits."""
    if dtype == torch.bool or dtype.is_floating_point:
        return not for_largest if dtype == torch.bool else -math.inf if for_largest else math.inf
    limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
    return limits.min if for_largest else limits.max


def _aligned(p: Padding, x: Ref, shape: Shape, padded: Term | None = None) -> Term:
    """An operand with as much padding as the shape that it broadcasts to."""
    sizes = zip(x.shape[::-1], (*shape[::-1], *[1] * len(x.shape)), strict=False)
    return p.fit(padded or p[x], p.room(tuple(1 if own == 1 else size for own, size in sizes)[::-1]))


# Ops that keep each element in its place


@_rule(aten.permute, aten.transpose, aten.t, aten.alias, aten.contiguous, aten.detach, aten.clone, aten.dropout)
@_rule(aten.to, aten._to_copy, aten.type_as, aten.lift_fresh_copy)
@_rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones, aten.empty_like)
@_rule(aten.empty, aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.unfold)
@_rule(aten._native_batch_norm_legit_no_training, aten.embedding, aten.index_select, aten.gather)
@_rule(*op_sets.PER_TENSOR, *op_sets.PER_TOKEN, *op_sets.PER_CHANNEL, *op_sets.FAKE_QUANTIZE)
def _unchanged(p: Padding, *_: Any, **__: Any) -> list[Term]:
    return p.again()


@_rule(aten.masked_fill, aten.where, aten.hardtanh, aten.leaky_relu, aten.elu, aten.gelu, aten.mish, aten.rsub)
@_rule(aten.floor_divide, aten.__and__, aten.__or__, aten.__xor__, aten.round)
def _pointwise(p: Padding, *args: Any, **kwargs: Any) -> list[Term] | Term:
    op, family = p.node.op, p.node.op.overloadpacket
    operands = [_aligned(p, x, p.out.shape) if isinstance(x, Ref) else x for x in args]
    if family in _INTEGER_DIVISIONS and isinstance(args[1], Ref) and not args[1].dtype.is_floating_point:
        operands[1] = _aligned(p, args[1], p.out.shape, p.filled(args[1], 1))
    if p.unknowns(kwargs):
        raise Refusal(_NO_RULE)
    if p.unknowns(args):  # a number that was read from a tensor becomes a tensor again
        if family is aten.rsub:
            return p.number(args[1]) - operands[0] * args[2]
        forms = [getattr(family, name, None) for name in ("Tensor", "Tensor_Tensor", "self")]
        if (op := next((form for form in forms if form in p.g.lowered), None)) is None:
            raise Refusal(_NO_RULE)
        numbers = 3 if family in (aten.clamp, aten.where, aten.masked_fill) else 2
        operands = [x if x is None or isinstance(x, Term) else p.number(x) for x in operands[:numbers]]
        results = [Ref(p.room(p.out.shape), p.out.dtype)]
        return p.g.call(op, operands, kwargs | ({"alpha": args[2]} if len(args) > numbers else {}), results)
    return p.again(*operands)


@_rule(aten.full, aten.full_like)
def _full(p: Padding, like: Any, fill: Any, **_: Any) -> Term:
    return p.g.full(p.room(p.out.shape), p.number(fill) if p.unknowns(fill) else fill, p.out.dtype)


@_rule(aten.scalar_tensor)
def _scalar(p: Padding, number: Any, **_: Any) -> Term:
    return p.number(number)


@_rule(aten.arange)
def _arange(p: Padding, *numbers: Any, **_: Any) -> Term:
    start, step = (0, 1) if len(numbers) == 1 else (numbers[0], (*numbers[2:], 1)[0])
    return p.g.arange(p.room(p.out.shape[0])) * p.number(step) + p.number(start)


@_rule(aten.expand)
def _expand(p: Padding, x: Ref, *_: Any, **__: Any) -> Term:
    padded = _aligned(p, x, p.out.shape)
    return padded.reshape(padded.shape[max(padded.rank - len(p.out.shape), 0) :]).expand(p.room(p.out.shape))


@_rule(aten.copy)
def _copy(p: Padding, destination: Ref, source: Ref, *_: Any) -> Term:
    return _expand(p, source)


# Ops that move elements


def reshaped(p: Padding, x: Ref, shape: Shape) -> Term:
    old, new = ([size for size in sizes if size != 1] for sizes in (x.shape, shape))
    before, after = [], []
    while old and new and old[0] == new[0]:
        before, old, new = [*before, old[0]], old[1:], new[1:]
    while old and new and old[-1] == new[-1]:
        after, old, new = [old[-1], *after], old[:-1], new[:-1]
    rows = p[x].reshape([numel(p.room(part)) for part in (before, old, after)])
    if not p.unknowns((old[1:], new[1:])):  # the padding stays at the end
        return p.fit(rows, replaced(rows.shape, 1, numel(p.room(new)))).reshape(p.room(shape))
    flat = p.g.term(0)
    for axis, size in enumerate(new):
        flat = flat * p.number(size) + p.g.arange(p.room(size)).along(axis, len(new))
    places, stride = p.g.term(0), 1
    for size in reversed(old[1:]) if p.unknowns(old[1:]) else ():
        length = p.number(size).at_least(1)
        places, flat, stride = places + flat % length * stride, flat // length, simplify(stride * p.room(size))
    return rows.take(1, places + flat * stride).reshape(p.room(shape))


@_rule(aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
def _reshape(p: Padding, x: Ref, *_: Any) -> Term:
    return reshaped(p, x, p.out.shape)


def _flattened(p: Padding, x: Ref) -> Ref:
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


@_rule(aten.slice)
def _slice(p: Padding, x: Ref, dim: int, start: Size | None, end: Size | None, step: int) -> list[Term] | Term:
    axis = dim % len(x.shape)
    length, size = x.shape[axis], p.out.shape[axis]
    if not p.unknowns((length, start, end)):
        return p.again()
    first, count = _span(p, length, start, end, step)
    if isinstance(size, sympy.Symbol) and p.unknowns(size) and size not in p.numbers:
        possible = p.room(length)
        with_known_bounds = p.unknowns(end) | p.unknowns(start) <= set(p.limits)
        if end is not None and with_known_bounds and sympy.sympify(p.extreme(end, False)).is_nonnegative:
            possible = sympy.Min(possible, p.room(simplify(end - (start or 0))))
        p.define(size, count, simplify((possible + step - 1) // step))
        if p.unknowns((length, start, end)) & set(p.bounded):  # `size_bound` has done its work on those
            p.limits[size] = p.possible[size]
    if not start and step == 1:
        return p[x]
    return p[x].take(axis, p.g.arange(p.room(size)) * step + first)


@_rule(aten.select)
def _select(p: Padding, x: Ref, dim: int, index: Size) -> Term:
    return p[x].take(dim % len(x.shape), _from_start(p, index, x.shape[dim])).reshape(p.room(p.out.shape))


@_rule(aten.split_with_sizes, aten.split, aten.chunk)
def _split(p: Padding, x: Ref, sizes: Any, dim: int) -> list[Term]:
    axis, lengths = dim % len(x.shape), [ref.shape[dim] for ref in p.node.results]
    if not p.unknowns(lengths):
        return p.again(p.fit(p[x], replaced(p[x].shape, axis, simplify(sum(lengths)))))
    for length in lengths:
        if isinstance(length, sympy.Symbol):
            p.possible.setdefault(length, p[x].shape[axis])
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    return [p[x].take(axis, p.g.arange(p.room(n)) + p.number(at)) for at, n in zip(starts, lengths, strict=True)]


@_rule(aten.slice_scatter)
def _slice_scatter(p: Padding, x: Ref, source: Ref, dim: int, start: Size, end: Size, step: int) -> Term:
    axis, target = dim % len(x.shape), p[x]
    first, count = _span(p, x.shape[axis], start, end, step)
    offsets = p.g.arange(target.shape[axis]) - first
    written = (offsets >= 0) & (offsets < count * step) & (offsets % step).equals(0)
    spread = p.fit(p[source].to(x.dtype).take(axis, offsets // step), target.shape)
    return spread.where(written.along(axis, target.rank), target)


@_rule(aten.select_scatter)
def _select_scatter(p: Padding, x: Ref, source: Ref, dim: int, index: Size) -> Term:
    axis, target = dim % len(x.shape), p[x]
    written = p.g.arange(target.shape[axis]).equals(_from_start(p, index, x.shape[axis]))
    row = p.fit(p[source].to(x.dtype), replaced(target.shape, axis)).reshape(replaced(target.shape, axis, 1))
    return row.where(written.along(axis, target.rank), target)


@_rule(aten.cat)
def _cat(p: Padding, parts: list[Ref], dim: int) -> Term:
    axis, room = dim % len(p.out.shape), p.room(p.out.shape)
    parts = [part for part in parts if 0 not in part.shape]
    padded = [p.fit(p[part].to(p.out.dtype), replaced(room, axis, p[part].shape[axis])) for part in parts]
    joined, lengths = p.g.cat(padded, axis), [part.shape[axis] for part in parts]
    if not p.unknowns(lengths[:-1]):
        return joined
    places = wanted = p.g.arange(room[axis])
    for index, length in enumerate(lengths[:-1]):  # skip the padding of the parts that come before
        gap = p.number(simplify(p.room(length) - length))
        places = places + gap.where(wanted >= p.number(sum(lengths[: index + 1])), 0)
    return joined.take(axis, places)


@_rule(aten.flip)
def _flip(p: Padding, x: Ref, dims: list[int]) -> Term:
    padded = p[x]
    for axis in _axes(x, dims) if dims else ():
        padded = padded.take(axis, p.number(x.shape[axis] - 1) - p.g.arange(padded.shape[axis]))
    return padded


@_rule(aten.repeat)
def _repeat(p: Padding, x: Ref, repeats: list[Size]) -> Term:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    padded = p[x].reshape(p.room(shape))
    for axis in (axis for axis, count in enumerate(repeats) if count != 1):
        padded = padded.take(axis, p.g.arange(p.room(p.out.shape[axis])) % p.number(shape[axis]).at_least(1))
    return padded


def _edge_padding(source_of: Callable[[Term, Term], Term] | None) -> Rule:
    """`source_of` maps a place, which may lie outside, and the last real one to the element that goes there."""

    def rule(p: Padding, x: Ref, amounts: list[Size], fill: Any = 0) -> Term:
        padded = p[x]
        for axis, before, after in zip(range(padded.rank)[::-1], amounts[::2], amounts[1::2], strict=False):
            if before != 0 or after != 0:
                at, last = p.g.arange(p.room(p.out.shape[axis])) - p.number(before), p.number(x.shape[axis] - 1)
                padded = padded.take(axis, source_of(at, last) if source_of else at)
                if source_of is None:
                    filler = p.number(fill).to(x.dtype) if p.unknowns(fill) else fill
                    padded = padded.where(((at >= 0) & (at <= last)).along(axis, padded.rank), filler)
        return padded

    return rule


def _reflected(at: Term, last: Term) -> Term:
    return last - (last - at.apply(aten.abs.default)).apply(aten.abs.default)


_RULES[aten.constant_pad_nd] = _edge_padding(None)
for _rank in (1, 2, 3):
    _RULES[getattr(aten, f"reflection_pad{_rank}d")] = _edge_padding(_reflected)
    _RULES[getattr(aten, f"replication_pad{_rank}d")] = _edge_padding(Term.at_most)


# Ops whose size depends on the data


def _owners(p: Padding, counts: Term, size: Size, possible: Size | None) -> Term:
    """Each place of the vector `counts`, as often as it says. That makes `size` places."""
    p.define(size, counts.sum(), possible)
    ends, wanted = counts.apply(aten.cumsum.default, 0, dtype=torch.int64), p.g.arange(p.room(size))
    return p.g.op(aten.searchsorted.Tensor, (ends, wanted), wanted.shape, torch.int64, right=True)


def _chosen(p: Padding, mask: Term, size: Size) -> Term:
    return _owners(p, mask.flatten(), size, numel(mask.shape))


def _coordinates(p: Padding, mask: Ref, size: Size) -> list[Term]:
    padded = p.filled(mask, 0).to(torch.bool)
    places, shape = _chosen(p, padded, size), padded.shape
    if len(shape) == 1:
        return [places]
    return [places // numel(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]


@_rule(aten.nonzero)
def _nonzero(p: Padding, x: Ref) -> Term:
    if not x.shape:
        raise Refusal(_NO_RULE)
    return p.g.cat([column.along(0, 2) for column in _coordinates(p, x, p.out.shape[0])], 1)


@_rule(aten.masked_select)
def _masked_select(p: Padding, x: Ref, mask: Ref) -> Term:
    shape = broadcast_shapes(x.shape, mask.shape)
    values, chosen = (_aligned(p, ref, shape).expand(p.room(shape)) for ref in (x, mask))
    return values.flatten().take(0, _chosen(p, p.filled(p.tensor(shape, chosen), False), p.out.shape[0]))


@_rule(aten.repeat_interleave)
def _repeat_interleave(p: Padding, repeats: Ref, output_size: Size | None = None) -> Term:
    return _owners(p, p.filled(repeats, 0).at_least(0), p.out.shape[0], None)


@_rule(aten.bincount)
def _bincount(p: Padding, x: Ref, weights: Ref | None, least: int) -> Term:
    largest = p.filled(x, -1).apply(aten.max.default, shape=())
    p.define(p.out.shape[0], (largest + 1).at_least(least).to(torch.int64))
    hits = p.filled(x, -1).along(0, 2).equals(p.g.arange(p.room(p.out.shape[0])))
    return (hits if weights is None else p[weights].along(0, 2).where(hits, 0)).sum([0]).flatten()


@_rule(aten.unique_consecutive)
def _unique_consecutive(p: Padding, x: Ref, inverse: bool, counts: bool, dim: int | None) -> list[Term]:
    if dim is not None and len(x.shape) > 1:
        raise Refusal(_NO_RULE)
    flat = _flattened(p, x)
    return _runs(p, flat, p[flat], None, inverse)


@_rule(aten._unique2)
def _unique(p: Padding, x: Ref, is_sorted: bool, inverse: bool, counts: bool) -> list[Term]:
    flat = _flattened(p, x)
    return _runs(p, flat, *_sorted(p, p.filled(flat, _last_in_order(x.dtype, False))), inverse)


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


# Indexing


def _is_mask(index: Ref) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _picks(p: Padding, x: Ref, indices: Indices, count: Size) -> tuple[list[Term | None], Shape]:
    """An index from 0 for each axis that has one, and the shape that they broadcast to. A mask picks `count`."""
    expanded: list[Ref | None] = []
    for index in indices:
        is_mask = index is not None and _is_mask(index)
        expanded += [p.tensor((count,), c) for c in _coordinates(p, index, count)] if is_mask else [index]  # type: ignore[arg-type]
    shape = broadcast_shapes(*(index.shape for index in expanded if index is not None))
    picks = [index and _aligned(p, index, shape).to(torch.int64) for index in expanded]
    return [pick and pick.where(pick >= 0, pick + p.number(n)) for pick, n in zip(picks, x.shape, strict=False)], shape


@_rule(aten.index, aten._unsafe_index)
def _index(p: Padding, x: Ref, indices: Indices) -> list[Term]:
    given = [(place, index) for place, index in enumerate(indices) if index is not None]
    adjacent = given[-1][0] - given[0][0] == len(given) - 1
    last_picked = (given[0][0] if adjacent else 0) + max(1 if _is_mask(i) else len(i.shape) for _, i in given) - 1
    return p.again(x, _picks(p, x, indices, p.out.shape[last_picked] if p.out.shape else 1)[0])


@_rule(aten.take)
def _take(p: Padding, x: Ref, index: Ref) -> list[Term]:
    flat = _flattened(p, x)
    return p.again(flat, _picks(p, flat, [index], 1)[0][0])


def _with_spare_slot(p: Padding, x: Ref, axis: int, index: Term, shape: Shape) -> tuple[Term, Term]:
    """`x` with one more slice, and an index of the given shape whose padding writes there. `fit` cuts it off."""
    slots, real = p[x].shape[axis], p.is_real(shape)
    longer = p.fit(p[x], replaced(p[x].shape, axis, simplify(slots + 1)))
    return longer, index if real is None else index.where(real, slots)


@_rule(aten.index_put, aten._unsafe_index_put)
def _index_put(p: Padding, x: Ref, indices: Indices, values: Ref, accumulate: bool) -> list[Term]:
    picks, shape = _picks(p, x, indices, sympy.Dummy(integer=True))
    axes = [axis for axis, pick in enumerate(picks) if pick is not None]
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    written = _aligned(p, values, (*others[:first], *shape, *others[first:]))
    longer, picks[axes[0]] = _with_spare_slot(p, x, axes[0], picks[axes[0]], shape)  # type: ignore[arg-type]
    return p.again(longer, picks, written, shapes=[longer.shape])


@_rule(aten.index_copy, aten.index_add, aten.index_reduce, aten.scatter, aten.scatter_add, aten.scatter_reduce)
def _write_along(p: Padding, x: Ref, dim: int, index: Ref, source: Any, *_: Any, **__: Any) -> list[Term]:
    if p.unknowns(source):
        raise Refusal(_NO_RULE)
    longer, places = _with_spare_slot(p, x, dim % len(x.shape), p[index], index.shape)
    return p.again(longer, dim, places, shapes=[longer.shape])


@_rule(aten.masked_scatter)
def _masked_scatter(p: Padding, x: Ref, mask: Ref, source: Ref) -> list[Term]:
    everywhere = p.tensor(x.shape, _aligned(p, mask, x.shape).expand(p[x].shape))
    return p.again(x, p.filled(everywhere, False), _flattened(p, source))


@_rule(aten.searchsorted)
def _search(p: Padding, ordered: Ref, wanted: Any, **options: Any) -> Term:
    if options.get("sorter") is not None or p.unknowns(wanted):
        raise Refusal(_NO_RULE)
    return p.again(p.filled(ordered, _worst(ordered.dtype, False), [-1]))[0].at_most(p.number(ordered.shape[-1]))


# Ops that combine elements


def _reduction(fill_for: Callable[[torch.dtype], Any]) -> Rule:
    def rule(p: Padding, x: Ref, dims: Dims = None, *_: Any, **__: Any) -> list[Term]:
        return p.again(p.filled(x, fill_for(x.dtype), _axes(x, dims)))

    return rule


def _position_of(largest: bool) -> Rule:
    def rule(p: Padding, x: Ref, dim: int | None, keepdim: bool) -> list[Term]:
        x = _flattened(p, x) if dim is None else x
        return p.again(p.filled(x, _worst(x.dtype, largest), [dim or 0]), dim, keepdim and dim is not None)

    return rule


_rule(aten.sum, aten.any)(_reduction(lambda dtype: 0))
_rule(aten.prod)(_reduction(lambda dtype: 1))
_rule(aten.amax, aten.max)(_reduction(lambda dtype: _worst(dtype, True)))
_rule(aten.amin, aten.min)(_reduction(lambda dtype: _worst(dtype, False)))
_rule(aten.softmax, aten._softmax, aten._safe_softmax, aten.log_softmax, aten._log_softmax)(
    _reduction(lambda dtype: -math.inf)
)
_RULES[aten.argmax], _RULES[aten.argmin] = _position_of(True), _position_of(False)


@_rule(*op_sets.CHOOSE_QPARAMS)
def _choose_scales(p: Padding, x: Ref, *_: Any) -> list[Term]:
    is_per_token = p.node.op.overloadpacket is quantized.choose_qparams_per_token
    return p.again(p.filled(x, 0, [-1] if is_per_token else None))  # a range always holds 0


def _last_in_order(dtype: torch.dtype, descending: bool) -> Any:
    return math.nan if dtype.is_floating_point and not descending else _worst(dtype, descending)


@_rule(aten.sort)
def _sort(p: Padding, x: Ref, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Term]:
    keys = p.filled(x, _last_in_order(x.dtype, descending), [dim])
    results = [Ref(keys.shape, ref.dtype) for ref in p.node.results]
    return p.g.call(aten.sort.stable, [keys], {"stable": True, "dim": dim, "descending": descending}, results)


@_rule(aten.topk)
def _top(p: Padding, x: Ref, count: Size, dim: int, descending: bool, *_: Any) -> list[Term]:
    if isinstance(count, sympy.Symbol):
        p.possible.setdefault(count, p[x].shape[dim])
    return _sort(p, x, dim, descending)


def _mean_of(p: Padding, x: Ref, axes: list[int], correction: float = 0) -> Term:
    count = (p.number(numel(x.shape[axis] for axis in axes)) - correction).at_least(0)
    return p.filled(x, 0, axes).sum(axes) / count


def _moments(p: Padding, x: Ref, axes: list[int], correction: float = 0) -> tuple[Term, Term]:
    mean = _mean_of(p, x, axes)
    centered = p[x] - mean
    return mean, _mean_of(p, p.tensor(x.shape, centered * centered), axes, correction)


@_rule(aten.mean)
def _mean(p: Padding, x: Ref, dims: Dims = None, *_: Any, **__: Any) -> Term:
    return _mean_of(p, x, _axes(x, dims)).reshape(p.room(p.out.shape))


@_rule(aten.var, aten.var_mean)
def _variance(p: Padding, x: Ref, dims: Dims, correction: float | None = None, keepdim: bool = False) -> list[Term]:
    moments = _moments(p, x, _axes(x, dims), 1 if correction is None else correction)[::-1]
    return [moment.reshape(p.room(ref.shape)) for moment, ref in zip(moments, p.node.results, strict=False)]


def _normalized(p: Padding, x: Ref, axes: list[int], eps: float, weight: Term | None, bias: Term | None) -> list[Term]:
    """The op's results: `x` standardized, in the op's shape, and perhaps the mean and the scale."""
    mean, variance = _moments(p, x, axes)
    scale = (variance + eps).apply(aten.rsqrt.default)
    y = ((p[x] - mean) * scale).reshape(p.room(p.out.shape))
    y = y * weight if weight else y
    results = zip((y + bias if bias else y, mean, scale), p.node.results, strict=False)
    return [result.reshape(p.room(ref.shape)) for result, ref in results]


@_rule(aten.layer_norm, aten.native_layer_norm)
def _layer_norm(p: Padding, x: Ref, shape: Shape, weight: Ref | None, bias: Ref | None, eps: float, *_: Any) -> Any:
    if not p.unknowns(shape):
        return p.again()
    axes = list(range(len(x.shape)))[-len(shape) :]
    return _normalized(p, x, axes, eps, weight and p[weight], bias and p[bias])


def _per_channel(p: Padding, x: Ref, *vectors: Ref | None) -> list[Term | None]:
    return [vector and p[vector].along(1, len(x.shape)) for vector in vectors]


@_rule(aten.group_norm)
def _group_norm(p: Padding, x: Ref, groups: int, weight: Ref | None, bias: Ref | None, eps: float, *_: Any) -> Any:
    shape = replaced(x.shape, 1, groups, x.shape[1] // groups)
    grouped = p.tensor(shape, p[x].reshape(p.room(shape)))
    return _normalized(p, grouped, list(range(2, len(shape))), eps, *_per_channel(p, x, weight, bias))


@_rule(aten.native_group_norm)
def _native_group_norm(p: Padding, x: Ref, weight: Ref | None, bias: Ref | None, *sizes_and_eps: Any) -> Any:
    return _group_norm(p, x, sizes_and_eps[-2], weight, bias, sizes_and_eps[-1])


@_rule(aten._native_batch_norm_legit)
def _batch_statistics(p: Padding, x: Ref, weight: Ref | None, bias: Ref | None, *rest: Any) -> list[Term]:
    return _normalized(p, x, [0, *range(2, len(x.shape))], rest[-1], *_per_channel(p, x, weight, bias))


@_rule(aten.batch_norm)
def _batch_norm(p: Padding, x: Ref, weight: Ref | None, bias: Ref | None, *rest: Any) -> list[Term]:
    _, _, training, _, eps, _ = rest
    return _batch_statistics(p, x, weight, bias, eps) if training else p.again()


def _contracted(p: Padding, a: Ref, b: Ref, axis_of_b: int) -> tuple[Term, Term]:
    left, right = p.filled(a, 0, [-1]), p.filled(b, 0, [axis_of_b])
    return left, p.fit(right, replaced(right.shape, axis_of_b % right.rank, left.shape[-1]))


@_rule(aten.matmul, aten.mm, aten.bmm, aten.linear)
def _product(p: Padding, a: Ref, b: Ref, *_: Any) -> list[Term]:
    return p.again(*_contracted(p, a, b, -1 if p.node.op is aten.linear.default or len(b.shape) == 1 else -2))


@_rule(aten.addmm, aten.baddbmm)
def _product_with_bias(p: Padding, bias: Ref, a: Ref, b: Ref, **_: Any) -> list[Term]:
    return p.again(_aligned(p, bias, p.out.shape), *_contracted(p, a, b, -2))


@_rule(aten.scaled_dot_product_attention)
def _attention(
    p: Padding, query: Ref, key: Ref, value: Ref, mask: Ref | None, dropout: float, is_causal: bool, **_: Any
) -> list[Term]:
    if p.unknowns(query.shape[-1]):
        raise Refusal(_NO_RULE)
    scores = (*query.shape[:-1], key.shape[-2])
    given = mask and _aligned(p, mask, scores)
    if (seen := p.is_real((1, key.shape[-2]))) is None:
        return p.again(query, key, value, given)
    if is_causal:
        seen &= p.g.arange(p.room(scores[-2])).along(0, 2) >= p.g.arange(seen.shape[1])
    if given is not None:
        seen = given.where(seen, False if given.dtype == torch.bool else -math.inf)
    return p.again(query, p.filled(key, 0, [-2]), p.filled(value, 0, [-2]), seen, dropout, False)


@_rule(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
def _convolution(p: Padding, x: Ref, weight: Ref, *_: Any) -> list[Term]:
    if p.varying_axes(weight):
        raise Refusal(_NO_RULE)
    return p.again(p.filled(x, 0, range(2 - len(weight.shape), 0)))


def _pool(rank: int, kind: str) -> Rule:
    def rule(p: Padding, x: Ref, *options: Any) -> list[Term] | Term:
        axes = _axes(x, list(range(-rank, 0)))
        if not p.unknowns((x.shape[-rank:], options)):
            return p.again()
        if kind == "adaptive_avg" and set(options[0]) == {1}:
            return _mean_of(p, x, axes)
        if kind == "max" and not p.unknowns(options):
            return p.again(p.filled(x, _worst(x.dtype, True), axes))
        if kind != "avg" or p.unknowns(options):
            raise Refusal(_NO_RULE)
        _, _, padding, ceil_mode, counts_padding = options[:5]
        if ceil_mode or (any(padding) and not counts_padding):
            raise Refusal(_NO_RULE)
        return p.again(p.filled(x, 0, axes))

    return rule


def _upsample(p: Padding, x: Ref, *_: Any) -> Term:
    """By a whole factor, for which PyTorch's two kinds of nearest neighbour agree."""
    padded = p[x]
    if not p.unknowns((x.shape[2:], p.out.shape[2:])):
        return p.again()[0]
    for axis in range(2, padded.rank):
        if not (factor := sympy.nsimplify(sympy.sympify(p.out.shape[axis]) / x.shape[axis])).is_Integer:
            raise Refusal(_NO_RULE)
        padded = padded.take(axis, p.g.arange(p.room(p.out.shape[axis])) // int(factor))
    return padded


for _rank in (1, 2, 3):
    _rule(getattr(aten, f"upsample_nearest{_rank}d"), getattr(aten, f"_upsample_nearest_exact{_rank}d"))(_upsample)
    for _kind in ("max", "avg", "adaptive_avg"):
        _RULES[getattr(aten, f"{_kind}_pool{_rank}d")] = _pool(_rank, _kind)
