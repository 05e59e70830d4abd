"""index.json: this run's outcomes, merged with what earlier runs left."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from compiler import files
from compiler.spec.manifest import MANIFEST, Manifest, Status
from compiler.spec.quality import Verdict
from compiler.spec.recipes import NONE
from compiler.spec.variant import Variant
from pipelines import records
from pipelines.cache import keys
from pipelines.execution.run import Outcome

NAME, LOGS = "index.json", "_logs"


class Made(Struct, kw_only=True, omit_defaults=True):
    """A program, and short digests of what it was made from."""

    program_sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")] | None = None
    inputs: dict[str, str] | None = None


class Entry(Made):
    """A bundle has `path`, `program_sha256` and `change`. A failure has `stage` and `error` instead."""

    name: str
    quantize: str
    target: str
    status: Status | Literal["failed"]
    listed: Annotated[bool, Meta(description="Whether the last ConvertAll list has it")]
    path: Annotated[str, Meta(description="The bundle's folder, relative to the index")] | None = None
    commit: str | UnsetType | None = UNSET
    quality: Annotated[Verdict, Meta(description="Of a quantized bundle, against its budget")] | None = None
    deployed: Annotated[dict[str, Status], Meta(description="By device: verified if all of its files are")] = {}
    change: Literal["new", "same", "changed"] | None = None
    cause: Annotated[str, Meta(description="Why the program changed")] | None = None
    seconds: Annotated[dict[str, float], Meta(description="What each stage took when it last ran")] | None = None
    peak_memory: Annotated[dict[str, int], Meta(description="In bytes, without mapped files")] = {}
    ran: Annotated[list[str], Meta(description="The stages that were not cached when last asked for")] | None = None
    warnings: list[str] = []
    stage: str = ""
    error: str = ""
    log: Annotated[str, Meta(description="The failure's log, relative to the index")] | None = None
    stale_path: Annotated[str, Meta(description="An earlier bundle that is still there")] | None = None
    last_bundle: Annotated[Made, Meta(description="What the next success is compared with")] | None = None

    @property
    def label(self) -> str:
        return f"{self.name}/{self.quantize}/{self.target}"

    @property
    def is_sound(self) -> bool:
        """An index may come from anyone, and must not lead outside its directory."""
        parts = self.label.split("/")
        is_inside = len(parts) == 3 and all(part.strip(".") for part in parts)
        is_complete = bool(self.stage if self.status == "failed" else self.path)
        return is_inside and is_complete and {self.path, self.stale_path} <= {None, self.label}


class Index(Struct):
    """The bundles of an hf2mlir artifacts directory."""

    format_version: Literal[1]
    bundles: list[Entry]
    reports: Annotated[dict[str, str], Meta(description="Their SHA-256, by which an edited report is known")] = {}


def load(artifacts: Path) -> Index | None:
    """The directory's index, or None if it is missing or damaged."""
    with suppress(msgspec.ValidationError):
        index = msgspec.convert(files.read_object(artifacts / NAME), Index)
        return index if all(entry.is_sound for entry in index.bundles) else None
    return None


def read(artifacts: Path) -> list[Entry] | None:
    return index.bundles if (index := load(artifacts)) else None


def write(artifacts: Path, index: Index) -> None:
    records.write_text(artifacts / NAME, json.dumps(msgspec.to_builtins(index), indent=2) + "\n")


def manifest_of(folder: Path) -> Manifest | None:
    """A damaged bundle must not cost the others their report."""
    with suppress(OSError, ValueError, RecursionError):
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
        return manifest if set(program_files(manifest)) <= manifest.files.keys() else None
    return None


def program_files(manifest: Manifest) -> list[str]:
    weights = [program.weights.file for program in manifest.programs if program.weights]
    return list(dict.fromkeys([*(program.file for program in manifest.programs), *weights]))


def program_sha256(manifest: Manifest) -> str:
    """The hash of the program's file; for several programs, or external weights, a digest of all their hashes."""
    hashes = [manifest.files[name] for name in program_files(manifest)]
    return hashes[0] if len(hashes) == 1 else records.digest(hashes)


def found_on_disk(artifacts: Path) -> list[Entry]:
    """Entries for the bundles that are there, to stand in for an index that was lost."""
    folders = sorted(file.parent for file in artifacts.glob(f"*/*/[!.]*/{MANIFEST}"))
    found = [_published(artifacts, *folder.parts[-3:]) for folder in folders]
    return [entry for entry in found if entry]


