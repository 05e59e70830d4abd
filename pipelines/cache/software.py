"""Digests of the code and the libraries that each stage uses."""

import hashlib
import os
import re
import sys
from functools import cache
from pathlib import Path

import compiler
from pipelines import files

_COMPILER = Path(compiler.__file__).parent
# The subpackages that each stage calls. To these come the modules that they import, the top-level modules, and any
# subpackage that is not named here.
_SUBPACKAGES = {
    "quantize": ("models", "graph", "quantize"),
    "export": ("models", "graph", "quantize", "lowering"),
    "extract": ("graph", "lowering"),
    "lower": ("graph", "lowering", "targets", "integer"),
    "verify": ("verify",),
    "bundle": ("bundle",),
}
# These only produce options and file names, which are part of a key themselves.
_BEFORE_THE_STAGES = ("entry_keys", "hub")
_MODEL_LIBRARIES = (
    "torch", "transformers", "tokenizers", "sentencepiece", "safetensors", "numpy", "scipy", "pillow", "soundfile",
    "sympy", "timm", "torchvision", "charset_normalizer",
)  # fmt: skip
_TARGET_LIBRARIES = ("torch", "numpy", "ml_dtypes", "torch_mlir", "tosa_tools")
_LIBRARIES = {
    "quantize": _MODEL_LIBRARIES,
    "export": _MODEL_LIBRARIES,
    "extract": ("torch",),
    "lower": _TARGET_LIBRARIES,
    "verify": ("jax", "jaxlib", "iree_base_compiler", "iree_base_runtime"),
    "bundle": ("hf2mlir",),
}
_IMPORT = re.compile(rb"^[ \t]*(?:from compiler([\w.]*) import (\([^)]*\)|.*)|import compiler([\w.]*))", re.MULTILINE)


@cache
def code(stage: str) -> str:
    sources = _sources()
    return files.digest({name: sources[name][0] for name in files_used(stage)})


def files_used(stage: str) -> set[str]:
    sources = _sources()
    named = {*_BEFORE_THE_STAGES, *(name for names in _SUBPACKAGES.values() for name in names)}
    used = {name for name in sources if "/" not in name}
    packaged = {name: name.partition("/")[0] for name in sources if "/" in name}
    pending = [name for name, package in packaged.items() if package in _SUBPACKAGES[stage] or package not in named]
    while pending:
        name = pending.pop()
        if name not in used:
            used.add(name)
            pending += [imported for imported in sources[name][1] if imported in sources]
    return used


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


@cache
def _sources() -> dict[str, tuple[str, list[str]]]:
    """Each of the compiler's files, with its digest and the files that its imports may stand for."""
    sources = {}
    for name in files.names_under(_COMPILER):
        if "__pycache__" not in name and not os.path.basename(name).startswith("."):
            content = (_COMPILER / name).read_bytes()
            sources[name] = (hashlib.sha256(content).hexdigest(), _imports(content) if name.endswith(".py") else [])
    return sources


def _imports(source: bytes) -> list[str]:
    candidates = []
    for parent, members, module in _IMPORT.findall(source):
        parts = (parent or module).decode().split(".")[1:]
        paths = [parts[:length] for length in range(1, len(parts) + 1)]
        paths += [[*parts, member.decode()] for member in re.findall(rb"\w+", members)]
        candidates += ["/".join(path) + ending for path in paths for ending in (".py", "/__init__.py")]
    return candidates
