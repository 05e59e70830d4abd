"""Programs that XLA has compiled, kept on disk so that a later process starts without compiling them again."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import process_time
from typing import Any

# A quicker compile is not worth a file.
_LEAST_SECONDS = 2.0
_MOST_BYTES = 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size


def compiled(backend: Any, artifact: bytes, options: Any, compile: Callable[[], Any]) -> Any:
    """The executable that `compile` gives. A cache that cannot be read or written only costs the time."""
    import jaxlib
    from jaxlib.xla_client import get_topology_for_devices

    devices = backend.local_devices()[:1]
    if (folder := _private_folder()) is None:
        return compile()
    # The topology names the processor's features, for which the code is made.
    setting = jaxlib.__version__, get_topology_for_devices(devices).fingerprint(), options.env_option_overrides
    file = folder / hashlib.sha256(repr(setting).encode() + artifact).hexdigest()
    with suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            file.touch()
            return backend.deserialize_executable(stored[_DIGEST_BYTES:], devices, options)
    start = process_time()
    executable = compile()
    if process_time() - start >= _LEAST_SECONDS:
        with suppress(OSError):
            _store(file, backend.serialize_executable(executable))
    return executable


def _private_folder() -> Path | None:
    """The files are machine code that will be run, so nobody else may be able to write them."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hf2mlir", "xla")
    if not (name := os.environ.get("HF2MLIR_COMPILE_CACHE", str(default))):
        return None
    try:
        (folder := Path(name)).mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


def _store(file: Path, executable: bytes) -> None:
    """Drops the files that were used longest ago, to keep the folder within its limit."""
    with tempfile.NamedTemporaryFile(dir=file.parent, suffix=".partial", delete=False) as partial:
        partial.write(hashlib.sha256(executable).digest() + executable)
    os.replace(partial.name, file)
    total = 0
    for each in sorted(file.parent.glob("[0-9a-f]" * 64), key=lambda each: -each.stat().st_mtime):
        total += each.stat().st_size
        if total > _MOST_BYTES:
            each.unlink()
