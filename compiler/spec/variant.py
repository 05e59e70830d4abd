"""A variant is one model, in one recipe, for one target. Each of its fields declares a key of a model entry.

What the user left out is None, or off. Fields also have flat names, which manifests store: their own, or
`quantize` and `target` for the names of the recipe and the target.
"""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from compiler.spec import origins, readers, values
from compiler.spec.deployments import DEPLOYMENTS
from compiler.spec.devices import NPUS
from compiler.spec.keys import Key, count, key, mapping, one_of, one_or_more, several
from compiler.spec.manifest import Json
from compiler.spec.readers import Sizes
from compiler.spec.recipes import NONE, RECIPES
from compiler.spec.targets import TARGETS, TOSA_EXTENSIONS

DEFAULT_SEQUENCE_LENGTH = 128
DEFAULT_AUDIO_SECONDS = 5.0
_MAX_SRAM_KIB = 2**21

checkpoint_key = partial(key, needs_checkpoint=True)


def _sizes_key(about: str, limit: int) -> Any:
    return key(about, partial(readers.sizes, limit=limit), one_or_more(count(limit)) | Literal["dynamic"])


def _word_key(about: str, valid: Collection[str], **traits: Any) -> Any:
    return key(about, partial(values.one_of, valid=valid, kind="value"), one_of(valid), **traits)


def _choices_key(about: str, valid: Any, kind: str, default: str, written: str) -> Any:
    read = partial(readers.choices, valid=valid, kind=kind)
    return key(about, read, one_or_more(one_of(valid)), default, written=written)


@dataclass(frozen=True)
class ModelSource:
    id: str | None = checkpoint_key(
        "A Hub id or address, a local folder, or a .pt2 file", origins.model_id, is_path=True
    )
    factory: str | None = checkpoint_key("file.py:function or package.module:function", origins.factory, is_path=True)
    revision: str | None = checkpoint_key("A branch, tag or commit", values.text)
    base: str | None = checkpoint_key("The checkpoint that an adapter applies to", origins.base, is_path=True)
    task: str | None = checkpoint_key("A transformers task name", readers.task)
    config: Mapping[str, Any] | None = checkpoint_key("Overrides of the model's config", readers.config, dict)
    allow_missing_weights: bool = checkpoint_key("Seed the weights that the checkpoint lacks", values.flag, bool, False)
    trust_remote_code: bool = checkpoint_key("Run the checkpoint's own code", values.flag, bool, False)

    @property
    def is_on_hub(self) -> bool:
        return self.id is not None and not Path(self.id).is_absolute()

    @property
    def is_checkpoint(self) -> bool:
        """Whether the model is a checkpoint, and not a factory or a saved program."""
        return self.id is not None and not self.id.lower().endswith(".pt2")


@dataclass(frozen=True)
class Shapes:
    batch_size: Sizes | None = _sizes_key("One program for each size", readers.MAX_BATCH_SIZE)
    sequence_length: Sizes | None = _sizes_key("One program for each length", readers.MAX_SEQUENCE_LENGTH)
    image_size: tuple[int, int] | None = checkpoint_key(
        "A side, or [height, width]", readers.image_size, one_or_more(count(readers.MAX_IMAGE_SIZE))
    )
    audio_seconds: float | None = checkpoint_key(
        "A clip's length", readers.audio_seconds, Annotated[float, msgspec.Meta(gt=0, le=readers.MAX_AUDIO_SECONDS)]
    )
    kv_cache: int | None = checkpoint_key(
        "In tokens", readers.kv_cache, count(readers.MAX_SEQUENCE_LENGTH), written="kv_cache.length", is_shorthand=True
    )
    cache_dtype: str | None = _word_key("The cache's type", readers.CACHE_DTYPES, written="kv_cache.dtype")
    cache_logits: str | None = _word_key("Which positions get logits", ("all", "last"), written="kv_cache.logits")
    image_tokens: int | None = checkpoint_key(
        "The most tokens of one picture",
        partial(values.count, limit=readers.MAX_SEQUENCE_LENGTH),
        count(readers.MAX_SEQUENCE_LENGTH),
    )
    picture_sizes: tuple[tuple[int, int], ...] | None = checkpoint_key(
        "Each [height, width] of a picture, for a model whose image encoder needs to know them",
        readers.picture_sizes,
        count(readers.MAX_IMAGE_SIZE) | several(one_or_more(count(readers.MAX_IMAGE_SIZE))),
    )
    components: tuple[str, ...] | None = checkpoint_key(
        "One program for each tower", readers.components, one_or_more(one_of(readers.COMPONENTS))
    )
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = key(
        "{input: {axis: symbol}}", readers.dynamic_axes, mapping(str, mapping(int, str))
    )
    size_bound: int | None = key(
        "The largest value of a size that depends on the data",
        partial(values.count, limit=readers.MAX_SIZE_BOUND),
        count(readers.MAX_SIZE_BOUND),
    )
    outputs: tuple[str, ...] | None = key("Which to keep", partial(values.several, read=values.text), one_or_more(str))

    @property
    def is_symbolic(self) -> bool:
        return "dynamic" in (self.batch_size, self.sequence_length) or bool(self.dynamic_axes)

    @property
    def batches(self) -> Sizes:
        """The batch sizes for a checkpoint, which has no example to take its sizes from."""
        return self.batch_size or (1,)

    @property
    def lengths(self) -> Sizes:
        return self.sequence_length or (DEFAULT_SEQUENCE_LENGTH,)


