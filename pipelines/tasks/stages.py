"""One task for each stage. Its output is this run's record of what became of it, which a failure writes too."""

import json
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import luigi

from compiler.errors import ConversionError, InputError
from compiler.spec.variant import Variant
from pipelines import model_list, records, terminal
from pipelines.execution import run
from pipelines.execution.run import Outcome
from pipelines.execution.steps import Job
from pipelines.records import digest
from pipelines.results import directory
from pipelines.results.terminal import print_results
from pipelines.tasks.base import Task, Unsuccessful, internal


class Stage(Task):
    stage: ClassVar[str]
    # Variants that look the same in this view share the task.
    view: ClassVar[staticmethod] = staticmethod(lambda variant: variant)

    model = luigi.Parameter(description="a Hub id or a local path; with --config, the name of an entry")
    quantize = luigi.Parameter(default="", description="the recipe")
    target = luigi.Parameter(default="", description="tosa, stablehlo or linalg")
    config = luigi.Parameter(default="", description="a model list that holds the entry")
    fields = internal()  # of the variant's `Variant`
    part = internal()  # the path of the sub-module, under Extract

    @classmethod
    def of(cls, parent: Task, variant: Variant, part: str = "") -> "Stage":
        fields = cls.view(variant).given()
        shown = {"quantize": fields.get("quantize", ""), "target": fields.get("target", "")}
        return cls(model=variant.name, fields=json.dumps(fields), part=part, **shown, **parent.shared_flags())

    def upstream(self) -> "Stage | None":
        return None

    @cached_property
    def job(self) -> Job:
        variant = self._asked_for() if self.is_command else Variant.from_given(json.loads(self.fields))
        return Job(self.context, variant, self.part)

    @cached_property
    def record(self) -> Path:
        return self.context.records / f"{self.stage}-{digest(self.task_id)}.json"

    def outcome(self) -> Outcome:
        return run.outcome(self.record)

    def output(self) -> luigi.LocalTarget:
        return luigi.LocalTarget(self.record)

    def complete(self) -> bool:
        return not self.is_command and self.record.exists()

    def requires(self) -> "list[Stage]":
        try:
            upstream = self.upstream()
            if self.is_command:
                terminal.go_live()
        except (ConversionError, OSError):
            return []  # `run` meets the same error, and reports it
        return [upstream] if upstream else []

    def run(self) -> None:
        with self.running():
            if self.complete():  # its worker died before it could tell luigid
                return
            upstream = self.upstream()
            outcome = self.job.perform(self.stage, upstream.outcome() if upstream else None)
            records.write(self.record, outcome)
            if self.stage == "bundle":
                terminal.count_bundle(has_failed=outcome.error is not None)
            if self.is_command:
                terminal.end_live()
                self.conclude(outcome)

    def conclude(self, outcome: Outcome) -> None:
        if outcome.error:
            terminal.say(f"{outcome.log}\nfailed in {outcome.stage}: {outcome.error}", is_error=True)
            raise Unsuccessful
        key = outcome.keys.get(self.stage)
        terminal.say(f"{self.stage}: {self.context.store.folder(self.stage, key) if key else 'the files are there'}")

    def _asked_for(self) -> Variant:
        asked = model_list.select(self.model, self.quantize, self.target, self.config).variants
        if any(self.view(variant) != self.view(asked[0]) for variant in asked):
            choices = ", ".join(each.label for each in asked)
            raise InputError(f"{self.task_family} takes one variant; choose by --quantize and --target from {choices}")
        return self.view(asked[0])


class Download(Stage):
    """Pins the model's commit, and fetches the files that it needs."""

    stage = "download"
    view = staticmethod(Variant.without_recipe)


class Quantize(Stage):
    """Plans a recipe's integer weights, scales and precisions."""

    stage = "quantize"
    view = staticmethod(Variant.without_target)

    def upstream(self) -> Stage:
        return Download.of(self, self.job.variant)


class Export(Stage):
    """Traces each program and applies the plan."""

    stage = "export"
    view = staticmethod(Variant.without_target)

    def upstream(self) -> Stage:
        return Quantize.of(self, self.job.variant)


class ExportPart(Stage):
    """Cuts one sub-module out of an export, for Extract."""

    stage = "extract"

    def upstream(self) -> Stage:
        return Export.of(self, self.job.variant)


class Lower(Stage):
    """Writes the programs in the target's dialect."""

    stage = "lower"

    def upstream(self) -> Stage:
        return ExportPart.of(self, self.job.variant, self.part) if self.part else Export.of(self, self.job.variant)


class Verify(Stage):
    """Runs the programs on the target's runtime and compares them with PyTorch."""

    stage = "verify"

    def upstream(self) -> Stage:
        return Lower.of(self, self.job.variant, self.part)


class Deploy(Stage):
    """Writes and runs the file of each device in `deploy`. Each has its own process and its own cache entry."""

    stage = "deploy"

    def upstream(self) -> Stage:
        return Verify.of(self, self.job.variant, self.part)


class Bundle(Stage):
    """Publishes the bundle in the artifacts directory."""

    stage = "bundle"

    def upstream(self) -> Stage:
        if self.is_command:
            directory.claim(self.context.artifacts)
        return (Deploy if self.job.variant.target.deploy else Verify).of(self, self.job.variant, self.part)

    def conclude(self, outcome: Outcome) -> None:
        conclude(self, [(self.job.variant, outcome)], listed=None)


def conclude(task: Task, outcomes: list[tuple[Variant, Outcome]], listed: set[str] | None) -> None:
    terminal.end_live()
    summaries = directory.update(task.context, outcomes, listed)
    for (_, outcome), summary in zip(outcomes, summaries, strict=True):
        summary.entry.error = outcome.error or summary.entry.error  # the terminal may show whole paths
    print_results(summaries, task.context.artifacts)
    for (variant, _), summary in zip(outcomes, summaries, strict=True):
        expected = "verified" if variant.target.verify else "unverified"
        if summary.entry.status != expected or summary.verdict == "over":
            raise Unsuccessful
