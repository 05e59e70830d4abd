"""The JSON Schemas in this folder, as the types give them. `make schemas` writes the files."""

import json
from typing import Annotated, Any

import msgspec

from compiler.spec.entries import SECTIONS, SHORTHANDS
from compiler.spec.keys import several
from compiler.spec.manifest import Manifest
from compiler.spec.variant import KEYS
from pipelines.results.index import Index


def _keys(title: str, prefix: str = "", **sections: Any) -> Any:
    forms = {
        written.removeprefix(prefix): Annotated[key.form, msgspec.Meta(description=key.about)]
        for written, (_, key) in KEYS.items()
        if written.startswith(prefix) and "." not in written.removeprefix(prefix)
    }
    fields = [(name, form, msgspec.UNSET) for name, form in (forms | sections).items()]
    return msgspec.defstruct(title, fields, forbid_unknown_fields=True)


def _model_list() -> Any:
    sections = {name: _keys(name.title(), f"{name}.") for name in SECTIONS}
    sections |= {name: sections[name] | KEYS[f"{name}.{inner}"][1].form for name, inner in SHORTHANDS.items()}
    entry = _keys("Entry", **sections)
    fields: list[Any] = [("models", several(str | entry)), ("defaults", entry, msgspec.UNSET)]
    about = {"__doc__": "The usual spelling of a list. hf2mlir also takes other letter cases and numbers in quotes."}
    return msgspec.defstruct("ModelList", fields, namespace=about, forbid_unknown_fields=True)


def _spread(value: Any, levels: int, margin: str = "\n") -> str:
    """JSON with a line for each property, which keeps the files short and their diffs readable."""
    if not levels or not isinstance(value, dict) or not value:
        return json.dumps(value)
    lines = (f"{margin} {json.dumps(key)}: {_spread(item, levels - 1, margin + ' ')}" for key, item in value.items())
    return "{" + ",".join(lines) + margin + "}"


def texts() -> dict[str, str]:
    """Each file's content, by its name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    types = {"model-list": _model_list(), "manifest": Manifest, "index": Index}
    return {
        f"{name}.schema.json": _spread(dialect | msgspec.json.schema(kind), 4) + "\n" for name, kind in types.items()
    }
