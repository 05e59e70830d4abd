"""Hashing, listing and measuring files."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from compiler.errors import ConversionError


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


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def remove_tree(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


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
