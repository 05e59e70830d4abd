"""Put a bundle in its place whole, without ever deleting a file that this project did not write.

`recorded` has the hashes of the earlier bundle's files, from a caller that knows them even if its manifest is damaged.
"""

import filecmp
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from compiler import files, locks
from compiler.errors import InputError
from compiler.spec.manifest import MANIFEST

log = logging.getLogger("compiler")

# A changed file of these kinds may hold someone's work. Any other is merely damaged.
_EDITABLE = (".md", ".mlir", ".txt", ".json", ".jinja")
_KEPT = re.compile(r".*\.kept-\d+\.\w+")
_UNFINISHED = re.compile(r"\.(.+)\.hf2mlir-(building|replaced|lock)")


@contextmanager
def new_bundle(destination: Path) -> Iterator[Path]:
    """An empty folder that becomes `destination` if the block ends well. Only a bundle may be there before."""
    destination = destination.resolve()
    if destination.is_file():
        raise InputError(f"{destination} is a file. Give a new or empty folder as `out_dir`.")
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(building(destination, {}))
        except OSError as error:
            raise InputError(f"cannot write to {destination}: {error.strerror}. Choose another `out_dir`.") from error
        own = _own_files(destination, {})
        if foreign := [
            name for name in files.names_under(destination) if name not in own and not _KEPT.fullmatch(name)
        ]:
            raise InputError(
                f"{destination} holds {foreign[0]}, which is not part of a bundle and would be lost. "
                "Give a new or empty folder as `out_dir`."
            )
        yield scratch
        if destination.exists() and not any(destination.iterdir()):
            files.follow_umask(scratch)
            # The folder may be the working directory or a mount point, so it stays. The manifest goes in last.
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == MANIFEST):
                shutil.move(path, destination)
        else:
            for note in publish(scratch, destination, {}):
                log.warning(note)


@contextmanager
def building(destination: Path, recorded: Mapping[str, str], *, wait: bool = True) -> Iterator[Path]:
    """An empty folder beside `destination`, which one process at a time holds."""
    if destination.is_symlink() or destination.is_file():
        raise InputError(f"{destination} is in the way of the bundle's folder; move it, or choose another `name`")
    with locks.scratch_folder(_beside(destination, ""), wait=wait) as scratch:
        _retire_replaced(destination, recorded)
        yield scratch


def publish(scratch: Path, destination: Path, recorded: Mapping[str, str]) -> list[str]:
    """Replaces the earlier bundle. Files that a user added or edited are carried over; the notes tell of the latter."""
    own = _own_files(destination, recorded)
    for name in files.names_under(scratch):
        old = destination / name
        if name not in own and os.path.lexists(old) and not _is_same(old, scratch / name):
            raise InputError(f"{old} is not from an earlier bundle, and would be lost; move it, or use another `name`")
    files.follow_umask(scratch)
    if destination.exists():
        destination.rename(_beside(destination, "replaced"))
    scratch.rename(destination)
    return _retire_replaced(destination, recorded)


def is_settled(destination: Path) -> bool:
    return not _beside(destination, "replaced").exists()


def unfinished(parent: Path) -> set[Path]:
    """The bundles in `parent` that are being published, or whose publisher was killed."""
    return {parent / match[1] for path in parent.glob(".*") if (match := _UNFINISHED.fullmatch(path.name))}


def _beside(destination: Path, role: str) -> Path:
    return destination.with_name(f".{destination.name}.hf2mlir-{role}")


def _is_same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _own_files(folder: Path, recorded: Mapping[str, str]) -> dict[str, str]:
    """The files that belong to the bundle in `folder`, with their hashes.

    The manifest is read as plain JSON, since a bundle of any release, or one that is half damaged, may be replaced.
    """
    manifest = files.read_object(folder / MANIFEST)
    if {"format_version", "programs"} <= manifest.keys() and isinstance(manifest.get("files"), dict):
        return {MANIFEST: "", **recorded, **manifest["files"]}
    return dict(recorded)


def _retire_replaced(destination: Path, recorded: Mapping[str, str]) -> list[str]:
    """Finishes, or takes back, a replacement at whichever point it stopped."""
    replaced = _beside(destination, "replaced")
    if replaced.exists() and not destination.exists():
        replaced.rename(destination)
    own, notes = _own_files(replaced, recorded), []
    # The manifest goes last, since it tells which files are ours.
    for name in sorted(files.names_under(replaced), key=lambda name: name == MANIFEST):
        old, new = replaced / name, destination / name
        may_be_edited = name != MANIFEST and name.endswith(_EDITABLE) and old.is_file()
        if (name in own and not (may_be_edited and files.sha256(old) != own[name])) or _is_same(old, new):
            old.unlink()
            continue
        if os.path.lexists(new):
            notes.append(f"{new} had been edited, so that version is kept as {files.kept_name(new).name}")
            new = files.kept_name(new)
        new.parent.mkdir(parents=True, exist_ok=True)
        old.rename(new)
    files.remove_tree(replaced)
    return notes
