"""Ops on tensors above TOSA's rank limit, done on merged axes. The reshapes between two such ops cancel."""

from itertools import groupby

from compiler.graph.ir import numel
from compiler.primitives.builder import Builder
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import ELEMENTWISE, P
from compiler.primitives.value import Value

MAX_RANK = 6


def at_lower_rank(b: Builder, value: Value, limit: int) -> Value | None:
    """The same value, computed with at most `limit` axes.

    None for the primitives that TOSA's own rewrite brings down to a fixed rank.
    """
    x, attributes = value.source, value.attributes
    if value.kind in ELEMENTWISE:
        result = _elementwise(b, value, limit)
    elif value.kind == P.TRANSPOSE:
        result = _transpose(b, x, list(attributes["order"]), limit)
    elif value.kind in (P.BROADCAST, P.SLICE, P.PAD, P.REDUCE):
        result = x
        for axis in range(x.rank):
            shape = replaced(result.shape, axis, value.shape[axis])
            result = b.reshape(_along_middle(b, value, _around(b, result, axis), axis), shape)
    elif value.kind == P.CONCAT:
        result = b.concat([_around(b, part, attributes["axis"]) for part in value.operands], 1)
    elif value.kind in (P.REVERSE, P.ARGMAX):
        result = (b.reverse if value.kind == P.REVERSE else b.argmax)(_around(b, x, attributes["axis"]), 1)
    elif value.kind == P.CAST_SIGNED:
        result = b.node(value.kind, [b.reshape(x, (numel(x.shape),))], (numel(x.shape),), value.dtype)
    else:
        return None
    return b.reshape(result, value.shape)


def _around(b: Builder, x: Value, axis: int) -> Value:
    return b.reshape(x, (numel(x.shape[:axis]), x.shape[axis], numel(x.shape[axis + 1 :])))


def _along_middle(b: Builder, value: Value, x: Value, axis: int) -> Value:
    attributes, size = value.attributes, value.shape[axis]
    if value.kind == P.SLICE:
        return b.slice(x, 1, attributes["starts"][axis], size, attributes["steps"][axis])
    if value.kind == P.REDUCE:
        return b.reduce(attributes["combine"], x, [1] if axis in attributes["axes"] else [])
    if value.kind == P.PAD:
        fill = value.operands[1].data
        assert fill is not None
        return b.pad(x, [(0, 0), attributes["pads"][axis], (0, 0)], fill.item())
    shape = replaced(x.shape, 1, size)
    # Not `b.broadcast`: a reshape would look through that, and ask for the high rank again.
    return x if shape == x.shape else b.node(P.TILE, [x], shape, x.dtype)


def _elementwise(b: Builder, value: Value, limit: int) -> Value:
    """Merge neighbouring axes on which the same operands broadcast."""
    axes = [axis for axis, size in enumerate(value.shape) if size != 1]
    groups = [list(group) for _, group in groupby(axes, lambda axis: [x.shape[axis] == 1 for x in value.operands])]
    operands = list(value.operands)
    if len(groups) > limit:
        operands, groups = [b.broadcast(x, value.shape) for x in operands], [axes]
    merged = [b.reshape(x, [numel(x.shape[axis] for axis in group) for group in groups]) for x in operands]
    shape = [numel(value.shape[axis] for axis in group) for group in groups]
    return b.node(value.kind, merged, shape, value.dtype, **value.attributes)


def _transpose(b: Builder, x: Value, order: list[int], limit: int) -> Value:
    axes = [axis for axis in range(x.rank) if x.shape[axis] != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if axis in axes):
        if runs and axes.index(axis) == axes.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    current = sorted(runs)
    sizes = {run[0]: numel(x.shape[axis] for axis in run) for run in runs}

    def step(x: Value, shape: list[int], order: list[int]) -> Value:
        return b.node(P.PERMUTE, [b.reshape(x, shape)], [shape[axis] for axis in order], x.dtype, order=tuple(order))

    if len(runs) <= limit:
        return step(x, [sizes[run[0]] for run in current], [current.index(run) for run in runs])
    for run in runs:  # move each in turn to the end
        shape, at = [sizes[other[0]] for other in current], current.index(run)
        x = step(x, [numel(shape[:at]), shape[at], numel(shape[at + 1 :])], [0, 2, 1])
        current.append(current.pop(at))
    return x
