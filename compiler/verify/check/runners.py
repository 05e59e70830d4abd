"""What `--runner` names: a built-in runtime, or a function in the user's file."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from compiler.devices.deploying import compiling_runner
from compiler.errors import InputError, VerificationError
from compiler.runtime import runners
from compiler.runtime.manifests import read_json
from compiler.runtime.runners import Arguments, Runner, Runtime
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import Lowered, Output, ProgramSpec

# Each target's own runtime, on which its bundles were verified.
REFERENCE = "reference"
_BUILT_IN = {
    "iree": runners.IREE,
    "xla": runners.XLA,
    "tosa-reference": runners.REFERENCE_MODEL,
    "litert": compiling_runner("litert"),
    "vulkan": compiling_runner("vgf"),
}


def chosen_runner(name: str, target: str) -> Runner:
    """The user's file is not read until a program is loaded, which happens in a process of its own."""
    if name == REFERENCE:
        return runners.runner_of(target)
    return _BUILT_IN.get(name) or Runner(Path(name).name, partial(_load, name))


def require_runner(name: str) -> None:
    if name != REFERENCE and name not in _BUILT_IN:
        _function(name)


@cache
def _function(name: str) -> Callable[..., Any]:
    path, _, function = name.rpartition(":")
    if not path.endswith(".py"):
        raise InputError(f"there is no runner {name!r}. Give {', '.join([REFERENCE, *_BUILT_IN])} or file.py:function.")
    file = Path(path).expanduser().absolute()
    spec = importlib.util.spec_from_file_location("hf2mlir_runner", file)
    if not (file.is_file() and spec and spec.loader):
        raise InputError(f"the runner's file {file} does not exist")
    sys.path.insert(0, str(file.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(found := getattr(module, function, None)):
        raise InputError(f"{file} has no function {function!r}. Define `{function or 'runner'}(folder, program)`.")
    return found


def _load(name: str, folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    entry = next(entry for entry in read_json(folder)["programs"] if entry["name"] == program.name)
    call = _function(name)(folder, entry)
    if not callable(call):
        raise InputError(f"the runner returned {type(call).__name__}. It must return a function of a list of arrays.")

    def run(arrays: Arguments) -> list[np.ndarray]:
        results = call(list(arrays))
        if not isinstance(results, list | tuple) or len(results) != len(program.outputs):
            given = len(results) if isinstance(results, list | tuple) else f"a {type(results).__name__}"
            raise VerificationError(f"the runner must give a list of {len(program.outputs)} outputs, and gave {given}")
        return [_in_type(np.array(y), spec) for y, spec in zip(results, program.outputs, strict=True)]

    return run


def _in_type(array: np.ndarray, spec: Output) -> np.ndarray:
    """Runtimes hold bool, uint8 and bfloat16 in whatever integer has their size."""
    dtype = numpy_type(spec.dtype)
    if array.dtype.kind in "iu" and array.itemsize == dtype.itemsize and dtype.kind != "f":
        return array.view(dtype)
    if ("float" in array.dtype.name) != ("float" in dtype.name) or array.dtype.kind in "OSUc":
        raise VerificationError(f"the runner gives {spec.name} as {array.dtype.name}, not {spec.dtype}")
    return array.astype(dtype, copy=False)