def merge(
    artifacts: Path, earlier: list[Entry], outcomes: Sequence[tuple[Variant, Outcome]], listed: Collection[str] | None
) -> list[Entry]:
    """The index's entries after this run.

    `listed` holds the labels of ConvertAll's list; other tasks give None, and leave that mark as it is.
    """
    before = {entry.label: entry for entry in earlier}
    entries = {label: kept for label, entry in before.items() if (kept := _carried_over(artifacts, entry))}
    for variant, outcome in outcomes:
        entries[variant.label] = _entry(artifacts, variant, outcome, before.get(variant.label))
    for label, entry in entries.items():
        entry.listed = label in before and before[label].listed if listed is None else label in listed
    return list(entries.values())


def _published(artifacts: Path, name: str, recipe: str, target: str) -> Entry | None:
    manifest = manifest_of(artifacts / name / recipe / target)
    if manifest is None or (manifest.quantize, manifest.target) != (recipe, target):
        return None
    entry = Entry(name, recipe, target, manifest.status, False, change="same", program_sha256=program_sha256(manifest))
    # An extract has no report of its own.
    entry.quality = (
        manifest.quantization.verdict if manifest.quantization else None if recipe == NONE.name else "unjudged"
    )
    for program in manifest.programs:
        entry.deployed |= {
            name: file.status for name, file in program.deployed.items() if entry.deployed.get(name) != "unverified"
        }
    return replace(entry, path=entry.label, commit=(manifest.source and manifest.source.commit) or None)


def _carried_over(artifacts: Path, entry: Entry) -> Entry | None:
    is_there = (artifacts / entry.label).is_dir()
    # An earlier release wrote absolute paths.
    entry.error, entry.warnings = files.without_folders(entry.error), list(map(files.without_folders, entry.warnings))
    if entry.status == "failed":
        return replace(entry, stale_path=entry.stale_path if is_there else None)
    # An earlier release's entry has no `quality`.
    published = None if entry.quality or entry.quantize == NONE.name else _published(artifacts, *entry.label.split("/"))
    quality = published.quality if published else entry.quality
    return replace(entry, change="same", cause=None, quality=quality) if is_there else None


def _entry(artifacts: Path, variant: Variant, outcome: Outcome, before: Entry | None) -> Entry:
    identity = (variant.name, variant.recipe.name, variant.target.name)
    # A failed entry remembers its last bundle, so that the next success is compared with that.
    last = before and before.last_bundle
    if before and before.program_sha256:
        last = Made(program_sha256=before.program_sha256, inputs=before.inputs)
    entry, log = _published(artifacts, *identity), "{}/{}/{}.{}.log".format(LOGS, *identity)
    shareable = partial(files.without_folders, known=[artifacts.parent, *_folders_of(variant, outcome)])

    if outcome.error or not entry:
        error = outcome.error or "the bundle was removed or damaged during the run; run again"
        told = f"{variant.label} failed in {outcome.stage}: {error}\n\n{outcome.log}"
        records.write_text(artifacts / log, shareable(told))
        entry = Entry(*identity, "failed", False, stale_path=entry.path if entry else None, last_bundle=last)
        entry.stage, entry.error, entry.log = outcome.stage, shareable(error), log
    else:
        if before and before.log == log:
            (artifacts / log).unlink(missing_ok=True)
            with suppress(OSError):  # they stay while they hold other logs
                (artifacts / log).parent.rmdir()
                (artifacts / LOGS).rmdir()
        entry.inputs = keys.fingerprint(variant, outcome.inputs)
        if not last:
            entry.change = "new"
        elif last.program_sha256 != entry.program_sha256:
            entry.change, entry.cause = "changed", keys.cause(last.inputs or entry.inputs, entry.inputs)
    entry.seconds, entry.peak_memory, entry.ran = outcome.seconds, outcome.peak_memory, outcome.ran
    return replace(entry, warnings=list(dict.fromkeys(map(shareable, outcome.warnings))))


def _folders_of(variant: Variant, outcome: Outcome) -> list[Path]:
    """The folders that hold the variant's checkpoint, factory and data."""
    source, data = variant.source, variant.data
    named = [source.id, source.base, source.factory, data.calibration, data.evaluation]
    paths = map(Path, filter(None, (*named, *(part.path for part in outcome.checkpoint.parts))))
    return [path.parent for path in paths if path.is_absolute()]
