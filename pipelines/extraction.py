"""From a bundle back to the options that made it, for Extract."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from compiler import files
from compiler.errors import ConversionError, InputError
from compiler.spec import origins, values
from compiler.spec.manifest import MANIFEST, Source
from compiler.spec.variant import Variant
from pipelines import model_list
from pipelines.cache.receipts import Receipt
from pipelines.cache.store import Store
from pipelines.execution.run import Outcome
from pipelines.results import index

_NEEDS_THE_LIST = ("calibration", "evaluation", "trust_remote_code", "config", "base")


@dataclass
class Origin:
    variant: Variant
    program_hashes: set[str]


def origin_of(store: Store, bundle: str, config: str) -> Origin:
    folder = Path(os.path.expanduser(bundle))
    if (manifest := index.manifest_of(folder)) is None:
        raise InputError(f"{bundle} is not a bundle; give a folder such as artifacts/NAME/RECIPE/TARGET")
    if (source := manifest.source) is None or source.options is None:
        raise InputError(f"{bundle} was made by compiler.convert; convert the sub-module itself in the same way")
    if source.module:
        raise InputError(f"{bundle} is itself an extract; give the whole model's bundle")

    if config:
        variant = model_list.select(manifest.name, manifest.quantize, manifest.target, config).variants[0]
    else:
        variant = _from_receipt(store, files.sha256(folder / MANIFEST)) or _from_manifest(manifest.name, source)
    hashes = {manifest.files[name] for name in index.program_files(manifest)}
    return Origin(variant.but(revision=source.commit or variant.source.revision), hashes)


def _from_receipt(store: Store, manifest_sha256: str) -> Variant | None:
    for key, _ in store.held("receipts"):
        receipt = store.recall("receipts", key, Receipt)
        if receipt and receipt.sha256.get(MANIFEST) == manifest_sha256:
            return Variant.from_given(receipt.options)
    return None


def _from_manifest(name: str, source: Source) -> Variant:
    """A manifest may come from anyone, so it can name a model on the Hub, but no local file and no code to run."""
    fields, model_id = source.options or {}, str(source.id)
    is_on_hub = source.commit and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model_id)
    if not is_on_hub or any(key in fields for key in (*_NEEDS_THE_LIST, "id", "factory", "name")):
        raise InputError(
            "this cache does not know the bundle, which needs local files, code or a config; add --config LIST"
        )
    try:
        variant = Variant.from_given(fields).but(name=name, id=model_id)
        model_list.select(model_id, variant.recipe.name, variant.target.name, "")  # refuses what a list would
    except (KeyError, msgspec.ValidationError):
        raise InputError("the bundle was made by another version of hf2mlir; convert it again first") from None
    return variant


def variant_of_part(whole: Variant, module: str) -> Variant:
    with values.located("--module-path"):
        return whole.but(name=origins.name(f"{whole.name}--{values.text(module)}"))


def require_same_program(store: Store, origin: Origin, lowered: Outcome) -> None:
    if lowered.error:
        raise ConversionError(f"the bundle's model failed in {lowered.stage}: {lowered.error}")
    entry = store.find("lower", lowered.keys["lower"])
    if entry is None or not origin.program_hashes <= set(entry.sha256.values()):
        raise InputError(
            "the bundle's model now gives another program, since it, its data or hf2mlir has changed; "
            "convert it again, then extract from the new bundle"
        )
