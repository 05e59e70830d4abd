"""From an entry's keys to its variants: one `Options` for each recipe and target."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import InputError
from compiler.spec import origins, values
from compiler.spec.variant import RECIPES, TARGETS, Options, Sizes

# Keys, recipes and targets that are refused because they are not built yet, each with what to use instead.
NOT_BUILT: dict[str, str] = {}

DEFAULT_TARGETS = ("tosa", "stablehlo")
COLUMNS = ("text", "text_pair", "label")
TOSA_EXTENSIONS = (
    "int16", "int4", "bf16", "fp8e4m3", "fp8e5m2", "fft", "variable", "controlflow", "doubleround", "inexactround",
    "dynamic",
)  # fmt: skip

MAX_BATCH_SIZE = 4096
MAX_SEQUENCE_LENGTH = 131_072
MAX_TOKENS = 1 << 21
MAX_IMAGE_SIZE = 8192
MAX_AUDIO_SECONDS = 3600
MAX_SHAPES = 64


def _refuse_unbuilt(word: str) -> str:
    if word in NOT_BUILT:
        raise InputError(f"{word!r} is not built yet; {NOT_BUILT[word]}")
    return word


def _choices(value: Any, valid: Any, kind: str) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    return values.several(items, lambda item: _refuse_unbuilt(values.one_of(item, valid, kind)))


def _task(value: Any) -> str:
    from compiler.spec.tasks import ALIASES, TASKS

    task = values.one_of(value, [*TASKS, *ALIASES], "task")
    return ALIASES.get(task, task)


def _config(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"expected settings such as {{num_hidden_layers: 2}}, but got {values.shown(value)}")
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"only what a config.json can hold is allowed ({error})") from None
    return dict(value)


def _sizes(value: Any, limit: int) -> Sizes:
    if isinstance(value, str) and value.strip().isalpha():
        _refuse_unbuilt(values.one_of(value, ["dynamic"], "size"))
        return "dynamic"
    return tuple(sorted(values.several(value, lambda item: values.count(item, limit))))


def _image_size(value: Any) -> tuple[int, int]:
    if isinstance(value, Mapping):
        named = values.keyed(value, ("height", "width"))
        value = [named.get("height"), named.get("width")]
    sides = value if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2:
        raise InputError(f"expected one number or [height, width], but got {values.shown(value)}")
    return values.count(sides[0], MAX_IMAGE_SIZE), values.count(sides[1], MAX_IMAGE_SIZE)


def _audio_seconds(value: Any) -> float:
    seconds = values.number(value)
    if not 0 < seconds <= MAX_AUDIO_SECONDS:
        raise InputError(f"expected more than 0 and at most the limit of {MAX_AUDIO_SECONDS}, but got {seconds:g}")
    return seconds


def _max_loss(value: Any) -> float | None:
    if value is None:
        return None
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    loss = values.number(value.strip()[:-1]) / 100 if is_percent else values.number(value)
    if loss < 0:
        raise InputError(f"expected a fraction of 0 or more, such as 0.02, or null, but got {loss:g}")
    return loss


def _kv_cache(value: Any) -> int | None:
    if str(value).strip().lower() in ("false", "off", "no"):
        return None
    if str(value).strip().lower() in ("true", "on", "yes"):
        raise InputError("give the cache's length in tokens, such as 256")
    return values.count(value, MAX_SEQUENCE_LENGTH)


def _columns(value: Any) -> dict[str, str]:
    return {role: values.text(column) for role, column in values.keyed(value, COLUMNS).items()}


def _stablehlo(value: Any) -> dict[str, Any]:
    given = values.keyed(value, ("version", "quantized_types"))
    fields: dict[str, Any] = {}
    if given.get("version") is not None:
        version = re.fullmatch(r"v?(\d{1,3}\.\d{1,3})(\.\d{1,3})?", values.text(given["version"]), re.ASCII)
        if not version:
            raise InputError(f"expected a version such as 1.9.0, but got {values.shown(given['version'])}")
        fields["stablehlo_version"] = version[1] + (version[2] or ".0")
    if given.get("quantized_types") is not None and values.flag(given["quantized_types"]):
        _refuse_unbuilt("quantized_types")
        fields["quantized_types"] = True
    return fields


def _tosa(value: Any) -> tuple[str, ...] | None:
    def extension(item: Any) -> str:
        return values.one_of(re.sub(r"(?i)^ext[-_]", "", values.text(item)), TOSA_EXTENSIONS, "extension")

    listed = values.keyed(value, ("extensions",)).get("extensions")
    return None if listed is None else tuple(sorted(values.several(listed, extension, allow_empty=True)))


_READERS: dict[str, Callable[[Any], Any]] = {
    "name": origins.name,
    "revision": values.text,
    "task": _task,
    "config": _config,
    "targets": lambda value: _choices(value, TARGETS, "target"),
    "quantize": lambda value: _choices(value, RECIPES, "recipe"),
    "batch_size": lambda value: _sizes(value, MAX_BATCH_SIZE),
    "sequence_length": lambda value: _sizes(value, MAX_SEQUENCE_LENGTH),
    "image_size": _image_size,
    "audio_seconds": _audio_seconds,
    "outputs": lambda value: values.several(value, values.text),
    "columns": _columns,
    "max_loss": _max_loss,
    "keep_float": lambda value: values.several(value, values.text, allow_empty=True),
    "weights": lambda value: _refuse_unbuilt(values.one_of(value, ("embedded", "external"), "value")),
    "kv_cache": _kv_cache,
    "stablehlo": _stablehlo,
    "tosa": _tosa,
    "allow_missing_weights": values.flag,
    "trust_remote_code": values.flag,
}
_PATH_READERS: dict[str, Callable[[Any, Path], Any]] = {
    "id": origins.model_id,
    "factory": origins.factory,
    "calibration": values.path,
    "evaluation": values.path,
}
KEYS = (*_PATH_READERS, *_READERS)

# These say how to load or feed a checkpoint, which the caller of `compiler.convert` has done already.
_CHECKPOINT_KEYS = (
    "id", "factory", "revision", "task", "config", "image_size", "audio_seconds", "kv_cache", "columns",
    "allow_missing_weights", "trust_remote_code",
)  # fmt: skip


class Expansion(NamedTuple):
    variants: list[Options]
    notes: list[str]  # one for each combination that was skipped


def checked(keys: Any, base: Path) -> dict[str, Any]:
    """Each key's value in its one form, with paths taken from `base`. None stands for the built-in default."""
    result: dict[str, Any] = {}
    for key, value in values.keyed(keys, KEYS).items():
        with values.located(f"key {key!r}"):
            if value is None:
                result[key] = None
            elif _refuse_unbuilt(key) in _PATH_READERS:
                result[key] = _PATH_READERS[key](value, base)
            else:
                result[key] = _READERS[key](value)
    return result


