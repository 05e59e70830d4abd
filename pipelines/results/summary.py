"""The figures of one bundle that the terminal, the CSV files and the page show."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from compiler.spec.quality import Quality
from compiler.spec.quantization import QuantizationReport
from compiler.spec.verification import Verification
from pipelines.results.index import Entry, manifest_of


@dataclass
class Summary:
    entry: Entry
    warnings: list[str] = field(default_factory=list)
    bytes: int | None = None
    verification: Verification | None = None
    quantization: QuantizationReport | None = None
    ops: Counter[tuple[str, str]] = field(default_factory=Counter)

    @property
    def quality(self) -> Quality | None:
        return self.quantization.quality if self.quantization else None

    @property
    def agreement(self) -> str:
        """Of the program with PyTorch."""
        if self.verification is None:
            return ""
        return "exact" if self.verification.min_sqnr_db is None else f"{self.verification.min_sqnr_db:.0f} dB"

    @property
    def accuracy(self) -> str:
        if not (quality := self.quality):
            return self.agreement
        if quality.value is None or quality.loss is None:  # JSON has no infinity
            return f"{quality.metric} not finite"
        caveat = ", synthetic data" if quality.data == "synthetic" else ""
        return f"{quality.metric} {quality.value:#.5g} (loss {quality.loss:.2%}{caveat})"

    @property
    def change(self) -> str:
        return ": ".join(filter(None, (self.entry.change, self.entry.cause)))


def summarize(artifacts: Path, entry: Entry) -> Summary:
    manifest = manifest_of(artifacts / entry.path) if entry.path else None
    if manifest is None:
        return Summary(entry, ["its manifest is damaged; convert it again"] if entry.path else [])
    warnings = list(dict.fromkeys([*entry.warnings, *manifest.warnings]))
    size = sum(program.bytes for program in manifest.programs)
    ops = sum((Counter({(op.op, op.type): op.count for op in program.ops}) for program in manifest.programs), Counter())
    return Summary(entry, warnings, size, manifest.verification, manifest.quantization, ops)
