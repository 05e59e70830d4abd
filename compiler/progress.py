"""How far a long step has come. The pipeline draws it as a bar; for other callers it is a DEBUG record of the log."""

import logging
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger("compiler")


def report(activity: str, done: int, total: int) -> None:
    log.debug("%s: %d of %d", activity, done, total, extra={"progress": (activity, done, total)})


def track(items: Collection[T], activity: str) -> Iterator[T]:
    for done, item in enumerate(items):
        report(activity, done, len(items))
        yield item
    report(activity, len(items), len(items))
