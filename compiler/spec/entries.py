"""From a model entry's keys to its variants, one for each recipe and target."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from compiler.errors import InputError
from compiler.spec import origins, values
from compiler.spec.deployments import DEPLOYMENTS
from compiler.spec.generation import CACHE_MAX_LOSS
from compiler.spec.recipes import INTEGER, NONE, RECIPES
from compiler.spec.targets import DEFAULT_TARGETS, TARGETS
from compiler.spec.variant import KEYS, Shapes, Variant

MAX_TOKENS = 1 << 21
MAX_SHAPES = 64

TOP_KEYS = tuple(dict.fromkeys(written.partition(".")[0] for written in KEYS))
# The keys that hold keys of their own.
SECTIONS = {
    top: [key.partition(".")[2] for key in KEYS if key.startswith(f"{top}.")] for top in TOP_KEYS if top not in KEYS
}
SHORTHANDS = dict(written.split(".") for written, (_, key) in KEYS.items() if key.is_shorthand)

# Values as their keys' readers give them. None stands for the built-in default.
Entry = dict[str, Any]


class Expansion(NamedTuple):
    variants: list[Variant]
    notes: list[str]  # one for each combination that was skipped


def checked(keys: Any, base: Path) -> Entry:
    """Each key's value in its one form, with paths taken from `base`."""

    def read(written: str, value: Any) -> Any:
        if value is None:
            return None
        if written in SECTIONS:
            if written in SHORTHANDS and not isinstance(value, Mapping):
                value = {SHORTHANDS[written]: value}
            inner = values.keyed(value, SECTIONS[written])
            return {KEYS[f"{written}.{name}"][0]: read(f"{written}.{name}", item) for name, item in inner.items()}
        key = KEYS[written][1]
        return key.read(value, base) if key.is_path else key.read(value)

    result = {}
    for written, value in values.keyed(keys, TOP_KEYS).items():
        with values.located(f"key {written!r}"):
            result[written] = read(written, value)
    return result


def expand(entry: Entry, defaults: Entry | None = None) -> Expansion:
    """The variants of a model entry. Both arguments come from `checked`."""
    defaults = dict(defaults or {})
    if entry.get("id") or entry.get("factory"):
        defaults.pop("id", None)
        defaults.pop("factory", None)
    keys = {**defaults, **entry}
    for section in ("config", "columns", *SECTIONS):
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
    return _combinations(keys, entry)


def variant_for_call(target: str, quantize: str, entry_keys: Mapping[str, Any]) -> Variant:
    """The variant of `compiler.convert`, whose model is already in memory."""
    given = values.keyed(entry_keys, TOP_KEYS)
    for key in given:
        if any(each.needs_checkpoint for written, (_, each) in KEYS.items() if written.partition(".")[0] == key):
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
    keys["targets"] = (values.one_of(target, TARGETS, "target"),)
    keys["quantize"] = (values.one_of(quantize, RECIPES, "recipe"),)
    return _combinations(keys, keys).variants[0]


def _combinations(keys: Entry, own_keys: Entry) -> Expansion:
    """The variants for each of an entry's recipes and targets.

    `own_keys` are those that do not come from `defaults`, which reach entries of every kind.
    """
    # An empty `dynamic_axes` says something: that no size is symbolic.
    flat = {key: value for key, value in keys.items() if value is not None and (value != {} or key == "dynamic_axes")}
    targets, recipes = flat.pop("targets", DEFAULT_TARGETS), flat.pop("quantize", (NONE.name,))
    sections = {name: flat.pop(name, {}) for name in SECTIONS}
    if sections["kv_cache"] and "kv_cache" not in sections["kv_cache"]:
        raise InputError("key 'kv_cache': add the cache's `length` in tokens, such as 256")
    # A target's own settings reach only its variants, so that changing them reruns nothing else.
    own = {name: {k: v for k, v in section.items() if v is not None} for name, section in sections.items()}
    if own["npu"] and "npu" not in own["npu"]:
        raise InputError("key 'npu': add the `device`, such as ethos-u55-128")
    common = Variant.of(**flat, **own["kv_cache"] if "kv_cache" in own["kv_cache"] else {})
    _check_shapes(common.shapes)
    if common.target.deploy and common.shapes.is_symbolic:
        raise InputError("key 'deploy': a device's file has fixed sizes; give a list of sizes to get one for each")
    if own_keys.get("npu") and not any(RECIPES[recipe].integer_only for recipe in recipes):
        raise InputError(f"key 'npu': an NPU runs only integers, so set `quantize` to {INTEGER.name}")

    expansion = Expansion([], [])
    for recipe in recipes:
        max_loss = keys.get("max_loss", RECIPES[recipe].max_loss) if RECIPES[recipe].quantizes else None
        if not RECIPES[recipe].quantizes and common.shapes.cache_dtype not in (None, "float32"):
            max_loss = keys.get("max_loss", CACHE_MAX_LOSS)
        npu = own["npu"] if RECIPES[recipe].integer_only else {}
        for target in targets:
            variant = common.but(quantize=recipe, target=target, max_loss=max_loss, **npu, **own.get(target, {}))
            variant = variant.but(deploy=tuple(n for n in common.target.deploy if target in DEPLOYMENTS[n].targets))
            if reason := _why_impossible(variant):
                expansion.notes.append(f"{recipe} on {target} is skipped: {reason}")
            else:
                expansion.variants.append(variant)
    if not expansion.variants:
        raise InputError(f"nothing is left to convert: {'; '.join(expansion.notes)}")
    for name in own_keys.get("deploy") or ():
        if not any(name in variant.target.deploy for variant in expansion.variants):
            reads = " or ".join(DEPLOYMENTS[name].targets)
            raise InputError(f"key 'deploy': {name} is made from {reads}, and this entry gives no such bundle; add one")
    return expansion


def _check_shapes(shapes: Shapes) -> None:
    batches = (1,) if shapes.batches == "dynamic" else shapes.batches
    lengths = (1,) if shapes.lengths == "dynamic" else shapes.lengths
    if len(batches) * len(lengths) > MAX_SHAPES:
        raise InputError(f"'batch_size' and 'sequence_length' give more shapes than the limit of {MAX_SHAPES}")
    if max(batches) * max(lengths) > MAX_TOKENS:
        raise InputError(f"'batch_size' times 'sequence_length' is over the limit of {MAX_TOKENS}")


def _why_impossible(variant: Variant) -> str | None:
    target = TARGETS[variant.target.name]
    if RECIPES[variant.recipe.name].integer_only and not target.integer_only:
        return "integer-only programs exist for TOSA alone; use int8-static there"
    if variant.recipe.npu and variant.target.weights == "external":
        return "Vela compiles the weights into the program; remove `weights: external`"
    if variant.shapes.is_symbolic and not target.symbolic_sizes:
        return "only StableHLO has dynamic sizes; give a list of sizes to get buckets, one program for each"
    return None
