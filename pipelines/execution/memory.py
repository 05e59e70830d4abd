"""Sharing this machine's memory among the stages: each is admitted by its estimate, and then held to what is free.

Luigi's resources do not serve here: they are fixed before a model's size is known, and under luigid they are shared by
all machines.
"""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from compiler import locks
from pipelines.records import digest

GIB = 1 << 30
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_CENSUS_SECONDS = 1.0


def budget(memory_gib: float) -> int:
    if memory_gib:
        return int(memory_gib * GIB)
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


class Gauge:
    """The memory of a process and its descendants, without mapped files, which the system takes back when it must."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._descendants, self._next_census = 0, 0.0

    def read(self) -> int:
        with suppress(psutil.Error):
            if time.monotonic() >= self._next_census:  # finding them means reading every process's entry
                self._next_census = time.monotonic() + _CENSUS_SECONDS
                # A fork's resident pages include those that it shares with its parent.
                family = self._process.children(recursive=True)
                self._descendants = sum(min(_anonymous(each), each.memory_full_info().uss) for each in family)
        with suppress(psutil.Error):
            return _anonymous(self._process) + self._descendants
        return 0


def _anonymous(process: psutil.Process) -> int:
    used = process.memory_info()
    return used.rss - getattr(used, "shared", 0)


@dataclass
class Share:
    """A stage's claim: a file that is locked while the stage lives, and whose text is a number of bytes."""

    file: Path
    available: int
    size: int = 0

    def claim(self, size: int) -> None:
        self.size = size
        with self.file.open("r+") as stream:
            stream.write(f"{size:020}")

    def allows(self, used: int) -> bool:
        """Whether the stage may hold `used` bytes.

        It may exceed its estimate for as long as the other stages leave memory free.
        """
        if used <= self.size:
            return True
        self.claim(used)
        return _claimed(self.file.parent) <= self.available


@contextmanager
def admitted(folder: Path, needed: int, available: int, on_wait: Callable[[], None]) -> Iterator[Share]:
    """Waits until `needed` fits beside the other stages of this machine that use `folder`."""
    ledger = folder / f"memory-{digest(socket.gethostname())[:16]}"
    share, needed = Share(ledger / f"{uuid.uuid4().hex}.claim", available), min(needed, available)
    with ExitStack() as stack:
        # Waiting inside the lock keeps small stages from overtaking a large one for ever.
        with locks.locked(ledger.with_suffix(".lock")):
            is_told = False
            while _claimed(ledger, remove_ended=True) + needed > available:
                if not is_told:
                    on_wait()
                    is_told = True
                time.sleep(0.1)
            stack.callback(share.file.unlink, missing_ok=True)
            stack.enter_context(locks.presence(share.file))
            share.claim(needed)
        yield share


def _claimed(ledger: Path, *, remove_ended: bool = False) -> int:
    """The bytes that running stages have claimed.

    Only the holder of the ledger's lock may remove claims, since a new one is not yet locked when it appears.
    """
    total = 0
    for claim in ledger.glob("*.claim"):
        with suppress(FileNotFoundError):
            if locks.is_present(claim):
                total += int(claim.read_text() or 0)
            elif remove_ended:
                os.unlink(claim)
    return total
