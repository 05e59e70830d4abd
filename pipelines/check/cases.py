"""Checking one bundle. Whatever reads or runs its programs has a process of its own, and a time limit."""

import importlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from compiler.errors import VerificationError
from compiler.spec.manifest import Manifest, ProgramSpec
from pipelines import terminal
from pipelines.execution import isolation
from pipelines.results import index

if TYPE_CHECKING:
    from compiler.runtime.runners import Runner


class Case(Struct):
    """What became of one program. Without a program, of a whole bundle that was not run."""

    bundle: str
    program: str = ""
    result: Literal["passed", "failed", "skipped"] = "passed"
    reason: str = ""
    log: str = ""
    located: str = ""
    # The first sample that fails, by its place in the program's list.
    sample: int = 0
    sqnr_db: float | None = None
    is_exact: bool = False
    compile_seconds: float | None = None
    run_seconds: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class BundleCheck:
    root: Path
    label: str
    entry: index.Entry | None
    runner: str
    timeout: float
    # Where to save a reproducer, if the op at fault is to be found.
    reproducers: Path | None

    @property
    def folder(self) -> Path:
        return self.root / self.label

    @property
    def name(self) -> str:
        return self.root.name if self.label == "." else self.label

    def cases(self) -> Iterator[Case]:
        if self.entry and not (self.entry.path or self.entry.stale_path):
            yield Case(self.name, "", "skipped", f"no bundle; its conversion failed in {self.entry.stage}")
            return
        opened = isolation.call(self._open, self.timeout)
        if opened.error:
            yield Case(self.name, "", "failed", opened.error, opened.log)
            return
        manifest, refusal = opened.value
        if manifest.stablehlo and self.runner in ("reference", "xla"):
            importlib.import_module("jax.extend.backend")  # once for all cases, and outside their compile time
        for program in manifest.programs:
            yield Case(self.name, program.name, "skipped", refusal) if refusal else self._case(manifest, program)

    def _open(self) -> tuple[Manifest, str | None]:
        """The manifest of a bundle that is whole, and why the runner cannot take it, if so."""
        from compiler.runtime.manifests import read_manifest
        from compiler.verify.check.integrity import check_bundle

        if self.entry is None and len(Path(self.label).parts) == 3 and (self.root / "index.json").exists():
            raise VerificationError("it is not in the index")
        manifest = read_manifest(self.folder)
        check_bundle(self.folder, manifest)
        described = self.entry and self.entry.path and (self.entry.program_sha256, self.entry.status)
        if described and described != (index.program_sha256(manifest), manifest.status):
            raise VerificationError("it is not the bundle that the index describes")
        runner = self._runner(manifest)
        takes_it = runner.targets is None or manifest.target in runner.targets
        return manifest, None if takes_it else f"{runner.title} takes no {manifest.target} program"

    def _runner(self, manifest: Manifest) -> "Runner":
        from compiler.verify.check.runners import chosen_runner

        return chosen_runner(self.runner, manifest.target)

    def _case(self, manifest: Manifest, program: ProgramSpec) -> Case:
        start, begun = time.monotonic(), list[str]()
        ended = isolation.call(partial(self._replay, manifest, program), self.timeout, begun.append)
        samples = [place for place in begun if place in program.samples]
        case = ended.value or Case(self.name, program.name, "failed", log=ended.log)
        if ended.error:
            case.reason = f"on {samples[-1]}, {ended.error}" if samples else f"while compiling, {ended.error}"
            case.sample = max(len(samples) - 1, 0)
        case.seconds = time.monotonic() - start
        if self.reproducers:
            show = partial(terminal.progress, "locate", f"{self.name} {program.name}")
            found = isolation.call(partial(self._locate, manifest, program, case), math.inf, show)
            case.located = f"The search for an op at fault failed: {found.error}" if found.error else found.value
            if found.value and case.result == "passed":
                case.result, case.reason = "failed", "its outputs reach their floors, but an op is wrong"
        return case

    def _replay(self, manifest: Manifest, program: ProgramSpec) -> Case:
        from compiler.verify.check.replaying import replay_timed
        from compiler.verify.check.runners import require_runner

        require_runner(self.runner)  # so that importing it is not timed
        found = replay_timed(self.folder, manifest, program, self._runner(manifest))
        case = Case(self.name, program.name, compile_seconds=found.compile_seconds, run_seconds=found.run_seconds)
        if found.miss:
            case.sample, miss = found.miss
            case.result, case.reason = "failed", f"on {program.samples[case.sample]}, {miss}"
        lowest = found.lowest_sqnr_db
        case.sqnr_db, case.is_exact = lowest if math.isfinite(lowest) else None, lowest == math.inf
        return case

    def _locate(self, manifest: Manifest, program: ProgramSpec, case: Case) -> str:
        from compiler.runtime.runners import runner_of
        from compiler.runtime.samples import stored_samples
        from compiler.verify.check.locating import Search, has_low_floors

        assert self.reproducers
        runner, has_failed = self._runner(manifest), case.result == "failed"
        if runner is runner_of(manifest.target):
            return "This is the reference runtime, so no op can be compared. Choose another --runner." * has_failed
        if not (has_failed or has_low_floors(program)):
            return ""
        place = self.reproducers / self.name / program.name
        search = Search(self.folder, manifest, program, runner, self._isolated, partial(_publish, place))
        sample = list(stored_samples(self.folder, program))[case.sample]
        return search.locate(sample) if has_failed else search.find_hidden_fault(sample) or ""

    def _isolated(self, work: Callable[[], None]) -> str | None:
        return isolation.call(work, self.timeout).error


def _publish(destination: Path, write: Callable[[Path], Manifest]) -> Path:
    from compiler.bundle.manifest_file import write_manifest
    from compiler.bundle.publishing import new_bundle

    with new_bundle(destination) as folder:
        write_manifest(folder, write(folder))
    return destination
