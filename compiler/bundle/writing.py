"""Complete a folder of program files into a bundle."""

from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from compiler.bundle.manifest_file import write_manifest
from compiler.runtime.samples import save_sample
from compiler.spec.manifest import FORMAT_VERSION, Manifest
from compiler.spec.variant import Variant
from compiler.verify.exported import Exported
from compiler.verify.outputs import program_array

_TOOLS = ("hf2mlir", "torch", "transformers", "torch-mlir", "tosa-tools", "jaxlib", "iree-base-compiler")


def write_samples(exported: Exported, folder: Path) -> None:
    for program, samples in exported.samples.items():
        for index, sample in enumerate(samples):
            arrays = {name: program_array(name, tensor) for name, tensor in (sample.inputs | sample.expected).items()}
            save_sample(folder / "samples" / f"{program}.{index}", arrays)


def described_programs(exported: Exported, lowered: dict[str, Any]) -> list[dict[str, Any]]:
    """The manifest's "programs": what lowering says of each, with its samples and the agreement to expect."""
    programs = []
    for program in lowered["programs"]:
        name = program["name"]
        outputs = [s | {"min_sqnr_db": exported.tolerances[name][s["name"]].to_expected} for s in program["outputs"]]
        samples = [f"samples/{name}.{index}" for index in range(len(exported.samples[name]))]
        programs.append(program | {"outputs": outputs, "samples": samples})
    return programs


def complete_bundle(
    folder: Path,
    exported: Exported,
    lowered: dict[str, Any],
    verification: dict[str, Any] | None,
    variant: Variant,
    source: dict[str, Any],
) -> None:
    quantization = exported.sections["quantization"]
    degraded = bool(quantization and quantization["message"])
    verification = verification and dict(verification)
    warnings = exported.sections["warnings"] + (verification.pop("warnings") if verification else [])
    manifest = {
        "format_version": FORMAT_VERSION,
        "name": variant.name,
        "quantize": variant.recipe.name,
        "status": "unverified" if verification is None else "degraded" if degraded else "verified",
        **lowered,
        "programs": described_programs(exported, lowered),
        "source": source,
        "model": exported.sections["model"],
        "quantization": quantization,
        "verification": verification,
        "warnings": warnings,
        "versions": _versions(),
        "files": {},
    }
    exported.save_files(folder)
    write_samples(exported, folder)
    write_manifest(folder, msgspec.convert(msgspec.to_builtins(manifest), Manifest, str_keys=True))


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for tool in _TOOLS:
        try:
            versions[tool] = metadata.version(tool)
        except metadata.PackageNotFoundError:
            continue
    return versions
