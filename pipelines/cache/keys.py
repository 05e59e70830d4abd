"""A stage's key: a digest of all that determines its output."""

import os
from pathlib import Path

import msgspec

from compiler.errors import InputError
from compiler.spec.deployments import DEPLOYMENTS
from compiler.spec.devices import npu_named
from compiler.spec.manifest import Json
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from pipelines.cache import software, sources
from pipelines.cache.checkpoint import Checkpoint, source
from pipelines.cache.store import Store
from pipelines.records import digest

# The digests of what a variant reads from outside, by what they are.
Inputs = dict[str, str]
# The labels there of the two parts of a factory's fingerprint.
RETURNED = ("factory", "factory example")

# How a change of each part of `fingerprint` is told to the user.
_CAUSES = {
    "commit": "new commit",
    "checkpoint": "checkpoint edited",
    "base": "base model changed",
    "factory": "factory edited",
    "calibration": "calibration data edited",
    "evaluation": "evaluation data edited",
    "options": "options changed",
    "code": "hf2mlir changed",
    "libraries": "libraries changed",
}
STAGES = ("quantize", "export", "extract", "lower", "verify", *(f"deploy-{name}" for name in DEPLOYMENTS), "bundle")
_BY_CONTENT = ("id", "base", "factory", "revision", "calibration", "evaluation")


def deploy_stages(variant: Variant) -> list[str]:
    """Each value of `deploy` that reads the variant's target is a stage of its own, such as `deploy-litert`."""
    return [f"deploy-{name}" for name in variant.target.deploy if variant.target.name in DEPLOYMENTS[name].targets]


def kind_of(stage: str) -> str:
    return stage.partition("-")[0]


def device_of(stage: str) -> str:
    return stage.partition("-")[2]


def require_data(variant: Variant) -> None:
    for role in ("calibration", "evaluation"):
        path = getattr(variant.data, role)
        if path and not path.exists():
            raise InputError(f"the {role} data {path} does not exist; paths are relative to the model list")


def read_inputs(store: Store, variant: Variant, checkpoint: Checkpoint) -> Inputs:
    """The digests of the variant's files. What a factory returns is left out, since only a stage calls it."""
    require_data(variant)
    variant, inputs = variant.effective(), checkpoint_inputs(store, checkpoint)
    for role in ("calibration", "evaluation"):
        if data := getattr(variant.data, role):
            inputs[role] = digest(store.digests(data, _data_files(data)) if data.is_dir() else _of_file(store, data))
    return inputs


def checkpoint_inputs(store: Store, checkpoint: Checkpoint) -> Inputs:
    inputs = {}
    for part in checkpoint.parts:
        if part.commit:
            label, content = "commit", part.download_key
        else:
            path = Path(part.path)
            label, content = (
                "checkpoint",
                digest([path.name, store.digests(path if path.is_dir() else path.parent, part.names)]),
            )
        label = "base" if part is checkpoint.base else label if part is checkpoint else f"commit of {part.location}"
        inputs[label] = content
    return inputs


def stage_keys(variant: Variant, inputs: Inputs, checkpoint: Checkpoint, module: str = "") -> dict[str, str]:
    """Each key covers the one before it. The deployed files all follow Verify, and not each other."""
    planned, recipe = variant.without_target(), RECIPES[variant.recipe.name]
    model, npu = [inputs, settings(planned)], npu_named(variant.recipe.npu)
    device_code = recipe.integer_only and sources.code("quantize", npu)
    own = {
        "quantize": [model, device_code] if recipe.quantizes else None,  # the empty plan is the same for every model
        "export": [model, [part.path for part in checkpoint.parts]],  # which it refers to for its weights
        "extract": module,
        "lower": [settings(variant.but(verify=True, deploy=planned.target.deploy)), software.of_device(npu)],
        "verify": variant.target.verify,
    }
    keys: dict[str, str] = {}

    def add(stage: str, *parts: object) -> str:
        keys[stage] = digest([stage, *parts, sources.code(kind_of(stage)), software.libraries(stage)])
        return keys[stage]

    previous = ""
    for stage in (stage for stage in own if module or stage != "extract"):
        previous = add(stage, previous, own[stage])
    for stage in deploy_stages(variant):
        add(stage, previous, software.of_device(DEPLOYMENTS[device_of(stage)]))
    add("bundle", list(keys.values()), variant.name, msgspec.to_builtins(source(variant, checkpoint, module)))
    return keys


def fingerprint(variant: Variant, inputs: Inputs) -> dict[str, str]:
    """A short digest for each of `_CAUSES`, which the index keeps to explain the next change."""
    parts: dict[str, list[object]] = {
        "options": [settings(variant)],
        "code": [sources.code("bundle")],
        "libraries": [software.libraries(stage) for stage in ("quantize", "export", "lower", "verify", "bundle")],
    }
    for label, value in sorted(inputs.items()):
        parts.setdefault(label.partition(" ")[0], []).append(value)
    return {part: digest(content)[:12] for part, content in parts.items()}


def cause(before: dict[str, str], now: dict[str, str]) -> str:
    """What differs between two fingerprints."""
    return (
        ", ".join(text for part, text in _CAUSES.items() if part in now and now[part] != before.get(part)) or "unknown"
    )


def settings(variant: Variant) -> Json:
    fields = variant.effective().given()
    return {name: value for name, value in fields.items() if name not in ("name", *_BY_CONTENT)}


def _of_file(store: Store, file: Path) -> dict[str, str]:
    return store.digests(file.parent, [file.name])


def _data_files(folder: Path) -> list[str]:
    names, seen = [], set()
    for parent, folders, plain in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        seen.add(real)
        paths = [os.path.join(parent, name) for name in plain if not name.startswith(".")]
        names += [os.path.relpath(path, folder) for path in paths if os.path.isfile(path)]
    if not names:
        raise InputError(f"the data folder {folder} holds no file; is its disk mounted?")
    return names
