"""Parquet files, as the Hub's data sets ship them: one file, or a folder of shards. One shard is open at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from compiler.data.tables import columns
from compiler.data.tables.rows import MAX_BYTES, Row, Table, plain
from compiler.data.text_files import readable
from compiler.errors import InputError

_BATCH_ROWS = 256


class _RowGroup(NamedTuple):
    shard: Path
    number: int  # within its shard
    first_row: int  # within the data set
    rows: int


def shards(path: Path) -> list[Path]:
    """The Parquet files at `path`, if there are any."""
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == ".parquet"]


def holds_files(path: Path) -> bool:
    """Whether `path` is Parquet with pictures or clips inside, as opposed to a folder of them with a table beside."""
    for shard in shards(path):
        with _opened(shard) as file:
            if path.is_file() or any(column.path.endswith(".bytes") for column in file.schema):
                return True
    return False


def read_parquet(path: Path, given: Mapping[str, str], max_rows: int) -> Table:
    """Evenly spaced rows from evenly spaced row groups. The other groups are never read."""
    groups, total, size, class_names = list[_RowGroup](), 0, 0, dict[str, list[str]]()
    for shard in shards(path):
        with _opened(shard) as file:
            class_names = class_names or _class_names(file)
            for number in range(file.num_row_groups):
                facts = file.metadata.row_group(number)
                groups.append(_RowGroup(shard, number, total, facts.num_rows))
                total, size = total + facts.num_rows, size + facts.total_byte_size
    count = max(min(len(groups), len(groups) * MAX_BYTES // max(size, 1)), 1)
    chosen = [groups[place * len(groups) // count] for place in range(count)] if groups else []
    wanted = max(min(max_rows, total * MAX_BYTES // max(size, 1)), 1)
    stride = max(-(-sum(group.rows for group in chosen) // wanted), 1)

    rows, seen = [], 0
    for shard, own_groups in groupby(chosen, lambda group: group.shard):
        with _opened(shard) as file:
            names = _worth_reading(file, given)
            for _, number, first_row, _ in own_groups:
                for batch in file.iter_batches(_BATCH_ROWS, [number], names, use_threads=False):
                    for at in range(-seen % stride, len(batch), stride):
                        cells = {plain(name): cell for name, cell in batch.slice(at, 1).to_pylist()[0].items()}
                        rows.append(Row(first_row + at + 1, cells, unit="row"))
                    seen, first_row = seen + len(batch), first_row + len(batch)
    return Table(rows, total, class_names=class_names)


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    import pyarrow  # slow to import
    import pyarrow.parquet

    try:
        with readable(shard), pyarrow.parquet.ParquetFile(shard, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{shard} is not valid Parquet ({error}). Download or save it again.") from None


def _worth_reading(file: Any, given: Mapping[str, str]) -> list[str]:
    from pyarrow import types

    fields = list(file.schema_arrow)
    kept = columns.worth_reading(
        [plain(field.name) for field in fields],
        given,
        lambda at: types.is_integer(fields[at].type) or types.is_floating(fields[at].type),
    )
    return [fields[at].name for at in kept]


def _class_names(file: Any) -> dict[str, list[str]]:
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    return {plain(name): kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
