"""Small files that a kill, or a second run, finds whole."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from compiler import files, locks

T = TypeVar("T")


def digest(value: object) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_text(file: Path, text: str) -> None:
    """Replaces `file` in one step."""
    partial = file.with_name(f".{file.name}.partial")
    with locks.locked(partial):
        partial.write_bytes(encoded(text))
        partial.replace(file)


def write(file: Path, record: object) -> None:
    """Writes the record as JSON with a checksum, so that `read` notices damage that leaves it valid JSON."""
    # msgspec's own encoder refuses the surrogates that stand for a file name's undecodable bytes.
    content = msgspec.to_builtins(record)
    write_text(file, json.dumps({"checksum": digest(content), "content": content}))


def read(file: Path, kind: type[T]) -> T | None:
    """The record in the file, or None if that is missing, damaged, or of another release's layout."""
    stored = files.read_object(file)
    if stored.get("checksum") == digest(stored.get("content")):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(stored["content"], kind)
    return None
