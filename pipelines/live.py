"""Live progress on a terminal, drawn by a process of its own.

Workers and stages are forked all the time, which is unsafe beside a thread that draws. A separate process also gives
the terminal back in order however the run ends, `kill -9` included.
"""

import os
import select
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

_MAX_TEXT = 500  # characters: a pipe keeps the writers' events apart only while each is under 4 KiB
_SMALL_COUNT = 10_000


class Line(Struct, tag=True):
    text: str


class Running(Struct, tag=True):
    title: str
    is_running: bool


class Bar(Struct, tag=True):
    title: str
    activity: str
    done: int
    total: int


class Finished(Struct, tag=True):
    """One of the batch's bundles."""

    has_failed: bool


class Close(Struct, tag=True):
    pass


Event = Line | Running | Bar | Finished | Close


class Display:
    """The process that opens it, and every later fork, may show events and close it."""

    def __init__(self) -> None:
        self._pipes: tuple[int, int] | None = None  # to write events, and to learn that the drawing has ended

    def open(self, bundles: int) -> None:
        if self._pipes:
            return
        sys.stdout.flush()
        (events, writer), (ended, alive) = os.pipe(), os.pipe()
        if os.fork() == 0:
            try:
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # it ends when the run has
                    signal.signal(number, signal.SIG_IGN)
                os.close(writer)
                _draw(map(msgspec.json.Decoder(Event).decode, os.fdopen(events, "rb")), bundles)
            finally:
                os._exit(0)
        os.close(events)
        os.close(alive)
        self._pipes = writer, ended

    def show(self, event: Event) -> bool:
        """Sends the event to the display, and gives False if there is none."""
        if self._pipes:
            fields = {key: v[:_MAX_TEXT] if isinstance(v, str) else v for key, v in msgspec.to_builtins(event).items()}
            with suppress(OSError):
                return os.write(self._pipes[0], msgspec.json.encode(fields) + b"\n") > 0
        return False

    def print(self, text: str) -> bool:
        """Above the bars. False when there is no display."""
        pieces = (line[at : at + _MAX_TEXT] for line in text.split("\n") for at in range(0, len(line) or 1, _MAX_TEXT))
        return all(self.show(Line(piece)) for piece in pieces)

    def close(self) -> None:
        if self._pipes and self.show(Close()):
            select.select([self._pipes[1]], [], [], 5)
        self._pipes = None


def _draw(events: Iterable[Event], bundles: int) -> None:
    from rich import progress, table  # slow to import, and only this process needs it

    def text(field: str, **style: int) -> progress.TextColumn:
        return progress.TextColumn(field, markup=False, table_column=table.Column(no_wrap=True, **style))  # type: ignore[arg-type]

    columns = (
        progress.SpinnerColumn("dots" if sys.stdout.encoding.lower().startswith("utf") else "line"),
        text("{task.description}", ratio=3),
        progress.BarColumn(16),
        text("{task.fields[detail]}", ratio=2),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, transient=True, expand=True, refresh_per_second=5) as rows:
        batch = rows.add_task("bundles", total=bundles, detail=f"0/{bundles}", visible=bundles > 0)
        stages: dict[str, progress.TaskID] = {}
        finished = failed = 0
        for event in events:
            match event:
                case Line(line):
                    rows.console.out(line, highlight=False)
                case Running(title, is_running):
                    if title in stages:  # also that of a worker that died, when its stage starts again
                        rows.remove_task(stages.pop(title))
                    if is_running:
                        stages[title] = rows.add_task(title, total=None, detail="")
                case Bar(title, activity, done, total) if title in stages and total:
                    count = f"{done}/{total}" if total < _SMALL_COUNT else f"{done / total:.0%}"
                    # A row that rich takes for complete stops its clock, but the stage goes on.
                    rows.update(stages[title], total=total + 1e-3, completed=done, detail=f"{count} {activity}")
                case Finished(has_failed):
                    finished, failed = finished + 1, failed + has_failed
                    detail = f"{finished}/{bundles}" + (f", {failed} failed" if failed else "")
                    rows.update(batch, completed=finished, detail=detail)
                case Close():
                    return
