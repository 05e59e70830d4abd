"""Put large weights into a flatbuffer that Arm's serializer wrote without them.

The serializer copies each weight several times, a byte at a time, and so takes longer than the rest of a conversion.
It is given a short marker in each weight's place. A flatbuffer refers to a vector by a forward offset, so each weight
is then appended to the file, and the offset of its marker is changed to point there.
"""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from compiler.errors import UnsupportedError, VerificationError
from compiler.runtime import tosa_pieces

_MARK = b"hf2mlir weight #"
_ALIGNMENT = 16
_MAX_BYTES = 2**31 - 1


def marker(index: int) -> np.ndarray:
    return np.frombuffer(_MARK + struct.pack("<Q", index), np.uint8).copy()


def append_weights(path: Path, weights: Sequence[np.ndarray]) -> None:
    """Replace `marker(i)` by `weights[i]`."""
    skeleton = bytearray(path.read_bytes())
    fields = {}
    for tensor in (each for block in tosa_pieces.blocks(skeleton) for each in tosa_pieces.tensors(block)):
        if field := tosa_pieces.field(tensor, tosa_pieces.DATA):
            start = tensor.Vector(field)
            if tensor.VectorLen(field) == len(marker(0)) and skeleton.startswith(_MARK, start):
                fields[struct.unpack_from("<Q", skeleton, start + len(_MARK))[0]] = tensor.Pos + field
    if sorted(fields) != list(range(len(weights))):
        raise VerificationError("tosa-opt did not serialize every weight. Install the pinned version of tosa-tools.")

    with path.open("r+b") as file:
        file.seek(len(skeleton))
        for index, weight in enumerate(weights):
            file.write(bytes(-(file.tell() + 4) % _ALIGNMENT))  # the bytes follow a 32-bit length
            if file.tell() + 4 + weight.nbytes > _MAX_BYTES:
                raise UnsupportedError("the program reaches 2 GiB, which a flatbuffer cannot. Use `weights: external`.")
            struct.pack_into("<I", skeleton, fields[index], file.tell() - fields[index])
            file.write(struct.pack("<I", weight.nbytes))
            file.write(weight.data)
        file.seek(0)
        file.write(skeleton)
