"""Two artifacts directories side by side, for the Compare task."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from pathlib import Path

from compiler.errors import InputError
from compiler.files import readable_size
from pipelines import terminal
from pipelines.results import index
from pipelines.results.summary import Summary, summarize

# Smaller moves than these are shown, but are no regression.
MAX_AGREEMENT_DROP_DB = 6.0  # one bit
MAX_GROWTH = 0.02  # of size, cycles and SRAM
MAX_LOSS_RISE, MAX_LOSS_RATIO = 0.001, 1.1  # a loss must pass both

_BEST_FIRST = ("verified", "degraded", "unverified", "failed", "damaged", "absent")
_VERDICTS_BEST_FIRST = ("within", "unjudged", "over")
_MAX_OPS_SHOWN = 8
_COLUMNS: dict[str, Callable[[Summary], str]] = {
    "agreement": lambda summary: summary.agreement,
    "quality": lambda summary: summary.brief_quality,
    "size": lambda summary: readable_size(summary.bytes or 0),
    "ops": lambda summary: str(summary.ops.total()),
    "NPU cycles": lambda summary: f"{summary.cycles:,}" if summary.cycles else "",
}


@dataclass
class Pair:
    label: str
    before: Summary | None
    after: Summary | None

    def row(self) -> list[str]:
        cells = [_move(_status(self.before), _status(self.after))]
        for show in _COLUMNS.values():
            old, new = (show(each) if each and each.bytes is not None else None for each in (self.before, self.after))
            cells.append(new or "" if old is None or new is None else _move(old, new))
        return [self.label, *cells, "REGRESSED" if any(self.regressions()) else ""]

    def regressions(self) -> Iterator[str]:
        before, after = self.before, self.after
        if before is None or before.bytes is None:
            # There was no bundle to lose. A model that is new in the list is judged by its own run.
            return
        if _BEST_FIRST.index(_status(after)) > _BEST_FIRST.index(_status(before)):
            cause = f": {after.entry.error.splitlines()[0]}" if after and after.entry.error else ""
            yield f"it was {_status(before)} and is {_status(after)}{cause}"
        if after is None or after.bytes is None:
            return
        if before.verification and after.verification:
            was, now = (
                inf if (db := each.min_sqnr_db) is None else db for each in (before.verification, after.verification)
            )
            if now < was - MAX_AGREEMENT_DROP_DB:
                yield f"agreement with PyTorch fell from {before.agreement} to {after.agreement}"
        for device, status in after.entry.deployed.items():
            if (before.entry.deployed.get(device), status) == ("verified", "unverified"):
                yield f"its file for {device} was verified and is unverified"
        yield from _quality_regressions(before, after)
        for what, old, new in [
            ("size", before.bytes, after.bytes),
            ("NPU cycles", before.cycles, after.cycles),
            ("NPU SRAM", before.sram_bytes, after.sram_bytes),
        ]:
            if old and new and new > old * (1 + MAX_GROWTH):
                yield f"{what} grew by {new / old - 1:.1%}"

    def op_changes(self) -> list[str]:
        """The largest first."""
        if not (self.before and self.after and self.before.ops and self.after.ops):
            return []
        old, new = self.before.ops, self.after.ops
        moved = Counter({op: abs(new[op] - old[op]) for op in sorted({*old, *new}) if new[op] != old[op]})
        return [f"{op[0]} {op[1]} {old[op]} -> {new[op]}" for op, _ in moved.most_common()]


def compare(before: Path, after: Path) -> bool:
    """Prints the comparison, and tells whether it is free of regressions."""
    old, new = _summaries(before, "--before"), _summaries(after, "--artifacts-dir")
    pairs = [Pair(label, old.get(label), new.get(label)) for label in {**old, **new}]
    terminal.say(terminal.table(("bundle", "status", *_COLUMNS, ""), [pair.row() for pair in pairs]))
    for pair in pairs:
        lines = [f"regression: {reason}" for reason in pair.regressions()]
        if changes := pair.op_changes():
            more = f", and {len(changes) - _MAX_OPS_SHOWN} more" * (len(changes) > _MAX_OPS_SHOWN)
            lines.append(f"ops: {', '.join(changes[:_MAX_OPS_SHOWN])}{more}")
        if lines:
            terminal.say("\n  ".join([f"\n{pair.label}", *lines]))
    regressed = sum(any(pair.regressions()) for pair in pairs)
    terminal.say(f"\n{regressed} of {len(pairs)} bundles regressed")
    return not regressed


def _summaries(artifacts: Path, flag: str) -> dict[str, Summary]:
    entries = index.read(artifacts) or index.found_on_disk(artifacts)
    if not entries:
        raise InputError(f"{artifacts} has no index.json and no bundle; give {flag} an artifacts directory")
    return {entry.label: summarize(artifacts, entry) for entry in entries}


def _status(summary: Summary | None) -> str:
    if summary is None:
        return "absent"
    return summary.status or ("damaged" if summary.entry.path else "failed")


def _quality_regressions(before: Summary, after: Summary) -> Iterator[str]:
    if (
        before.verdict
        and after.verdict
        and _VERDICTS_BEST_FIRST.index(after.verdict) > _VERDICTS_BEST_FIRST.index(before.verdict)
    ):
        yield f"quality was {before.verdict} and is {after.verdict}"
    old, new = before.quality, after.quality
    if old and new and (old.metric, old.data) == (new.metric, new.data):
        least = max(old.loss, 0)  # a gain over float is luck
        if new.loss > max(least + MAX_LOSS_RISE, least * MAX_LOSS_RATIO):
            yield f"the loss of {new.metric} rose from {before.loss} to {after.loss}"


def _move(before: str, after: str) -> str:
    return before if before == after else f"{before or '-'} -> {after or '-'}"
