"""The commands that end in bundles, an index and a report."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import luigi

from compiler.errors import ConversionError
from compiler.spec.variant import Variant
from pipelines import extraction, model_list, records, terminal
from pipelines.execution import preloading
from pipelines.execution.steps import Job
from pipelines.model_list import ModelList
from pipelines.results import directory, dry_run
from pipelines.tasks.base import Task
from pipelines.tasks.stages import Bundle, Lower, Stage, conclude

_HUB_REQUESTS_AT_ONCE = 8


class Batch(Task):
    def asked_for(self) -> ModelList:
        raise NotImplementedError

    def listed(self) -> set[str] | None:
        return None

    def bundle_task(self, variant: Variant) -> Stage:
        return Bundle.of(self, variant)

    @cached_property
    def prepared(self) -> list[Stage] | ConversionError | OSError:
        """The bundles' tasks, or why no work may start. Luigi must not see an error before `run`."""
        try:
            asked = self.asked_for()
            if not self.changes_nothing:
                directory.claim(self.context.artifacts)
            for note in asked.notes:
                terminal.say(f"note: {note}")
            bundles = [self.bundle_task(variant) for variant in asked.variants]
            self._survey(bundles)
        except (ConversionError, OSError) as error:
            return error
        return bundles

    def _survey(self, bundles: list[Stage]) -> None:
        """Settles the bundles that need no work or cannot be made, which spares the scheduler their stages."""
        on_hub = {task.model: task.job for task in bundles if task.job.variant.source.is_on_hub}
        with ThreadPoolExecutor(_HUB_REQUESTS_AT_ONCE) as pool:
            list(pool.map(Job.locate, on_hub.values()))
            if self.changes_nothing:
                return
            for task in bundles:
                if not task.complete() and (outcome := task.job.up_to_date(task.job.planned())):
                    records.write(task.record, outcome)
            unsettled = [task for task in bundles if not task.complete()]
            for task, forecast in zip(unsettled, pool.map(Job.forecast, [task.job for task in unsettled]), strict=True):
                if forecast.outcome.error:
                    records.write(task.record, forecast.outcome)
        pending = [task.job.variant for task in unsettled if not task.complete()]
        if pending:
            terminal.say(f"converting {len(pending)} of {len(bundles)} bundles")
            terminal.go_live(len(pending))
            preloading.preload(any(each.source.is_checkpoint for each in pending))

    def requires(self) -> list[Stage]:
        # Luigi starts with the last.
        return self.prepared[::-1] if isinstance(self.prepared, list) and not self.changes_nothing else []

    def run(self) -> None:
        with self.running():
            if not isinstance(self.prepared, list):
                raise self.prepared
            if self.changes_nothing:
                dry_run.show([replace(task.job, run=self.context) for task in self.prepared])
            else:
                conclude(self, [(task.job.variant, task.outcome()) for task in self.prepared], self.listed())


class ConvertAll(Batch):
    """Converts every model of a list."""

    config = luigi.Parameter(default="", description="the model list; configs/models.yaml by default")
    only = luigi.Parameter(default="", description="a pattern for the id, the name or name/recipe/target")
    dry_run = luigi.BoolParameter(description="print what is cached and what would run, and change nothing")

    @property
    def changes_nothing(self) -> bool:
        return self.dry_run

    @cached_property
    def whole_list(self) -> ModelList:
        return model_list.load(str(self.config))

    def asked_for(self) -> ModelList:
        if not self.only:
            return self.whole_list
        return ModelList(model_list.matching(self.whole_list.variants, self.only), self.whole_list.notes)

    def listed(self) -> set[str]:
        return {each.label for each in self.whole_list.variants}


class Convert(Batch):
    """Converts one model."""

    model = luigi.Parameter(description="a Hub id or a local path; with --config, the name of an entry")
    quantize = luigi.Parameter(default="", description="recipes, with commas between them; none by default")
    target = luigi.Parameter(default="", description="targets, with commas between them; tosa,stablehlo by default")
    config = luigi.Parameter(default="", description="a model list that holds the entry")

    def asked_for(self) -> ModelList:
        return model_list.select(self.model, self.quantize, self.target, self.config)


class Extract(Batch):
    """Makes a bundle of one sub-module of a bundle's model, with the same weights and scales."""

    bundle = luigi.Parameter(description="the bundle's folder")
    # Not `module`: Luigi takes every --module on the command line for a Python module to import.
    module_path = luigi.Parameter(description="the sub-module, such as encoder.layer.0.attention")
    config = luigi.Parameter(default="", description="the model list that the bundle was made from")

    @cached_property
    def origin(self) -> extraction.Origin:
        return extraction.origin_of(self.context.store, self.bundle, self.config)

    def asked_for(self) -> ModelList:
        return ModelList([extraction.variant_of_part(self.origin.variant, self.module_path)])

    def bundle_task(self, variant: Variant) -> Stage:
        return Bundle.of(self, variant, self.module_path)

    def run(self) -> Iterator[list[Stage]]:  # type: ignore[override]
        with self.running():
            if not isinstance(self.prepared, list):
                raise self.prepared
            whole = Lower.of(self, self.origin.variant)
            extraction.require_same_program(self.context.store, self.origin, whole.outcome())
        # Only now, so that nothing is published from another program than the bundle's.
        yield self.prepared
        super().run()

    def requires(self) -> list[Stage]:
        return [Lower.of(self, self.origin.variant)] if isinstance(self.prepared, list) else []
