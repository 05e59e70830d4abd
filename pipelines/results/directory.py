"""The index and the reports at the top of the artifacts directory, written together under one lock."""

import itertools
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from compiler import files, locks
from compiler.errors import InputError
from compiler.spec.manifest import FORMAT_VERSION
from compiler.spec.variant import Variant
from pipelines import terminal
from pipelines.execution.run import Outcome, Run
from pipelines.records import digest, write_text
from pipelines.results import index, page, tables
from pipelines.results.summary import Summary, summarize

# How each of the reports starts, by which it is told from a user's file of the same name.
_BEGINNINGS = {
    "report.csv": ",".join(tables.REPORT_COLUMNS[:4]),
    "ops.csv": ",".join(tables.OPS_COLUMNS),
    "report.html": page.BEGINNING,
}
_NAMES = ("index.json", *_BEGINNINGS)


def claim(artifacts: Path) -> None:
    """Refuses a directory in which the index or a report would replace someone else's file."""
    version = files.read_object(artifacts / "index.json").get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{artifacts / 'index.json'} has format {version}; upgrade, or use another --artifacts-dir")
    present = [artifacts / name for name in _NAMES if os.path.lexists(artifacts / name)]
    if present and not any(map(_is_ours, present)):
        raise InputError(f"{present[0]} was not written by hf2mlir; move it, or choose another --artifacts-dir")
    artifacts.mkdir(parents=True, exist_ok=True)


def update(run: Run, outcomes: Sequence[tuple[Variant, Outcome]], listed: Collection[str] | None) -> list[Summary]:
    """Writes all four files, and returns the summaries of `outcomes`."""
    artifacts = run.artifacts
    labels = [variant.label for variant, _ in outcomes]
    # Each of a run's workers gets here, and must not take the first one's index for the previous run's.
    done = run.records / f"indexed-{digest([artifacts, labels])}"
    with locks.locked(artifacts / ".hf2mlir-lock"):
        entries = index.read(artifacts)
        if entries is not None and done.exists() and set(labels) <= {entry.label for entry in entries}:
            summaries = [summarize(artifacts, entry) for entry in entries]
        else:
            for name in _NAMES:
                _set_aside_if_foreign(artifacts / name)
            if entries is None:
                entries = [entry for entry in index.found_on_disk(artifacts) if entry.label not in labels]
            entries = index.merge(artifacts, entries, outcomes, listed)
            index.write(artifacts, entries)
            summaries = [summarize(artifacts, entry) for entry in entries]
            write_text(artifacts / "report.csv", tables.report_csv(summaries))
            write_text(artifacts / "ops.csv", tables.ops_csv(summaries))
            write_text(artifacts / "report.html", page.render(summaries, artifacts))
            done.touch()
    by_label = {summary.entry.label: summary for summary in summaries}
    return [by_label[label] for label in labels]


def _is_ours(file: Path) -> bool:
    if file.name == "index.json":
        return index.read(file.parent) is not None
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(200).startswith(_BEGINNINGS[file.name].encode())


def _set_aside_if_foreign(file: Path) -> None:
    """Such as a report that was edited in a spreadsheet, or a damaged index."""
    if os.path.lexists(file) and not _is_ours(file):
        names = (file.with_name(f"{file.stem}.kept-{number}{file.suffix}") for number in itertools.count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        file.rename(kept)
        terminal.say(f"note: {file} is not as hf2mlir left it, so it is kept as {kept.name}")
