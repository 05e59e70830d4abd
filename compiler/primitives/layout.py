"""Primitives that move data.

A transpose is kept as late as possible: other primitives look through it and apply it to their result. Two that meet
cancel, which is how a convolutional net stays channels-last from its first layer to its last.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.graph.ir import Size, numel, simplify
from compiler.graph.passes.building import replaced
from compiler.graph.passes.folding import without_repeats
from compiler.primitives.dag import SMALL, Dag
from compiler.primitives.primitive import ELEMENTWISE, P
from compiler.primitives.value import Value


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(items: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in order)


def pairs(pads: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    return tuple((before, after) for before, after in pads)


def is_pending(x: Value) -> bool:
    """Whether `x` is a transpose that its users should apply after their own work."""
    return x.kind == P.TRANSPOSE and not x.fixed


class LayoutBuilder(Dag):
    def const(self, data: torch.Tensor, name: str = "") -> Value:
        """A constant, as views of the memory that it shows, so that tied and expanded tensors are stored once."""
        if data.numel() == 0:
            return self.literal(data)
        compact = without_repeats(data)
        order = sorted(range(compact.dim()), key=lambda axis: -compact.stride()[axis])
        dense = compact.permute(order)
        if compact.numel() <= SMALL or not dense.is_contiguous():
            return self.broadcast(self.literal(compact, name), data.shape)
        block = self.reshape(self.literal(dense.reshape([n for n in dense.shape if n != 1]), name), dense.shape)
        return self.broadcast(self.transpose(block, inverse(order)), data.shape)

    def full(self, shape: Sequence[Size], number: Any, dtype: torch.dtype) -> Value:
        return self.broadcast(self.scalar(number, dtype), shape)

    def iota(self, length: Size, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, 2, ... in int32 along one axis of a value whose other sizes are 1."""
        if isinstance(length, int):
            line = self.literal(torch.arange(length, dtype=torch.int32))
        else:
            line = self.node(P.IOTA, [], (length,), torch.int32)
        return self.along(line, axis, rank)

    def along(self, line: Value, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(line, replaced([1] * rank, axis % rank, numel(line.shape)))

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(map(simplify, shape))
        if x.kind == P.RESHAPE:
            x = x.source
        if x.shape == shape:
            return x
        if x.kind == P.BROADCAST and numel(x.source.shape) == 1:
            return self.broadcast(self.reshape(x.source, ()), shape)
        if x.kind == P.BROADCAST and _without_ones(x.shape) == _without_ones(shape):
            sizes = iter(inner for inner, outer in zip(x.source.shape, x.shape, strict=True) if outer != 1)
            return self.broadcast(self.reshape(x.source, [1 if n == 1 else next(sizes) for n in shape]), shape)
        if is_pending(x) and len(shape) != x.rank and _without_ones(x.shape) == _without_ones(shape):
            return self._reshape_before_transposing(x, shape)
        return self.node(P.RESHAPE, [x], shape, x.dtype)

    def _reshape_before_transposing(self, x: Value, shape: tuple[Size, ...]) -> Value:
        """Adding or dropping axes of size 1, as 1-D convolutions do, need not force the transpose."""
        moved = [axis for axis, size in zip(x.attributes["order"], x.shape, strict=True) if size != 1]
        slots = [axis for axis, size in enumerate(shape) if size != 1]
        order = list(range(len(shape)))
        for slot, axis in zip(slots, moved, strict=True):
            order[slot] = slots[sorted(moved).index(axis)]
        return self.transpose(self.reshape(x.source, permuted(shape, inverse(order))), order)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = tuple(order)
        if x.kind == P.TRANSPOSE:
            x, order = x.source, permuted(x.attributes["order"], order)
        shape = permuted(x.shape, order)
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.kind == P.BROADCAST:
            return self.broadcast(self.transpose(x.source, order), shape)
        if _is_unpacked(x := self._stacked(x)):
            return self._unpacked_again(x, shape, lambda operand: self.transpose(operand, order))
        if groups := _merged_axes(x):
            return self.reshape(self.transpose(x.source, [inner for axis in order for inner in groups[axis]]), shape)
        return self.node(P.TRANSPOSE, [x], shape, x.dtype, order=order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = [axis for axis in range(x.rank) if axis != x.axis(source)]
        order.insert(x.axis(destination), x.axis(source))
        return self.transpose(x, order) if x.rank else x

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(map(simplify, shape))
        x = self.with_rank(x, len(shape))
        if x.kind == P.BROADCAST:
            x = x.source
        return x if x.shape == shape else self.node(P.BROADCAST, [x], shape, x.dtype)

    def window(
        self, x: Value, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int] | None = None
    ) -> Value:
        """`shape[i]` elements along each axis, from `starts[i]`, `steps[i]` apart."""
        starts, shape = tuple(map(simplify, starts)), tuple(map(simplify, shape))
        steps = tuple(1 if size == 1 else step for size, step in zip(shape, steps or [1] * x.rank, strict=True))
        if shape == x.shape:
            return x
        if x.kind == P.SLICE:
            outer = zip(x.attributes["starts"], x.attributes["steps"], starts, steps, strict=True)
            steps_from = [(first + stride * start, stride * step) for first, stride, start, step in outer]
            return self.window(x.source, [at for at, _ in steps_from], shape, [step for _, step in steps_from])
        if x.kind == P.BROADCAST and 0 not in shape:
            kept = [size != 1 for size in x.source.shape]
            inner_starts = [start if keep else 0 for start, keep in zip(starts, kept, strict=True)]
            inner_shape = [size if keep else 1 for size, keep in zip(shape, kept, strict=True)]
            return self.broadcast(self.window(x.source, inner_starts, inner_shape, steps), shape)
        if is_pending(x):
            order = x.attributes["order"]
            inner = [permuted(items, inverse(order)) for items in (starts, shape, steps)]
            return self.transpose(self.window(x.source, *inner), order)
        return self.node(P.SLICE, [x], shape, x.dtype, starts=starts, steps=steps)

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        axis = x.axis(axis)
        starts, steps = replaced([0] * x.rank, axis, start), replaced([1] * x.rank, axis, step)
        return self.window(x, starts, replaced(x.shape, axis, length), steps)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = parts[0].axis(axis)
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        if order := self.shared_transpose(parts):
            inner = [self.transpose(part, inverse(order)) for part in parts]
            return self.transpose(self.concat(inner, order[axis]), order)
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.node(P.CONCAT, parts, shape, parts[0].dtype, axis=axis)

    def pad(self, x: Value, pads: Sequence[tuple[int, int]], fill: Any = 0) -> Value:
        """`pads` has a (before, after) pair for each axis. Negative amounts crop."""
        if any(amount < 0 for pair in pads for amount in pair):
            grown = self.pad(x, [(max(before, 0), max(after, 0)) for before, after in pads], fill)
            shape = [size + before + after for size, (before, after) in zip(x.shape, pads, strict=True)]
            return self.window(grown, [max(-before, 0) for before, _ in pads], shape)
        shape = [size + before + after for size, (before, after) in zip(x.shape, pads, strict=True)]
        if not any(amount for pair in pads for amount in pair):
            return x
        if 0 in x.shape:
            return self.full(shape, fill, x.dtype)
        if is_pending(x):
            order = x.attributes["order"]
            return self.transpose(self.pad(x.source, permuted(pads, inverse(order)), fill), order)
        return self.node(P.PAD, [x, self.scalar(fill, x.dtype)], shape, x.dtype, pads=pairs(pads))

    def reverse(self, x: Value, axis: int) -> Value:
        axis = x.axis(axis)
        return x if not x.rank or x.shape[axis] == 1 else self.node(P.REVERSE, [x], x.shape, x.dtype, axis=axis)

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        """`x` with one axis replaced by the axes of `indices`, which are int32 and in range."""
        axis = x.axis(axis)
        if is_pending(x) and indices.rank == 1:
            order = x.attributes["order"]
            return self.transpose(self.take(x.source, indices, order[axis]), order)
        shape = replaced(x.shape, axis, *indices.shape)
        if x.shape[axis] == 1:
            return self.broadcast(self.reshape(x, replaced(x.shape, axis, *[1] * indices.rank)), shape)
        if _is_unpacked(x := self._stacked(x)):
            return self._unpacked_again(x, shape, lambda operand: self.take(operand, indices, axis))
        if (groups := _merged_axes(x)) and len(groups[axis]) == 1:
            return self.reshape(self.take(x.source, indices, groups[axis][0]), shape)
        return self.node(P.TAKE, [x, indices], shape, x.dtype, axis=axis)

    def _stacked(self, x: Value) -> Value:
        """Gives what is stored an axis for a stack of matrices, such as experts, that is unpacked as all their rows."""
        if x.kind != P.RESHAPE or not _is_unpacked(rows := x.source) or not (x.rank and rows.rank):
            return x
        count, total = x.shape[0], rows.shape[0]
        if count in (1, total) or total % count:
            return x

        def split(part: Value) -> Value:
            shape = ((1, 1) if part.shape[0] == 1 else (count, total // count)) + part.shape[1:]
            return self._unpacked_again(part, shape, split) if _is_unpacked(part) else self.reshape(part, shape)

        return self.reshape(split(rows), x.shape)

    def _unpacked_again(self, x: Value, shape: Sequence[Size], move: Callable[[Value], Value]) -> Value:
        """The last step of unpacking `x`, on operands that were moved."""
        if x.kind == P.TAKE:
            return self.node(P.TAKE, [x.source, move(x.operands[1])], shape, x.dtype, axis=0)
        operands = [y.source if y.kind == P.BROADCAST else y for y in map(move, x.operands)]
        return self.node(x.kind, operands, shape, x.dtype, **x.attributes)

    def shared_transpose(self, operands: Sequence[Value]) -> tuple[int, ...] | None:
        """A pending transpose that every operand has, or can take on for free."""
        for order in [operand.attributes["order"] for operand in operands if is_pending(operand)]:
            if all(x.fixed or self._undoes_freely(x, order) for x in operands):
                return order
        return None

    def _undoes_freely(self, x: Value, order: tuple[int, ...]) -> bool:
        undo = inverse(order)
        if x.kind == P.TRANSPOSE:
            x, undo = x.source, permuted(x.attributes["order"], undo)
        moved = [axis for axis in undo if x.shape[axis] != 1]
        return moved == sorted(moved)


def _without_ones(shape: Sequence[Size]) -> list[Size]:
    return [size for size in shape if size != 1]


def _is_unpacked(x: Value) -> bool:
    """A weight that is widened or dequantized at run time. Transposes and lookups go to what is stored instead."""
    is_codebook = x.kind == P.TAKE and x.source.rank == 1 and x.operands[1].kind != P.CONST
    return x.fixed and (is_codebook or (x.kind in ELEMENTWISE and x.kind != P.TABLE))


def _merged_axes(x: Value) -> list[list[int]] | None:
    """For an unpacked weight that a reshape flattens, the axes that each of its axes is made of."""
    if x.kind != P.RESHAPE or not _is_unpacked(x.source):
        return None
    groups, axis = [], 0
    for size in x.shape:
        first = axis
        while axis < x.source.rank and numel(x.source.shape[first:axis]) != size:
            axis += 1
        if numel(x.source.shape[first:axis]) != size:
            return None
        groups.append(list(range(first, axis)))
    return groups if axis == x.source.rank else None
