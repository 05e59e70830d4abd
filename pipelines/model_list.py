"""A model list, read and checked as a whole before any work starts."""

import os
import unicodedata
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.spec import entries as entry_keys
from compiler.spec import values
from compiler.spec.variant import Variant
from pipelines.yaml_reader import read_yaml

DEFAULT_LIST = Path("configs/models.yaml")
PACKAGED_LIST = Path(__file__).with_name("default_models.yaml")
MAX_VARIANTS = 5000
_MAX_PROBLEMS_SHOWN = 20


@dataclass
class ModelList:
    variants: list[Variant] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, expansion: entry_keys.Expansion) -> None:
        self.variants += expansion.variants
        self.notes += [f"{expansion.variants[0].name}: {note}" for note in expansion.notes]


def load(config: str) -> ModelList:
    """The list in the file `config`; the default list when that is empty."""
    if not config and not DEFAULT_LIST.exists():
        packaged = load(str(PACKAGED_LIST))
        packaged.notes.insert(0, f"there is no {DEFAULT_LIST} here, so the packaged copy is used; see --config")
        return packaged
    file = Path(config or DEFAULT_LIST).expanduser()
    with values.located(str(file)):
        return _parse(read_yaml(file), Path(os.path.abspath(file)).parent)


def load_own(config: str) -> ModelList:
    """Like `load`, but refuses the list of examples that comes with the project, unless it is named."""
    if not config and (not DEFAULT_LIST.exists() or load("").variants == load(str(PACKAGED_LIST)).variants):
        raise InputError("give --config, with the model list whose stages are to be kept")
    return load(config)


def select(model: str, quantize: str, target: str, config: str) -> ModelList:
    """The variants that a command line spells out or, with `config`, picks from that list."""
    wanted = entry_keys.checked({"quantize": quantize or None, "targets": target or None}, Path.cwd())
    result = ModelList()
    if not config:
        result.add(entry_keys.expand(wanted | entry_keys.checked({"id": model}, Path.cwd())))
        return result
    variants = load(config).variants
    names = {variant.source.id: variant.name for variant in reversed(variants)}
    name = values.one_of(names.get(model, model), dict.fromkeys(variant.name for variant in variants), "entry")
    for variant in variants:
        choices = (("quantize", variant.recipe.name), ("targets", variant.target.name))
        if variant.name == name and all(wanted[key] is None or value in wanted[key] for key, value in choices):
            result.variants.append(variant)
    if not result.variants:
        raise InputError(f"{config} does not ask for that recipe and target of {name}; add them to its entry")
    return result


def matching(variants: list[Variant], pattern: str) -> list[Variant]:
    """The variants whose id, name, name/recipe or name/recipe/target fits a shell pattern, or else contains it."""

    def spellings(variant: Variant) -> list[str]:
        recipe = f"{variant.name}/{variant.recipe.name}"
        return [
            text.casefold()
            for text in (variant.source.id or "", variant.name, recipe, f"{recipe}/{variant.target.name}")
        ]

    wanted = pattern.casefold()
    found = [v for v in variants if any(text == wanted or fnmatchcase(text, wanted) for text in spellings(v))]
    found = found or [v for v in variants if wanted in spellings(v)[-1]]
    if not found:
        names = list(dict.fromkeys(variant.name for variant in variants))
        raise InputError(f"--only {pattern!r} matches nothing; the list has {', '.join(names[:_MAX_PROBLEMS_SHOWN])}")
    return found


def _parse(document: Any, base: Path) -> ModelList:
    if not isinstance(document, dict):
        raise InputError("expected `models:` followed by one `- ID` line for each model")
    sections = values.keyed(document, ("defaults", "models"))
    with values.located("defaults"):
        defaults = entry_keys.checked(sections.get("defaults") or {}, base)
    entries = sections.get("models")
    if not isinstance(entries, list) or not any(entries):
        raise InputError("`models:` must be followed by one `- ID` line for each model")

    result = ModelList()
    places: dict[str, str] = {}
    problems = []
    for number, entry in enumerate(entries, 1):
        if entry is None:
            continue
        place = _describe(number, entry)
        try:
            keys = entry_keys.checked({"id": entry} if isinstance(entry, str) else entry, base)
            expansion = entry_keys.expand(keys, defaults)
            name = expansion.variants[0].name
            # Some file systems tell neither letter cases nor Unicode forms apart.
            first = places.setdefault(unicodedata.normalize("NFC", name).casefold(), place)
            if first != place:
                raise InputError(f"duplicate name {name!r}, which {first} has too; give one of them another `name`")
            result.add(expansion)
        except InputError as error:
            problems.append(f"{place}: {error}")
        if len(result.variants) > MAX_VARIANTS:
            raise InputError(f"the list is over the limit of {MAX_VARIANTS} variants in one run; split it")
        if len(problems) == _MAX_PROBLEMS_SHOWN:
            break
    if problems:
        raise InputError(problems[0] if len(problems) == 1 else "\n  ".join(["several entries are wrong", *problems]))
    return result


def _describe(number: int, entry: Any) -> str:
    details = []
    if isinstance(entry, str):
        details.append(values.shown(entry))
    elif isinstance(entry, dict):
        labels = [entry[key] for key in ("name", "id", "factory") if isinstance(entry.get(key), str)]
        details += [*map(values.shown, labels[:1]), f"line {getattr(entry, 'line', 0)}"]
    return f"entry {number}" + (f" ({', '.join(details)})" if details else "")
