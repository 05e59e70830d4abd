"""The index and the reports at the top of the artifacts directory, written together under one lock."""

import csv
import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from compiler import files, locks
from compiler.errors import InputError
from compiler.spec.manifest import FORMAT_VERSION
from compiler.spec.variant import Variant
from pipelines import records, terminal
from pipelines.execution.run import Outcome, Run
from pipelines.results import index, page, tables
from pipelines.results.index import Index
from pipelines.results.summary import Summary, summarize

# How each of the reports starts, by which it is told from a user's file of the same name.
_BEGINNINGS = {
    "report.csv": ",".join(tables.REPORT_COLUMNS[:4]),
    "ops.csv": ",".join(tables.OPS_COLUMNS),
    "report.html": page.BEGINNING,
}


def claim(artifacts: Path) -> None:
    """Refuses a directory in which the index or a report would replace someone else's file."""
    version = files.read_object(artifacts / index.NAME).get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{artifacts / index.NAME} has format {version}; upgrade, or use another --artifacts-dir")
    present = [artifacts / name for name in (index.NAME, *_BEGINNINGS) if os.path.lexists(artifacts / name)]
    if present and not any(map(_begins_like_a_report, present)) and index.read(artifacts) is None:
        raise InputError(f"{present[0]} was not written by hf2mlir; move it, or choose another --artifacts-dir")
    artifacts.mkdir(parents=True, exist_ok=True)


def update(run: Run, outcomes: Sequence[tuple[Variant, Outcome]], listed: Collection[str] | None) -> list[Summary]:
    """Writes all four files, and returns the summaries of `outcomes`."""
    artifacts = run.artifacts
    labels = [variant.label for variant, _ in outcomes]
    # Each of a run's workers gets here, and must not take the first one's index for the previous run's.
    done = run.records / f"indexed-{records.digest([artifacts, labels])}"
    with locks.locked(artifacts / ".hf2mlir-lock"):
        earlier = index.load(artifacts)
        entries = earlier.bundles if earlier else [e for e in index.found_on_disk(artifacts) if e.label not in labels]
        is_current = done.exists() and set(labels) <= {entry.label for entry in entries}
        if not is_current:
            entries = index.merge(artifacts, entries, outcomes, listed)
        summaries = {entry.label: summarize(artifacts, entry) for entry in entries}
        if not is_current:
            _write(artifacts, list(summaries.values()), earlier)
            done.touch()
    return [summaries[label] for label in labels]


def _write(artifacts: Path, summaries: list[Summary], earlier: Index | None) -> None:
    texts = {
        "report.csv": tables.report_csv(summaries, artifacts / "report.csv"),
        "ops.csv": tables.ops_csv(summaries, artifacts / "ops.csv"),
        "report.html": page.render(summaries, artifacts),
    }
    hashes = {name: hashlib.sha256(records.encoded(text)).hexdigest() for name, text in texts.items()}
    edited = [name for name in texts if not _is_as_written(artifacts / name, hashes[name], earlier)]
    for file in (artifacts / name for name in edited + [index.NAME] * (earlier is None)):
        if os.path.lexists(file):
            kept = file.rename(files.kept_name(file))
            terminal.say(f"note: {file} is not as hf2mlir left it, so it is kept as {kept.name}")
    for name, text in texts.items():
        records.write_text(artifacts / name, text)
    index.write(artifacts, Index(FORMAT_VERSION, [summary.entry for summary in summaries], hashes))


def _is_as_written(report: Path, new_sha256: str, earlier: Index | None) -> bool:
    if not _begins_like_a_report(report):
        return False
    if earlier is None or earlier.reports:
        return files.sha256(report) in (new_sha256, earlier and earlier.reports.get(report.name))
    # The first release noted no hashes, so only rows and columns that came or went can be seen.
    if report.name != "report.csv":
        return True
    header, *rows = csv.reader(report.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True))
    return len(rows) == len(earlier.bundles) and set(header) <= set(tables.REPORT_COLUMNS)


def _begins_like_a_report(file: Path) -> bool:
    if file.name not in _BEGINNINGS or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(200).startswith(_BEGINNINGS[file.name].encode())
