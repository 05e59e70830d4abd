"""The figures of one bundle that the terminal, the CSV files and the page show."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from compiler.files import readable_size
from compiler.spec.defaults import limits_of
from compiler.spec.devices import NpuProgram
from compiler.spec.manifest import Status
from compiler.spec.quality import Quality, Verdict
from compiler.spec.quantization import QuantizationReport
from compiler.spec.verification import Verification
from pipelines.cache import keys
from pipelines.results.index import Entry, manifest_of, program_files

NOT_FINITE = 1e30  # stands for infinity in a manifest, since JSON has none


@dataclass
class Summary:
    """What the reports show of one bundle. Without a whole bundle, it has only the entry."""

    entry: Entry
    warnings: list[str] = field(default_factory=list)
    bytes: int | None = None
    verification: Verification | None = None
    quantization: QuantizationReport | None = None
    ops: Counter[tuple[str, str]] = field(default_factory=Counter)
    npu: dict[str, NpuProgram] = field(default_factory=dict)  # by program
    status: Status | None = None  # the manifest's
    limits: list[str] = field(default_factory=list)  # what the model can do and the programs cannot

    @property
    def quality(self) -> Quality | None:
        return self.quantization.quality if self.quantization else None

    @property
    def verdict(self) -> Verdict | None:
        return self.quantization.verdict if self.quantization else self.entry.quality

    @property
    def agreement(self) -> str:
        """The program's agreement with PyTorch, as text for a table."""
        if self.verification is None:
            return ""
        return "exact" if self.verification.min_sqnr_db is None else f"{self.verification.min_sqnr_db:.0f} dB"

    @property
    def loss(self) -> str:
        if self.quality is None:
            return ""
        return f"{self.quality.loss:.2%}" if abs(self.quality.loss) < NOT_FINITE else "not finite"

    @property
    def brief_quality(self) -> str:
        return f"{self.verdict} ({self.loss})" if self.quality else self.verdict or ""

    @property
    def judgement(self) -> str:
        """The verdict on the quantization, with what it rests on or what it lacks. Empty for a float bundle."""
        report, quality = self.quantization, self.quality
        if report is None or quality is None:
            return "unjudged: not measured" if self.verdict else ""
        value = f"{quality.value:#.5g}" if abs(quality.value) < NOT_FINITE else "not finite"
        measured = f"{quality.metric} {value} (loss {self.loss})"
        if self.verdict != "unjudged":
            return f"{self.verdict} budget: {measured}"
        return f"unjudged: {measured}, {'synthetic data' if quality.data == 'synthetic' else 'no budget'}"

    @property
    def cycles(self) -> int | None:
        """The NPU's estimated cycles for one call of each program."""
        return sum(program.cycles for program in self.npu.values()) or None

    @property
    def sram_bytes(self) -> int | None:
        return max((program.sram_bytes for program in self.npu.values()), default=None)

    @property
    def flash_bytes(self) -> int | None:
        return sum(program.flash_bytes for program in self.npu.values()) or None

    @property
    def npu_cost(self) -> str:
        return f"{self.cycles or 0:,} cycles, {readable_size(self.sram_bytes or 0)} SRAM" if self.npu else ""

    @property
    def deployed(self) -> str:
        return ", ".join(f"{device} {status}" for device, status in self.entry.deployed.items())

    @property
    def seconds(self) -> dict[str, float]:
        """The time of each stage, with all devices together as `deploy`."""
        times: dict[str, float] = {}
        for stage, seconds in (self.entry.seconds or {}).items():
            times[keys.kind_of(stage)] = round(times.get(keys.kind_of(stage), 0) + seconds, 2)
        return times

    @property
    def change(self) -> str:
        return ": ".join(filter(None, (self.entry.change, self.entry.cause)))


def summarize(artifacts: Path, entry: Entry) -> Summary:
    if entry.path and (manifest := manifest_of(artifacts / entry.path)):
        with suppress(OSError):
            # From the files, since programs may share their weights.
            size = sum((artifacts / entry.path / name).stat().st_size for name in program_files(manifest))
            deployed = (each for program in manifest.programs for each in program.deployed.items())
            reasons = [
                f"the file for {device} is unverified: {file.reason}" for device, file in deployed if file.reason
            ]
            warnings = list(dict.fromkeys([*entry.warnings, *manifest.warnings, *reasons]))
            counts = (Counter({(op.op, op.type): op.count for op in program.ops}) for program in manifest.programs)
            npu = {program.name: program.npu for program in manifest.programs if program.npu}
            sections = (manifest.verification, manifest.quantization)
            ops = sum(counts, Counter())
            return Summary(entry, warnings, size, *sections, ops, npu, manifest.status, limits_of(manifest))
    return Summary(entry, ["the bundle is damaged; convert it again"] if entry.path else [])
