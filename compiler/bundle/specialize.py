"""A static copy of a bundle with symbolic sizes, for runtimes that need fixed shapes."""

import logging
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load_file

from compiler.bundle.publishing import new_bundle
from compiler.bundle.writing import write_manifest
from compiler.errors import InputError, UnsupportedError, VerificationError
from compiler.runtime.agreement import shortfall, sqnr
from compiler.runtime.runners import open_program
from compiler.runtime.stablehlo_passes import refining_passes
from compiler.targets import mlir
from compiler.targets.stablehlo.files import deserialize, serialize

if TYPE_CHECKING:
    from compiler.runtime.bundle import Bundle

logger = logging.getLogger("compiler")

_ALIASES = {"batch_size": "batch", "sequence_length": "sequence"}
_SAMPLES = 2

Spec = dict[str, Any]


def specialize(bundle: "Bundle", out_dir: Path, sizes: Mapping[str, int]) -> Path:
    """The copy keeps the bundle's status only if it matches PyTorch's stored outputs, cut to the new sizes."""
    sizes = _checked_sizes(bundle.manifest["programs"], sizes)
    if out_dir.resolve().is_relative_to(bundle.path.resolve()):
        raise InputError("`out_dir` is the symbolic bundle, or inside it. Give another folder.")
    manifest = {key: value for key, value in bundle.manifest.items() if key != "files"} | {"specialized": sizes}
    with new_bundle(out_dir) as folder:
        _copy_shared_files(bundle, folder)
        programs, figures = [], {}
        for symbolic in bundle.manifest["programs"]:
            program = _refined(bundle, symbolic, sizes, folder)
            figures[program["name"]] = _add_samples(bundle, symbolic, program, folder)
            programs.append(program)
        manifest["programs"] = programs
        if not all(figures.values()):
            warning = (
                "no stored PyTorch output can be cut to these sizes, so the static bundle is unverified. "
                "Convert the model with fixed sizes to verify it."
            )
            logger.warning(warning)
            manifest |= {"status": "unverified", "verification": None, "warnings": [*manifest["warnings"], warning]}
        elif manifest["verification"]:
            found = [each["sqnr_db"] for outputs in figures.values() for each in outputs.values()]
            lowest = min((value for value in found if value is not None), default=None)
            manifest["verification"] = manifest["verification"] | {"min_sqnr_db": lowest, "programs": figures}
        write_manifest(folder, manifest)
    return out_dir


def _checked_sizes(programs: list[Spec], given: Mapping[str, int]) -> dict[str, int]:
    symbols = programs[0].get("symbols")
    if not symbols:
        raise InputError("this bundle has no symbolic size. Convert with `batch_size` or `sequence_length` as dynamic.")
    sizes = {_ALIASES.get(name, name): size for name, size in given.items()}
    if set(sizes) != set(symbols) or len(sizes) != len(given):
        example = ", ".join(f"{symbol}=1" for symbol in symbols)
        raise InputError(f"give one value for each symbolic size, as in specialize(out_dir, {example})")
    for symbol, size in sizes.items():
        low, high = symbols[symbol]["min"], symbols[symbol]["max"]
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or not low <= size <= high:
            raise InputError(f"{symbol} must be a whole number from {low} to {high}, not {size!r}")
    return {symbol: int(sizes[symbol]) for symbol in symbols}


