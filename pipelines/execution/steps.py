"""What each stage does in a run: look in the cache, or else call the compiler in a process of its own."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from compiler import files, locks
from compiler.bundle import publishing
from compiler.errors import ConversionError
from compiler.spec.manifest import Source
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from pipelines import records, terminal
from pipelines.cache import checkpoint, factory_reads, keys, receipts
from pipelines.cache.store import Entry
from pipelines.execution import isolation, memory, preloading, run
from pipelines.execution.run import Outcome, Run
from pipelines.execution.secrets import redacted
from pipelines.records import digest

_LOADS_THE_MODEL = ("quantize", "export")


@dataclass(frozen=True)
class Job:
    """A variant in a run, or the part of it that `module` names."""

    run: Run
    variant: Variant
    module: str = ""

    def locate(self) -> Outcome:
        """Pins the checkpoint, once for all of an entry's variants and all of a run's workers."""
        entry = self.variant.without_recipe()
        file = self.run.records / f"locate-{digest(entry.given())}.json"
        with nullcontext() if file.exists() else locks.locked(file.with_suffix(".lock")):
            if not file.exists():
                outcome = Outcome("download")
                with _recording_failure(outcome):
                    keys.require_data(entry)
                    if entry.source.factory:
                        factory_reads.own_file(entry.source.factory)
                    found = outcome.checkpoint = checkpoint.locate(self.run.store, entry, self.run.hub_timeout)
                    outcome.warnings = [found.note] if found.note else []
                records.write(file, outcome)
        return run.outcome(file)

    def planned(self) -> Outcome:
        """The keys that this job's stages would have, without running any."""
        outcome = self.locate()
        if not outcome.error:
            with _recording_failure(outcome):
                outcome.inputs = keys.read_inputs(self.run.store, self.variant, outcome.checkpoint)
                outcome.keys = self._keys(outcome)
        return outcome

    def up_to_date(self) -> Outcome | None:
        """The outcome of the last stage, if the bundle that is published is the one that it would make."""
        outcome = self.planned()
        if outcome.error or not (receipt := receipts.current(self.run.store, self.destination, outcome.keys["bundle"])):
            return None
        outcome.stage, outcome.seconds = "bundle", receipt.seconds
        outcome.warnings += receipt.warnings
        return outcome

    @property
    def destination(self) -> Path:
        return self.run.artifacts / self.variant.label

    def perform(self, stage: str, upstream: Outcome | None) -> Outcome:
        """Never raises for a model's sake: a failure is an outcome, which the later stages pass on."""
        outcome = upstream or self.locate()
        if not outcome.error:
            outcome.stage = stage
            with _recording_failure(outcome):
                {"download": self._download, "bundle": self._publish}.get(stage, self._build)(outcome)
            if outcome.error:
                self._tell(stage, "failed")
        return outcome

    def _download(self, outcome: Outcome) -> None:
        found = outcome.checkpoint
        if not self.variant.source.config:  # which may cut the model down
            memory.require_fit(found.weight_bytes, memory.budget(self.run.memory_gib))
        if not checkpoint.is_downloaded(self.run.store, found):
            self._isolated(outcome, lambda: self._snapshot(outcome))

    def _build(self, outcome: Outcome) -> None:
        stage, store = outcome.stage, self.run.store
        key, built_from = self._fresh_key(outcome), list(outcome.contents.values())
        entry = store.find(stage, key, built_from)
        if entry is None:
            with store.building(stage, key) as scratch:
                entry = store.find(stage, key, built_from)  # another run may have made it while this one waited
                if entry is None:
                    warnings = self._compile(outcome, scratch)
                    key = self._fresh_key(outcome)
                    entry = store.add(stage, key, scratch, Entry({}, built_from, outcome.seconds[stage], warnings))
        outcome.keys[stage], outcome.seconds[stage] = key, entry.seconds
        outcome.contents[stage] = digest(entry.sha256)
        outcome.warnings += entry.warnings

    def _publish(self, outcome: Outcome) -> None:
        store = self.run.store
        key = outcome.keys["bundle"] = self._keys(outcome)["bundle"]
        with publishing.building(self.destination, receipts.recorded(store, self.destination)) as scratch:
            if receipts.current(store, self.destination, key) is None:
                outcome.warnings += self._compile(outcome, scratch)
                lasting = [warning for warning in outcome.warnings if warning != outcome.checkpoint.note]
                receipt = receipts.Receipt(str(self.destination), key, self.variant.given(), outcome.seconds, lasting)
                receipts.publish(store, scratch, receipt)

    def _keys(self, outcome: Outcome) -> dict[str, str]:
        return keys.stage_keys(self.variant, outcome.inputs, self._source(outcome), self.module)

    def _source(self, outcome: Outcome) -> Source:
        return checkpoint.source(self.variant, outcome.checkpoint, self.module)

    def _snapshot(self, outcome: Outcome) -> Path | None:
        # Asked again by each stage that loads the model, which may run on another machine than the download did.
        checkpoint.fetch(self.run.store, outcome.checkpoint, self.run.hub_timeout)
        return outcome.checkpoint.path if outcome.checkpoint.location else None

    def _fresh_key(self, outcome: Outcome) -> str:
        """A result must never be filed under the digest of content other than that which it was made from."""
        reads = outcome.stage in _LOADS_THE_MODEL
        inputs = keys.read_inputs(self.run.store, self.variant, outcome.checkpoint) if reads else outcome.inputs
        for label, before in outcome.inputs.items():
            if label != "libraries" and inputs.get(label) != before:  # which may differ between machines
                what = label.replace("factory reads ", "file ")
                raise ConversionError(f"the {what} changed while the model was being converted; run again")
        outcome.inputs = inputs
        return self._keys(outcome)[outcome.stage]

    def _compile(self, outcome: Outcome, out: Path) -> list[str]:
        """Runs the stage into `out` and returns its warnings."""
        stage, store, factory = outcome.stage, self.run.store, self.variant.source.factory
        weight_bytes = self._weight_bytes(outcome)
        files.require_space(out, self._space_needed(stage, weight_bytes))
        preloading.preload(self.variant.source.is_checkpoint)

        def work() -> list[str]:
            if not factory or stage not in _LOADS_THE_MODEL:
                self._call_compiler(outcome, out)
                return []
            data = filter(None, (self.variant.data.calibration, self.variant.data.evaluation))
            with factory_reads.watching(factory, [store.folder("quantize", ""), out, *data]) as paths:
                self._call_compiler(outcome, out)
            return paths

        needed, available = memory.estimate(stage, weight_bytes), memory.budget(self.run.memory_gib)
        waiting = f"waiting for {files.readable_size(needed)} of memory"
        with memory.admitted(store.root, needed, available, lambda: self._tell(stage, waiting)):
            result = self._isolated(outcome, work)
        if factory and result.value:
            factory_reads.learn(store, factory, result.value)
        return list(map(redacted, result.warnings))

    def _call_compiler(self, outcome: Outcome, out: Path) -> None:
        from compiler import stages

        variant = self.variant.effective()
        done = {stage: self.run.store.folder(stage, key) for stage, key in outcome.keys.items()}
        exported = done.get("extract") or done.get("export") or Path()
        match outcome.stage:
            case "quantize":
                stages.quantize(self._snapshot(outcome), variant, out)
            case "export":
                stages.export(self._snapshot(outcome), variant, done["quantize"], out)
            case "extract":
                stages.extract(exported, self.module, out)
            case "lower":
                stages.lower(exported, variant, out)
            case "verify":
                reproducer = self.run.store.folder("reproducers", self._keys(outcome)["verify"])
                files.remove_tree(reproducer)
                reproducer.parent.mkdir(exist_ok=True)
                stages.verify(exported, done["lower"], variant, out, reproducer)
            case "bundle":
                stages.bundle(exported, done["lower"], done["verify"], variant, self._source(outcome), out)

    def _weight_bytes(self, outcome: Outcome) -> int:
        for stage in ("extract", "export"):
            if stage in outcome.contents:
                return files.size_of(self.run.store.folder(stage, outcome.keys[stage]))
        return 0 if self.variant.source.config else outcome.checkpoint.weight_bytes

    def _space_needed(self, stage: str, weight_bytes: int) -> int:
        """A lower bound, so that nothing is refused that would have fitted."""
        if stage == "export":
            return weight_bytes // 8 if RECIPES[self.variant.recipe.name].quantizes else weight_bytes
        return weight_bytes // 2 if stage == "lower" else 0

    def _isolated(self, outcome: Outcome, work: Callable[[], object]) -> isolation.Result:
        stage, start = outcome.stage, time.monotonic()
        is_instant = stage == "quantize" and not RECIPES[self.variant.recipe.name].quantizes
        tell = (lambda text: None) if is_instant else (lambda text: self._tell(stage, redacted(text)))
        tell("started")
        result = isolation.call(work, self.run.stage_timeout, tell)
        if result.error:
            outcome.log = result.log
            raise ConversionError(result.error)
        outcome.seconds[stage] = round(time.monotonic() - start, 2)
        outcome.ran.append(stage)
        tell(f"done in {outcome.seconds[stage]:.1f} s")
        return result

    def _tell(self, stage: str, text: str) -> None:
        depth = {"download": 1, "quantize": 2, "export": 2, "extract": 2}.get(stage, 3)
        terminal.progress(stage, "/".join(self.variant.label.split("/")[:depth]), text)


@contextmanager
def _recording_failure(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        outcome.error, outcome.log = (
            redacted(isolation.describe(error)),
            redacted(outcome.log or traceback.format_exc()),
        )
