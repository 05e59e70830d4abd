"""Admitting stages by the memory that they are expected to need.

Luigi's resources do not serve here: they are fixed before a model's size is known, and under luigid they are shared by
all machines.
"""

import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from compiler import files, locks
from compiler.errors import ConversionError
from pipelines.records import digest

GIB = 1 << 30
_BASE_BYTES = GIB // 2
# A stage's peak, in multiples of the weights that it reads.
_COPIES = {"quantize": 4, "export": 3, "extract": 3, "lower": 5, "verify": 5, "bundle": 0}
_FEWEST_COPIES = 2
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def budget(memory_gib: float) -> int:
    if memory_gib:
        return int(memory_gib * GIB)
    limits = [file.read_text().strip() for file in _CONTAINER_LIMITS if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def estimate(stage: str, weight_bytes: int) -> int:
    return _BASE_BYTES + _COPIES[stage] * weight_bytes


def require_fit(weight_bytes: int, available: int) -> None:
    needed = _BASE_BYTES + _FEWEST_COPIES * weight_bytes
    if needed > available:
        raise ConversionError(
            f"the model does not fit in memory: its float32 weights are {files.readable_size(weight_bytes)}, "
            f"converting them needs at least {files.readable_size(needed)}, and the limit is "
            f"{files.readable_size(available)}; use a larger machine, fewer layers through `config`, or --memory-gib"
        )


@contextmanager
def admitted(cache: Path, needed: int, available: int, on_wait: Callable[[], None]) -> Iterator[None]:
    """Waits until `needed` fits beside this machine's other stages. A stage that is alone always runs."""
    ledger = cache / "runs" / f"memory-{digest(socket.gethostname())[:16]}"
    claim = ledger / f"{uuid.uuid4().hex}.{needed}"
    with ExitStack() as stack:
        # Waiting inside the lock keeps small stages from overtaking a large one for ever.
        with locks.locked(ledger.with_suffix(".lock")):
            is_told = False
            while (claimed := _claimed(ledger)) and claimed + needed > available:
                if not is_told:
                    on_wait()
                    is_told = True
                time.sleep(0.1)
            stack.callback(claim.unlink, missing_ok=True)
            stack.enter_context(locks.presence(claim))
        yield


def _claimed(ledger: Path) -> int:
    total = 0
    for claim in ledger.glob("*.[0-9]*"):
        if locks.is_present(claim):
            total += int(claim.suffix[1:])
        else:
            claim.unlink(missing_ok=True)
    return total
