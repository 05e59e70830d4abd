"""report.csv and ops.csv."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pipelines.results.summary import Summary

STAGES = ("download", "quantize", "export", "lower", "verify", "deploy", "bundle")
_IDENTITY = ("name", "quantize", "target")
REPORT_COLUMNS = (
    *_IDENTITY, "status", "bytes", "sqnr_db", "metric", "float_value", "value", "loss", "max_loss", "samples",
    "change", "cause", "listed", "commit", "path", "stage", "error",
    *(f"{stage}_seconds" for stage in STAGES if stage != "deploy"),
    "quality", "data_files", "npu_cycles", "npu_sram_bytes", "npu_flash_bytes", "deployed", "deploy_seconds",
)  # fmt: skip
OPS_COLUMNS = (*_IDENTITY, "op", "type", "count")


def report_csv(summaries: Sequence[Summary], earlier: Path) -> str:
    rows = []
    for summary in summaries:
        seconds = {f"{stage}_seconds": value for stage, value in summary.seconds.items()}
        row = msgspec.to_builtins(summary.quality or {}) | msgspec.to_builtins(summary.entry) | seconds
        row["bytes"], row["deployed"] = summary.bytes, summary.deployed
        row["sqnr_db"] = summary.verification and summary.verification.min_sqnr_db
        row["max_loss"] = summary.quantization and summary.quantization.max_loss
        row["data_files"] = "; ".join(map(str, summary.quantization.data)) if summary.quantization else None
        row |= {f"npu_{figure}": getattr(summary, figure) for figure in ("cycles", "sram_bytes", "flash_bytes")}
        rows.append([row.get(column) for column in REPORT_COLUMNS])
    return _csv(REPORT_COLUMNS, rows, earlier)


def ops_csv(summaries: Sequence[Summary], earlier: Path) -> str:
    rows = [
        [*summary.entry.label.split("/"), op, element_type, count]
        for summary in summaries
        for (op, element_type), count in sorted(summary.ops.items())
    ]
    return _csv(OPS_COLUMNS, rows, earlier)


def _csv(columns: Sequence[str], rows: list[list[object]], earlier: Path) -> str:
    """The text of `earlier` if it has these cells, which spares a run with nothing to do the import of pandas."""
    cells = [[_inert(cell) for cell in row] for row in rows]
    with suppress(OSError, ValueError, csv.Error):
        text = earlier.read_bytes().decode()
        wanted = [list(columns), *(["" if cell is None else str(cell) for cell in row] for row in cells)]
        if list(csv.reader(io.StringIO(text, newline=""))) == wanted:
            return text
    import pandas

    return pandas.DataFrame(cells, columns=list(columns), dtype=object).to_csv(index=False, lineterminator="\n")


def _inert(cell: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", "\n").replace("\0", "?")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
