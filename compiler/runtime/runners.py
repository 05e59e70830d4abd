"""Each target's own runtime, called on the file that ships."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError, VerificationError, install_command
from compiler.runtime import xla_cache
from compiler.runtime.stablehlo_passes import QUANTIZED_TO_PLAIN, after_passes, refining_passes
from compiler.runtime.weights import external_weights, numpy_type
from compiler.spec.deployments import DEPLOYMENTS
from compiler.spec.manifest import Lowered, ProgramSpec, Tensor
from compiler.spec.targets import DEFAULT_STABLEHLO_VERSION, TARGETS

Arguments = Sequence[np.ndarray]
Runtime = Callable[[Arguments], list[np.ndarray]]
# An array in a runner's own memory.
Buffer = Any

# By default XLA dequantizes every weight before it uses the first.
XLA_OPTIONS = [("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")]
# It also leaves half of an AVX-512 register unused. With whole ones its arctangent is wrong, so that does without.
_WHOLE_REGISTERS, _ARCTANGENT = ("xla_cpu_prefer_vector_width", 512), b"atan2"
_MOST_SHAPES, _MOST_BYTES_OF_SHAPES = 64, 1 << 29
IREE_FLAGS = ["--iree-llvmcpu-target-cpu=host", "--mlir-print-op-on-diagnostic=false"]


@dataclass(frozen=True)
class Runner:
    title: str
    # From a bundle's folder and one of its programs to a function of all its arguments, external weights included.
    # It reads or maps the files at once: by the time of a call, the folder may hold another model.
    load: Callable[[Path, Lowered, ProgramSpec], Runtime]
    # None for one that takes every target.
    targets: tuple[str, ...] | None = None
    # Roughly, on one core: enough to tell seconds from hours.
    multiplications_per_second: float = 2e10
    # To and from what the loaded function takes and gives, where that is not NumPy arrays.
    place: Callable[[np.ndarray], Buffer] = lambda array: array
    fetch: Callable[[Buffer], np.ndarray] = np.asarray
    # Its file has or reads the external weights, so `load` gives a function of the inputs alone.
    holds_weights: bool = False


def runner_of(name: str) -> Runner:
    """A target's own runner, or that of the files of one value of `deploy`."""
    return pkgutil.resolve_name(str((TARGETS.get(name) or DEPLOYMENTS[name]).runner))


@dataclass(frozen=True)
class OpenProgram:
    """A function from a program's inputs to its outputs, both in the manifest's order. It checks nothing."""

    spec: ProgramSpec
    runner: Runner
    # The same on buffers, so that a cache need not leave the device. It may use up an input that has `from`.
    on_device: Callable[[list[Buffer]], list[Buffer]]

    def __call__(self, arrays: Arguments) -> list[np.ndarray]:
        results = self.on_device([self.place(x, spec) for x, spec in zip(arrays, self.spec.inputs, strict=True)])
        return [self.fetch(y, spec) for y, spec in zip(results, self.spec.outputs, strict=True)]

    def place(self, array: Any, spec: Tensor) -> Buffer:
        return self.runner.place(np.array(array, dtype=numpy_type(spec.dtype), order="C"))

    def fetch(self, buffer: Buffer, spec: Tensor) -> np.ndarray:
        array = self.runner.fetch(buffer)
        # A runtime without unsigned types gives the same bytes as signed.
        return array.view(np.uint8) if (spec.dtype, array.dtype) == ("uint8", np.int8) else array


def open_program(
    folder: Path,
    lowered: Lowered,
    program: ProgramSpec,
    runner: Runner | None = None,
    placed: dict[str, Buffer] | None = None,
) -> OpenProgram:
    """Programs that are opened with one `placed` share their external weights on the device."""
    runner, placed = runner or runner_of(lowered.target), {} if placed is None else placed
    stored = {} if runner.holds_weights else external_weights(folder, program)
    placed |= {name: runner.place(weight) for name, weight in stored.items() if name not in placed}
    weights, run = [placed[name] for name in stored], runner.load(folder, lowered, program)
    return OpenProgram(program, runner, lambda buffers: run(buffers + weights))


def _mapped(file: Path) -> memoryview:
    """A file's bytes as they are now, even after a new conversion has replaced it. They are read only when used."""
    return np.memmap(file, np.uint8, "r").data


