"""One run: its settings, and the record of what became of each stage, which is what Luigi's tasks output."""

import atexit
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipelines import files
from pipelines.cache.store import Store

# Locks and folders that are held until the process ends.
_held = ExitStack()
atexit.register(_held.close)


@dataclass
class Outcome:
    """What became of a stage, and of those before it."""

    stage: str
    error: str | None = None
    log: str = ""
    checkpoint: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    # By stage: the cache entry's key and content, and the time that making it took, in whichever run that was.
    keys: dict[str, str] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    ran: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    artifacts: Path
    store: Store
    records: Path
    stage_timeout: float
    hub_timeout: float
    memory_gib: float

    def outcome(self, file: Path) -> Outcome:
        return Outcome(**files.read_record(file))

    def record(self, file: Path, outcome: Outcome) -> None:
        files.write_record(file, asdict(outcome))


def join(store: Store, run_id: str) -> Path:
    """The folder for a run's records. Workers with one `run_id` share it, for as long as any of them lives."""
    _held.enter_context(files.presence(store.users))
    if not run_id:
        return private_records()
    folder = store.root / "runs" / files.digest(run_id)
    with files.locked(folder.with_suffix(".lock")):
        # Yesterday's outcomes under the same id must not pass for today's, here or in luigid's memory.
        if not files.is_present(folder / "present"):
            files.remove_tree(folder)
            (folder / f"records-{uuid.uuid4().hex}").mkdir(parents=True)
        _held.enter_context(files.presence(folder / "present"))
        return next(folder.glob("records-*"))


def private_records() -> Path:
    """Outside the cache, so that a failure can still be recorded when the cache's disk is full."""
    return Path(_held.enter_context(tempfile.TemporaryDirectory(prefix="hf2mlir-run-", ignore_cleanup_errors=True)))