def expand(entry: dict[str, Any], defaults: dict[str, Any] | None = None) -> Expansion:
    """The variants of a model entry. Both arguments come from `checked`."""
    defaults = dict(defaults or {})
    if entry.get("id") or entry.get("factory"):
        defaults.pop("id", None)
        defaults.pop("factory", None)
    keys = {**defaults, **entry}
    for section in ("config", "stablehlo", "columns"):
        if entry.get(section) and defaults.get(section):
            keys[section] = {**defaults[section], **entry[section]}

    if bool(keys.get("id")) == bool(keys.get("factory")):
        raise InputError("give exactly one of the keys 'id' and 'factory'")
    kind = "id" if keys.get("id") else "factory"
    origin: origins.Origin = keys[kind]
    keys[kind] = origin.location
    if origin.revision and origin.revision != "main":
        if entry.get("revision") not in (None, origin.revision):
            raise InputError(f"the address names revision {origin.revision!r}, but 'revision' another; keep one")
        keys["revision"] = origin.revision
    if kind == "factory" or Path(origin.location).is_absolute():
        if entry.get("revision") not in (None, "main"):
            raise InputError("key 'revision': only a model on the Hub has revisions; remove the key")
        keys.pop("revision", None)
    if not keys.get("name"):
        with values.located("the default name does not do, so add the key 'name'"):
            keys["name"] = origins.name(origin.default_name)
    return _combinations(keys)


