"""CSV and TSV files: finding the header, the separator and whether quotes are markup."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Literal

from compiler.data.tables import columns
from compiler.data.tables.rows import Row, Table, plain, sampled
from compiler.data.text_files import LONGEST_TEXT, TextFile
from compiler.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"  # not a character
_MAX_TITLE_LINES = 20
_LONGEST_NAME = 1000
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d+)?\s*")
_WORD = re.compile(r"[^\W\deE]")  # a letter that no number has


class _BadQuotes(InputError):
    pass


def read_delimited(file: TextFile, given: Mapping[str, str], max_rows: int) -> Table:
    """Reads a CSV or TSV file. `given` names the column of each role that the user chose."""
    known = columns.HEADER_NAMES | set(map(plain, given.values()))
    filled = ((index, line) for index, line in enumerate(file.lines()) if line.strip(_SEPARATORS + ' "\n'))
    if not (top := dict(islice(filled, _MAX_TITLE_LINES))):
        return Table([], 0)
    start, separator = _find_header(file, top, known)
    limit = csv.field_size_limit(LONGEST_TEXT)
    try:
        table = sampled(_rows(file, start, separator, csv.QUOTE_MINIMAL, given), max_rows)
    except _BadQuotes:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        # As most tab-separated data sets mean them.
        table = sampled(_rows(file, start, separator, csv.QUOTE_NONE, given), max_rows)
    finally:
        csv.field_size_limit(limit)
    for name in table.rows[0].cells if table.rows else ():
        if name not in known and name and any(_is_name(row.cells.get(name, ""), name) for row in table.rows):
            raise _no_header(file)  # a value of its own column, such as a label, was taken for its name
    return table


def _is_name(cell: str, name: str) -> bool:
    return len(cell.strip()) <= 2 * len(name) + 8 and plain(cell) == name


def _no_header(file: TextFile) -> InputError:
    return InputError(
        f"{file.path} has no header with a known column name. Add a first line such as `text,label`, "
        "name the columns with `columns: {text: NAME}`, or save one text a line as .txt."
    )


def _find_header(file: TextFile, lines: Mapping[int, str], known: Collection[str]) -> tuple[int, str]:
    """The line and the separator that give the most known names, with nothing but a title above.

    `lines` holds the first lines that are not empty, by their places.
    """

    def cells(line: str, separator: str) -> list[str]:
        return [cell for part in line.split(separator) if (cell := part.strip().strip("\"'"))]

    filled, found = list(lines), []
    for place, index in enumerate(filled):
        is_set_apart = place > 0 and filled[place - 1] < index - 1
        above = [lines[at] for at in filled[:place] if not lines[at].lower().startswith(("#", "sep=", "```"))]
        for separator in (_NO_SEPARATOR, *(separator for separator in _SEPARATORS if separator in lines[index])):
            names = cells(lines[index], separator)
            if not (count := sum(len(name) < _LONGEST_NAME and plain(name) in known for name in names)):
                continue
            rows_above = [row for line in above if len(row := cells(line, separator)) >= len(names)]
            has_title = not rows_above or (is_set_apart and not any(map(_NUMBER.fullmatch, rows_above[-1])))
            if count > 1 or (has_title and not any(map(_NUMBER.fullmatch, names))):
                found.append((-count, index, separator))
    if not found:
        raise _no_header(file)
    return min(found)[1:]


def _rows(
    file: TextFile, start: int, separator: str, quoting: Literal[0, 3], given: Mapping[str, str]
) -> Iterator[Row]:
    spanned: list[str] = []  # the lines of the row being read

    def lines() -> Iterator[str]:
        for line in islice(file.lines(), start, None):
            spanned.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    try:
        names = list(map(plain, next(reader)))
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{file.path}, line {start + 1}: two columns are named {repeated[0]!r}. Rename one.")
        spanned.clear()
        kept = _worth_reading(file, start + reader.line_num, separator, names, given)
        for cells in reader:
            number = start + reader.line_num - len(spanned) + 1
            if len(spanned) > 1 and _are_rows(spanned, cells, separator, file.path.suffix.lower() == ".tsv"):
                raise csv.Error(f"a quote joins {len(spanned)} lines that look like rows of their own")
            if any(map(str.strip, cells[len(names) :])):
                raise InputError(
                    f"{file.path}, line {number}: {len(cells)} cells under {len(names)} columns. "
                    f"Put text that contains {separator!r} in double quotes."
                )
            # Joined files repeat their header, and a table copied from a chat keeps its fence.
            is_header = len(cells) == len(names) and all(map(_is_name, cells, names))
            is_fence = len(cells) == 1 and cells[0].strip() == "```"
            if any(map(str.strip, cells)) and not is_header and not is_fence:
                yield Row(
                    number, {names[at]: cells[at].strip() for at in kept if at < len(cells)}, sum(map(len, spanned))
                )
            spanned.clear()
    except csv.Error as error:
        number = start + reader.line_num - len(spanned) + 1
        if "field limit" in str(error):
            error = csv.Error(f"a quoted cell is over the limit of {LONGEST_TEXT >> 20} MiB")
        raise _BadQuotes(
            f'{file.path}, line {number}: {error}. Close the quote, and double each " inside it.'
        ) from None


def _worth_reading(file: TextFile, first: int, separator: str, names: list[str], given: Mapping[str, str]) -> list[int]:
    """A column is taken for numeric if it has no word in the rows from line `first` on."""

    @cache
    def top() -> list[list[str]]:
        return list(csv.reader(islice(file.lines(), first, first + _MAX_TITLE_LINES), delimiter=separator))

    def is_numeric(at: int) -> bool:
        cells = [row[at] for row in top() if at < len(row) and row[at].strip()]
        return bool(cells) and not any(map(_WORD.search, cells))

    return columns.worth_reading(names, given, is_numeric)


def _are_rows(lines: Sequence[str], cells: Sequence[str], separator: str, is_tsv: bool) -> bool:
    """Whether each line of one quoted row is shaped like a row itself. Prose has commas, so those need numbers too."""
    numeric = [at for at, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    split = [line.split(separator) for line in lines if line.strip()]
    if not (numeric or separator == "\t" or (is_tsv and separator == _NO_SEPARATOR)):
        return False
    return all(len(parts) == len(cells) and all(_NUMBER.fullmatch(parts[at]) for at in numeric) for parts in split)
