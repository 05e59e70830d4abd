"""One stage's call of the compiler: in a process of its own, within its time and memory, and in sight of the user."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from compiler import files
from compiler.errors import ConversionError
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from pipelines import terminal
from pipelines.cache import checkpoint, factory_reads
from pipelines.execution import estimates, isolation, memory, preloading
from pipelines.execution.run import Outcome, Run, temporary_folder
from pipelines.execution.secrets import redacted

LOADS_THE_MODEL = ("quantize", "export")
# How much of name/recipe/target a stage is about. The variants that agree in that much share it.
_LABEL_PARTS = {"download": 1, "quantize": 2, "export": 2, "extract": 2}


@dataclass(frozen=True)
class Call:
    """The stage is `outcome.stage`. Its time, its memory and its log go into `outcome`."""

    run: Run
    variant: Variant
    module: str
    outcome: Outcome

    @cached_property
    def report(self) -> terminal.StageReport:
        stage = self.outcome.stage
        subject = "/".join(self.variant.label.split("/")[: _LABEL_PARTS.get(stage, 3)])
        is_instant = stage == "quantize" and not RECIPES[self.variant.recipe.name].quantizes
        return terminal.StageReport(stage, subject, is_quiet=is_instant)

    def download(self) -> None:
        self._accept(self._attempt(self._fetch, lambda used: True))

    def compile(self, key: str, out: Path) -> list[str]:
        """Runs the stage into `out` and returns its warnings."""
        stage, store, available = self.outcome.stage, self.run.store, memory.budget(self.run.memory_gib)
        size = estimates.footprint(self.variant, self.outcome.checkpoint)
        if self._exported and (self.module or self.variant.source.factory):
            size = estimates.footprint_of_export(self._exported)
        files.require_space(out, estimates.disk(stage, size))
        preloading.preload(self.variant.source.is_checkpoint)

        ledger = self.run.records if store.read_only else store.users.parent
        for needed in (estimates.memory(stage, self.variant, size), available):
            tell = partial(self.report.note, f"waiting for {files.readable_size(min(needed, available))} of memory")
            with memory.admitted(ledger, needed, available, tell) as share:
                result = self._attempt(lambda: self._watched(key, out), share.allows)
            if result.stopped_for != "memory" or share.size > available:
                break
            self.report.end("stopped, since other stages hold the memory that it needs; it starts again alone")
            for path in out.iterdir():
                files.remove_tree(path) if path.is_dir() else path.unlink()
        self._accept(result)
        if result.value:
            factory_reads.learn(store, str(self.variant.source.factory), result.value)
        return list(map(redacted, result.warnings))

    def _attempt(self, work: Callable[[], object], allows_memory: Callable[[int], bool]) -> isolation.Result:
        def note(text: str) -> None:
            self.report.note(redacted(text))

        def tidily() -> object:
            if not self._runs_factory:  # which may keep files of its own there from run to run
                tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
            return work()

        self.report.start()
        start = time.monotonic()
        with temporary_folder() as scratch:
            result = isolation.call(tidily, self.run.stage_timeout, note, self.report.advance, allows_memory)
        if not result.error:
            self.outcome.seconds[self.outcome.stage] = round(time.monotonic() - start, 2)
        return result

    def _accept(self, result: isolation.Result) -> None:
        outcome, stage = self.outcome, self.outcome.stage
        if result.error:
            outcome.log, message = result.log, result.error
            if result.stopped_for == "memory":
                limit = files.readable_size(memory.budget(self.run.memory_gib))
                message += f", over the limit of {limit}; raise --memory-gib, or use smaller shapes"
            if result.stopped_for and stage == "verify":
                message += "; `verify: false` gives the bundle as unverified"
            raise ConversionError(message)
        outcome.peak_memory[stage] = result.peak_memory
        outcome.ran.append(stage)
        self.report.end(f"done in {outcome.seconds[stage]:.1f} s", is_routine=True)

    @property
    def _exported(self) -> Path | None:
        stage = next((stage for stage in ("extract", "export") if stage in self.outcome.contents), None)
        return self.run.store.folder(stage, self.outcome.keys[stage]) if stage else None

    @property
    def _runs_factory(self) -> bool:
        return self.variant.source.factory is not None and self.outcome.stage in LOADS_THE_MODEL

    def _watched(self, key: str, out: Path) -> list[str]:
        """Returns the local files that a factory has read."""
        if not self._runs_factory:
            self._call_compiler(key, out)
            return []
        data = filter(None, (self.variant.data.calibration, self.variant.data.evaluation))
        with factory_reads.watching(
            str(self.variant.source.factory), [self.run.store.root / "quantize", out, *data]
        ) as paths:
            self._call_compiler(key, out)
        return paths

    def _fetch(self) -> None:
        for part in self.outcome.checkpoint.parts:
            checkpoint.fetch(self.run.store, part, self.run.hub_timeout)

    def _call_compiler(self, key: str, out: Path) -> None:
        from compiler import stages

        # Every stage reads weights from the checkpoint, and may run on another machine than the download did.
        self._fetch()
        found, store, variant = self.outcome.checkpoint, self.run.store, self.variant.effective()
        snapshot = Path(found.path) if found.path else None
        loaded = variant.but(base=found.base.path) if found.base else variant
        done = {stage: store.folder(stage, key) for stage, key in self.outcome.keys.items()}
        exported = self._exported or Path()
        match self.outcome.stage:
            case "quantize":
                # Before a factory has run to its end, its key does not cover the files that it reads.
                stages.quantize(snapshot, loaded, out, None if self._runs_factory else store.resume_folder(key))
            case "export":
                stages.export(snapshot, loaded, done["quantize"], out)
            case "extract":
                stages.extract(exported, self.module, out)
            case "lower":
                stages.lower(exported, variant, out)
            case "verify":
                reproducer = store.folder("reproducers", key)
                files.remove_tree(reproducer)
                reproducer.parent.mkdir(exist_ok=True)
                stages.verify(exported, done["lower"], variant, out, reproducer)
            case "bundle":
                source = checkpoint.source(variant, found, self.module)
                stages.bundle(exported, done["lower"], done["verify"], variant, source, out)
