"""Is a bundle whole, and does its manifest tell the truth about its programs?"""

from collections.abc import Sequence
from pathlib import Path

from compiler import files
from compiler.errors import VerificationError
from compiler.runtime import mlir
from compiler.runtime.samples import load_array
from compiler.runtime.weights import external_weights
from compiler.spec.manifest import Manifest, ProgramSpec, Size

# Zeros reach 0 dB, so such a floor checks nothing. Floats that are not equal stay under the other.
_LEAST_FLOOR_DB, _GREATEST_FLOOR_DB = 0.0, 300.0

Signature = list[tuple[str, Sequence[Size], str]]


def check_bundle(folder: Path, manifest: Manifest) -> None:
    """Files that the manifest does not list are the user's own, and are left alone."""
    _check_files(folder, manifest)
    for program in manifest.programs:
        _check_signature(folder, manifest, program)
        _check_samples(folder, program)


def _check_files(folder: Path, manifest: Manifest) -> None:
    needed = {name for program in manifest.programs for name in _files_of(program)}
    listed, present = manifest.files, set(files.names_under(folder))
    links = {name for name in present & set(listed) if (folder / name).is_symlink() or not (folder / name).is_file()}
    faults = {
        "missing": listed.keys() - present,
        "not a plain file": links,
        "not in the manifest": needed - listed.keys(),
        "wrong hash": {name for name in listed.keys() & present - links if files.sha256(folder / name) != listed[name]},
    }
    if found := [f"{fault}: {', '.join(sorted(names))}" for fault, names in faults.items() if names]:
        raise VerificationError("; ".join(found))


def _files_of(program: ProgramSpec) -> list[str]:
    samples = [f"{place}/{x.name}.npy" for place in program.samples for x in (*program.inputs, *program.outputs)]
    return [program.mlir, *program.needed_files, *program.deployed_files, *samples]


def _check_signature(folder: Path, manifest: Manifest, program: ProgramSpec) -> None:
    try:
        kind = mlir.main_of(mlir.read(folder / program.mlir, manifest)).attributes["function_type"].value
    except (mlir.ir.MLIRError, ValueError, KeyError) as error:
        raise VerificationError(f"{program.mlir} is no {manifest.target} program with a function main") from error
    arguments: Signature = [(x.name, x.shape, x.dtype) for x in program.inputs]
    arguments += [(name, x.shape, x.dtype.name) for name, x in external_weights(folder, program).items()]
    results: Signature = [(y.name, y.shape, y.dtype) for y in program.outputs]
    for role, stated, real in (("arguments", arguments, kind.inputs), ("results", results, kind.results)):
        if len(stated) != len(real):
            raise VerificationError(f"the manifest gives {program.name} {len(stated)} {role}, and it has {len(real)}")
        for (name, shape, dtype), actual in zip(stated, real, strict=True):
            sizes = [size if isinstance(size, int) else None for size in shape]
            is_signless = dtype == "uint8" and not manifest.stablehlo
            if mlir.tensor_type(actual) not in ((sizes, dtype), (sizes, "int8" if is_signless else dtype)):
                raise VerificationError(
                    f"the manifest gives {name} as {dtype} {list(shape)}, and in {program.mlir} it is {actual}"
                )


def _check_samples(folder: Path, program: ProgramSpec) -> None:
    if not program.samples:
        raise VerificationError(f"the program {program.name} has no samples")
    for output in program.outputs:
        if output.min_sqnr_db is not None and not _LEAST_FLOOR_DB < output.min_sqnr_db <= _GREATEST_FLOOR_DB:
            raise VerificationError(
                f"the floor of {output.name} is impossible: min_sqnr_db is {output.min_sqnr_db:g}, and must be above "
                f"{_LEAST_FLOOR_DB:g} and at most {_GREATEST_FLOOR_DB:g}"
            )
    for place, spec in ((place, spec) for place in program.samples for spec in (*program.inputs, *program.outputs)):
        shape = load_array(folder / place / f"{spec.name}.npy", spec, mapped=True).shape
        pairs = zip(spec.shape, shape, strict=False)
        if len(shape) != len(spec.shape) or any(isinstance(size, int) and size != real for size, real in pairs):
            raise VerificationError(f"{place}/{spec.name}.npy has shape {list(shape)}, not {spec.shape}")
