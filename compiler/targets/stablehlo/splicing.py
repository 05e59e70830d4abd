"""Put large weights into a portable artifact that StableHLO serialized without them.

Its serializer holds four copies of every weight. It is given a splat in each one's place instead, which has the right
type and one element of data. The weights are then written over those elements, and the sizes that MLIR's bytecode
format records for them are corrected. The result is the file that the serializer would have made.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import torch

from compiler.targets.mlir import as_words, ir

_SMALLEST_BYTES = 1 << 16
# Section ids of the bytecode format, and codes of the VHLO dialect, which are all stable.
_ENTRIES, _ENTRY_SIZES = 2, 3
_TENSOR_ATTRIBUTE, _RANKED_TENSOR_TYPE = 15, 20

Key = tuple[tuple[int, ...], bytes]


class StandIns:
    """Hands out splats that differ from each other in their shape or their element."""

    def __init__(self) -> None:
        self.weights: dict[Key, torch.Tensor] = {}
        self.attributes: list[Any] = []
        self._taken: Counter[tuple[Any, ...]] = Counter()

    def splat(self, data: torch.Tensor, tensor_type: Any) -> Any | None:
        width, shape = data.element_size(), tuple(data.shape)
        count = self._taken[shape, width]
        if data.numel() * width < _SMALLEST_BYTES or data.dtype == torch.bool or count >= 200:
            return None
        self._taken[shape, width] += 1
        element = bytes([33 + count, *[0x51] * (width - 1)])
        self.weights[shape, element] = data
        word = as_words(torch.frombuffer(bytearray(element), dtype=data.dtype))
        self.attributes.append(ir.DenseElementsAttr.get(word.numpy(), type=tensor_type))
        return self.attributes[-1]

    def are_distinct(self, module: Any) -> bool:
        """Whether no real splat in the program looks like a stand-in."""
        ops = module.body.operations[0].regions[0].blocks[0].operations
        values = [op.operation.attributes["value"] for op in ops if op.operation.name == "stablehlo.constant"]
        looks = Counter((tuple(value.type.shape), str(value.get_splat_value())) for value in values if value.is_splat)
        return all(looks[tuple(each.type.shape), str(each.get_splat_value())] == 1 for each in self.attributes)


class _Reader:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def take(self, count: int) -> bytes:
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self) -> int:
        """A prefix varint: the first byte's trailing zeros count the bytes that follow it."""
        first = self.data[self.at]
        if first == 0:
            return int.from_bytes(self.take(9)[1:], "little")
        length = (first & -first).bit_length()
        return int.from_bytes(self.take(length), "little") >> length


def _varint(number: int) -> bytes:
    length = max(-(-number.bit_length() // 7), 1)
    return ((number << length) | (1 << (length - 1))).to_bytes(length, "little")


def write_spliced(artifact: bytes, weights: dict[Key, torch.Tensor], file: BinaryIO) -> bool:
    """Write the artifact with its weights. Writes nothing, and is False, unless each is found exactly once."""
    reader = _Reader(artifact, 4)
    reader.number()
    header = artifact[: artifact.index(0, reader.at) + 1]
    reader.at, sections = len(header), {}
    while reader.at < len(artifact):
        section = reader.take(1)[0]
        if section & 0x80:  # aligned, so it cannot be moved
            return False
        sections[section] = reader.take(reader.number())

    sizes, entries, groups = _Reader(sections[_ENTRY_SIZES]), _Reader(sections[_ENTRIES]), []
    attribute_count, type_count = sizes.number(), sizes.number()
    while sizes.at < len(sizes.data):
        dialect = sizes.number()
        flagged = [sizes.number() for _ in range(sizes.number())]
        groups.append((dialect, [(entries.take(size >> 1), size & 1) for size in flagged]))
    types = [entry for _, group in groups for entry, _ in group][attribute_count:]

    table, pieces, found = _varint(attribute_count) + _varint(type_count), list[Any](), []
    for dialect, group in groups:
        table += _varint(dialect) + _varint(len(group))
        for entry, is_custom in group:
            is_attribute = len(pieces) < attribute_count and is_custom
            head, key = _as_tensor(entry, types) if is_attribute else (entry, None)
            if key not in weights:
                pieces.append((entry, None))
            else:
                pieces.append((head + _varint(weights[key].nbytes), weights[key]))
                found.append(key)
            table += _varint(_length(pieces[-1]) << 1 | is_custom)
    if sorted(found) != sorted(weights):
        return False

    file.write(header)
    for section, data in (sections | {_ENTRY_SIZES: table}).items():
        parts = pieces if section == _ENTRIES else [(data, None)]
        file.write(bytes([section]) + _varint(sum(map(_length, parts))))
        _write_pieces(parts, file)
    return True


def _length(piece: tuple[bytes, torch.Tensor | None]) -> int:
    return len(piece[0]) + (0 if piece[1] is None else piece[1].nbytes)


def _write_pieces(pieces: list[tuple[bytes, torch.Tensor | None]], file: BinaryIO) -> None:
    """One weight is laid out while the one before it is written."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(int)
        for head, weight in pieces:
            words = None if weight is None else as_words(weight).numpy()
            pending.result()
            file.write(head)
            if words is not None:
                pending = pool.submit(file.write, words.data)
        pending.result()


def _as_tensor(entry: bytes, types: list[bytes]) -> tuple[bytes, Any]:
    """An attribute's bytes up to its data, and its shape and data. The key is None if it is not a short tensor."""
    try:
        reader = _Reader(entry)
        if len(entry) > 16 or reader.number() != _TENSOR_ATTRIBUTE:
            return entry, None
        tensor, head = _Reader(types[reader.number()]), entry[: reader.at]
        if tensor.number() != _RANKED_TENSOR_TYPE:
            return entry, None
        shape = tuple(tensor.number() >> 1 for _ in range(tensor.number()))  # signed, with the sign in the low bit
        return head, (shape, reader.take(reader.number()))
    except IndexError:  # another dialect's attribute with the same code
        return entry, None
