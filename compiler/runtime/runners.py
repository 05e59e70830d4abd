"""Each target's own runtime, called on the file that ships."""

import contextlib
import ctypes
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from compiler.errors import InputError, VerificationError
from compiler.runtime.stablehlo_passes import QUANTIZED_TO_PLAIN, after_passes, refining_to
from compiler.spec.manifest import Lowered, ProgramSpec
from compiler.spec.targets import TARGETS

Arguments = Sequence[np.ndarray]
Runtime = Callable[[Arguments], list[np.ndarray]]

IREE_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--mlir-print-op-on-diagnostic=false"]


@dataclass(frozen=True)
class Runner:
    title: str
    # From a bundle's folder and one of its programs to a function of all its arguments, external weights included.
    load: Callable[[Path, Lowered, ProgramSpec], Runtime]
    # None for one that takes every target.
    targets: tuple[str, ...] | None = None
    # Roughly, on one core: enough to tell seconds from hours.
    multiplications_per_second: float = 2e10


def runner_of(target: str) -> Runner:
    return pkgutil.resolve_name(TARGETS[target].runner)


def numpy_type(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def open_program(folder: Path, lowered: Lowered, program: ProgramSpec, runner: Runner | None = None) -> Runtime:
    """A function from a program's inputs to its outputs, both in the manifest's order. It checks nothing."""
    weights = external_weights(folder, program)
    runtime = (runner or runner_of(lowered.target)).load(folder, lowered, program)

    def run(arrays: Arguments) -> list[np.ndarray]:
        specs = zip(arrays, program.inputs, strict=True)
        return runtime([np.array(x, dtype=numpy_type(spec.dtype), order="C") for x, spec in specs] + weights)

    return run


def as_lowered(lowered: Lowered) -> Lowered:
    return lowered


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


def _reference_model(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    os.environ["TOSA_MODEL_NO_BACKTRACE"] = "1"  # otherwise it starts a debugger on an invalid graph
    from tosa_tools import tosa_reference_model as reference

    def run(arrays: Arguments) -> list[np.ndarray]:
        words = [x.view(np.uint16) if x.dtype == ml_dtypes.bfloat16 else x for x in arrays]
        with _native_stdout_hidden():
            outputs, status = reference.run((folder / program.file).read_bytes(), words)
        if status != reference.GraphStatus.TOSA_VALID:
            raise VerificationError(
                f"the TOSA reference model ended with {status.name}: on these inputs the program does something "
                "that TOSA leaves undefined, such as an int32 overflow or an index out of range"
            )
        specs = zip(outputs, program.outputs, strict=True)
        return [np.asarray(y).reshape(-1).view(numpy_type(s.dtype)).reshape([*map(int, s.shape)]) for y, s in specs]

    return run


def _compiling(compile: Callable[[Sequence[str]], Runtime], program: ProgramSpec) -> Runtime:
    """`compile` takes the passes to run first. A program with symbolic sizes is compiled for the shapes of a call."""
    if not program.symbols:
        return compile([])
    compiled: dict[object, Runtime] = {}

    def run(arrays: Arguments) -> list[np.ndarray]:
        if (shapes := tuple(x.shape for x in arrays)) not in compiled:
            compiled.clear()  # each holds a copy of the weights
            compiled[shapes] = compile(refining_to(arrays))
        return compiled[shapes](arrays)

    return run


@contextlib.contextmanager
def _failing_as(what: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        reason = str(error).partition("Diagnostics:")[2].strip() or str(error)
        raise VerificationError(f"{what}: {reason[:600]}") from None


def _xla(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    import jax
    from jax.extend.backend import get_backend
    from jaxlib.xla_client import CompileOptions

    assert lowered.stablehlo is not None
    cpu, section = get_backend("cpu"), lowered.stablehlo

    def compile(refining: Sequence[str]) -> Runtime:
        passes = [*[QUANTIZED_TO_PLAIN] * section.quantized_types, *refining]
        artifact = after_passes((folder / program.file).read_bytes(), section.version, passes)
        with _failing_as("XLA cannot run the program", jax.errors.JaxRuntimeError):
            executable = cpu.compile_and_load(artifact, cpu.local_devices()[:1], CompileOptions())

        def run(arrays: Arguments) -> list[np.ndarray]:
            with _failing_as("XLA cannot run the program", jax.errors.JaxRuntimeError):
                results = executable.execute([jax.device_put(x, cpu.local_devices()[0]) for x in arrays])
                return [np.asarray(y) for y in results]

        return run

    return _compiling(compile, program)


def _iree(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    try:
        from iree import compiler, runtime
    except ImportError as error:
        raise InputError(
            f"a {lowered.target} program runs on IREE, which is not installed. "
            "Get it with `pip install 'hf2mlir[iree]'`."
        ) from error
    file, options = folder / program.mlir, {"target_backends": ["llvm-cpu"], "extra_args": IREE_FLAGS}

    def compile(refining: Sequence[str]) -> Runtime:
        with _failing_as("IREE cannot compile the program", compiler.CompilerToolError):
            if lowered.stablehlo and refining:
                binary = compiler.compile_str(
                    after_passes(file.read_bytes(), lowered.stablehlo.version, refining), **options
                )
            else:
                binary = compiler.compile_file(str(file), **options)
        module = runtime.load_vm_flatbuffer(binary, driver="local-sync")

        def run(arrays: Arguments) -> list[np.ndarray]:
            with _failing_as("IREE cannot run the program", RuntimeError, ValueError):
                results = module.main(*arrays)
            specs = zip(results if isinstance(results, tuple) else [results], program.outputs, strict=True)
            return [np.array(y.to_host()).view(numpy_type(spec.dtype)) for y, spec in specs]

        return run

    return _compiling(compile, program)


REFERENCE_MODEL = Runner("Arm's TOSA reference model", _reference_model, ("tosa",), 4e8)
XLA = Runner("XLA (CPU)", _xla, ("stablehlo",))
IREE = Runner("IREE (llvm-cpu)", _iree)
