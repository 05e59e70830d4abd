"""The cache directory: one folder for each finished stage, under its key."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from compiler import files, locks
from compiler.errors import InputError
from pipelines import records

T = TypeVar("T")
# A file can change again within its timestamps' resolution, so a stamp this fresh proves nothing.
_SETTLING_NS = 2 * 10**9
_OWN_NAME = re.compile(r"\.?([0-9a-f]{64})(\..*)?")


class Entry(Struct):
    """What a stage's folder held when it was finished."""

    sha256: dict[str, str]
    built_from: list[str]  # the digest of `sha256` of each entry that the stage read
    seconds: float
    warnings: list[str]
    peak_memory: int = 0


class Hashes(Struct):
    folder: str
    files: dict[str, tuple[list[int], str]]  # each file's size, times and inode, and the hash that it then had


@dataclass(frozen=True)
class Store:
    root: Path
    read_only: bool = False

    @property
    def is_writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self.root, self.users.parent, self.users) if path.exists())

    def folder(self, stage: str, key: str) -> Path:
        return self.root / stage / key

    def resume_folder(self, key: str) -> Path:
        """Where Quantize keeps its finished blocks until it ends. Only the holder of `building` may use it."""
        return self.root / "quantize" / f"{key}.resume"

    def find(self, stage: str, key: str, built_from: list[str] | None = None) -> Entry | None:
        """The entry, if it is undamaged and was built from the same upstream files."""
        entry, folder = self.recall(stage, key, Entry), self.folder(stage, key)
        if not entry or not folder.is_dir() or built_from not in (None, entry.built_from):
            return None
        return entry if files.names_under(folder) == sorted(entry.sha256) and self.holds(folder, entry.sha256) else None

    def building(self, stage: str, key: str) -> AbstractContextManager[Path]:
        if self.read_only:
            raise InputError(
                f"the cache {self.root} is read-only, and lacks this model's {stage} stage; "
                "make it writable, or give another --cache-dir"
            )
        return locks.scratch_folder(self.root / stage / f"{key}.")

    def add(self, stage: str, key: str, scratch: Path, entry: Entry) -> Entry:
        """Fills in the entry's hashes."""
        folder = self.folder(stage, key)
        with locks.locked(self.root / stage / f"{key}.adding"):
            # A factory's key is known only after its stage has run, so two builds can meet here.
            if earlier := self.find(stage, key, entry.built_from):
                return earlier
            files.remove_tree(folder)
            files.follow_umask(scratch)
            scratch.rename(folder)
            entry.sha256 = self.digests(folder, files.names_under(folder), ours=True)
            self.remember(stage, key, entry)
        return entry

    def recall(self, section: str, key: str, kind: type[T]) -> T | None:
        return records.read(self.root / section / f"{key}.json", kind)

    def remember(self, section: str, key: str, record: object) -> None:
        if not self.read_only:
            records.write(self.root / section / f"{key}.json", record)

    def holds(self, folder: Path, sha256: dict[str, str]) -> bool:
        with suppress(OSError):
            return self.digests(folder, sha256, ours=True) == sha256
        return False

    def digests(self, folder: Path, names: Iterable[str], *, ours: bool = False) -> dict[str, str]:
        """Each file's SHA-256, read again only when its size, times or inode have changed."""
        key = records.digest(folder)
        known = (self.recall("digests", key, Hashes) or Hashes("", {})).files
        learned, result = {}, {}
        for name in names:
            status = os.stat(os.path.join(folder, name))
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
            if name in known and known[name][0] == stamp:
                result[name] = known[name][1]
                continue
            is_settled = ours or time.time_ns() - status.st_ctime_ns > _SETTLING_NS
            result[name] = files.sha256(folder / name)
            if is_settled:
                learned[name] = (stamp, result[name])
        if learned:
            with suppress(OSError):  # only a shortcut, not worth failing for on a full disk
                self.remember("digests", key, Hashes(str(folder), known | learned))
        return result

    @property
    def users(self) -> Path:
        """The file on which runs show their presence."""
        return self.root / "runs" / "present"

    def held(self, section: str) -> Iterator[tuple[str, Path]]:
        """A section's files and folders, each with its key. Anything else there belongs to someone else."""
        for path in sorted((self.root / section).glob("*")):
            if match := _OWN_NAME.fullmatch(path.name):
                yield match[1], path
