"""What each format's reader gives, and the choice of rows from a file that has too many."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

MAX_ROWS = 16_384
MAX_BYTES = 256 * 2**20
_SHOWN_NAMES = 12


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

    def class_name(self, column: str, label: object) -> str | None:
        names = self.class_names.get(column, [])
        return names[label] if isinstance(label, int) and 0 <= label < len(names) else None


@lru_cache(maxsize=1 << 16)  # each row of a JSON file repeats its names
def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def listed(names: Collection[str]) -> str:
    """The first few names and a count of the rest, so that thousands of columns do not flood a message."""
    rest = len(names) - _SHOWN_NAMES
    return ", ".join(name[:40] for name in islice(names, _SHOWN_NAMES)) + f" and {rest} more" * (rest > 0)


def sampled(rows: Iterable[Row], max_rows: int) -> Table:
    """Evenly spaced rows, since files are often sorted by class. The others are not held."""
    kept, stride, total, size = list[Row](), 1, 0, 0
    for row in rows:
        if size > MAX_BYTES:
            return Table(kept, total, is_whole=False)
        if len(kept) == max_rows and total % stride == 0:
            kept, stride = kept[::2], stride * 2
        if total % stride == 0:
            kept.append(row)
        total, size = total + 1, size + row.size
    return Table(kept, total)
