"""Complete a folder of program files into a bundle."""

import filecmp
import shutil
from collections import defaultdict
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec

from compiler.bundle.firmware import with_header
from compiler.bundle.manifest_file import write_manifest
from compiler.files import link_or_copy, without_folders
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
    over_with_cache = _over_budget_with_cache(exported, variant.recipe.max_loss)
    degraded = over_with_cache or (exported.quantization is not None and exported.quantization.verdict == "over")
    warnings = exported.warnings + over_with_cache + (verified.warnings if verified else [])
    exported.save_files(folder)
    for program in lowered.programs:
        for place, sample in zip(program.samples, exported.samples[program.name], strict=True):
            save_sample(folder / place, sample.arrays())
    if exported.model.generation is not None:
        _link_repeated_caches(folder, lowered)
    else:  # a KV cache starts empty, whatever its samples hold
        lowered = lowered.but(programs=[_with_initial_state(program, folder) for program in lowered.programs])
    programs = [with_header(each, variant.name, exported.samples[each.name][0], folder) for each in lowered.programs]
    manifest = Manifest(
        **msgspec.structs.asdict(lowered.but(programs=programs)),
        format_version=FORMAT_VERSION,
        name=variant.name,
        quantize=variant.recipe.name,
        status="unverified" if verified is None else "degraded" if degraded else "verified",
        source=source,
        model=exported.model,
        quantization=exported.quantization,
        verification=verified.verification if verified else None,
        warnings=list(map(without_folders, warnings)),
        versions=_versions(),
        files={},
    )
    write_manifest(folder, manifest)


def _over_budget_with_cache(exported: Exported, max_loss: float | None) -> list[str]:
    """A warning, if the loss of a narrow KV cache and that of the recipe together exceed the budget."""
    cache = exported.model.generation.cache_quality if exported.model.generation else None
    if cache is None or max_loss is None or cache.data == "synthetic":
        return []
    recipe = exported.quantization.quality if exported.quantization else None
    if (total := cache.loss + max(recipe.loss if recipe else 0, 0)) <= max_loss:
        return []
    together = f", and with the recipe's {total:.1%}" if recipe else ""
    return [
        f"the narrow KV cache took {cache.metric} from {cache.float_value:.4g} to {cache.value:.4g}. That is a loss of "
        f"{cache.loss:.1%}{together}, over the budget of {max_loss:.1%}. Choose a wider kv_cache.dtype, or raise "
        "max_loss."
    ]


def _link_repeated_caches(folder: Path, lowered: Lowered) -> None:
    """The cache that one sample gives is the one that the next takes, so it is stored once."""
    given: dict[str, list[Path]] = defaultdict(list)
    for program in lowered.programs:
        for place in (folder / sample for sample in program.samples):
            for spec in program.inputs:
                file, earlier = place / f"{spec.name}.npy", reversed(given[spec.carried_from or ""])
                if same := next((other for other in earlier if filecmp.cmp(file, other, shallow=False)), None):
                    file.unlink()
                    link_or_copy(same, file)
            for output in program.outputs:
                given[output.name].append(place / f"{output.name}.npy")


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
