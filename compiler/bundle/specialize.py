"""A static copy of a bundle with symbolic sizes, for runtimes that need fixed shapes."""

import logging
import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np

from compiler.bundle.manifest_file import write_manifest
from compiler.bundle.publishing import new_bundle
from compiler.errors import InputError, UnsupportedError, VerificationError
from compiler.runtime import mlir
from compiler.runtime.programs import Programs
from compiler.runtime.runners import open_program
from compiler.runtime.samples import Arrays, Replayed, replay, save_sample, stored_samples
from compiler.runtime.stablehlo_passes import refining_passes
from compiler.runtime.weights import external_weights
from compiler.spec.manifest import ProgramSpec, Size
from compiler.spec.verification import OutputAgreement

logger = logging.getLogger("compiler")

_ALIASES = {"batch_size": "batch", "sequence_length": "sequence"}
_SAMPLES = 2


def specialize(bundle: Programs, out_dir: Path, sizes: Mapping[str, int]) -> Path:
    """The copy keeps the bundle's status only if it matches PyTorch's stored outputs, cut to the new sizes."""
    sizes = _checked_sizes(bundle.spec.programs, sizes)
    if out_dir.resolve().is_relative_to(bundle.path.resolve()):
        raise InputError("`out_dir` is the symbolic bundle, or inside it. Give another folder.")
    copied = [name for name in bundle.spec.files if name != "README.md"]
    with new_bundle(out_dir) as folder, bundle.reading(copied):  # or damage would get a new hash
        _copy_shared_files(bundle, folder)
        programs, figures, misses = [], {}, list[str]()
        for symbolic in bundle.spec.programs:
            programs.append(_refined(bundle, symbolic, sizes, folder))
            figures[symbolic.name] = _add_samples(bundle, symbolic, programs[-1], folder, misses)
        model = bundle.spec.model if len(programs) > 1 else msgspec.structs.replace(bundle.spec.model, buckets=None)
        manifest = bundle.spec.but(programs=programs, model=model, specialized=sizes)
        if misses or not all(figures.values()):
            reason = misses[0] if misses else "no stored PyTorch output can be cut to these sizes"
            warning = f"{reason}, so the static bundle is unverified. Convert the model with fixed sizes to verify it."
            logger.warning(warning)
            manifest = manifest.but(status="unverified", verification=None, warnings=[*manifest.warnings, warning])
        elif manifest.verification:
            found = [each.sqnr_db for outputs in figures.values() for each in outputs.values()]
            lowest = min((value for value in found if value is not None), default=None)
            verification = msgspec.structs.replace(manifest.verification, min_sqnr_db=lowest, programs=figures)
            manifest = manifest.but(verification=verification)
        write_manifest(folder, manifest)
    return out_dir


def _checked_sizes(programs: list[ProgramSpec], given: Mapping[str, int]) -> dict[str, int]:
    symbols = programs[0].symbols
    if not symbols:
        raise InputError("this bundle has no symbolic size. Convert with `batch_size` or `sequence_length` as dynamic.")
    sizes = {_ALIASES.get(name, name): size for name, size in given.items()}
    if set(sizes) != set(symbols) or len(sizes) != len(given):
        example = ", ".join(f"{symbol}=1" for symbol in symbols)
        raise InputError(f"give one value for each symbolic size, as in specialize(out_dir, {example})")
    for symbol, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or int(size) not in symbols[symbol]:
            raise InputError(f"{symbol} must be a whole number from {symbols[symbol]}, not {size!r}")
    return {symbol: int(sizes[symbol]) for symbol in symbols}


