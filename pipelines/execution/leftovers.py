"""Removing what killed runs have left. What a living run holds is locked, and stays."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from compiler import locks
from compiler.bundle import publishing
from compiler.errors import InputError
from pipelines.cache import keys, receipts
from pipelines.cache.store import Store
from pipelines.execution.run import TEMPORARY_PREFIX


def remove(store: Store, artifacts: Path | None) -> None:
    folders = artifacts.glob("*/*/") if artifacts else ()
    for destination in {found for folder in folders for found in publishing.unfinished(folder)}:
        recorded = receipts.recorded(store, destination)
        with suppress(OSError, InputError), publishing.building(destination, recorded, wait=False):
            pass
    stages = () if store.read_only else keys.STAGES
    for path in [*(path for stage in stages for _, path in store.held(stage)), *_temporary_paths()]:
        if path.suffix in (".building", ".lock"):
            with suppress(OSError), locks.scratch_folder(path.with_name(f"{path.stem}."), wait=False):
                pass


def _temporary_paths() -> list[Path]:
    found = []
    for path in Path(tempfile.gettempdir()).glob(f"{TEMPORARY_PREFIX}{'[0-9a-f]' * 32}.*"):
        with suppress(FileNotFoundError):
            found += [path] if path.lstat().st_uid == os.getuid() else []
    return found
