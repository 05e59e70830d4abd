"""Samples from .txt, .jsonl, .json, .csv, .tsv and .parquet files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from compiler.common.media import decodes
from compiler.data import conversations
from compiler.data.records import Record, spaced
from compiler.data.tables import columns, parquet
from compiler.data.tables.delimited import read_delimited
from compiler.data.tables.json_rows import read_json
from compiler.data.tables.rows import MAX_BYTES, MAX_ROWS, Row, Table, listed, plain, sampled
from compiler.data.text_files import TextFile
from compiler.errors import InputError
from compiler.spec.data_files import DataFile
from compiler.spec.variant import DataFiles

_TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SUM_ROW_NAMES = ("total", "totals", "grandtotal", "sum")


def read_records(path: Path, settings: DataFiles, kind: str = "text") -> tuple[list[Record], DataFile]:
    """The records of a data file, and what was read from it. `kind` is "text" or, for Parquet, "image" or "audio"."""
    given, suffix = settings.columns or {}, path.suffix.lower()
    table, file = _read_table(path, settings.encoding, given, MAX_ROWS)
    is_table = bool(table.rows) and suffix != ".txt"
    roles = columns.roles(path, table.rows, given, kind) if is_table else {"text": "text"}
    made = [(row, _record(path, row, roles, table, kind)) for row in table.rows]
    records, skipped = [record for _, record in made if record], [row for row, record in made if not record]
    if not records:
        raise InputError(f"{path} holds no {kind}. Put one sample on each line.")
    if suffix in (".csv", ".tsv") and plain((records[-1].text or "")[:40]).rstrip(":") in _SUM_ROW_NAMES:
        raise InputError(
            f"{records[-1].where}: the last row looks like a spreadsheet's total. Remove it, or move it up if it is a "
            "sample."
        )

    warnings = [file.warning] if file and file.warning else []
    if skipped:
        first = f"{skipped[0].unit} {skipped[0].number}"
        warnings.append(f"{path.name}: {len(skipped)} rows with no readable {kind} are skipped, the first at {first}")
    if not table.is_whole:
        warnings.append(f"only the first {MAX_BYTES >> 20} MiB of {path.name} were read. Shuffle it if it is sorted.")
    return records, DataFile(
        file=path.name,
        encoding=file.encoding if file else None,
        columns=roles if is_table else {},
        rows=table.total,
        skipped=len(skipped),
        warnings=warnings,
    )


def labels_by_file(path: Path, settings: DataFiles, max_rows: int) -> dict[str, tuple[str, str | None]]:
    """From a table beside pictures or clips: each `file_name`'s label, and its class's name where the file has one."""
    given = {"file": "file_name"} | {role: name for role, name in (settings.columns or {}).items() if role == "label"}
    table, _ = _read_table(path, settings.encoding, given, max_rows)
    column = columns.label_column(table.rows[0].cells if table.rows else (), given) or ""
    return {
        str(row.cells["filename"]).replace("\\", "/"): (str(label), table.class_name(column, label))
        for row in table.rows
        if column and "filename" in row.cells and isinstance(label := row.cells.get(column), str | int | float)
    }


def _read_table(
    path: Path, encoding: str | None, given: Mapping[str, str], max_rows: int
) -> tuple[Table, TextFile | None]:
    suffix = path.suffix.lower()
    if parquet.shards(path):
        return parquet.read_parquet(path, given, max_rows), None
    if suffix not in _TEXT_SUFFIXES:
        raise InputError(f"{path}: a text model needs a .txt, .jsonl, .json, .csv, .tsv, .parquet or .npz file")
    file = TextFile.at(path, encoding, "name its code page with the key `encoding`")
    if suffix in (".csv", ".tsv"):
        return read_delimited(file, given, max_rows), file
    lines = (Row(at, {"text": line}, len(line)) for at, line in enumerate(file.lines(), 1) if line.strip())
    return sampled(lines if suffix == ".txt" else read_json(file), max_rows), file


def _record(path: Path, row: Row, roles: Mapping[str, str], table: Table, kind: str) -> Record | None:
    """The record in one row, or None if the row has nothing to read."""
    where = f"{path}, {row.unit} {row.number}"
    cells = {role: row.cells.get(name) for role, name in roles.items()}
    texts = {
        role: spaced(str(cell)).strip() for role, cell in cells.items() if not isinstance(cell, dict | list | None)
    }
    name = table.class_name(roles.get("label", ""), cells.get("label"))
    record = Record(label=texts.get("label"), class_name=name, seed=row.number * (kind != "text"), where=where)
    if kind != "text":
        content = (cells[kind] or {}).get("bytes")
        embedded = replace(record, file=content)
        return embedded if content and decodes(embedded.media(), kind) else None

    main = "text" if "text" in roles else "instruction"
    if messages := conversations.messages_of(cells | texts, where):
        return replace(record, messages=messages)
    if texts.get(main):
        return replace(record, text=texts[main], text_pair=texts.get("text_pair") or None)
    # A text may be empty, but what the row holds in its place, or that belongs with it, must not be lost.
    is_elsewhere = cells[main] is None and any(isinstance(c, str | list) and c for c in row.cells.values())
    if is_elsewhere or any(texts.get(role, cell) for role, cell in cells.items()):
        others = "" if roles[main] in row.cells else f", and the row has {listed(row.cells)}"
        raise InputError(f"{where}: there is no text under {roles[main]!r}{others}. Fill or remove the row.")
    return None
