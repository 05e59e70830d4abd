"""Parquet files, as the Hub's data sets ship them: one file, or a folder of shards."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compiler.data.tables.rows import MAX_BYTES, MAX_ROWS, Row, Table, plain
from compiler.data.text_files import readable
from compiler.errors import InputError

_BATCH_ROWS = 256


def shards(path: Path) -> list[Path]:
    """Empty if `path` is not Parquet."""
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() == ".parquet"]


def read_parquet(path: Path) -> Table:
    """Evenly spaced rows from evenly spaced row groups. The other groups are never opened."""
    import pyarrow  # slow to import
    import pyarrow.parquet

    try:
        with readable(path):
            files = [pyarrow.parquet.ParquetFile(shard, pre_buffer=False) for shard in shards(path)]
            return _sampled(files)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not valid Parquet ({error}). Download or save it again.") from None


def _sampled(files: Sequence[Any]) -> Table:
    groups, total, size = [], 0, 0
    for file in files:
        for index in range(file.num_row_groups):
            facts = file.metadata.row_group(index)
            groups.append((file, index, total, facts.num_rows))
            total, size = total + facts.num_rows, size + facts.total_byte_size
    count = max(min(len(groups), len(groups) * MAX_BYTES // max(size, 1)), 1)
    chosen = [groups[place * len(groups) // count] for place in range(count)] if groups else []
    wanted = max(min(MAX_ROWS, total * MAX_BYTES // max(size, 1)), 1)
    stride = max(-(-sum(length for *_, length in chosen) // wanted), 1)

    rows, seen = [], 0
    for file, index, number, _ in chosen:
        for batch in file.iter_batches(_BATCH_ROWS, row_groups=[index], use_threads=False):
            for at in range(-seen % stride, len(batch), stride):
                cells = {plain(name): cell for name, cell in batch.slice(at, 1).to_pylist()[0].items()}
                rows.append(Row(number + at + 1, cells, unit="row"))
            seen, number = seen + len(batch), number + len(batch)
    return Table(rows, total, class_names=_class_names(files[0]))


def _class_names(file: Any) -> dict[str, list[str]]:
    described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    return {plain(name): kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