def options_for_call(target: str, quantize: str, entry_keys: dict[str, Any]) -> Options:
    """The options of `compiler.convert`, whose model is already in memory."""
    given = values.keyed(entry_keys, KEYS)
    for key in given:
        if key in _CHECKPOINT_KEYS:
            raise InputError(f"{key!r} applies to an entry of a model list, not to a model in memory; remove it")
        if key in ("targets", "quantize"):
            raise InputError(f"{key!r} is a key of a model list; one call takes one `target` and one `quantize`")
    keys = checked(given, Path.cwd())
    for key in ("batch_size", "sequence_length"):
        if keys.get(key) not in (None, "dynamic"):
            raise InputError(f"the example arguments set the shapes, so {key!r} can only be 'dynamic' here")
    for key in ("calibration", "evaluation"):
        if keys.get(key) and keys[key].suffix.lower() != ".npz":
            raise InputError(f"a model in memory has no preprocessing, so {key!r} must be an .npz file")
    keys["targets"] = (_refuse_unbuilt(values.one_of(target, TARGETS, "target")),)
    keys["quantize"] = (_refuse_unbuilt(values.one_of(quantize, RECIPES, "recipe")),)
    return _combinations(keys).variants[0]


def _combinations(keys: dict[str, Any]) -> Expansion:
    fields = {key: value for key, value in keys.items() if value is not None}
    targets, recipes = fields.pop("targets", DEFAULT_TARGETS), fields.pop("quantize", ("none",))
    # A target's own settings reach only its variants, so that changing them reruns nothing else.
    own_fields = {"stablehlo": fields.pop("stablehlo", {}), "tosa": {"tosa_extensions": fields.pop("tosa", None)}}
    common = Options(**fields)
    _check_shapes(common)

    expansion = Expansion([], [])
    for recipe in recipes:
        max_loss = None if recipe == "none" else keys.get("max_loss", RECIPES[recipe])
        for target in targets:
            variant = replace(common, quantize=recipe, target=target, max_loss=max_loss, **own_fields.get(target, {}))
            if reason := _why_impossible(variant):
                expansion.notes.append(f"{recipe} on {target} is skipped: {reason}")
            else:
                expansion.variants.append(variant)
    if not expansion.variants:
        raise InputError(f"nothing is left to convert: {'; '.join(expansion.notes)}")
    return expansion


def _check_shapes(options: Options) -> None:
    batches = (1,) if options.batch_size == "dynamic" else options.batch_size
    lengths = (1,) if options.sequence_length == "dynamic" else options.sequence_length
    if len(batches) * len(lengths) > MAX_SHAPES:
        raise InputError(f"'batch_size' and 'sequence_length' give more shapes than the limit of {MAX_SHAPES}")
    if max(batches) * max(lengths) > MAX_TOKENS:
        raise InputError(f"'batch_size' times 'sequence_length' is over the limit of {MAX_TOKENS}")


def _why_impossible(variant: Options) -> str | None:
    if variant.quantize == "int8-integer" and variant.target != "tosa":
        return "integer-only programs exist for TOSA alone; use int8-static there"
    if "dynamic" in (variant.batch_size, variant.sequence_length) and variant.target != "stablehlo":
        return "only StableHLO has dynamic sizes; give a list of sizes to get buckets, one program for each"
    return None
