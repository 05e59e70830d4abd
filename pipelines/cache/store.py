"""The cache directory: one folder for each finished stage, under its key."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipelines import files

# A file can change again within its timestamps' resolution, so a stamp this fresh proves nothing.
_SETTLING_NS = 2 * 10**9
_OWN_NAME = re.compile(r"\.?([0-9a-f]{64})(\..*)?")


@dataclass
class Entry:
    """What a stage's folder held when it was finished."""

    sha256: dict[str, str]
    built_from: list[str]  # the `content` of each entry that the stage read
    seconds: float
    warnings: list[str]

    @property
    def content(self) -> str:
        return files.digest(self.sha256)


@dataclass(frozen=True)
class Store:
    root: Path
    read_only: bool = False

    def folder(self, stage: str, key: str) -> Path:
        return self.root / stage / key

    def find(self, stage: str, key: str, built_from: list[str] | None = None) -> Entry | None:
        """The entry, if it is undamaged and was built from the same upstream files."""
        record = self.recall(stage, key)
        folder = self.folder(stage, key)
        if not record or not folder.is_dir() or built_from not in (None, record["built_from"]):
            return None
        with suppress(OSError):
            if self.digests(folder, files.names_under(folder), ours=True) == record["sha256"]:
                return Entry(**record)
        return None

    @contextmanager
    def building(self, stage: str, key: str) -> Iterator[Path]:
        """An empty folder, which one process at a time holds. What a killed one left there is removed."""
        folder = self.root / stage
        with files.locked(folder / f"{key}.lock"), files.scratch_folder(folder / f"{key}.building") as scratch:
            yield scratch

    def add(
        self, stage: str, key: str, scratch: Path, built_from: list[str], seconds: float, warnings: list[str]
    ) -> Entry:
        folder = self.folder(stage, key)
        with files.locked(self.root / stage / f"{key}.adding"):
            # A factory's key grows with the files that it reads, so two builds can meet here.
            if entry := self.find(stage, key, built_from):
                return entry
            files.remove_tree(folder)
            scratch.rename(folder)
            entry = Entry(self.digests(folder, files.names_under(folder), ours=True), built_from, seconds, warnings)
            self.remember(stage, key, asdict(entry))
        return entry

    def recall(self, kind: str, key: str) -> dict[str, Any]:
        return files.read_record(self.root / kind / f"{key}.json")

    def remember(self, kind: str, key: str, record: dict[str, Any]) -> None:
        if not self.read_only:
            files.write_record(self.root / kind / f"{key}.json", record)

    def digests(self, folder: Path, names: Iterable[str], *, ours: bool = False) -> dict[str, str]:
        """Each file's SHA-256, read again only when its size, times or inode have changed."""
        key = files.digest(str(folder))
        known = self.recall("digests", key).get("files", {})
        learned, result = {}, {}
        for name in names:
            status = os.stat(os.path.join(folder, name))
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
            if name in known and known[name][:-1] == stamp:
                result[name] = known[name][-1]
                continue
            is_settled = ours or time.time_ns() - status.st_ctime_ns > _SETTLING_NS
            result[name] = files.sha256(folder / name)
            if is_settled:
                learned[name] = [*stamp, result[name]]
        if learned:
            with suppress(OSError):  # only a shortcut, not worth failing for on a full disk
                self.remember("digests", key, {"folder": str(folder), "files": known | learned})
        return result

    @property
    def users(self) -> Path:
        """The file on which runs show their presence."""
        return self.root / "runs" / "present"

    def held(self, kind: str) -> Iterator[tuple[str, Path]]:
        """The files and folders of one kind, each with its key. Anything else there belongs to someone else."""
        if (self.root / kind).is_dir():
            for path in sorted((self.root / kind).iterdir()):
                if match := _OWN_NAME.fullmatch(path.name):
                    yield match[1], path
