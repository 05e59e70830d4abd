"""Complete a folder of program files into a bundle."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from compiler.bundle.readme import readme
from compiler.runtime.bundle import FORMAT_VERSION, MANIFEST
from compiler.spec.variant import Variant
from compiler.verify.exported import Exported
from compiler.verify.outputs import program_array

_TOOLS = ("hf2mlir", "torch", "transformers", "torch-mlir", "tosa-tools", "jaxlib", "iree-base-compiler")


def write_samples(exported: Exported, folder: Path) -> None:
    for program, samples in exported.samples.items():
        for index, sample in enumerate(samples):
            place = folder / "samples" / f"{program}.{index}"
            place.mkdir(parents=True)
            for name, tensor in (sample.inputs | sample.expected).items():
                np.save(place / f"{name}.npy", program_array(name, tensor))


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
    }
    exported.save_files(folder)
    write_samples(exported, folder)
    write_manifest(folder, manifest)


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Write the README, and then the manifest with the hash of every other file."""
    (folder / "README.md").write_text(readme(manifest), encoding="utf-8")
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    with ThreadPoolExecutor(2) as pool:
        files = {
            path.relative_to(folder).as_posix(): digest
            for path, digest in zip(paths, pool.map(_sha256, paths), strict=True)
        }
    text = json.dumps(manifest | {"files": files}, indent=1, allow_nan=False)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _versions() -> dict[str, str]:
    versions = {}
    for tool in _TOOLS:
        try:
            versions[tool] = metadata.version(tool)
        except metadata.PackageNotFoundError:
            continue
    return versions
