"""What a run prints while it works: plain lines or, on a terminal, a live display."""

import atexit
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pipelines.live import Bar, Display, Finished, Running

# Names and errors come from models and their files, which must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_display = Display()


def say(text: str, *, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    text = _printable(text, stream.encoding)
    if stream.isatty() and _display.print(text):
        return
    with suppress(OSError):  # a closed pipe or a full log file is no reason to stop converting
        stream.write(text + "\n")
        stream.flush()


def go_live(bundles: int = 0) -> None:
    """Must come before this process starts a thread or a worker. `bundles` is how many the batch is to make."""
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        _display.open(bundles)
        atexit.register(end_live)


def end_live() -> None:
    _display.close()


def count_bundle(*, has_failed: bool) -> None:
    _display.show(Finished(has_failed))


def progress(stage: str, subject: str, text: str) -> None:
    say(f"{time.strftime('%H:%M:%S')} {stage:<8} {subject}: {text}")


class StageReport:
    """One stage of one model. Without a display, its start and its end are a line each, and its bar is left out."""

    def __init__(self, stage: str, subject: str, *, is_quiet: bool) -> None:
        self.note, self.is_quiet = partial(progress, stage, subject), is_quiet
        self.title = _printable(f"{stage:<8} {subject}", sys.stdout.encoding)

    def start(self) -> None:
        if not self.is_quiet and not _display.show(Running(self.title, True)):
            self.note("started")

    def advance(self, activity: str, done: int, total: int) -> None:
        _display.show(Bar(self.title, _printable(activity, sys.stdout.encoding), done, total))

    def end(self, text: str, *, is_routine: bool = False) -> None:
        _display.show(Running(self.title, False))
        if not (is_routine and self.is_quiet):
            self.note(text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def _printable(text: str, encoding: str | None) -> str:
    return _CONTROL.sub("?", text).encode(encoding or "utf-8", "replace").decode(encoding or "utf-8")
