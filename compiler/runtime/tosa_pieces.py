"""Run a large TOSA flatbuffer on Arm's reference model, a few operators at a time.

The reference model holds several copies of every constant, and widens all weights before it uses the first. Its time to
build a graph also grows with the square of the operators. So it is given pieces: each is the file's own bytes, with the
lists of operators and tensors cut down to a run of consecutive operators, and with only the weights that those read.
What crosses between pieces becomes outputs and inputs.
"""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flatbuffers.table import Table

# Positions of fields in their tables, in tosa.fbs.
_GRAPH_REGIONS, _REGION_BLOCKS = 1, 1
_OPERATORS, _TENSORS, _INPUTS, _OUTPUTS, _SHAPES = 1, 2, 3, 4, 5
_OPERANDS, _RESULTS = 3, 4
_NAME, _SHAPE, _TYPE, DATA = 0, 1, 2, 3
# The types that the reference model reads back exactly as it wrote them, by their numbers in tosa.fbs. 9 is bfloat16.
_BOOL = 1
_PLAIN_TYPES = {_BOOL: np.bool_, 3: np.int8, 4: np.int16, 5: np.int32, 7: np.float32, 8: np.float16, 9: np.uint16}
# The writer puts the data of every constant of this size, bools aside, after the rest of the file.
_APPENDED_ELEMENTS = 1024
_PIECE_ELEMENTS, _PIECE_OPERATORS = 1 << 23, 200

# From a flatbuffer and its inputs to the bytes of its outputs.
Run = Callable[[bytes | bytearray, Sequence[np.ndarray]], Sequence[np.ndarray]]


def field(table: Table, position: int) -> int:
    return table.Offset(4 + 2 * position)


def blocks(data: Any) -> list[Table]:
    graph = Table(data, struct.unpack_from("<I", data)[0])
    return [block for region in _children(graph, _GRAPH_REGIONS) for block in _children(region, _REGION_BLOCKS)]


def tensors(block: Table) -> list[Table]:
    return _children(block, _TENSORS)


@dataclass
class _Tensor:
    table: Table
    shape: list[int]
    dtype: int
    weight: slice | None  # where its data is, if that was appended


@dataclass(eq=False)
class _Operator:
    table: Table
    operands: list[bytes]
    results: list[bytes]


class Pieces:
    """A program, read once. A small one, or one with loops, is a single piece: the file as it is."""

    def __init__(self, data: memoryview) -> None:
        self.data, (self.block, *others) = data, blocks(data)
        block = self.block
        self.known = {_text(table, field(table, _NAME)): _tensor(table) for table in tensors(block)}
        self.shapes = {_text(table, field(table, _NAME)): table for table in _children(block, _SHAPES)}
        operators = [_Operator(op, _names(op, _OPERANDS), _names(op, _RESULTS)) for op in _children(block, _OPERATORS)]
        self.constants = {op.results[0]: op for op in operators if not op.operands}
        self.steps, self.outputs = [op for op in operators if op.operands], _names(block, _OUTPUTS)
        self.last_use = {name: at for at, op in enumerate(self.steps) for name in op.operands}
        self.last_use |= dict.fromkeys(self.outputs, len(self.steps))
        is_whole = others or not self.constants.keys().isdisjoint(self.outputs)
        self.ends = [] if is_whole else _ends(self.steps, self.known, self.last_use)
        # Appended weights follow each other to the end. Others, such as a rescale's constants, are in the skeleton.
        self.skeleton_length = len(data)
        for weight in sorted((each.weight for each in self.known.values() if each.weight), key=lambda at: -at.start):
            if self.skeleton_length - weight.stop < 16:
                self.skeleton_length = weight.start - 4

    def run(self, inputs: Sequence[np.ndarray], run: Run) -> Sequence[np.ndarray]:
        if len(self.ends) < 2:
            return run(bytes(self.data), inputs)
        values = dict(zip(_names(self.block, _INPUTS), inputs, strict=True))
        piece = bytearray(self.data[: self.skeleton_length])
        for start, end in zip([0, *self.ends], self.ends, strict=False):
            steps = self.steps[start:end]
            read = list(dict.fromkeys(name for op in steps for name in op.operands))
            given = [name for name in read if name in values]
            wanted = [name for op in steps for name in op.results if self.last_use.get(name, 0) >= end]
            constants = [self.constants[name] for name in read if name in self.constants]
            self._cut(piece, [*constants, *steps], given, wanted)
            for name, result in zip(wanted, run(piece, [values[name] for name in given]), strict=True):
                dtype, raw = _PLAIN_TYPES.get(self.known[name].dtype), np.array(result).reshape(-1)
                values[name] = raw.view(dtype).reshape(self.known[name].shape) if dtype else raw
            for name in (name for name in given if self.last_use[name] < end):
                del values[name]
        return [values[name] for name in self.outputs]

    def _cut(self, piece: bytearray, chosen: Sequence[_Operator], given: list[bytes], wanted: list[bytes]) -> None:
        """Makes `piece` a program of these operators. It rewrites all that the piece before it changed and it reads."""
        block, results = self.block, [name for op in chosen for name in op.results]
        used = [self.known[name] for name in (*given, *results) if name in self.known]
        del piece[self.skeleton_length :]
        _keep(piece, block, _OPERATORS, [op.table for op in chosen])
        _keep(piece, block, _TENSORS, [tensor.table for tensor in used])
        if self.shapes:
            _keep(piece, block, _SHAPES, [self.shapes[name] for name in results if name in self.shapes])
        _set_names(piece, block, _INPUTS, given)
        _set_names(piece, block, _OUTPUTS, wanted)
        for tensor in used:
            if tensor.weight:
                _append(piece, tensor.table.Pos + field(tensor.table, DATA), self.data[tensor.weight])