def _copy_shared_files(bundle: "Bundle", folder: Path) -> None:
    """The external weights, the tokenizer and the like: all but the programs and their samples."""
    rewritten = {name for p in bundle.manifest["programs"] for name in (p["file"], f"{p['name']}.mlir")}
    for file in bundle.path.rglob("*"):
        name = file.relative_to(bundle.path).as_posix()
        if name in bundle.manifest["files"] and name not in rewritten and not name.startswith("samples/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)


def _refined(bundle: "Bundle", symbolic: Spec, sizes: Mapping[str, int], folder: Path) -> Spec:
    inputs = [spec | {"shape": [sizes.get(size, size) for size in spec["shape"]]} for spec in symbolic["inputs"]]
    source = bundle.path / symbolic["file"]
    module = deserialize(source.read_bytes())
    arguments = [(spec["shape"], spec["dtype"]) for spec in inputs]
    if external := symbolic.get("weights"):
        stored = load_file(bundle.path / external["file"])
        arguments += [(stored[name].shape, stored[name].dtype.name) for name in external["names"]]
    try:
        mlir.run_passes(module, refining_passes(arguments))
    except mlir.ir.MLIRError as error:
        raise UnsupportedError(f"StableHLO's passes cannot fix the sizes: {str(error)[:600]}") from None
    results = module.body.operations[0].type.results
    if not all(result.has_static_shape for result in results):
        raise VerificationError("an output's shape is still symbolic after refinement. Convert with fixed sizes.")
    outputs = [spec | {"shape": list(result.shape)} for spec, result in zip(symbolic["outputs"], results, strict=True)]
    ops = mlir.count_ops(module)
    file = folder / symbolic["file"]
    mlir.write_text(module, file.with_suffix(".mlir"))
    file.write_bytes(serialize(module, bundle.manifest["stablehlo"]["version"]))
    size = symbolic["bytes"] - source.stat().st_size + file.stat().st_size
    program = {key: value for key, value in symbolic.items() if key != "symbols"}
    return program | {"inputs": inputs, "outputs": outputs, "ops": ops, "bytes": size, "samples": []}


def _add_samples(bundle: "Bundle", symbolic: Spec, program: Spec, folder: Path) -> dict[str, Spec]:
    """Stores the samples that still hold at the new sizes, and returns each output's figures on them.

    The model is not at hand. But its rows are usually independent, and cutting off padding, or the end of a causal
    sequence, changes nothing before the cut. Where that is not so the cut sample does not match, and is left out.
    """
    runtime = open_program(folder, bundle.manifest, program)
    specs = list(zip(symbolic["inputs"] + symbolic["outputs"], program["inputs"] + program["outputs"], strict=True))
    agreement: dict[str, float] = {}
    for sample in symbolic["samples"]:
        tensors = {}
        for old, new in specs:
            stored = np.load(bundle.path / sample / f"{old['name']}.npy", mmap_mode="r")
            if (cut := _cut(stored, old["shape"], new["shape"])) is not None:
                tensors[old["name"]] = cut
        if len(tensors) < len(specs) or len(program["samples"]) == _SAMPLES:
            continue
        results = runtime([tensors[spec["name"]] for spec in program["inputs"]])
        pairs = [(spec, tensors[spec["name"]], y) for spec, y in zip(program["outputs"], results, strict=True)]
        if any(shortfall(expected, actual, spec["min_sqnr_db"]) for spec, expected, actual in pairs):
            continue
        place = f"samples/{program['name']}.{len(program['samples'])}"
        (folder / place).mkdir(parents=True)
        for name, array in tensors.items():
            np.save(folder / place / f"{name}.npy", array)
        program["samples"].append(place)
        for spec, expected, actual in pairs:
            agreement[spec["name"]] = min(agreement.get(spec["name"], math.inf), sqnr(expected, actual))
    return {name: {"sqnr_db": round(found, 1) if math.isfinite(found) else None} for name, found in agreement.items()}


def _cut(array: np.ndarray, symbolic: list[int | str], wanted: list[int]) -> np.ndarray | None:
    """`array` in the wanted shape, with rows repeated as needed, or None if another axis is too short."""
    if any(have < want and name != "batch" for have, want, name in zip(array.shape, wanted, symbolic, strict=True)):
        return None
    array = array[(*map(slice, wanted), ...)]
    for axis in (axis for axis, name in enumerate(symbolic) if name == "batch"):
        array = array.take(np.arange(wanted[axis]), axis, mode="wrap")
    return np.array(array, order="C")
