"""Each target's own runtime, called on the file that ships."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from compiler.errors import InputError, VerificationError

Arrays = Sequence[np.ndarray]
Runtime = Callable[[Arrays], list[np.ndarray]]

RUNTIME_NAMES = {"tosa": "Arm's TOSA reference model", "stablehlo": "XLA (CPU)", "linalg": "IREE (llvm-cpu)"}
_IREE_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--mlir-print-op-on-diagnostic=false"]


def numpy_type(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def open_program(folder: Path, manifest: dict[str, Any], program: dict[str, Any]) -> Runtime:
    """A function from a program's inputs to its outputs, both in the manifest's order. It checks nothing."""
    weights = []
    if external := program.get("weights"):
        stored = load_file(folder / external["file"])
        weights = [stored[name] for name in external["names"]]
    runtime = _OPENERS[manifest["target"]](folder / program["file"], manifest, program)

    def run(arrays: Arrays) -> list[np.ndarray]:
        specs = zip(arrays, program["inputs"], strict=True)
        return runtime([np.array(x, dtype=numpy_type(spec["dtype"]), order="C") for x, spec in specs] + weights)

    return run


@contextlib.contextmanager
def _native_stdout_hidden() -> Iterator[None]:
    saved, sink = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        os.close(sink)


def _reference_model(path: Path, manifest: dict[str, Any], program: dict[str, Any]) -> Runtime:
    os.environ["TOSA_MODEL_NO_BACKTRACE"] = "1"  # otherwise it starts a debugger on an invalid graph
    from tosa_tools import tosa_reference_model as reference

    def run(arrays: Arrays) -> list[np.ndarray]:
        words = [x.view(np.uint16) if x.dtype == ml_dtypes.bfloat16 else x for x in arrays]
        with _native_stdout_hidden():
            outputs, status = reference.run(path.read_bytes(), words)
        if status != reference.GraphStatus.TOSA_VALID:
            raise VerificationError(
                f"the TOSA reference model ended with {status.name}: on these inputs the program does something "
                "that TOSA leaves undefined, such as an int32 overflow or an index out of range"
            )
        specs = zip(outputs, program["outputs"], strict=True)
        return [np.asarray(y).reshape(-1).view(numpy_type(s["dtype"])).reshape(s["shape"]) for y, s in specs]

    return run


def _xla(path: Path, manifest: dict[str, Any], program: dict[str, Any]) -> Runtime:
    import jax
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions

    from compiler.runtime.stablehlo_passes import for_xla

    cpu, compiled = get_backend("cpu"), dict[Any, Any]()
    symbolic = any(isinstance(size, str) for spec in program["inputs"] for size in spec["shape"])

    def run(arrays: Arrays) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in arrays)
        try:
            if shapes not in compiled:
                compiled.clear()  # each holds a copy of the weights
                artifact = for_xla(path.read_bytes(), manifest["stablehlo"], arrays if symbolic else None)
                compiled[shapes] = cpu.compile_and_load(artifact, cpu.local_devices()[:1], CompileOptions())
            results = compiled[shapes].execute([jax.device_put(x, cpu.local_devices()[0]) for x in arrays])
            return [np.asarray(y) for y in results]
        except jax.errors.JaxRuntimeError as error:
            raise VerificationError(f"XLA cannot run the program: {str(error)[:600]}") from error

    return run


def _iree(path: Path, manifest: dict[str, Any], program: dict[str, Any]) -> Runtime:
    try:
        from iree import compiler, runtime
    except ImportError as error:
        raise InputError(
            "a linalg program runs on IREE, which is not installed. Get it with `pip install 'hf2mlir[iree]'`."
        ) from error

    try:
        binary = compiler.compile_file(str(path), target_backends=["llvm-cpu"], extra_args=_IREE_FLAGS)
    except compiler.CompilerToolError as error:
        reason = str(error).partition("Diagnostics:")[2].strip() or str(error)
        raise VerificationError(f"IREE cannot compile the program: {reason[:600]}") from None
    module = runtime.load_vm_flatbuffer(binary, driver="local-sync")

    def run(arrays: Arrays) -> list[np.ndarray]:
        try:
            results = module.main(*arrays)
        except (RuntimeError, ValueError) as error:
            raise VerificationError(f"IREE cannot run the program: {str(error)[:600]}") from error
        specs = zip(results if isinstance(results, tuple) else [results], program["outputs"], strict=True)
        return [np.array(y.to_host()).view(numpy_type(spec["dtype"])) for y, spec in specs]

    return run


_OPENERS = {"tosa": _reference_model, "stablehlo": _xla, "linalg": _iree}
