"""What a run prints at its end."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from compiler import files
from pipelines.results.summary import Summary
from pipelines.terminal import say, table

_MAX_ERROR_LINES = 30
_HEADER = ("model", "recipe", "target", "status", "size", "agreement", "quality", "NPU", "deployed", "limits", "change")


def print_results(summaries: Sequence[Summary], artifacts: Path) -> None:
    told: set[tuple[str, str]] = set()
    for summary in summaries:
        for kind, text in _remarks(summary):
            if (summary.entry.name, text) not in told:  # a stage that variants share fails once for all
                told.add((summary.entry.name, text))
                say(f"\n{kind}: {summary.entry.label}\n{textwrap.indent(text, '  ')}")
                if kind.startswith("failed") and summary.entry.log:
                    say(f"  log: {artifacts / summary.entry.log}")

    counts = Counter(summary.entry.status for summary in summaries)
    columns = zip(_HEADER, *map(_row, summaries), strict=True)
    header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
    say("\n" + table(header, rows))
    say(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}; see {artifacts / 'report.html'}")


def _remarks(summary: Summary) -> list[tuple[str, str]]:
    entry = summary.entry
    remarks = [("warning", warning) for warning in summary.warnings]
    if summary.verdict == "over" and summary.quantization:
        remarks.append(
            ("over budget" if entry.status == "unverified" else "degraded", summary.quantization.message or "")
        )
    if entry.status == "failed":
        lines = [line[:500] for line in entry.error.splitlines()]
        shown = lines[:_MAX_ERROR_LINES] + ["..."] * (len(lines) > _MAX_ERROR_LINES)
        remarks.append((f"failed in {entry.stage}", "\n".join(shown)))
    return remarks


def _row(summary: Summary) -> list[str]:
    entry = summary.entry
    identity = [entry.name, entry.quantize, entry.target]
    if entry.status == "failed":
        cause = textwrap.shorten(entry.error, 48, placeholder="...") + " (earlier bundle kept)" * bool(entry.stale_path)
        return [*identity, f"failed ({entry.stage})", *[""] * 6, cause]
    figures = [files.readable_size(summary.bytes or 0), summary.agreement, summary.judgement, summary.npu_cost]
    return [*identity, entry.status, *figures, summary.deployed, ", ".join(summary.limits), summary.change]
