"""The code and the libraries that each stage uses."""

import os
import re
import sys
from functools import cache
from pathlib import Path

import compiler
from compiler import files
from pipelines.records import digest

_COMPILER = Path(compiler.__file__).parent
# A stage's key covers the stage before it, so each lists only what it adds. Quantize has all the folders of compiler/
# that no later stage claims, and the layer contract keeps those from importing the ones here.
_FOLDERS = {"export": ("verify",), "lower": ("targets",), "bundle": ("bundle",)}
_MODEL_LIBRARIES = (
    "torch", "transformers", "tokenizers", "sentencepiece", "safetensors", "numpy", "scipy", "pillow", "soundfile",
    "sympy", "timm", "torchvision", "chardet", "pyarrow", "ml_dtypes", "protobuf",
)  # fmt: skip
_LIBRARIES = {
    "quantize": _MODEL_LIBRARIES,
    "lower": ("torch_mlir", "tosa_tools", "flatbuffers"),
    "verify": ("jax", "jaxlib", "iree_base_compiler", "iree_base_runtime"),
    "bundle": ("hf2mlir",),
}


@cache
def code(stage: str) -> str:
    owners = {folder: owner for owner, folders in _FOLDERS.items() for folder in folders}
    own = [name for name in _sources() if owners.get(name.partition("/")[0], "quantize") == stage]
    return digest({name: files.sha256(_COMPILER / name) for name in own})


def libraries(stage: str) -> dict[str, str | None]:
    versions = {name: installed().get(name) for name in _LIBRARIES.get(stage, ())}
    return {"python": "{}.{}".format(*sys.version_info), **versions}


def npu_compiler() -> str | None:
    return installed().get("ethos_u_vela")


@cache
def installed() -> dict[str, str]:
    """Every distribution's version, from folder names, which is many times quicker than `importlib.metadata`."""
    folders = [name for place in filter(os.path.isdir, reversed(sys.path)) for name in os.listdir(place)]
    return {match[1].lower(): match[2] for name in folders if (match := re.fullmatch(r"(.+?)-(.*)\.dist-info", name))}


@cache
def _sources() -> list[str]:
    return [name for name in files.names_under(_COMPILER) if not re.search(r"__pycache__|(^|/)\.", name)]
