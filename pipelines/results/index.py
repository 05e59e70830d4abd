"""index.json: this run's outcomes, merged with what earlier runs left."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from compiler.spec.recipes import RECIPES
from compiler.spec.targets import TARGETS
from compiler.spec.variant import Variant
from pipelines import files
from pipelines.cache import keys
from pipelines.execution.run import Outcome
from pipelines.results.publishing import MANIFEST
from pipelines.results.summary import label_of

FORMAT_VERSION = 1
LOGS = "_logs"

Entry = dict[str, Any]


def read(artifacts: Path) -> list[Entry] | None:
    """None when there is no index, or not a whole one."""
    index = files.read_object(artifacts / "index.json")
    bundles = index.get("bundles")
    if index.get("format_version") != FORMAT_VERSION or not isinstance(bundles, list):
        return None
    return bundles if all(map(_is_entry, bundles)) else None


def write(artifacts: Path, entries: list[Entry]) -> None:
    index = {"format_version": FORMAT_VERSION, "bundles": entries}
    files.write_text(artifacts / "index.json", json.dumps(index, indent=2) + "\n")


def found_on_disk(artifacts: Path) -> list[Entry]:
    """Entries for the bundles that are there, to stand in for an index that was lost."""
    entries = []
    for file in sorted(artifacts.glob(f"*/*/*/{MANIFEST}")):
        name, recipe, target = file.relative_to(artifacts).parts[:3]
        entry: Entry = {"name": name, "quantize": recipe, "target": target}
        if recipe in RECIPES and target in TARGETS and (facts := _published(artifacts, label_of(entry))):
            entries.append({**entry, **facts, "change": "same", "listed": False})
    return entries


def merge(
    artifacts: Path, earlier: list[Entry], outcomes: Sequence[tuple[Variant, Outcome]], listed: Collection[str] | None
) -> list[Entry]:
    """`listed` holds the labels of ConvertAll's list; other tasks give None, and leave that mark as it is."""
    before = {label_of(entry): entry for entry in earlier}
    entries = {label: kept for label, entry in before.items() if (kept := _carried_over(artifacts, entry))}
    for variant, outcome in outcomes:
        label = variant.label
        entries[label] = _entry(artifacts, variant, outcome, before.get(label, {}))
    for label, entry in entries.items():
        entry["listed"] = before.get(label, {}).get("listed", False) if listed is None else label in listed
    return list(entries.values())


def program_sha256(manifest: dict[str, Any]) -> str:
    """Of the program's file; for several programs, or external weights, a digest of all their hashes."""
    names = [program["file"] for program in manifest["programs"]]
    names += [program["weights"]["file"] for program in manifest["programs"] if program.get("weights")]
    hashes = [manifest["files"][name] for name in dict.fromkeys(names)]
    return hashes[0] if len(hashes) == 1 else files.digest(hashes)


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    own = ("stage", "error") if entry.get("status") == "failed" else ("path",)
    if not all(isinstance(entry.get(key), str) for key in ("name", "quantize", "target", "status", *own)):
        return False
    parts = label_of(entry).split("/")
    is_inside = len(parts) == 3 and all(part.strip(".") for part in parts)
    return is_inside and all(entry.get(key, label_of(entry)) == label_of(entry) for key in ("path", "stale_path"))


def _published(artifacts: Path, label: str) -> Entry:
    manifest = files.read_object(artifacts / label / MANIFEST)
    try:
        commit = (manifest.get("source") or {}).get("commit")
        return {
            "status": manifest["status"],
            "path": label,
            "commit": commit,
            "program_sha256": program_sha256(manifest),
        }
    except (KeyError, TypeError, AttributeError):
        return {}


def _carried_over(artifacts: Path, entry: Entry) -> Entry | None:
    is_there = (artifacts / label_of(entry)).is_dir()
    if entry["status"] == "failed":
        return {key: value for key, value in entry.items() if is_there or key != "stale_path"}
    return {**{key: value for key, value in entry.items() if key != "cause"}, "change": "same"} if is_there else None


def _entry(artifacts: Path, variant: Variant, outcome: Outcome, before: Entry) -> Entry:
    label = variant.label
    entry: Entry = {"name": variant.name, "quantize": variant.recipe.name, "target": variant.target.name}
    # A failed entry remembers its last bundle, so that the next success is compared with that.
    last = before.get("last_bundle") or {key: before[key] for key in ("program_sha256", "inputs") if key in before}
    published = _published(artifacts, label)
    log = f"{LOGS}/{variant.name}/{variant.recipe.name}.{variant.target.name}.log"

    if outcome.error or not published:
        error = outcome.error or "the bundle was removed or damaged during the run; run again"
        entry |= {"status": "failed", "stage": outcome.stage, "error": error, "log": log}
        files.write_text(artifacts / log, f"{label} failed in {outcome.stage}: {error}\n\n{outcome.log}")
        entry |= {"stale_path": label} if published else {}
        entry |= {"last_bundle": last} if last else {}
    else:
        if before.get("log") == log:
            (artifacts / log).unlink(missing_ok=True)
            with suppress(OSError):  # they stay while they hold other logs
                (artifacts / log).parent.rmdir()
                (artifacts / LOGS).rmdir()
        inputs = keys.fingerprint(variant, outcome.inputs)
        entry |= published | _change(last, published["program_sha256"], inputs) | {"inputs": inputs}
    entry |= {"seconds": outcome.seconds, "ran": outcome.ran}
    return entry | ({"warnings": list(dict.fromkeys(outcome.warnings))} if outcome.warnings else {})


def _change(last: Entry, sha256: str, inputs: dict[str, str]) -> Entry:
    if "program_sha256" not in last:
        return {"change": "new"}
    if last["program_sha256"] == sha256:
        return {"change": "same"}
    earlier = last.get("inputs") or inputs
    causes = [cause for part, cause in keys.CAUSES.items() if part in inputs and inputs[part] != earlier.get(part)]
    return {"change": "changed", "cause": ", ".join(causes) or "unknown"}
