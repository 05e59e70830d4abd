"""What the cache notes of each bundle that it has published, by which a run knows that it has nothing to do."""

import shutil
from collections import Counter
from pathlib import Path

from msgspec import Struct

from compiler import files
from compiler.bundle import publishing
from compiler.spec.manifest import Json
from pipelines.cache.store import Store
from pipelines.records import digest


class Receipt(Struct):
    folder: str
    key: str
    options: Json  # `Variant.given()`
    seconds: dict[str, float]
    warnings: list[str]
    peak_memory: dict[str, int] = {}
    sha256: dict[str, str] = {}


def current(store: Store, destination: Path, key: str) -> Receipt | None:
    """The receipt, if `destination` was published under `key` and no file has been damaged since."""
    receipt = store.recall("receipts", digest(destination), Receipt)
    if receipt and receipt.key == key and publishing.is_settled(destination):
        return receipt if store.holds(destination, receipt.sha256) else None
    return None


def recorded(store: Store, destination: Path) -> dict[str, str]:
    receipt = store.recall("receipts", digest(destination), Receipt)
    return receipt.sha256 if receipt else {}


def publish(store: Store, scratch: Path, receipt: Receipt) -> list[str]:
    """Returns the publisher's notes."""
    destination, names = Path(receipt.folder), files.names_under(scratch)
    own_links = Counter((scratch / name).stat().st_ino for name in names)
    for name in names:
        # Samples that are links to each other were written for this bundle alone.
        if own_links[(scratch / name).stat().st_ino] < 2:
            _limit_sharing(scratch / name, destination / name)
    notes = publishing.publish(scratch, destination, recorded(store, destination))
    receipt.sha256 = store.digests(destination, names, ours=True)
    store.remember("receipts", digest(destination), receipt)
    return notes


def _limit_sharing(file: Path, predecessor: Path) -> None:
    """A bundle may share a file with the cache, which notices damage, but never with another bundle."""
    if file.stat().st_nlink - (predecessor.exists() and predecessor.samefile(file)) > 2:
        files.require_space(file.parent, file.stat().st_size)
        shutil.copyfile(file, file.with_name(f".{file.name}.copy")).replace(file)
