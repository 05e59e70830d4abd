"""What Check prints."""

import textwrap
from collections.abc import Sequence

from pipelines import terminal
from pipelines.check.cases import Case
from pipelines.results import index

_HEADER = ("bundle", "program", "result", "agreement", "compile", "run")


def tell(case: Case, entry: index.Entry | None) -> None:
    subject = case.bundle if case.program in ("", "main") else f"{case.bundle} {case.program}"
    located = f"\n{textwrap.indent(case.located, '  ')}" if case.located else ""
    if case.result == "passed":
        remark = entry and entry.status != "verified" and ("stale" if entry.stale_path else entry.status)
        terminal.say(f"{subject}: ok" + (f" ({remark})" if remark else "") + located)
    else:
        terminal.say(f"{subject}: {'FAILED: ' * (case.result == 'failed')}{case.reason}{located}")


def conclude(cases: Sequence[Case]) -> bool:
    """Prints the table, and tells whether something was checked and nothing failed."""
    checked = {case.bundle for case in cases if case.result != "skipped"}
    bad = {case.bundle for case in cases if case.result == "failed"}
    skipped = len({case.bundle for case in cases} - checked)
    terminal.say("\n" + terminal.table(_HEADER, list(map(_row, cases))))
    terminal.say(
        f"\n{len(checked - bad)} of {len(checked)} bundles are whole and reproduce their samples"
        + (f"; {skipped} skipped" if skipped else "")
    )
    return bool(checked) and not bad


def _row(case: Case) -> list[str]:
    agreement = "exact" if case.is_exact else "" if case.sqnr_db is None else f"{case.sqnr_db:.1f} dB"
    return [case.bundle, case.program, case.result, agreement, _time(case.compile_seconds), _time(case.run_seconds)]


def _time(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
