"""Which of a repository's files a model needs, and what they tell before any weight is read."""

import json
import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from compiler.errors import InputError, UnsupportedError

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
_FORMAT_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
_MAX_HEADER_BYTES = 100 << 20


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
    for folder in folders:
        chosen.update([folder / name for name in _WEIGHT_FILES if folder / name in paths][:1])
    return sorted(map(str, chosen))


def holds_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def shards(folder: Path, names: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for name in names:
        if name.endswith(".index.json"):
            weight_map = read_json(folder / name).get("weight_map")
            if not isinstance(weight_map, dict):
                raise InputError(f"{name} has no weight_map; save the checkpoint again")
            found.update(str(PurePosixPath(name).parent / str(shard)) for shard in weight_map.values())
    if any(name.startswith("/") or ".." in name.split("/") for name in found):
        raise InputError("the checkpoint's index names a shard outside its folder; save the checkpoint again")
    return sorted(found)


def listing_of(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("[0-9]*_*/*")]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def require_model(names: list[str], label: str) -> None:
    if not any(PurePosixPath(name).name == "config.json" for name in names):
        raise InputError(f"{label} has no config.json, so it is not a transformers checkpoint; load it in a factory")
    if not any(PurePosixPath(name).name in _WEIGHT_FILES for name in names):
        raise InputError(f"{label} has no PyTorch weights; expected one of {', '.join(_WEIGHT_FILES)}")


def refuse_packed_weights(folder: Path, label: str) -> None:
    """Refuses the formats that only their own libraries can unpack."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    for section in (config, *config.values()):
        packing = section.get("quantization_config") if isinstance(section, dict) else None
        if isinstance(packing, dict) and packing:
            is_bitsandbytes = packing.get("load_in_4bit") or packing.get("load_in_8bit")
            method = str(packing.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed format"))
            raise UnsupportedError(
                f"{label} is quantized with {_FORMAT_NAMES.get(method.lower(), method)}, which is not supported; "
                "convert the float checkpoint that it was made from, with `quantize: int4-weight` or `int8-weight`"
            )


def float32_bytes(file: Path) -> int:
    """What a weights file takes once loaded; its own size, when it does not say."""
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(length)) if length < _MAX_HEADER_BYTES else None
        if header:
            return 4 * sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    except (ValueError, struct.error, KeyError, TypeError, AttributeError):
        pass
    return file.stat().st_size


def read_json(file: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"the checkpoint's {file.name} is not valid JSON ({error}); repair it") from None
    if not isinstance(content, kind):
        raise InputError(
            f"the checkpoint's {file.name} must hold a JSON {'object' if kind is dict else 'list'}; repair it"
        )
    return content
