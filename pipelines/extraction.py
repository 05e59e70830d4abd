"""From a bundle back to the options that made it, for Extract."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.errors import ConversionError, InputError
from compiler.spec import origins, values
from compiler.spec.variant import Variant
from pipelines import files, model_list
from pipelines.cache.store import Store
from pipelines.execution.run import Outcome
from pipelines.results.publishing import MANIFEST

_NEEDS_THE_LIST = ("calibration", "evaluation", "trust_remote_code", "config")


@dataclass
class Origin:
    variant: Variant
    program_hashes: set[str]


def origin_of(store: Store, bundle: str, config: str) -> Origin:
    file = Path(os.path.expanduser(bundle)) / MANIFEST
    manifest = files.read_object(file)
    try:
        source = manifest["source"] or {}
        names = [program["file"] for program in manifest["programs"]]
        names += [program["weights"]["file"] for program in manifest["programs"] if program.get("weights")]
        hashes = {manifest["files"][name] for name in names}
        identity = (manifest["name"], manifest["quantize"], manifest["target"])
    except (KeyError, TypeError):
        raise InputError(f"{bundle} is not a bundle; give a folder such as artifacts/NAME/RECIPE/TARGET") from None
    if "options" not in source:
        raise InputError(f"{bundle} was made by compiler.convert; convert the sub-module itself in the same way")
    if source.get("module"):
        raise InputError(f"{bundle} is itself an extract; give the whole model's bundle")

    if config:
        variant = model_list.select(*identity, config).variants[0]
    else:
        variant = _from_receipt(store, files.sha256(file)) or _from_manifest(manifest["name"], source)
    return Origin(variant.but(revision=source.get("commit") or variant.source.revision), hashes)


def _from_receipt(store: Store, manifest_sha256: str) -> Variant | None:
    for key, _ in store.held("receipts"):
        receipt = store.recall("receipts", key)
        if receipt and receipt["sha256"].get(MANIFEST) == manifest_sha256:
            return Variant.from_given(receipt["options"])
    return None


def _from_manifest(name: str, source: dict[str, Any]) -> Variant:
    """A manifest may come from anyone, so it can name a model on the Hub, but no local file and no code to run."""
    fields = source["options"]
    is_on_hub = isinstance(source.get("commit"), str) and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", str(source.get("id")))
    if not is_on_hub or any(key in fields for key in (*_NEEDS_THE_LIST, "id", "factory", "name")):
        raise InputError(
            "this cache does not know the bundle, which needs local files, code or a config; add --config LIST"
        )
    try:
        variant = Variant.from_given(fields).but(name=name, id=source["id"])
        model_list.select(source["id"], variant.recipe.name, variant.target.name, "")  # refuses what a list would
    except (KeyError, TypeError):
        raise InputError("the bundle was made by another version of hf2mlir; convert it again first") from None
    return variant


def options_of_part(whole: Variant, module: str) -> Variant:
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
