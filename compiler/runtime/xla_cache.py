"""XLA's executables on disk, so that a shape is compiled once on a machine and not once in each process."""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "HF2MLIR_COMPILE_CACHE"
_MOST_BYTES = 1 << 30
# A larger program holds its weights, which are not to be copied out of their bundle.
_LARGEST_PROGRAM = 4 << 20
_LEAST_SECONDS = 0.3
_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def cpu_features() -> frozenset[str]:
    """The processor's feature flags, or none where the system does not list them."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return frozenset(next((line for line in lines if line.startswith(("flags", "Features", "isa"))), "").split())
    return frozenset()


def compiled(artifact: bytes, overrides: Sequence[tuple[str, Any]]) -> Any:
    """The executable of a StableHLO program for this CPU. A cache that is damaged or read-only costs only time."""
    import jaxlib
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions

    cpu, options = get_backend("cpu"), CompileOptions()
    options.env_option_overrides, devices = list(overrides), cpu.local_devices()[:1]
    if len(artifact) > _LARGEST_PROGRAM or (folder := _folder()) is None:
        return cpu.compile_and_load(artifact, devices, options)
    # XLA divides its loops by the number of cores while it compiles.
    machine = sorted(cpu_features()) or platform.node(), platform.machine(), os.cpu_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    settings = repr((jaxlib.__version__, overrides, os.environ.get("XLA_FLAGS"), machine, cores))
    file = folder / f"{hashlib.sha256(settings.encode() + artifact).hexdigest()}.xla"
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(executable := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            with contextlib.suppress(OSError):
                file.touch()
            return cpu.deserialize_executable(executable, devices, options)
    started = time.perf_counter()
    result = cpu.compile_and_load(artifact, devices, options)
    if time.perf_counter() - started >= _LEAST_SECONDS:
        with contextlib.suppress(OSError):
            _store(file, cpu.serialize_executable(result))
    return result


def _folder() -> Path | None:
    """The cache's folder, or None if it is turned off or another user could put native code into it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not (name := os.environ.get(FOLDER_VARIABLE, os.path.join(home, "hf2mlir", "xla"))):
        return None
    with contextlib.suppress(OSError):
        (folder := Path(name)).mkdir(0o700, parents=True, exist_ok=True)
        if (status := folder.stat()).st_uid in (0, os.getuid()) and not status.st_mode & 0o022:
            return folder
    return None


def _store(file: Path, executable: bytes) -> None:
    """Writes the executable, and deletes the least recently used files down to the cache's limit."""
    with tempfile.NamedTemporaryFile(dir=file.parent, suffix=file.suffix, delete=False) as draft:
        draft.write(hashlib.sha256(executable).digest() + executable)
    os.replace(draft.name, file)
    total = 0
    for other in sorted(file.parent.glob(f"*{file.suffix}"), key=lambda each: -each.stat().st_mtime):
        if (total := total + other.stat().st_size) > _MOST_BYTES:
            other.unlink()
