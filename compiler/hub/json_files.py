"""Reading the JSON that other libraries leave in a checkpoint."""

import json
import struct
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from compiler.errors import InputError

T = TypeVar("T")
JsonObject = dict[str, Any]

_MAX_HEADER_BYTES = 100 << 20


class StoredTensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_json(file: Path, kind: type[T]) -> T:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the checkpoint's {file.name} ({error.strerror}); copy all of it") from None
    except ValueError as error:
        raise InputError(f"the checkpoint's {file.name} is not valid JSON ({error}); repair it") from None
    if kind is dict and not isinstance(content, dict):
        raise InputError(f"the checkpoint's {file.name} must hold a JSON object; repair it")
    return converted(content, kind, f"the checkpoint's {file.name}")


def read_object(file: Path) -> JsonObject:
    """The JSON object in a checkpoint's file, or an empty one if the file is missing."""
    return read_json(file, dict) if file.exists() else {}


def converted(content: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where} is malformed: {error}; repair it") from None


def safetensors_header(file: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Each tensor's description, and the metadata, of a file that holds all the bytes that these promise."""
    size = file.stat().st_size
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            tensors = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        metadata = tensors.pop("__metadata__", None) or {}
        tensors = msgspec.convert(tensors, dict[str, StoredTensor])
        ends = sorted((8 + length + tensor.data_offsets[1], name) for name, tensor in tensors.items())
    except (ValueError, struct.error, TypeError, AttributeError, msgspec.ValidationError):
        raise InputError(f"the header of {file.name} is damaged or cut short; copy or download it again") from None
    if lost := [name for end, name in ends if end > size]:
        raise InputError(
            f"{file.name} is truncated: it has {size} of {ends[-1][0]} bytes, which cuts off the tensor {lost[0]}"
            f"{f' and {len(lost) - 1} more' if lost[1:] else ''}; copy or download it again"
        )
    return tensors, metadata
