"""Digests of the code and the libraries that each stage uses."""

import hashlib
import os
import sys
from functools import cache

from pipelines import files
from pipelines.cache import code_use

_MODEL_LIBRARIES = (
    "torch", "transformers", "tokenizers", "sentencepiece", "safetensors", "numpy", "scipy", "pillow", "soundfile",
    "sympy", "timm", "torchvision",
)  # fmt: skip
_TARGET_LIBRARIES = ("torch", "numpy", "ml_dtypes", "torch_mlir", "tosa_tools", "flatbuffers")
_LIBRARIES = {
    "quantize": _MODEL_LIBRARIES,
    "export": _MODEL_LIBRARIES,
    "extract": ("torch",),
    "lower": _TARGET_LIBRARIES,
    "verify": ("jax", "jaxlib", "iree_base_compiler", "iree_base_runtime"),
    "bundle": ("hf2mlir",),
}


@cache
def code(stage: str) -> str:
    sources = code_use.sources()
    return files.digest({name: hashlib.sha256(sources[name]).hexdigest() for name in code_use.files_used(stage)})


def libraries(stage: str) -> dict[str, str | None]:
    return {"python": "{}.{}".format(*sys.version_info), **{name: installed().get(name) for name in _LIBRARIES[stage]}}


@cache
def installed() -> dict[str, str]:
    """Every distribution's version, from folder names, which is many times quicker than `importlib.metadata`."""
    versions: dict[str, str] = {}
    for place in filter(os.path.isdir, sys.path):
        for folder in os.listdir(place):
            if folder.endswith(".dist-info"):
                name, _, version = folder.removesuffix(".dist-info").partition("-")
                versions.setdefault(name.lower(), version)
    return versions
