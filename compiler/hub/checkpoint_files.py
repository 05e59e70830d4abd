"""Which of a repository's files a model needs, and what they tell before any weight is read."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from msgspec import Struct

from compiler.errors import InputError, UnsupportedError
from compiler.hub.adapter_config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from compiler.hub.json_files import read_json, read_object, safetensors_header
from compiler.hub.quantization_config import read_quantization_config
from compiler.spec.origins import Origin, model_id
from compiler.spec.variant import ModelSource

# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DESCRIPTION = re.compile(
    r"README\.md|.*\.(json|model|spm|tiktoken|tokenizer|codes|vocab|jinja)|.*(vocab|merges|dict|token|label).*\.txt"
)
_NOT_A_DESCRIPTION = re.compile(r"\..*|.*\.index(\..*)?\.json|trainer_state\.json|.*results\.json")
# sentence-transformers keeps each module of its modules.json in a folder such as 1_Pooling.
MODULE_FOLDER = re.compile(r"\d+_\w+")
_CHAT_TEMPLATES = "additional_chat_templates/*.jinja"
_DIFFUSERS_FILES = re.compile(r"model_index\.json|diffusion_pytorch_model\..*")
# The float values that one stored element stands for, at four bits each.
_PACKED = {"I32": (("qweight", "weight_packed"), 8), "U8": (("weight", "weight_packed", "_blocks"), 2)}


class SentenceModule(Struct, frozen=True):
    """An entry of a sentence-transformers checkpoint's modules.json."""

    type: str
    path: str = ""


def needed(listing: Iterable[str], with_code: bool) -> list[str]:
    """The needed names of `listing`. An index stands for its shards, which `shards` reads from it."""
    paths = {PurePosixPath(name) for name in listing}
    folders = {path.parent for path in paths if not path.parent.name or MODULE_FOLDER.fullmatch(str(path.parent))}
    chosen = {
        path
        for path in paths
        if path.parent in folders
        and not _NOT_A_DESCRIPTION.fullmatch(path.name)
        and (_DESCRIPTION.fullmatch(path.name) or (with_code and path.suffix == ".py"))
    }
    chosen.update(path for path in paths if path.match(_CHAT_TEMPLATES) and len(path.parts) == 2)
    for folder in folders:
        for choices in (_WEIGHT_FILES, ADAPTER_WEIGHTS):
            chosen.update([folder / name for name in choices if folder / name in paths][:1])
    if not any(path.name in _WEIGHT_FILES for path in chosen):  # for `require_model` to tell what this is
        chosen.update(path for path in paths if _DIFFUSERS_FILES.fullmatch(str(path)))
    return sorted(map(str, chosen))


