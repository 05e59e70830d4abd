"""Freeing the cache entries that a model list no longer needs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from compiler import files
from compiler.errors import ConversionError, InputError
from compiler.spec.variant import Variant
from pipelines.cache import checkpoint, factories, keys
from pipelines.cache.store import Hashes, Store

_BY_NEED = (*keys.STAGES, "reproducers", "factories", "pins", "download", "runs")


def unneeded(store: Store, variants: Sequence[Variant]) -> list[Path]:
    """Raises if one of the variants cannot be seen, since any stage may then be its own."""
    needed = _needed(store, variants)
    found = [
        path
        for kind in _BY_NEED
        for key, path in store.held(kind)
        if key not in needed[kind] or path.name not in (key, f"{key}.json", store.resume_folder(key).name)
    ]
    going = set(found)
    # A note about a folder elsewhere stays, since that folder may only be away for the moment.
    for key, path in store.held("digests"):
        note = store.recall("digests", key, Hashes)
        folder = Path(note.folder) if note else None
        if not folder or folder in going or (folder.is_relative_to(store.root) and not folder.exists()):
            found.append(path)
    return found


def freed_bytes(paths: Sequence[Path]) -> int:
    """The bytes that deleting these paths frees. Files that a bundle shares stay on the disk, and do not count."""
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
            if variant.source.factory:
                factories.require_file(variant.source.factory)
            found = checkpoint.locate(store, variant, hub_timeout=0, ask_hub=False)
            inputs = keys.read_inputs(store, variant, found)
        except (ConversionError, OSError) as error:
            if variant.source.is_on_hub and not checkpoint.was_pinned(store, variant):
                continue  # it has never been converted with this cache
            raise InputError(
                f"nothing was freed, since the stages of {variant.name} cannot be told from the rest: {error}\n"
                "Bring it back, or remove it from the list."
            ) from error
        needed["pins"].update(part.pin_key for part in found.parts)
        needed["download"].update(part.download_key for part in found.parts)
        needed["factories"].add(factories.note_key(variant))
        for returned in factories.last_returned(store, variant) if variant.source.factory else [{}]:
            for stage, key in keys.stage_keys(variant, inputs | returned, found).items():
                needed[stage].add(key)
    needed["reproducers"] = needed["verify"]
    return needed
