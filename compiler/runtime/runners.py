"""Each target's own runtime, called on the file that ships."""

import contextlib
import ctypes
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
from safetensors.numpy import load_file

from compiler.errors import InputError, VerificationError
from compiler.spec.manifest import Lowered, ProgramSpec
from compiler.spec.targets import TARGETS

Arguments = Sequence[np.ndarray]
Runtime = Callable[[Arguments], list[np.ndarray]]

RUNTIME_NAMES = {"tosa": "Arm's TOSA reference model", "stablehlo": "XLA (CPU)", "linalg": "IREE (llvm-cpu)"}
_IREE_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--mlir-print-op-on-diagnostic=false"]


@dataclass(frozen=True)
class Runner:
    title: str
    # From a program's file to a function of all its arguments, external weights included.
    load: Callable[[Path, Lowered, ProgramSpec], Runtime]


def runner_of(target: str) -> Runner:
    return pkgutil.resolve_name(TARGETS[target].runner)


def numpy_type(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def open_program(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    """A function from a program's inputs to its outputs, both in the manifest's order. It checks nothing."""
    lowered, program = as_lowered(lowered), _as_program(program)
    weights = external_weights(folder, program)
    runtime = runner_of(lowered.target).load(folder / program.file, lowered, program)

    def run(arrays: Arguments) -> list[np.ndarray]:
        specs = zip(arrays, program.inputs, strict=True)
        return runtime([np.array(x, dtype=numpy_type(spec.dtype), order="C") for x, spec in specs] + weights)

    return run


def as_lowered(lowered: Any) -> Lowered:
    """For the callers that still pass dicts."""
    if isinstance(lowered, Lowered):
        return lowered
    programs = [msgspec.to_builtins(_as_program(program)) for program in lowered["programs"]]
    return msgspec.convert(lowered | {"programs": programs}, Lowered)


def _as_program(program: Any) -> ProgramSpec:
    program = msgspec.to_builtins(program)
    outputs = [{"min_sqnr_db": None} | output for output in program["outputs"]]
    return msgspec.convert({"samples": []} | program | {"outputs": outputs}, ProgramSpec)


def external_weights(folder: Path, program: ProgramSpec) -> list[np.ndarray]:
    if program.weights is None:
        return []
    stored = load_file(folder / program.weights.file)
    return [stored[name] for name in program.weights.names]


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


def _reference_model(path: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    os.environ["TOSA_MODEL_NO_BACKTRACE"] = "1"  # otherwise it starts a debugger on an invalid graph
    from tosa_tools import tosa_reference_model as reference

    def run(arrays: Arguments) -> list[np.ndarray]:
        words = [x.view(np.uint16) if x.dtype == ml_dtypes.bfloat16 else x for x in arrays]
        with _native_stdout_hidden():
            outputs, status = reference.run(path.read_bytes(), words)
        if status != reference.GraphStatus.TOSA_VALID:
            raise VerificationError(
                f"the TOSA reference model ended with {status.name}: on these inputs the program does something "
                "that TOSA leaves undefined, such as an int32 overflow or an index out of range"
            )
        specs = zip(outputs, program.outputs, strict=True)
        return [np.asarray(y).reshape(-1).view(numpy_type(s.dtype)).reshape(s.shape) for y, s in specs]

    return run


def _xla(path: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    import jax
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions

    from compiler.runtime.stablehlo_passes import for_xla

    assert lowered.stablehlo is not None
    cpu, section, compiled = get_backend("cpu"), lowered.stablehlo, dict[Any, Any]()
    symbolic = any(isinstance(size, str) for spec in program.inputs for size in spec.shape)

    def run(arrays: Arguments) -> list[np.ndarray]:
        shapes = tuple(x.shape for x in arrays)
        try:
            if shapes not in compiled:
                compiled.clear()  # each holds a copy of the weights
                artifact = for_xla(path.read_bytes(), section, arrays if symbolic else None)
                compiled[shapes] = cpu.compile_and_load(artifact, cpu.local_devices()[:1], CompileOptions())
            results = compiled[shapes].execute([jax.device_put(x, cpu.local_devices()[0]) for x in arrays])
            return [np.asarray(y) for y in results]
        except jax.errors.JaxRuntimeError as error:
            raise VerificationError(f"XLA cannot run the program: {str(error)[:600]}") from error

    return run


def _iree(path: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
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

    def run(arrays: Arguments) -> list[np.ndarray]:
        try:
            results = module.main(*arrays)
        except (RuntimeError, ValueError) as error:
            raise VerificationError(f"IREE cannot run the program: {str(error)[:600]}") from error
        specs = zip(results if isinstance(results, tuple) else [results], program.outputs, strict=True)
        return [np.array(y.to_host()).view(numpy_type(spec.dtype)) for y, spec in specs]

    return run


REFERENCE_MODEL = Runner("Arm's TOSA reference model", _reference_model)
XLA = Runner("XLA (CPU)", _xla)
IREE = Runner("IREE (llvm-cpu)", _iree)
