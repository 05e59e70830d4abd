"""Hashing, listing and measuring files."""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from compiler.errors import ConversionError

# The folders of an absolute path. What stands before it tells it from a URL, a relative path or a fraction.
_FOLDERS = re.compile(r"(?<![\w.:/~>)\]*-])/(?:[^\s/:;,'\"`()<>]+/)+")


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


def copy_files(source: Path, destination: Path) -> None:
    """Unlike `shutil.copytree`, this leaves the permissions behind, which may be those of a read-only folder."""
    for name in names_under(source):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, destination / name)


def remove_tree(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def follow_umask(folder: Path) -> None:
    """Gives what is in a new folder the permissions that the folder got. Some writers keep their files private."""
    mode = folder.stat().st_mode & 0o7777
    for path in folder.rglob("*"):
        # A file with several links belongs to another folder too. Some file systems have no permissions.
        if not path.is_symlink() and (path.is_dir() or path.stat().st_nlink == 1):
            with suppress(OSError):
                path.chmod(mode if path.is_dir() else mode & 0o666)


def kept_name(file: Path) -> Path:
    """A free name beside `file`, for a version of it that a user has edited."""
    names = (file.with_name(f"{file.stem}.kept-{number}{file.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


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


def without_folders(text: str, known: Iterable[Path] = ()) -> str:
    """The text as it may be passed on: each absolute path is relative to the working folder, or only `.../name`.

    A folder with a space in its name is found whole only if it is among the `known` ones.
    """
    here = Path.cwd()
    elsewhere = [folder for folder in (Path.home(), *known) if not folder.is_relative_to(here)]
    shown = dict.fromkeys(elsewhere, ".../") | {here: ""}
    for folder in sorted((each for each in shown if each.name), key=lambda each: -len(each.parts)):
        text = re.sub(rf"(?<![\w./]){re.escape(str(folder))}/", shown[folder], text)
    return _FOLDERS.sub(".../", text)
