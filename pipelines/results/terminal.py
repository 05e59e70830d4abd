"""What a run prints."""

import re
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from compiler import files
from pipelines.results.summary import Summary

# Names and errors come from models and their files, which must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_ERROR_LINES = 30


def say(text: str, *, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    encoding = stream.encoding or "utf-8"
    with suppress(OSError):  # a closed pipe or a full log file is no reason to stop converting
        stream.write(_CONTROL.sub("?", text).encode(encoding, "replace").decode(encoding) + "\n")
        stream.flush()


def progress(stage: str, subject: str, text: str) -> None:
    say(f"{time.strftime('%H:%M:%S')} {stage:<8} {subject}: {text}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
    return "\n".join(lines)


def conclude(summaries: Sequence[Summary], artifacts: Path) -> None:
    told: set[tuple[str, str]] = set()
    for summary in summaries:
        for kind, text in _remarks(summary):
            if (summary.entry.name, text) not in told:  # a stage that variants share fails once for all
                told.add((summary.entry.name, text))
                say(f"\n{kind}: {summary.entry.label}\n{textwrap.indent(text, '  ')}")
                if kind.startswith("failed") and summary.entry.log:
                    say(f"  log: {artifacts / summary.entry.log}")

    counts = Counter(summary.entry.status for summary in summaries)
    say("\n" + table(("model", "recipe", "target", "status", "size", "accuracy", "change"), list(map(_row, summaries))))
    say(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}; see {artifacts / 'report.html'}")


def _remarks(summary: Summary) -> list[tuple[str, str]]:
    entry = summary.entry
    remarks = [("warning", warning) for warning in summary.warnings]
    if entry.status == "degraded" and summary.quantization:
        remarks.append(("degraded", summary.quantization.message or ""))
    if entry.status == "failed":
        lines = [line[:500] for line in entry.error.splitlines()]
        shown = lines[:_MAX_ERROR_LINES] + ["..."] * (len(lines) > _MAX_ERROR_LINES)
        remarks.append((f"failed in {entry.stage}", "\n".join(shown)))
    return remarks


def _row(summary: Summary) -> list[str]:
    entry = summary.entry
    identity = [entry.name, entry.quantize, entry.target]
    if entry.status == "failed":
        cause = textwrap.shorten(entry.error, 48, placeholder="...")
        kept = "earlier bundle kept" if entry.stale_path else ""
        return [*identity, f"failed ({entry.stage})", "", cause, kept]
    return [*identity, entry.status, files.readable_size(summary.bytes or 0), summary.accuracy, summary.change]
