"""One run: its settings, and the record of what became of each stage, which is what Luigi's tasks output."""

import atexit
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from compiler import files, locks
from compiler.errors import InputError
from pipelines import records
from pipelines.cache.checkpoint import Checkpoint
from pipelines.cache.store import Store
from pipelines.records import digest

TEMPORARY_PREFIX = "hf2mlir-"
# Locks and folders that are held until the process ends.
_held = ExitStack()
atexit.register(_held.close)


class Outcome(Struct):
    """What became of a stage, and of those before it."""

    stage: str
    error: str | None = None
    log: str = ""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    inputs: dict[str, str] = {}
    # By stage: the cache entry's key and content, and the time that making it took, in whichever run that was.
    keys: dict[str, str] = {}
    contents: dict[str, str] = {}
    seconds: dict[str, float] = {}
    peak_memory: dict[str, int] = {}
    ran: list[str] = []
    warnings: list[str] = []


@dataclass(frozen=True)
class Run:
    artifacts: Path
    store: Store
    records: Path
    stage_timeout: float
    hub_timeout: float
    memory_gib: float


def outcome(file: Path) -> Outcome:
    return records.read(file, Outcome) or Outcome("download", f"this run's record {file} was lost; run again")


def join(store: Store, run_id: str) -> Path:
    """The folder for a run's records. Workers with one `run_id` share it, for as long as any of them lives."""
    if store.read_only and run_id:
        raise InputError(f"workers with a --run-id meet in the cache, and {store.root} is read-only; make it writable")
    if not store.read_only:
        _held.enter_context(locks.presence(store.users))
    if not run_id:
        return private_records()
    folder = store.root / "runs" / digest(run_id)
    with locks.locked(folder.with_suffix(".lock")):
        # Yesterday's outcomes under the same id must not pass for today's, here or in luigid's memory.
        if not locks.is_present(folder / "present"):
            files.remove_tree(folder)
            (folder / f"records-{uuid.uuid4().hex}").mkdir(parents=True)
        _held.enter_context(locks.presence(folder / "present"))
        return next(folder.glob("records-*"))


def private_records() -> Path:
    """Outside the cache, so that a failure can still be recorded when the cache's disk is full."""
    return _held.enter_context(temporary_folder())


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A temporary folder that the next run removes, should this one be killed."""
    with locks.scratch_folder(Path(tempfile.gettempdir(), f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}.")) as folder:
        folder.chmod(0o700)
        yield folder
