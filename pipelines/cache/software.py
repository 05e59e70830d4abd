"""The libraries and the tools that each stage uses."""

import os
import platform
import re
import shutil
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from compiler.spec.devices import Device

# A stage's key covers the stage before it, so each lists only what it adds.
_MODEL_LIBRARIES = (
    "torch", "transformers", "tokenizers", "sentencepiece", "safetensors", "numpy", "scipy", "pillow", "soundfile",
    "sympy", "timm", "torchvision", "chardet", "pyarrow", "ml_dtypes", "protobuf",
)  # fmt: skip
_LIBRARIES = {
    "quantize": _MODEL_LIBRARIES,
    "export": ("sentence_transformers", "jinja2"),
    "lower": ("torch_mlir", "tosa_tools", "flatbuffers"),
    "verify": ("jax", "jaxlib", "iree_base_compiler", "iree_base_runtime"),
    "bundle": ("hf2mlir",),
}


def libraries(stage: str) -> dict[str, str | None]:
    versions = {name: installed().get(name) for name in _LIBRARIES.get(stage, ())}
    return {"python": "{}.{}".format(*sys.version_info), **versions}


def of_device(device: Device) -> list[object]:
    """What a device's file depends on. One that could not be run is so made again once its runtime is there."""
    tools = [Path(sys.prefix, tool).exists() or shutil.which(tool) is not None for tool in device.tools]
    return [list(map(installed().get, device.packages)), tools, device.is_this_machine and _processor()]


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), platform.machine())
    return platform.machine() + platform.processor()


@cache
def installed() -> dict[str, str]:
    """Every distribution's version, from folder names, which is many times quicker than `importlib.metadata`."""
    folders = [name for place in filter(os.path.isdir, reversed(sys.path)) for name in os.listdir(place)]
    return {match[1].lower(): match[2] for name in folders if (match := re.fullmatch(r"(.+?)-(.*)\.dist-info", name))}
