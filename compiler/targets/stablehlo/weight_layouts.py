"""Storing a weight as its product reads it. Every other user, in any of the programs, then gets a view of that."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Unpack

import torch

from compiler.graph.ir import Size, numel
from compiler.graph.weights import content_id
from compiler.primitives.layout import inverse, permuted, replaced
from compiler.primitives.primitive import Attributes, P
from compiler.primitives.value import Value


def become(value: Value, other: Value) -> None:
    """Turns a value into another of its shape, for all its users."""
    value.kind, value.operands, value.attributes, value.data = other.kind, other.operands, other.attributes, other.data


def _stored_as(weight: Value, data: torch.Tensor) -> Value:
    attributes = weight.attributes.copy()
    return Value(weight.builder, P.CONST, (), tuple(data.shape), weight.dtype, attributes, weight.origin, data, True)


def _view(kind: P, x: Value, shape: Sequence[Size], **attributes: Unpack[Attributes]) -> Value:
    """A view of `x` that is made without the builder, which would fold it or move it past its users."""
    return Value(x.builder, kind, (x,), tuple(shape), x.dtype, attributes, x.origin, None, x.fixed)


class Layouts:
    """Chooses how each weight is stored. `values` are those of all the programs that share their weights."""

    def __init__(self, values: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.users: dict[Value, list[Value]] = defaultdict(list)
        self.alike: dict[object, list[Value]] = defaultdict(list)
        self.outputs, self.ids = set(outputs), dict[Value, str]()
        self.tiles: dict[Value, Value] = {}
        for value in values:
            for operand in set(value.operands):
                self.users[operand].append(value)
            if value.kind == P.CONST:
                self.alike[value.shape, value.dtype].append(value)

    def _copies(self, weight: Value) -> list[Value]:
        """This weight, and the equal constants in the other programs."""
        others = [x for x in self.alike[weight.shape, weight.dtype] if x.builder is not weight.builder]
        for x in (weight, *others) if others else ():
            if x not in self.ids and x.data is not None:
                self.ids[x] = content_id(x.data)
        return [weight, *(x for x in others if x.kind == P.CONST and self.ids[x] == self.ids[weight])]

    def _lookups(self, table: Value) -> list[Value]:
        return [user for user in self.users[table] if user.kind == P.TAKE and user.operands[1] is not table]

    def transpose_tied_tables(self) -> None:
        """A table that is also the output layer's weight. Looking up a few columns costs less than transposing it."""
        for table in [x for group in self.alike.values() for x in group if self._lookups(x)]:
            others = [user for user in self.users[table] if user not in self._lookups(table)]
            if table.kind == P.CONST and table not in self.outputs and [x.kind for x in others] == [P.TRANSPOSE]:
                order = others[0].attributes["order"]
                for copy in self._copies(table):
                    self._transpose(copy, order)

    def _transpose(self, table: Value, order: tuple[int, ...]) -> None:
        assert table.data is not None
        b, stored, lookups = table.builder, _stored_as(table, table.data.permute(order)), self._lookups(table)
        for view in self.users[table]:
            if view.kind == P.TRANSPOSE and view.attributes["order"] == order:
                become(view, stored)
                stored = view
        self.alike[stored.shape, stored.dtype].append(stored)
        become(table, _view(P.TRANSPOSE, stored, table.shape, order=inverse(order)))
        for lookup in lookups:
            b.origin, indices, old = lookup.origin, lookup.operands[1], lookup.attributes["axis"]
            axis = order.index(old)
            shape = replaced(stored.shape, axis, *indices.shape)
            found = b.node(P.TAKE, [stored, indices], shape, stored.dtype, axis=axis)
            # Where each axis of `found` belongs in the lookup's result.
            places = [place + (indices.rank - 1) * (place > old) for place in order]
            places[axis : axis + 1] = range(old, old + indices.rank)
            become(lookup, _view(P.TRANSPOSE, found, permuted(shape, inverse(places)), order=inverse(places)))
            self.users[stored].append(found)

    def tiled(self, weight: Value, height: int, width: int) -> Value:
        """[..., rows, columns] as a constant of tiles, [blocks of rows, tiles, height, width].

        Matrices that are looked up in a stack are looked up in its tiles.
        """
        if weight.kind == P.TAKE:
            stack, indices = weight.operands
            b, each = weight.builder, numel(stack.shape[1:])
            rows = _view(P.RESHAPE, self.tiled(stack, height, width), (stack.shape[0], each))
            return b.node(P.TAKE, [rows, indices], (*indices.shape, each), stack.dtype, axis=0)
        for copy in self._copies(weight) if weight.kind == P.CONST else ():
            self._tile(copy, height, width)
        return self.tiles[weight]

    def _tile(self, weight: Value, height: int, width: int) -> None:
        assert weight.data is not None
        b, lookups, (*outer, columns) = weight.builder, self._lookups(weight), weight.shape
        data, order = weight.data.reshape(-1, height, columns // width, width), (0, 2, 1, 3)
        stored = self.tiles[weight] = _stored_as(weight, data.permute(order))
        become(weight, _view(P.RESHAPE, _view(P.TRANSPOSE, stored, data.shape, order=order), weight.shape))
        for lookup in (x for x in lookups if x.attributes["axis"] == len(outer) and numel(weight.shape) < 2**31):
            b.origin, column = lookup.origin, b.with_rank(lookup.operands[1], lookup.operands[1].rank + 1)
            row = b.iota(numel(outer), 0, column.rank)
            places = (row / height) * (height * (columns - width)) + row * width
            places += (column / width) * ((height - 1) * width) + column
            flat = _view(P.RESHAPE, stored, (numel(weight.shape),))
            found = b.node(P.TAKE, [flat, places], places.shape, weight.dtype, axis=0)
            become(lookup, _view(P.RESHAPE, found, lookup.shape))
