"""Complete a folder of program files into a bundle."""

from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec

from compiler.bundle.manifest_file import write_manifest
from compiler.runtime.samples import save_sample
from compiler.spec.manifest import FORMAT_VERSION, Lowered, Manifest, Source
from compiler.spec.variant import Variant
from compiler.spec.verification import Verified
from compiler.verify.exported import Exported

_TOOLS = ("hf2mlir", "torch", "transformers", "torch-mlir", "tosa-tools", "jaxlib", "iree-base-compiler")


def complete_bundle(
    folder: Path, exported: Exported, lowered: Lowered, verified: Verified | None, variant: Variant, source: Source
) -> None:
    lowered, source = exported.described(lowered), msgspec.convert(source, Source)
    degraded = exported.quantization is not None and exported.quantization.verdict == "over"
    exported.save_files(folder)
    for program in lowered.programs:
        for place, sample in zip(program.samples, exported.samples[program.name], strict=True):
            save_sample(folder / place, sample.arrays())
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
        warnings=exported.warnings + (verified.warnings if verified else []),
        versions=_versions(),
        files={},
    )
    write_manifest(folder, manifest)


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for tool in _TOOLS:
        try:
            versions[tool] = metadata.version(tool)
        except metadata.PackageNotFoundError:
            continue
    return versions
