"""Freeing the cache entries that a model list no longer needs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from compiler import files
from compiler.errors import ConversionError
from compiler.spec.variant import Variant
from pipelines.cache import checkpoint, factory_reads, keys
from pipelines.cache.receipts import Receipt
from pipelines.cache.store import Hashes, Store

_BY_NEED = (*keys.STAGES, "reproducers", "factories", "pins", "download", "runs")
# Notes about folders elsewhere, which go when that folder has gone.
_BY_FOLDER: dict[str, type[Receipt | Hashes]] = {"receipts": Receipt, "digests": Hashes}


def unneeded(store: Store, variants: Sequence[Variant]) -> list[Path]:
    needed = _needed(store, variants)
    found = [
        path
        for kind in _BY_NEED
        for key, path in store.held(kind)
        if key not in needed[kind] or path.name not in (key, f"{key}.json", store.resume_folder(key).name)
    ]
    going = set(found)
    for section, kind in _BY_FOLDER.items():
        for key, path in store.held(section):
            note = store.recall(section, key, kind)
            if not note or Path(note.folder) in going or not Path(note.folder).exists():
                found.append(path)
    return found


def freed_bytes(paths: Sequence[Path]) -> int:
    """Without the files that a bundle shares, which stay on the disk."""
    found = [*paths, *(path / name for path in paths for name in files.names_under(path))]
    return sum(status.st_size for file in found if not file.is_dir() and (status := file.lstat()).st_nlink == 1)


def remove(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            files.remove_tree(path)
        else:
            path.unlink(missing_ok=True)


def _needed(store: Store, variants: Sequence[Variant]) -> defaultdict[str, set[str]]:
    needed: defaultdict[str, set[str]] = defaultdict(set)
    for variant in variants:
        try:
            found = checkpoint.locate(store, variant, hub_timeout=0, ask_hub=False)
            needed["pins"].update(part.pin_key for part in found.parts)
            inputs = keys.read_inputs(store, variant, found)
        except (ConversionError, OSError):
            continue  # nothing in the cache can serve a model that is not there
        needed["download"].update(part.download_key for part in found.parts)
        if variant.source.factory:
            needed["factories"].add(factory_reads.memo_key(variant.source.factory))
        for stage, key in keys.stage_keys(variant, inputs, found).items():
            needed[stage].add(key)
    needed["reproducers"] = needed["verify"]
    return needed
