"""Verifying an artifacts directory that came from elsewhere, with no cache and no model."""

from pathlib import Path

from compiler import files
from compiler.errors import InputError, VerificationError
from compiler.spec.manifest import MANIFEST
from pipelines.execution import isolation, preloading
from pipelines.execution.run import Run
from pipelines.results import index, terminal


def check_directory(run: Run) -> bool:
    entries = index.read(run.artifacts)
    if entries is None:
        raise InputError(f"{run.artifacts / 'index.json'} is missing or damaged; is --artifacts-dir the right folder?")
    indexed = {entry.label for entry in entries}
    strays = [entry for entry in index.found_on_disk(run.artifacts) if entry.label not in indexed]
    checked = bad = 0
    for entry in [*entries, *strays]:
        label = entry.label
        if not (entry.path or entry.stale_path):
            terminal.say(f"{label}: no bundle; its conversion failed in {entry.stage}")
            continue
        problem = "it is not in the index" if label not in indexed else _problem(run, entry)
        remark = "" if entry.status == "verified" else f" ({'stale' if entry.stale_path else entry.status})"
        terminal.say(f"{label}: FAILED: {problem}" if problem else f"{label}: ok{remark}")
        checked += 1
        bad += problem is not None
    terminal.say(f"\n{checked - bad} of {checked} bundles are whole and reproduce their samples")
    return checked > 0 and bad == 0


def _problem(run: Run, entry: index.Entry) -> str | None:
    folder = run.artifacts / entry.label
    try:
        _check_files(folder, entry)
    except (VerificationError, OSError) as error:
        return isolation.describe(error)
    preloading.preload(with_transformers=False)
    return isolation.call(lambda: _replay(folder), run.stage_timeout).error


def _check_files(folder: Path, entry: index.Entry) -> None:
    if (manifest := index.manifest_of(folder)) is None:
        raise VerificationError(f"{MANIFEST} is missing or damaged")
    listed, program_sha256 = manifest.files, index.program_sha256(manifest)
    present = set(files.names_under(folder)) - {MANIFEST}
    links = {name for name in present if (folder / name).is_symlink() or not (folder / name).is_file()}
    faults = {
        "missing": listed.keys() - present,
        "not a plain file": links,
        "not in the manifest": present - listed.keys(),
        "wrong hash": {name for name in listed.keys() & present - links if files.sha256(folder / name) != listed[name]},
    }
    if found := [f"{fault}: {', '.join(sorted(names))}" for fault, names in faults.items() if names]:
        raise VerificationError("; ".join(found))
    if entry.path and (entry.program_sha256, entry.status) != (program_sha256, manifest.status):
        raise VerificationError("it is not the bundle that the index describes")


def _replay(folder: Path) -> None:
    from compiler.runtime.manifests import read_manifest
    from compiler.runtime.runners import open_program
    from compiler.runtime.samples import replay, stored_samples

    manifest = read_manifest(folder)
    for program in manifest.programs:
        if not program.samples:
            raise VerificationError(f"the program {program.name} has no samples")
        names = [f"{place}/{x.name}.npy" for place in program.samples for x in (*program.inputs, *program.outputs)]
        if unlisted := next((name for name in names if name not in manifest.files), None):
            raise VerificationError(f"{unlisted} is not among the bundle's files")
        calls = replay(open_program(folder, manifest, program), program, stored_samples(folder, program))
        for place, call in zip(program.samples, calls, strict=True):
            if miss := call.miss():
                raise VerificationError(f"on {place}, {miss}")