@dataclass(frozen=True)
class DataFiles:
    calibration: Path | None = key("Text, a table, a folder of media, or an .npz", values.path, is_path=True)
    evaluation: Path | None = key("Like `calibration`, with labels if there are any", values.path, is_path=True)
    columns: Mapping[str, str] | None = checkpoint_key(
        "Which of a table's columns to read", readers.columns, mapping(one_of(readers.COLUMNS), str)
    )
    encoding: str | None = checkpoint_key("The code page of those files", readers.encoding)


@dataclass(frozen=True)
class RecipeChoice:
    name: str = _choices_key("One bundle for each recipe", RECIPES, "recipe", NONE.name, "quantize")
    # Here None turns off the budget and the search. An entry without the key gets its recipe's budget.
    max_loss: float | None = key("The share of quality that may be lost", readers.max_loss, float | str | None)
    keep_float: tuple[str, ...] = key(
        "Modules to leave in float", partial(values.several, read=values.text, allow_empty=True), str | list[str], ()
    )
    rotate: bool = key("Let a recipe rotate weights and activations", values.flag, bool, True)
    npu: str | None = _word_key("The Ethos-U to compile for", NPUS, written="npu.device", is_shorthand=True)


@dataclass(frozen=True)
class TargetChoice:
    name: str = _choices_key("One bundle for each target", TARGETS, "target", "stablehlo", "targets")
    weights: str | None = _word_key("Where the weights go; by default their size decides", ("embedded", "external"))
    verify: bool = key("Run the programs and compare with PyTorch", values.flag, bool, True)
    deploy: tuple[str, ...] = key(
        "The files to write for devices",
        partial(readers.choices, valid=DEPLOYMENTS, kind="device"),
        one_or_more(one_of(DEPLOYMENTS)),
        (),
    )
    stablehlo_version: str | None = key("The oldest that must read it", readers.version, written="stablehlo.version")
    quantized_types: bool = key("Use !quant.uniform", values.flag, bool, False, written="stablehlo.quantized_types")
    composites: bool = key(
        "Keep attention, norms and activations", values.flag, bool, False, written="stablehlo.composites"
    )
    sram_kib: int | None = key(
        "The SRAM that a program may use",
        partial(values.count, limit=_MAX_SRAM_KIB),
        count(_MAX_SRAM_KIB),
        written="npu.sram_kib",
    )
    tosa_extensions: tuple[str, ...] | None = key(
        "Those of the device", readers.tosa_extensions, several(one_of(TOSA_EXTENSIONS)), written="tosa.extensions"
    )


@dataclass(frozen=True)
class Variant:
    name: str = key("The folder under the artifacts directory", origins.name, default="model")
    source: ModelSource = ModelSource()
    shapes: Shapes = Shapes()
    data: DataFiles = DataFiles()
    recipe: RecipeChoice = RecipeChoice()
    target: TargetChoice = TargetChoice()

    @classmethod
    def of(cls, **flat: Any) -> Self:
        return cls().but(**flat)

    def but(self, **flat: Any) -> Self:
        """A copy with other values, given by their flat names."""
        variant = self
        for name, value in flat.items():
            section, field = FIELDS[name]
            changed = {field.name: value}
            variant = replace(
                variant, **{section: replace(getattr(variant, section), **changed)} if section else changed
            )
        return variant

    def given(self) -> Json:
        """The fields that were not left out, as JSON values."""
        flat = {name: getattr(getattr(self, section, self), field.name) for name, (section, field) in FIELDS.items()}
        changed = {name: value for name, value in flat.items() if value != FIELDS[name][1].default}
        return msgspec.json.decode(msgspec.json.encode(changed, enc_hook=str))

    @classmethod
    def from_given(cls, given: Mapping[str, Any]) -> Self:
        """Raises KeyError or ValueError for what this release does not have."""
        read = partial(msgspec.convert, str_keys=True, dec_hook=lambda kind, value: kind(value))
        return cls.of(**{name: read(value, FIELDS[name][1].type) for name, value in given.items()})

    @property
    def label(self) -> str:
        """The bundle's path in the artifacts directory."""
        return f"{self.name}/{self.recipe.name}/{self.target.name}"

    def without_target(self) -> Self:
        """What all targets of a recipe share. The integer recipe plans for the device's extensions."""
        extensions = self.target.tosa_extensions if RECIPES[self.recipe.name].integer_only else None
        deploy = self.target.deploy if self.quantizes_outputs else ()
        planned_for = tuple(name for name in deploy if DEPLOYMENTS[name].quantizes_outputs)
        return replace(self, target=TargetChoice(tosa_extensions=extensions, deploy=planned_for))

    @property
    def quantizes_outputs(self) -> bool:
        """Whether a static recipe must quantize its layers' outputs too, for the kernels of a device."""
        asked = any(DEPLOYMENTS[name].quantizes_outputs for name in self.target.deploy)
        return asked and RECIPES[self.recipe.name].needs_calibration

    def without_recipe(self) -> Self:
        return replace(self, recipe=RecipeChoice(), target=TargetChoice())

    def effective(self) -> Self:
        """This variant without the keys that only the entry's other recipes use, so editing them reruns nothing."""
        return self.but(calibration=None, keep_float=()) if self.recipe.name == NONE.name else self


_FLAT_NAMES = {("recipe", "name"): "quantize", ("target", "name"): "target"}
# Each field that is a key, by its flat name, with the name of its section.
FIELDS: dict[str, tuple[str, Field[Any]]] = {
    _FLAT_NAMES.get((top.name, leaf.name), leaf.name): ("" if leaf is top else top.name, leaf)
    for top in fields(Variant)
    for leaf in ([top] if top.metadata else fields(top.default))  # type: ignore[arg-type]
}
# By the name that users write, with its field's flat name.
KEYS: dict[str, tuple[str, Key]] = {
    field.metadata[Key].written or name: (name, field.metadata[Key]) for name, (_, field) in FIELDS.items()
}