def _ends(steps: Sequence[_Operator], known: dict[bytes, _Tensor], last_use: dict[bytes, int]) -> list[int]:
    """A piece ends once it is large enough, and nothing that a later one reads has an awkward type."""
    ends, size, awkward_until = [0], 0, -1
    for at, op in enumerate(steps):
        size += sum(math.prod(known[name].shape) for name in (*op.operands, *op.results) if name in known)
        for name in op.results:
            if name not in known or known[name].dtype not in _PLAIN_TYPES:
                awkward_until = max(awkward_until, last_use.get(name, 0))
        if (size > _PIECE_ELEMENTS or at - ends[-1] >= _PIECE_OPERATORS) and awkward_until <= at:
            ends.append(at + 1)
            size = 0
    return sorted({*ends[1:], len(steps)})


def _tensor(table: Table) -> _Tensor:
    shape = [struct.unpack_from("<i", table.Bytes, at)[0] for at in _elements(table, _SHAPE)]
    (dtype,) = struct.unpack_from("<I", table.Bytes, table.Pos + field(table, _TYPE))
    size = table.VectorLen(at) if (at := field(table, DATA)) else 0
    is_appended = size and math.prod(shape) >= _APPENDED_ELEMENTS and dtype != _BOOL
    return _Tensor(table, shape, dtype, slice(table.Vector(at), table.Vector(at) + size) if is_appended else None)


def _elements(table: Table, position: int) -> Iterator[int]:
    """Where each element of a vector of 32-bit words is."""
    at = field(table, position)
    return (table.Vector(at) + 4 * index for index in range(table.VectorLen(at) if at else 0))


def _children(table: Table, position: int) -> list[Table]:
    return [Table(table.Bytes, table.Indirect(at)) for at in _elements(table, position)]


def _text(table: Table, offset: int) -> bytes:
    return table.String(table.Pos + offset)


def _names(table: Table, position: int) -> list[bytes]:
    return [table.String(at) for at in _elements(table, position)]


def _keep(piece: bytearray, block: Table, position: int, kept: Iterable[Table]) -> None:
    """Offsets only point forwards, so a list of tables is cut down where it is."""
    first = block.Vector(field(block, position))
    offsets = [table.Pos - (first + 4 * index) for index, table in enumerate(kept)]
    struct.pack_into(f"<{len(offsets) + 1}I", piece, first - 4, len(offsets), *offsets)


def _set_names(piece: bytearray, block: Table, position: int, names: Sequence[bytes]) -> None:
    first = _append(piece, block.Pos + field(block, position), bytes(4 * len(names)), len(names))
    for index, name in enumerate(names):
        _append(piece, first + 4 * index, name + b"\0", len(name))


def _append(piece: bytearray, pointer: int, content: bytes | memoryview, length: int | None = None) -> int:
    """Add a vector at the end, and point the offset at `pointer` to it. Gives the position of its content."""
    piece += bytes(-(len(piece) + 4) % 16)
    struct.pack_into("<I", piece, pointer, len(piece) - pointer)
    piece += struct.pack("<I", len(content) if length is None else length)
    piece += content
    return len(piece) - len(content)
