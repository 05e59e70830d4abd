"""CSV and TSV files: finding the header, the separator and whether quotes are markup."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Literal

from compiler.data.tables.rows import MAX_BYTES, Row, Table, plain, sampled
from compiler.data.text_files import TextFile
from compiler.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"  # not a character
_MAX_TITLE_LINES = 20
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d+)?\s*")


class _BadQuotes(InputError):
    pass


def read_delimited(file: TextFile, known: Collection[str]) -> Table:
    """`known` holds the plain names by which a header is told from a row."""
    top = list(islice(file.lines(), 1000))
    if not "".join(top).strip():
        return Table([], 0)
    start, separator = _find_header(file, top, known)
    limit = csv.field_size_limit(MAX_BYTES)
    try:
        table = sampled(_rows(file, start, separator, csv.QUOTE_MINIMAL))
    except _BadQuotes:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        table = sampled(_rows(file, start, separator, csv.QUOTE_NONE))  # as most tab-separated data sets mean them
    finally:
        csv.field_size_limit(limit)
    for name in table.rows[0].cells if table.rows else ():
        if name not in known and name and any(plain(row.cells.get(name, "")) == name for row in table.rows):
            raise _no_header(file)  # a value of its own column, such as a label, was taken for its name
    return table


def _no_header(file: TextFile) -> InputError:
    return InputError(
        f"{file.path} has no header with a known column name. Add a first line such as `text,label`, "
        "name the columns with `columns: {text: NAME}`, or save one text a line as .txt."
    )


def _find_header(file: TextFile, lines: Sequence[str], known: Collection[str]) -> tuple[int, str]:
    """The line and the separator that give the most known names, with nothing but a title above."""

    def cells(line: str, separator: str) -> list[str]:
        return [cell for part in line.split(separator) if (cell := part.strip().strip("\"'"))]

    filled = [index for index, line in enumerate(lines) if line.strip(_SEPARATORS + ' "\n')][:_MAX_TITLE_LINES]
    found = []
    for place, index in enumerate(filled):
        is_set_apart = place > 0 and filled[place - 1] < index - 1
        above = [lines[at] for at in filled[:place] if not lines[at].lower().startswith(("#", "sep=", "```"))]
        for separator in (_NO_SEPARATOR, *(separator for separator in _SEPARATORS if separator in lines[index])):
            names = cells(lines[index], separator)
            rows_above = [row for line in above if len(row := cells(line, separator)) >= len(names)]
            has_title = not rows_above or (is_set_apart and not any(map(_NUMBER.fullmatch, rows_above[-1])))
            count = sum(plain(name) in known for name in names)
            if count > 1 or (count and has_title and not any(map(_NUMBER.fullmatch, names))):
                found.append((-count, index, separator))
    if not found:
        raise _no_header(file)
    return min(found)[1:]


def _rows(file: TextFile, start: int, separator: str, quoting: Literal[0, 3]) -> Iterator[Row]:
    spanned: list[str] = []  # the lines of the row being read

    def lines() -> Iterator[str]:
        for line in islice(file.lines(), start, None):
            spanned.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    try:
        header = [cell.strip() for cell in next(reader)]
        names = list(map(plain, header))
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{file.path}, line {start + 1}: two columns are named {repeated[0]!r}. Rename one.")
        spanned.clear()
        for row in reader:
            number, cells = start + reader.line_num - len(spanned) + 1, [cell.strip() for cell in row]
            if len(spanned) > 1 and _are_rows(spanned, cells, separator, file.path.suffix.lower() == ".tsv"):
                raise csv.Error(f"a quote joins {len(spanned)} lines that look like rows of their own")
            if any(cells[len(names) :]):
                raise InputError(
                    f"{file.path}, line {number}: {len(cells)} cells under {len(names)} columns. "
                    f"Put text that contains {separator!r} in double quotes."
                )
            # Joined files repeat their header, and a table copied from a chat keeps its fence.
            is_header = bool(cells) and len(cells[0]) == len(header[0]) and list(map(plain, cells)) == names
            if any(cells) and not is_header and cells != ["```"]:
                yield Row(number, dict(zip(names, cells, strict=False)), sum(map(len, spanned)))
            spanned.clear()
    except csv.Error as error:
        number = start + reader.line_num - len(spanned) + 1
        raise _BadQuotes(
            f'{file.path}, line {number}: {error}. Close the quote, and double each " inside it.'
        ) from None


def _are_rows(lines: Sequence[str], cells: Sequence[str], separator: str, is_tsv: bool) -> bool:
    """Whether each line of one quoted row is shaped like a row itself. Prose has commas, so those need numbers too."""
    numeric = [at for at, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    split = [line.split(separator) for line in lines if line.strip()]
    if not (numeric or separator == "\t" or (is_tsv and separator == _NO_SEPARATOR)):
        return False
    return all(len(parts) == len(cells) and all(_NUMBER.fullmatch(parts[at]) for at in numeric) for parts in split)
