"""What a manifest says of the user's calibration and evaluation files."""

from typing import Annotated

from msgspec import Meta, Struct


class DataFile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    file: str
    encoding: str | None = None
    columns: Annotated[dict[str, str], Meta(description="The column that was read for each role")] = {}
    rows: Annotated[int, Meta(description="The rows, files or samples that were found")]
    skipped: Annotated[int, Meta(description="Those that held nothing to read")] = 0
    used: Annotated[int, Meta(description="Those that became samples; the rest were repeats or over a limit")] = 0
    warnings: list[str] = []

    def __str__(self) -> str:
        columns = "".join(f", {role} from {name!r}" for role, name in self.columns.items())
        return f"{self.file}{columns}: {self.used} of {self.rows} rows used, {self.skipped} skipped"
