"""Put a bundle in place whole, without deleting anything but an earlier bundle."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from compiler.errors import InputError
from compiler.runtime.bundle import MANIFEST


@contextlib.contextmanager
def new_bundle(destination: Path) -> Iterator[Path]:
    """An empty folder that becomes `destination` if the block ends well."""
    destination = destination.resolve()
    _require_replaceable(destination)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".hf2mlir-", dir=destination.parent))
    except OSError as error:
        raise InputError(f"cannot write to {destination}: {error.strerror}. Choose another `out_dir`.") from error
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        _require_replaceable(destination)
        if destination.exists() and not any(destination.iterdir()):
            # The folder may be the working directory or a mount point, so it stays. The manifest goes in last.
            for path in sorted((scratch / "new").iterdir(), key=lambda path: path.name == MANIFEST):
                shutil.move(path, destination)
            return
        if destination.exists():
            destination.rename(scratch / "old")
        (scratch / "new").rename(destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _require_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file. Give a new or empty folder as `out_dir`.")
    try:
        manifest = json.loads((destination / MANIFEST).read_text(encoding="utf-8"))
        ours = {MANIFEST, *manifest["files"]} if "programs" in manifest else set()
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    present = (path for path in destination.rglob("*") if path.is_symlink() or not path.is_dir())
    if foreign := next((path for path in present if path.relative_to(destination).as_posix() not in ours), None):
        raise InputError(
            f"{destination} holds {foreign.relative_to(destination)}, which is not part of a bundle and would be lost. "
            "Give a new or empty folder as `out_dir`."
        )
