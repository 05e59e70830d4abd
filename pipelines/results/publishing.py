"""Putting a bundle in its place whole, without ever deleting a file that this project did not write."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from pipelines import files
from pipelines.cache.store import Store

MANIFEST = "manifest.json"


def receipt_key(destination: Path) -> str:
    return files.digest(str(destination))


def current_receipt(store: Store, destination: Path, key: str) -> dict[str, Any] | None:
    """What was noted on publishing `destination`, if that was under `key` and no file has been damaged since."""
    receipt = store.recall("receipts", receipt_key(destination))
    with suppress(OSError):
        is_current = receipt.get("key") == key and not _beside(destination, "replaced").exists()
        if is_current and store.digests(destination, receipt["sha256"], ours=True) == receipt["sha256"]:
            return receipt
    return None


@contextmanager
def building(store: Store, destination: Path) -> Iterator[Path]:
    """An empty folder beside `destination`, which one process at a time holds."""
    if destination.is_symlink() or destination.is_file():
        raise InputError(f"{destination} is in the way of the bundle's folder; move it, or choose another `name`")
    with files.locked(_beside(destination, "lock")):
        _retire_replaced(store, destination)
        with files.scratch_folder(_beside(destination, "building")) as scratch:
            yield scratch


def publish(store: Store, scratch: Path, destination: Path, receipt: dict[str, Any]) -> None:
    """Replaces the earlier bundle. Files that a user put beside its own are carried over."""
    names = files.names_under(scratch)
    own = _own_files(store, destination, destination)
    for name in names:
        old = destination / name
        if name not in own and os.path.lexists(old) and not _is_same(old, scratch / name):
            raise InputError(f"{old} is not from an earlier bundle, and would be lost; move it, or use another `name`")
        _limit_sharing(scratch / name, old)
    if destination.exists():
        destination.rename(_beside(destination, "replaced"))
    scratch.rename(destination)
    _retire_replaced(store, destination)
    receipt = {**receipt, "destination": str(destination), "sha256": store.digests(destination, names, ours=True)}
    store.remember("receipts", receipt_key(destination), receipt)


def _beside(destination: Path, role: str) -> Path:
    return destination.with_name(f".{destination.name}.hf2mlir-{role}")


def _is_same(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _own_files(store: Store, destination: Path, folder: Path) -> set[str]:
    """By the manifest and, since that may be damaged, by the receipt."""
    own = set(store.recall("receipts", receipt_key(destination)).get("sha256", ()))
    manifest = files.read_object(folder / MANIFEST)
    if {"format_version", "programs"} <= manifest.keys() and isinstance(manifest.get("files"), dict):
        own |= {MANIFEST, *manifest["files"]}
    return own


def _retire_replaced(store: Store, destination: Path) -> None:
    """Finishes, or takes back, a replacement at whichever point it stopped."""
    replaced = _beside(destination, "replaced")
    if not replaced.exists():
        return
    if not destination.exists():
        replaced.rename(destination)
        return
    own = _own_files(store, destination, replaced)
    # The manifest goes last, since it tells which files are ours.
    for name in sorted(files.names_under(replaced), key=lambda name: name == MANIFEST):
        if name in own or _is_same(replaced / name, destination / name):
            (replaced / name).unlink()
        else:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (replaced / name).rename(destination / name)
    files.remove_tree(replaced)


def _limit_sharing(file: Path, predecessor: Path) -> None:
    """A bundle may share a file with the cache, which notices damage, but never with another bundle."""
    links = file.stat().st_nlink - (predecessor.exists() and predecessor.samefile(file))
    if links > 2:
        files.require_space(file.parent, file.stat().st_size)
        copy = file.with_name(f".{file.name}.copy")
        shutil.copyfile(file, copy)
        copy.replace(file)
