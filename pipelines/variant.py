"""Views of a variant's options: what each stage may see of them, and their form as a task parameter."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from compiler.spec.variant import Options

_DEFAULTS = Options()
_TARGET_FIELDS = ("target", "weights", "stablehlo_version", "quantized_types", "tosa_extensions")
_RECIPE_FIELDS = ("quantize", "max_loss", "keep_float")


def _reset(options: Options, fields: tuple[str, ...]) -> Options:
    return replace(options, **{name: getattr(_DEFAULTS, name) for name in fields})


def without_target(options: Options) -> Options:
    """What all targets of a recipe share. The integer recipe plans for the device's extensions."""
    extensions = options.tosa_extensions if options.quantize == "int8-integer" else None
    return replace(_reset(options, _TARGET_FIELDS), tosa_extensions=extensions)


def without_recipe(options: Options) -> Options:
    return _reset(options, _TARGET_FIELDS + _RECIPE_FIELDS)


def effective(options: Options) -> Options:
    """Without the keys that an entry has for the sake of its other recipes, so that editing them reruns nothing."""
    return _reset(options, ("calibration", "keep_float")) if options.quantize == "none" else options


def label(options: Options) -> str:
    """The bundle's path in the artifacts directory."""
    return f"{options.name}/{options.quantize}/{options.target}"


def is_on_hub(options: Options) -> bool:
    return options.id is not None and not Path(options.id).is_absolute()


def is_checkpoint(options: Options) -> bool:
    """As opposed to a factory or a saved program."""
    return options.id is not None and not options.id.lower().endswith(".pt2")


def changed_fields(options: Options) -> dict[str, Any]:
    """The fields that differ from their defaults, as JSON values."""
    fields = {name: value for name, value in asdict(options).items() if value != getattr(_DEFAULTS, name)}
    return json.loads(json.dumps(fields, default=str))


def from_fields(fields: dict[str, Any]) -> Options:
    restored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    restored.update({name: Path(fields[name]) for name in ("calibration", "evaluation") if fields.get(name)})
    return Options(**restored)