def holds_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def shards(folder: Path, names: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for name in names:
        if name.endswith(".index.json"):
            weight_map = read_object(folder / name).get("weight_map")
            if not isinstance(weight_map, dict):
                raise InputError(f"{name} has no weight_map; save the checkpoint again")
            found.update(str(PurePosixPath(name).parent / str(shard)) for shard in weight_map.values())
    if any(name.startswith("/") or ".." in name.split("/") for name in found):
        raise InputError("the checkpoint's index names a shard outside its folder; save the checkpoint again")
    return sorted(found)


def listing_of(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("[0-9]*_*/*"), *folder.glob(_CHAT_TEMPLATES)]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def names_in(folder: Path) -> list[str]:
    return needed(listing_of(folder), with_code=False)


def is_adapter(names: Iterable[str]) -> bool:
    return ADAPTER_CONFIG in names


def refuse_ambiguous_adapter(names: list[str], source: ModelSource) -> None:
    if is_adapter(names) and not set(names).isdisjoint(_WEIGHT_FILES) and source.base is None:
        raise InputError(
            "the checkpoint holds both a model's weights and an adapter, and the weights may include the adapter "
            f"already. If they do, remove {ADAPTER_CONFIG} from a copy of the folder. If not, set `base` to the "
            "checkpoint that the adapter applies to, which may be this one."
        )


def require_model(names: list[str], label: str) -> None:
    bare = {PurePosixPath(name).name for name in names}
    if is_adapter(names):
        if bare.isdisjoint(ADAPTER_WEIGHTS):
            raise InputError(f"{label} has an {ADAPTER_CONFIG}, but not the adapter's weights, {ADAPTER_WEIGHTS[0]}")
    elif bare.isdisjoint(_WEIGHT_FILES) and any(map(_DIFFUSERS_FILES.fullmatch, names)):
        raise UnsupportedError(
            f"{label} is a diffusers checkpoint, which `id` does not load; write a `factory` that returns one of its "
            "networks, such as the UNet or the VAE, with example inputs"
        )
    elif "config.json" not in bare:
        raise InputError(f"{label} has no config.json, so it is not a transformers checkpoint; load it in a factory")
    elif bare.isdisjoint(_WEIGHT_FILES):
        raise InputError(f"{label} has no PyTorch weights; expected one of {', '.join(_WEIGHT_FILES)}")


def refuse_unsupported(folder: Path, label: str, names: Iterable[str]) -> None:
    """What the small files and the list of names show to be unreadable, so that no weight is fetched in vain."""
    read_adapter_config(folder, label)
    quantization = read_quantization_config(model_folder(folder), label)
    if quantization and any(PurePosixPath(name).name.startswith("pytorch_model") for name in names):
        raise UnsupportedError(
            f"{label} is quantized with {quantization.method} and stored as a pickle, which is not loaded; "
            "save it as safetensors"
        )


def sentence_modules(folder: Path) -> list[SentenceModule]:
    modules = read_json(folder / "modules.json", list[SentenceModule]) if (folder / "modules.json").is_file() else []
    for path in (Path(module.path) for module in modules):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"modules.json names {path}, which is outside the checkpoint's folder")
    return modules


def model_folder(folder: Path) -> Path:
    """Where the config is. Older sentence-transformers checkpoints have it in their first module's folder."""
    inner = next((folder / module.path for module in sentence_modules(folder)), folder)
    return inner if (inner / "config.json").is_file() else folder


def base_of(folder: Path, source: ModelSource) -> Origin | None:
    """The checkpoint that the adapter in `folder` applies to. None if there is no adapter."""
    adapter = read_adapter_config(folder)
    if adapter is None:
        return None
    if source.base is not None:
        return Origin(source.base, "")
    named, remedy = adapter.base_model_name_or_path, "give the checkpoint that it was trained on as `base`"
    if not named:
        raise InputError(f"the adapter names no base model; {remedy}")
    # A path was relative to where the adapter was trained, which is usually around it. An upload's means nothing here.
    for start in () if source.is_on_hub else (folder.parent, folder):
        if (start / named).is_dir() and (start / named).resolve() != folder.resolve():
            return Origin(str((start / named).resolve()), "")
    if not _is_hub_id(named):
        raise InputError(f"the adapter's base, {named}, is a folder that is not here; {remedy}")
    return Origin(named, "", adapter.revision)


def code_repositories(folder: Path) -> list[str]:
    """The other repositories whose Python files the checkpoint names, as "owner/name--module.Class"."""
    classes: list[object] = []
    for file in model_folder(folder).glob("*config.json"):
        named = read_object(file).get("auto_map") or {}
        for value in named.values() if isinstance(named, dict) else [named]:
            classes += value if isinstance(value, list) else [value]
    found = {name.partition("--")[0] for name in classes if isinstance(name, str) and "--" in name}
    return sorted(filter(_is_hub_id, found))


def _is_hub_id(name: str) -> bool:
    return not Path(name).is_absolute() and model_id(name, Path(os.devnull)).location == name


def float32_bytes(file: Path) -> int:
    """What a weights file takes once loaded; its own size, when it does not say."""
    if file.suffix != ".safetensors":
        return file.stat().st_size
    total = 0
    for name, tensor in safetensors_header(file)[0].items():
        endings, count = _PACKED.get(tensor.dtype, ((), 1))
        total += 4 * math.prod(tensor.shape) * (count if name.endswith(endings) else 1)
    return total
