"""The figures of one bundle that the terminal, the CSV files and the page show."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipelines import files


@dataclass
class Summary:
    entry: dict[str, Any]  # of the index
    bytes: int | None = None
    runtime: str | None = None
    sqnr_db: float | None = None  # None, with a runtime, is exact
    quality: dict[str, Any] | None = None
    max_loss: float | None = None
    message: str | None = None
    layers: list[dict[str, Any]] = field(default_factory=list)
    raised: list[dict[str, Any]] = field(default_factory=list)
    ops: Counter[tuple[str, str]] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return label_of(self.entry)

    @property
    def agreement(self) -> str:
        """Of the program with PyTorch."""
        if self.runtime is None:
            return ""
        return "exact" if self.sqnr_db is None else f"{self.sqnr_db:.0f} dB"

    @property
    def accuracy(self) -> str:
        if not self.quality:
            return self.agreement
        if None in (self.quality["value"], self.quality["loss"]):  # JSON has no infinity
            return f"{self.quality['metric']} not finite"
        caveat = ", synthetic data" if self.quality.get("data") == "synthetic" else ""
        return f"{self.quality['metric']} {self.quality['value']:#.5g} (loss {self.quality['loss']:.2%}{caveat})"

    @property
    def change(self) -> str:
        cause = self.entry.get("cause")
        return self.entry.get("change", "") + (f": {cause}" if cause else "")


def label_of(entry: dict[str, Any]) -> str:
    return f"{entry['name']}/{entry['quantize']}/{entry['target']}"


def summarize(artifacts: Path, entry: dict[str, Any]) -> Summary:
    summary = Summary(entry, warnings=list(entry.get("warnings", ())))
    manifest = files.read_object(artifacts / entry["path"] / "manifest.json") if "path" in entry else {}
    try:
        _fill(summary, manifest)
    except (KeyError, TypeError, ValueError, AttributeError):
        # A damaged bundle that this run was not asked for must not cost the others their report.
        return Summary(entry, warnings=["its manifest is damaged; convert it again"] if "path" in entry else [])
    return summary


def _fill(summary: Summary, manifest: dict[str, Any]) -> None:
    programs = manifest["programs"]
    summary.bytes = sum(program["bytes"] for program in programs)
    for program in programs:
        for op in program["ops"]:
            summary.ops[op["op"], op["type"]] += op["count"]
    if verification := manifest.get("verification"):
        summary.runtime, summary.sqnr_db = verification["runtime"], verification["min_sqnr_db"]
    if quantization := manifest.get("quantization"):
        summary.quality, summary.max_loss = quantization.get("quality"), quantization.get("max_loss")
        summary.message = quantization.get("message")
        summary.layers, summary.raised = quantization.get("layers") or [], quantization.get("raised") or []
    summary.warnings = list(dict.fromkeys([*summary.warnings, *manifest.get("warnings", ())]))
