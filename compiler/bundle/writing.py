"""Complete a folder of program files into a bundle."""

import shutil
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec

from compiler.bundle.manifest_file import write_manifest
from compiler.files import without_folders
from compiler.runtime.samples import load_array, save_sample
from compiler.spec.manifest import FORMAT_VERSION, Lowered, Manifest, ProgramSpec, Source
from compiler.spec.variant import Variant
from compiler.spec.verification import Verified
from compiler.verify.exported import Exported

_TOOLS = ("hf2mlir", "torch", "transformers", "torch-mlir", "tosa-tools", "jaxlib", "iree-base-compiler")


def complete_bundle(
    folder: Path, exported: Exported, lowered: Lowered, verified: Verified | None, variant: Variant, source: Source
) -> None:
    lowered = exported.described(lowered)
    degraded = exported.quantization is not None and exported.quantization.verdict == "over"
    exported.save_files(folder)
    for program in lowered.programs:
        for place, sample in zip(program.samples, exported.samples[program.name], strict=True):
            save_sample(folder / place, sample.arrays())
    if exported.model.generation is None:  # a KV cache starts empty, whatever its samples hold
        lowered = lowered.but(programs=[_with_initial_state(program, folder) for program in lowered.programs])
    manifest = Manifest(
        **msgspec.structs.asdict(lowered),
        format_version=FORMAT_VERSION,
        name=variant.name,
        quantize=variant.recipe.name,
        status="unverified" if verified is None else "degraded" if degraded else "verified",
        source=source,
        model=exported.model,
        quantization=exported.quantization,
        verification=verified.verification if verified else None,
        warnings=list(map(without_folders, exported.warnings + (verified.warnings if verified else []))),
        versions=_versions(),
        files={},
    )
    write_manifest(folder, manifest)


def _with_initial_state(program: ProgramSpec, folder: Path) -> ProgramSpec:
    """The first sample is a module's first call."""
    inputs = []
    for spec in program.inputs:
        first = folder / program.samples[0] / f"{spec.name}.npy"
        if spec.carried_from in {output.name for output in program.outputs} and load_array(first, spec).any():
            spec = spec.but(initial=shutil.copyfile(first, folder / f"{program.name}.{spec.name}.npy").name)
        inputs.append(spec)
    return program.but(inputs=inputs)


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for tool in _TOOLS:
        try:
            versions[tool] = metadata.version(tool)
        except metadata.PackageNotFoundError:
            continue
    return versions
