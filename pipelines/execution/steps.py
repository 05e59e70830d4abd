"""What each stage does in a run: look in the cache, or else call the compiler in a process of its own."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from compiler import locks
from compiler.bundle import publishing
from compiler.errors import ConversionError
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from pipelines import records, terminal
from pipelines.cache import checkpoint, factories, keys, receipts
from pipelines.cache.receipts import Receipt
from pipelines.cache.store import Entry
from pipelines.execution import estimates, isolation, memory, run
from pipelines.execution.calls import Call
from pipelines.execution.run import Outcome, Run
from pipelines.execution.secrets import redacted
from pipelines.records import digest


@dataclass
class Forecast:
    outcome: Outcome  # with an error, if the job cannot even start
    pending: list[str]  # the stages that would run
    memory: int | None = None  # the largest of their estimates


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
                        factories.require_file(entry.source.factory)
                    found = outcome.checkpoint = checkpoint.locate(self.run.store, entry, self.run.hub_timeout)
                    outcome.warnings = found.notes
                records.write(file, outcome)
        return run.outcome(file)

    def planned(self, *, calls_factory: bool = False) -> Outcome:
        """The keys that this job's stages would have, without running any.

        Unless `calls_factory`, a factory's keys lack what it returns, so nothing is found under them.
        """
        outcome = self.locate()
        if not outcome.error:
            with _recording_failure(outcome):
                outcome.inputs = keys.read_inputs(self.run.store, self.variant, outcome.checkpoint)
                if calls_factory and self.variant.source.factory:
                    outcome.stage = "quantize" if RECIPES[self.variant.recipe.name].quantizes else "export"
                    Call(self.run, self.variant.without_target(), "", outcome, is_quiet=True).fingerprint()
                outcome.keys = self._keys(outcome)
        return outcome

    def up_to_date(self, outcome: Outcome) -> Outcome | None:
        """The outcome of the last stage, if the bundle that is published has the key of the planned `outcome`."""
        if outcome.error or not (receipt := receipts.current(self.run.store, self.destination, outcome.keys["bundle"])):
            return None
        outcome.stage, outcome.seconds, outcome.peak_memory = "bundle", receipt.seconds, receipt.peak_memory
        outcome.warnings += receipt.warnings
        return outcome

    def forecast(self, *, calls_factory: bool = False) -> Forecast:
        outcome, store = self.planned(calls_factory=calls_factory), self.run.store
        if outcome.error or self.up_to_date(outcome):
            return Forecast(outcome, [])
        found, stages = outcome.checkpoint, [stage for stage, key in outcome.keys.items() if not store.find(stage, key)]
        forecast = Forecast(outcome, stages if self._is_downloaded(outcome) else ["download", *stages])
        with _recording_failure(outcome):
            if found.location and not self.module:
                size = self._footprint(found)
                forecast.memory, largest = max((estimates.memory(stage, self.variant, size), stage) for stage in stages)
                estimates.require_fit(largest, self.variant, size, memory.budget(self.run.memory_gib))
        return forecast

    def _footprint(self, found: checkpoint.Checkpoint) -> estimates.Footprint:
        checkpoint.fetch_configs(found.base or found, self.run.hub_timeout)
        return estimates.footprint(self.variant, found)

    def _is_downloaded(self, outcome: Outcome) -> bool:
        return all(checkpoint.is_downloaded(self.run.store, part) for part in outcome.checkpoint.parts)

    @property
    def destination(self) -> Path:
        return self.run.artifacts / self.variant.label

    def perform(self, stage: str, upstream: Outcome | None) -> Outcome:
        """Runs one stage. Never raises for a model's sake: a failure is an outcome, which the later stages pass on."""
        outcome = upstream or self.locate()
        if stage == "deploy":
            for each in keys.deploy_stages(self.variant):
                outcome = self.perform(each, outcome)
            return outcome
        if not outcome.error:
            outcome.stage = stage
            call = Call(self.run, self.variant, self.module, outcome)
            with _recording_failure(outcome):
                {"download": self._download, "bundle": self._publish}.get(stage, self._build)(call, outcome)
            if outcome.error:
                call.report.end("failed")
        return outcome

    def _download(self, call: Call, outcome: Outcome) -> None:
        if not self._is_downloaded(outcome):
            size = self._footprint(outcome.checkpoint)
            # Every recipe and target needs this much. A batch has asked about each of its own before.
            estimates.require_fit("export", self.variant, size, memory.budget(self.run.memory_gib))
            call.download()

    def _build(self, call: Call, outcome: Outcome) -> None:
        stage, store = outcome.stage, self.run.store
        built_from = [content for before, content in outcome.contents.items() if keys.kind_of(before) != "deploy"]

        def look_up() -> tuple[str, Entry | None]:
            # A factory that has never been converted is spared this call. Its stage tells what it returns.
            is_unknown = call.calls_factory and "factory" not in outcome.inputs
            if is_unknown and (store.read_only or factories.last_returned(store, self.variant)):
                call.fingerprint()
            key = self._fresh_key(call, outcome)
            return key, store.find(stage, key, built_from)

        key, entry = look_up()
        # Until they are called, all factories with the same settings have one key, but need not wait for each other.
        lock = digest([key, self.variant.source.factory]) if call.calls_factory else key
        with nullcontext(Path()) if entry else store.building(stage, lock) as scratch:
            if entry is None:
                key, entry = look_up()  # another run may have made it while this one waited
            if entry is None:
                warnings = call.compile(key, scratch)
                key = self._fresh_key(call, outcome)
                built = Entry({}, built_from, outcome.seconds[stage], warnings, outcome.peak_memory[stage])
                entry = store.add(stage, key, scratch, built)
            if call.calls_factory:
                factories.remember(store, self.variant, outcome.inputs)
        outcome.keys[stage], outcome.contents[stage] = key, digest(entry.sha256)
        outcome.seconds[stage], outcome.peak_memory[stage] = entry.seconds, entry.peak_memory
        outcome.warnings += entry.warnings

    def _publish(self, call: Call, outcome: Outcome) -> None:
        store, folder = self.run.store, self.destination
        key = outcome.keys["bundle"] = self._keys(outcome)["bundle"]
        with publishing.building(folder, receipts.recorded(store, folder)) as scratch:
            if receipt := receipts.current(store, folder, key):
                outcome.seconds, outcome.peak_memory = receipt.seconds, receipt.peak_memory
            else:
                outcome.warnings += call.compile(key, scratch)
                lasting = [warning for warning in outcome.warnings if warning not in outcome.checkpoint.notes]
                figures = (outcome.seconds, lasting, outcome.peak_memory)
                for note in receipts.publish(store, scratch, Receipt(str(folder), key, self.variant.given(), *figures)):
                    terminal.say(f"note: {note}")

    def _keys(self, outcome: Outcome) -> dict[str, str]:
        return keys.stage_keys(self.variant, outcome.inputs, outcome.checkpoint, self.module)

    def _fresh_key(self, call: Call, outcome: Outcome) -> str:
        """A result must never be filed under the digest of content other than that which it was made from."""
        if outcome.stage == "quantize" or call.loads_the_model:
            now = keys.read_inputs(self.run.store, self.variant, outcome.checkpoint)
        else:
            now = keys.checkpoint_inputs(self.run.store, outcome.checkpoint)
        for label, value in now.items():
            if outcome.inputs.setdefault(label, value) != value:
                raise ConversionError(f"the {label} changed while the model was being converted; run again")
        return self._keys(outcome)[outcome.stage]


@contextmanager
def _recording_failure(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        outcome.error = redacted(isolation.describe(error))
        outcome.log = redacted(outcome.log or traceback.format_exc())