def _copy_shared_files(bundle: Programs, folder: Path) -> None:
    """The external weights, the tokenizer and the like: all but the programs and their samples."""
    rewritten = {name for p in bundle.spec.programs for name in (p.file, f"{p.name}.mlir")}
    for file in bundle.path.rglob("*"):
        name = file.relative_to(bundle.path).as_posix()
        if name in bundle.spec.files and name not in rewritten and not name.startswith("samples/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def _refined(bundle: Programs, symbolic: ProgramSpec, sizes: Mapping[str, int], folder: Path) -> ProgramSpec:
    assert bundle.spec.stablehlo is not None
    inputs = [spec.but(shape=[sizes.get(str(size), size) for size in spec.shape]) for spec in symbolic.inputs]
    source, file = bundle.path / symbolic.file, folder / symbolic.file
    module = mlir.deserialize(source.read_bytes())
    weights = [(list(weight.shape), weight.dtype.name) for weight in external_weights(bundle.path, symbolic).values()]
    try:
        mlir.run_passes(module, refining_passes([*((spec.shape, spec.dtype) for spec in inputs), *weights]))
    except mlir.ir.MLIRError as error:
        raise UnsupportedError(f"StableHLO's passes cannot fix the sizes: {str(error)[:600]}") from None
    results = module.body.operations[0].type.results
    if not all(result.has_static_shape for result in results):
        raise VerificationError("an output's shape is still symbolic after refinement. Convert with fixed sizes.")
    outputs = [spec.but(shape=list(result.shape)) for spec, result in zip(symbolic.outputs, results, strict=True)]
    ops = mlir.count_ops(module)
    mlir.write_text(module, file.with_suffix(".mlir"))
    file.write_bytes(mlir.serialize(module, bundle.spec.stablehlo.version))
    size = symbolic.bytes - source.stat().st_size + file.stat().st_size
    return symbolic.but(inputs=inputs, outputs=outputs, ops=ops, symbols={}, bytes=size, samples=[])


def _add_samples(
    bundle: Programs, symbolic: ProgramSpec, program: ProgramSpec, folder: Path, misses: list[str]
) -> dict[str, OutputAgreement]:
    """Runs every stored sample that can be cut to the new sizes, keeps a few, and gives each output's figures.

    The model is not at hand. But its rows are usually independent, and cutting off padding, or the end of a causal
    sequence, changes nothing before the cut. A sample is excused only where that is shown not to be so.
    """
    worst: dict[str, float] = {}
    runtime = open_program(folder, bundle.spec, program)
    for place, whole in zip(symbolic.samples, stored_samples(bundle.path, symbolic), strict=True):
        if (sample := _cut_sample(whole, symbolic, program)) is None:
            continue
        (call,) = replay(runtime, program, [sample])
        if miss := call.miss():
            if all(sample[name].shape == whole[name].shape for name in whole):
                raise VerificationError(f"on {place}, which has these very sizes, {miss}. Convert the model again.")
            if not _needs_what_is_cut(bundle, symbolic, program, whole, sample):
                misses.append(f"on {place} cut to these sizes, {miss}")
            continue
        worst = {name: min(worst.get(name, math.inf), found) for name, found in call.agreement().items()}
        if len(program.samples) < _SAMPLES:
            program.samples.append(f"samples/{program.name}.{len(program.samples)}")
            save_sample(folder / program.samples[-1], sample)
    return {name: OutputAgreement(round(found, 1) if math.isfinite(found) else None) for name, found in worst.items()}


def _needs_what_is_cut(
    bundle: Programs, symbolic: ProgramSpec, static: ProgramSpec, whole: Arrays, cut: Arrays
) -> bool:
    """Whether the outputs that are kept depend on the inputs that are not.

    That is asked of the symbolic program at the sample's own sizes, where it was verified.
    """
    changed = dict(whole)
    for name in (spec.name for spec in symbolic.inputs if spec.name != "attention_mask"):
        for axis, (size, kept) in enumerate(zip(whole[name].shape, cut[name].shape, strict=True)):
            changed[name] = changed[name].take(np.arange(size) % kept, axis) if kept < size else changed[name]
    as_stored, with_other_ends = replay(bundle.runtime(symbolic.name), symbolic, [whole, changed])
    kept_outputs = _cut_sample({**changed, **with_other_ends.outputs}, symbolic, static) or {}
    return not as_stored.miss() and bool(Replayed(static, cut, kept_outputs).miss())


def _cut_sample(sample: Arrays, symbolic: ProgramSpec, program: ProgramSpec) -> Arrays | None:
    specs = zip((*symbolic.inputs, *symbolic.outputs), (*program.inputs, *program.outputs), strict=True)
    cuts = {old.name: _cut(sample[old.name], old.shape, list(map(int, new.shape))) for old, new in specs}
    kept = {name: cut for name, cut in cuts.items() if cut is not None}
    return kept if len(kept) == len(cuts) else None


def _cut(array: np.ndarray, symbolic: list[Size], wanted: list[int]) -> np.ndarray | None:
    """`array` in the wanted shape, with rows repeated as needed, or None if another axis is too short."""
    if any(have < want and name != "batch" for have, want, name in zip(array.shape, wanted, symbolic, strict=True)):
        return None
    array = array[(*map(slice, wanted), ...)]
    for axis in (axis for axis, name in enumerate(symbolic) if name == "batch"):
        array = array.take(np.arange(wanted[axis]), axis, mode="wrap")
    return np.array(array, order="C")
