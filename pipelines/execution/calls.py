"""One stage's call of the compiler: in a process of its own, within its time and memory, and in sight of the user."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from compiler import files
from compiler.errors import ConversionError
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from pipelines import terminal
from pipelines.cache import checkpoint, keys
from pipelines.execution import estimates, isolation, memory, preloading
from pipelines.execution.run import Outcome, Run, temporary_folder
from pipelines.execution.secrets import redacted

# How much of name/recipe/target a stage is about. The variants that agree in that much share it.
_LABEL_PARTS = {"download": 1, "quantize": 2, "export": 2, "extract": 2}


@dataclass(frozen=True)
class Call:
    """The stage is `outcome.stage`. Its time, its memory and its log go into `outcome`."""

    run: Run
    variant: Variant
    module: str
    outcome: Outcome
    is_quiet: bool = False

    @cached_property
    def report(self) -> terminal.StageReport:
        stage = self.outcome.stage
        subject = "/".join(self.variant.label.split("/")[: _LABEL_PARTS.get(stage, 3)])
        is_instant = stage == "quantize" and not RECIPES[self.variant.recipe.name].quantizes
        return terminal.StageReport(stage, subject, is_quiet=is_instant or self.is_quiet)

    def download(self) -> None:
        self._accept(self._attempt(self._fetch, lambda used: True))

    @property
    def loads_the_model(self) -> bool:
        stage = self.outcome.stage
        return stage == "export" or (stage == "quantize" and RECIPES[self.variant.recipe.name].quantizes)

    @property
    def calls_factory(self) -> bool:
        return self.loads_the_model and self.variant.source.factory is not None

    def fingerprint(self) -> None:
        """Learns what the factory returns now, without doing the stage."""
        result = self._within_memory(self._call_factory, estimates.Footprint(), lambda: None)
        self._require_success(result)
        self._learn(result.value)
        self.report.end("called its factory", is_routine=True)

    def compile(self, key: str, out: Path) -> list[str]:
        """Runs the stage into `out` and returns its warnings."""
        size = estimates.footprint(self.variant, self.outcome.checkpoint)
        if self._exported and (self.module or self.variant.source.factory):
            size = estimates.footprint_of_export(self._exported)
        files.require_space(out, estimates.disk(self.outcome.stage, size))

        def empty_out() -> None:
            for path in out.iterdir():
                files.remove_tree(path) if path.is_dir() else path.unlink()

        result = self._within_memory(partial(self._call_compiler, key, out), size, empty_out)
        self._accept(result)
        if self.calls_factory:
            self._learn(result.value)
        return list(map(redacted, result.warnings))

    def _learn(self, returned: tuple[str, str]) -> None:
        """A result is filed under the fingerprint that its own stage got, so a plan must be for the same programs."""
        inputs, now = self.outcome.inputs, dict(zip(keys.RETURNED, returned, strict=True))
        has_plan = self.outcome.stage == "export" and RECIPES[self.variant.recipe.name].quantizes
        if has_plan and inputs["factory"] != now["factory"]:
            raise ConversionError(
                "the factory's model changed while it was being converted; run again, and if the model is another "
                "on every call, seed its random numbers"
            )
        inputs.update(now)

    def _within_memory(
        self, work: Callable[[], object], size: estimates.Footprint, undo: Callable[[], None]
    ) -> isolation.Result:
        stage, store, available = self.outcome.stage, self.run.store, memory.budget(self.run.memory_gib)
        preloading.preload(self.variant.source.is_checkpoint)
        ledger = self.run.records if store.read_only else store.users.parent
        for needed in (estimates.memory(stage, self.variant, size), available):
            tell = partial(self.report.note, f"waiting for {files.readable_size(min(needed, available))} of memory")
            with memory.admitted(ledger, needed, available, tell) as share:
                result = self._attempt(work, share.allows)
            if result.stopped_for != "memory" or share.size > available:
                break
            self.report.end("stopped, since other stages hold the memory that it needs; it starts again alone")
            undo()
        return result

    def _attempt(self, work: Callable[[], object], allows_memory: Callable[[int], bool]) -> isolation.Result:
        def note(text: str) -> None:
            self.report.note(redacted(text))

        def tidily() -> object:
            if self.calls_factory:
                # Python trusts bytecode by the second, so after a quick edit it could run the old code.
                sys.dont_write_bytecode = True
            else:  # a factory may keep files of its own there from run to run
                tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
            return work()

        self.report.start()
        with temporary_folder() as scratch:
            return isolation.call(tidily, self.run.stage_timeout, note, self.report.advance, allows_memory)

    def _require_success(self, result: isolation.Result) -> None:
        outcome, stage = self.outcome, self.outcome.stage
        if result.error:
            outcome.log, message = result.log, result.error
            if result.stopped_for == "memory":
                limit = files.readable_size(memory.budget(self.run.memory_gib))
                message += f", over the limit of {limit}; raise --memory-gib, or use smaller shapes"
            if result.stopped_for and stage == "verify":
                message += "; `verify: false` gives the bundle as unverified"
            raise ConversionError(message)

    def _accept(self, result: isolation.Result) -> None:
        outcome, stage = self.outcome, self.outcome.stage
        self._require_success(result)
        outcome.seconds[stage], outcome.peak_memory[stage] = result.seconds, result.peak_memory
        outcome.ran.append(stage)
        self.report.end(f"done in {outcome.seconds[stage]:.1f} s", is_routine=True)

    @property
    def _exported(self) -> Path | None:
        stage = next((stage for stage in ("extract", "export") if stage in self.outcome.contents), None)
        return self.run.store.folder(stage, self.outcome.keys[stage]) if stage else None

    def _call_factory(self) -> object:
        from compiler import stages

        return stages.fingerprint(self.variant.effective())

    def _fetch(self) -> None:
        for part in self.outcome.checkpoint.parts:
            checkpoint.fetch(self.run.store, part, self.run.hub_timeout)

    def _call_compiler(self, key: str, out: Path) -> object:
        from compiler import stages

        # Every stage reads weights from the checkpoint, and may run on another machine than the download did.
        self._fetch()
        found, store, variant = self.outcome.checkpoint, self.run.store, self.variant.effective()
        snapshot = Path(found.path) if found.path else None
        loaded = variant.but(base=found.base.path) if found.base else variant
        done = {stage: store.folder(stage, key) for stage, key in self.outcome.keys.items()}
        exported = self._exported or Path()
        match keys.kind_of(self.outcome.stage):
            case "quantize":
                # Until a factory has been called in this very process, the key may not be that of its model.
                resume = None if self.calls_factory else store.resume_folder(key)
                return stages.quantize(snapshot, loaded, out, resume)
            case "export":
                return stages.export(snapshot, loaded, done["quantize"], out)
            case "extract":
                stages.extract(exported, self.module, out)
            case "lower":
                stages.lower(exported, variant, out)
            case "verify":
                reproducer = store.folder("reproducers", key)
                files.remove_tree(reproducer)
                reproducer.parent.mkdir(exist_ok=True)
                stages.verify(exported, done["lower"], variant, out, reproducer)
            case "deploy":
                stages.deploy(exported, done["lower"], variant, keys.device_of(self.outcome.stage), out)
            case "bundle":
                source = checkpoint.source(variant, found, self.module)
                deployed = [done[stage] for stage in keys.deploy_stages(variant)]
                stages.bundle(exported, done["lower"], done["verify"], variant, source, out, deployed)
        return None
