"""What each factory returned when it was last called.

A factory's stages are keyed on what it returns, which only calling it can tell. This note never stands in for that
call. It tells a run that the call may spare it a stage, and tells Prune, which calls nothing, what to keep.
"""

import os

from compiler import locks
from compiler.errors import InputError
from compiler.spec.variant import Variant
from pipelines.cache import keys
from pipelines.cache.keys import Inputs
from pipelines.cache.store import Store
from pipelines.records import digest


def require_file(factory: str) -> None:
    location = factory.rpartition(":")[0]
    if os.path.isabs(location) and not os.path.isfile(location):
        raise InputError(f"the factory's file {location} does not exist; paths are relative to the model list")


def note_key(variant: Variant) -> str:
    """The key of the note on what a factory returned.

    It leaves out the file's folder, so that the note still serves when the project has moved.
    """
    return digest([os.path.basename(str(variant.source.factory)), keys.settings(variant.without_target())])


def last_returned(store: Store, variant: Variant) -> list[Inputs]:
    """The factory's own result or, if it has none at this path, those of its namesakes in other folders."""
    noted, factory = _noted(store, variant), str(variant.source.factory)
    return [noted[factory]] if factory in noted else list(noted.values())


def remember(store: Store, variant: Variant, inputs: Inputs) -> None:
    if not store.read_only:
        key, own = note_key(variant), {label: value for label, value in inputs.items() if label in keys.RETURNED}
        with locks.locked(store.root / "factories" / f"{key}.lock"):
            store.remember("factories", key, _noted(store, variant) | {str(variant.source.factory): own})


def _noted(store: Store, variant: Variant) -> dict[str, Inputs]:
    return store.recall("factories", note_key(variant), dict[str, Inputs]) or {}