def _reference_model(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    from compiler.runtime.reference_model import run_flatbuffer  # these need tosa-tools
    from compiler.runtime.tosa_pieces import Pieces

    pieces = Pieces(_mapped(folder / program.file))

    def run(arrays: Arguments) -> list[np.ndarray]:
        # It takes the floats that NumPy itself lacks as unsigned integers.
        words = [x.view(f"u{x.itemsize}") if x.dtype.name.startswith(("bfloat", "float8")) else x for x in arrays]
        outputs = pieces.run(words, run_flatbuffer)
        specs = zip(outputs, program.outputs, strict=True)
        return [np.asarray(y).reshape(-1).view(numpy_type(s.dtype)).reshape([*map(int, s.shape)]) for y, s in specs]

    return run


def _compiling(compile: Callable[[Sequence[str]], Runtime], program: ProgramSpec, size: int) -> Runtime:
    """A runtime that compiles once or, with symbolic sizes, for each new shape.

    `compile` takes the passes to run first.

    The shapes that were used last are kept. Each holds a copy of the program's constants, which have `size` bytes.
    """
    if not program.symbols:
        return compile([])

    @functools.lru_cache(max(min(_MOST_SHAPES, _MOST_BYTES_OF_SHAPES // size), 1))
    def compiled(*types: tuple[tuple[int, ...], np.dtype]) -> Runtime:
        return compile(refining_passes([(shape, dtype.name) for shape, dtype in types]))

    return lambda arrays: compiled(*((tuple(x.shape), x.dtype) for x in arrays))(arrays)


@contextlib.contextmanager
def _failing_as(what: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        reason = str(error).partition("Diagnostics:")[2].strip() or str(error)
        raise VerificationError(f"{what}: {reason[:600]}") from None


def _xla(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    import jax

    from compiler.runtime import xla_rewrites

    assert lowered.stablehlo is not None
    section, stored, weights = lowered.stablehlo, _mapped(folder / program.file), list[Buffer]()
    version, rewrite = section.version, None

    def take_out_weights(module: Any) -> None:
        weights.extend(map(_to_xla, xla_rewrites.take_out_weights(module)))

    if program.symbols:
        stored = memoryview(after_passes(bytes(stored), version, [], take_out_weights))
        version = DEFAULT_STABLEHLO_VERSION
        rewrite = xla_rewrites.use_unsigned_products if "avx512_vnni" in xla_cache.cpu_features() else None

    def compile(refining: Sequence[str]) -> Runtime:
        passes = [*[QUANTIZED_TO_PLAIN] * section.quantized_types, *refining]
        with _failing_as("XLA cannot run the program", jax.errors.JaxRuntimeError):
            artifact = after_passes(bytes(stored), version, passes, rewrite)
            executable = xla_cache.compiled(artifact, XLA_OPTIONS + [_WHOLE_REGISTERS] * (_ARCTANGENT not in artifact))

        def run(arrays: Arguments) -> list[np.ndarray]:
            with _failing_as("XLA cannot run the program", jax.errors.JaxRuntimeError):
                results = executable.execute(arrays)
                return jax.block_until_ready(results[:1]) + results[1:]  # so that a failure shows here

        return run

    run = _compiling(compile, program, len(stored))
    return lambda arrays: run([*arrays, *weights])


def _to_xla(array: np.ndarray) -> Buffer:
    import jax

    return jax.device_put(array, jax.local_devices(backend="cpu")[0])


def _iree_packages() -> tuple[Any, Any]:
    try:
        from iree import compiler, runtime
    except ImportError as error:
        raise InputError(
            f"this program runs on IREE, which is not installed. Run {install_command('iree')}."
        ) from error
    return compiler, runtime


def for_iree(program: bytes, lowered: Lowered, refining: Sequence[str] = ()) -> bytes:
    """A program's bytecode, in a form that IREE compiles."""
    if not lowered.stablehlo:
        return program
    from compiler.runtime import iree_rewrites

    return after_passes(program, lowered.stablehlo.version, refining, iree_rewrites.rewrite)


def _to_iree(array: np.ndarray) -> Buffer:
    runtime = _iree_packages()[1]
    return runtime.asdevicearray(runtime.get_device("local-sync"), array)


def _iree(folder: Path, lowered: Lowered, program: ProgramSpec) -> Runtime:
    compiler, runtime = _iree_packages()
    stored, options = _mapped(folder / program.mlir), {"target_backends": ["llvm-cpu"], "extra_args": IREE_FLAGS}

    def compile(refining: Sequence[str]) -> Runtime:
        with _failing_as("IREE cannot compile the program", compiler.CompilerToolError):
            binary = compiler.compile_str(for_iree(bytes(stored), lowered, refining), **options)
        module = runtime.load_vm_flatbuffer(binary, driver="local-sync")

        def run(arrays: Arguments) -> list[np.ndarray]:
            with _failing_as("IREE cannot run the program", RuntimeError, ValueError):
                results = module.main(*arrays)
            return list(results) if isinstance(results, tuple) else [results]

        return run

    return _compiling(compile, program, len(stored))


REFERENCE_MODEL = Runner("Arm's TOSA reference model", _reference_model, ("tosa",), 4e8)
XLA = Runner("XLA (CPU)", _xla, ("stablehlo",), place=_to_xla)
IREE = Runner("IREE (llvm-cpu)", _iree, place=_to_iree, fetch=lambda buffer: np.array(buffer.to_host()))
