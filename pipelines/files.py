"""Writing and locking files so that a kill, or a second run, finds them whole."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from compiler.errors import ConversionError


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_object(file: Path) -> dict[str, Any]:
    """A JSON object; empty when the file is missing or damaged."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def write_text(file: Path, text: str) -> None:
    """Replaces `file` in one step."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    with locked(partial):
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        partial.replace(file)


def write_record(file: Path, content: dict[str, Any]) -> None:
    """Writes JSON with a checksum, so that `read_record` notices damage that leaves it valid JSON."""
    write_text(file, json.dumps({"checksum": digest(content), "content": content}, default=str))


def read_record(file: Path) -> dict[str, Any]:
    record = read_object(file)
    return record["content"] if "content" in record and record.get("checksum") == digest(record["content"]) else {}


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """An exclusive lock that dies with its process, and leaves no file behind otherwise."""
    while True:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            if _is_at(file, stream.fileno()):  # or else the last holder has removed it meanwhile
                try:
                    yield
                finally:
                    if _is_at(file, stream.fileno()):
                        file.unlink()
                return


def _is_at(file: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(file.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def presence(file: Path) -> Iterator[None]:
    """Makes `is_present(file)` true for as long as this process lives inside the block."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+") as stream:
        fcntl.flock(stream, fcntl.LOCK_SH)
        yield


@contextmanager
def absence(file: Path) -> Iterator[bool]:
    """Tells whether no process is present at `file`. If none is, newcomers wait until the block ends."""
    with ExitStack() as stack:
        is_absent = True
        try:
            fcntl.flock(stack.enter_context(file.open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_absent = False
        except FileNotFoundError:
            pass
        yield is_absent


def is_present(file: Path) -> bool:
    with absence(file) as is_absent:
        return not is_absent


def names_under(folder: Path) -> list[str]:
    """Every file and link below `folder`, relative to it."""
    names = []
    for parent, folders, plain in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        prefix = os.path.relpath(parent, folder)
        names += [os.path.normpath(os.path.join(prefix, name)) for name in plain + links]
    return sorted(names)


def size_of(folder: Path) -> int:
    return sum((folder / name).lstat().st_size for name in names_under(folder))


def remove_tree(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """`folder`, emptied first and removed afterwards."""
    remove_tree(folder)
    folder.mkdir()
    try:
        yield folder
    finally:
        remove_tree(folder)


def require_space(folder: Path, needed: int) -> None:
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise ConversionError(
            f"not enough disk space in {existing}: about {readable_size(needed)} is needed and "
            f"{readable_size(free)} is free; free some, for example with the Prune task, or choose another disk"
        )


def readable_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
