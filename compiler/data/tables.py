"""Text samples from .txt, .jsonl, .csv and .tsv files."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from compiler.data.records import Record
from compiler.data.text_files import MAX_TEXT_BYTES, read_text
from compiler.errors import InputError

_TEXT_NAMES = ("text", "sentence", "content", "review", "document", "article", "passage", "prompt", "input", "source")
_PAIR_NAMES = (
    ("text", "textpair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "context"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
)
_LABEL_NAMES = ("label", "labels", "goldlabel", "class", "target", "sentiment", "category", "score")
_ID_NAMES = ("id", "idx", "index", "")
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x00"  # read_text lets no such character through
_MAX_TITLE_LINES = 20

Row = tuple[int, dict[str, str]]  # a line number, and the cells by column


def read_records(path: Path, columns: Mapping[str, str]) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        raise InputError(f"{path}: a text model needs a .txt, .jsonl, .csv, .tsv or .npz file")
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # pasted from a page; byte-level tokenizers mind
    if suffix == ".txt":
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        records = [Record(line, where=f"{path}, line {number}") for number, line in lines if line]
    else:
        rows = _table_rows(path, text, columns) if suffix in (".csv", ".tsv") else _json_rows(path, text)
        records = _records(path, rows, columns) if rows else []
    if not records:
        raise InputError(f"{path} holds no text. Put one sample on each line.")
    return records


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _records(path: Path, rows: Sequence[Row], columns: Mapping[str, str]) -> list[Record]:
    roles = _roles(path, rows, columns)
    records = []
    for number, cells in rows:
        text, pair, label = (cells.get(roles.get(role, _NO_SEPARATOR)) for role in ("text", "text_pair", "label"))
        if text:
            records.append(Record(text, pair or None, label=label, where=f"{path}, line {number}"))
        elif pair or label:
            raise InputError(
                f"{path}, line {number}: there is no text under {roles['text']!r}. Fill or remove the row."
            )
    return records


def _roles(path: Path, rows: Sequence[Row], columns: Mapping[str, str]) -> dict[str, str]:
    """The column that holds the text and, where there is one, the pair and the label."""
    present = list(dict.fromkeys(name for _, cells in rows for name in cells))
    roles = {role: _plain(name) for role, name in columns.items()}
    for role, name in roles.items():
        if name not in present:
            raise InputError(f"{path} has no column {columns[role]!r} for `{role}`. It has: {', '.join(present)}")
    free = [name for name in present if name not in roles.values()]
    if "label" not in roles and (labels := [name for name in _LABEL_NAMES if name in free]):
        roles["label"] = labels[0]
        free.remove(labels[0])
    if "text" in roles:
        return roles
    pairs = [pair for pair in _PAIR_NAMES if set(pair) <= set(free)]
    if len(pairs) == 1 and "text_pair" not in roles:
        return {**roles, "text": pairs[0][0], "text_pair": pairs[0][1]}
    candidates = [name for name in free if name in _TEXT_NAMES] or [
        name for name in free if name not in _ID_NAMES and any(re.search(r"[^\W\d]", c.get(name, "")) for _, c in rows)
    ]
    if len(candidates) != 1:
        problem = f"several text columns ({', '.join(candidates)})" if candidates else "no text column"
        raise InputError(f"{path} has {problem}. Say which to use, as in `columns: {{text: NAME, text_pair: NAME}}`.")
    return {**roles, "text": candidates[0]}


def _json_rows(path: Path, text: str) -> list[Row]:
    """One value a line; values that span lines and one array of them are read too."""
    rows: list[Row] = []
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, strict=False)
    start_of_value = re.compile(r"[^\s,]")
    end, line = 0, 1
    while match := start_of_value.search(text, end):
        line += text.count("\n", end, match.start())
        try:
            value, end = decoder.raw_decode(text, match.start())
        except (ValueError, RecursionError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            number = getattr(error, "lineno", line)
            raise InputError(
                f"{path}, line {number}: not valid JSON ({reason}). Put one object on each line."
            ) from None
        for item in value if isinstance(value, list) and not rows and not text[end:].strip() else [value]:
            if not isinstance(item, dict | str):
                raise InputError(f'{path}, line {line}: expected an object such as {{"text": "..."}}')
            cells = {"text": item} if isinstance(item, str) else item
            plain = {name: cell for name, cell in cells.items() if not isinstance(cell, dict | list | None)}
            rows.append((line, {name: str(cell).strip() for name, cell in plain.items()}))
        line += text.count("\n", match.start(), end)
    return rows


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        if _plain(name) in cells:
            raise ValueError(f"the key {name!r} appears twice")
        cells[_plain(name)] = value
    return cells


def _table_rows(path: Path, text: str, columns: Mapping[str, str]) -> list[Row]:
    lines = text.split("\n")
    if not text.strip():
        return []
    start, separator = _find_header(path, lines, columns)
    (_, header), *body = _parse(path, "\n".join(lines[start:]), separator, start)
    names = [_plain(name) for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {start + 1}: two columns are named {repeated[0]!r}. Rename one.")
    rows = []
    for number, cells in body:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under {len(names)} columns. "
                f"Put text that contains {separator!r} in double quotes."
            )
        if any(cells) and [_plain(cell) for cell in cells] != names:  # joined files repeat their header
            rows.append((number, dict(zip(names, cells, strict=False))))
    return rows


def _find_header(path: Path, lines: Sequence[str], columns: Mapping[str, str]) -> tuple[int, str]:
    """The line near the top, and the separator, that give the most known column names."""
    known = {*_TEXT_NAMES, *_LABEL_NAMES, *(name for pair in _PAIR_NAMES for name in pair)}
    known |= {_plain(name) for name in columns.values()}
    filled = [(index, line) for index, line in enumerate(lines[:1000]) if line.strip(_SEPARATORS + ' "')]
    found = []
    for index, line in filled[:_MAX_TITLE_LINES]:
        for separator in (_NO_SEPARATOR, *(separator for separator in _SEPARATORS if separator in line)):
            cells = [_plain(cell.strip().strip("\"'")) for cell in line.split(separator)]
            if count := len(known.intersection(cells)):
                found.append((-count, index, separator))
    if not found:
        raise InputError(
            f"{path} has no header with a known column name. Add a first line such as `text,label`, "
            "name the columns with `columns: {text: NAME}`, or save one text a line as .txt."
        )
    return min(found)[1:]


def _parse(path: Path, text: str, separator: str, first_line: int) -> list[tuple[int, list[str]]]:
    def read(**dialect: Any) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
        try:
            return [(first_line + reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(
                f'{path}, line {first_line + reader.line_num}: {error}. Close the quote, and double each " inside it.'
            ) from None

    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        return read(strict=True)
    except InputError:
        if separator not in ("\t", _NO_SEPARATOR):
            raise
        return read(quoting=csv.QUOTE_NONE)  # most tab-separated data sets treat a quote as plain text
    finally:
        csv.field_size_limit(limit)
