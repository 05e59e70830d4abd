"""What each format's reader gives, and the choice of rows from a file that has too many."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_ROWS = 16_384
MAX_BYTES = 256 * 2**20


class Row(NamedTuple):
    number: int  # of its line, or its place where the file has no line for each row
    cells: dict[str, Any]  # by the column's plain name; JSON and Parquet also hold numbers, lists and objects
    size: int = 0
    unit: str = "line"


@dataclass
class Table:
    rows: list[Row]
    total: int
    is_whole: bool = True
    # The names behind a column's class indices, where the file gives them.
    class_names: dict[str, list[str]] = field(default_factory=dict)


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def sampled(rows: Iterable[Row]) -> Table:
    """Evenly spaced rows, since files are often sorted by class. The others are not held."""
    kept, stride, total, size = list[Row](), 1, 0, 0
    for row in rows:
        if size > MAX_BYTES:
            return Table(kept, total, is_whole=False)
        if len(kept) == MAX_ROWS and total % stride == 0:
            kept, stride = kept[::2], stride * 2
        if total % stride == 0:
            kept.append(row)
        total, size = total + 1, size + row.size
    return Table(kept, total)
