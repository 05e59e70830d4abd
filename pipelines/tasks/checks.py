"""`Check`: runs a folder of bundles on a runtime, with no model and no cache."""

from functools import cached_property
from pathlib import Path

import luigi
import msgspec

from compiler.errors import ConversionError, InputError
from pipelines import records
from pipelines.check import corpus, table
from pipelines.check.cases import BundleCheck, Case
from pipelines.check.junit import junit_text
from pipelines.execution import isolation
from pipelines.results import index
from pipelines.tasks.base import Unsuccessful, internal
from pipelines.tasks.housekeeping import Housekeeping


class Checking(Housekeeping):
    runner = luigi.Parameter(
        default="reference", description="reference (each target's own), iree, xla, tosa-reference or file.py:function"
    )
    locate = luigi.BoolParameter(description="find the first op on which the runner leaves the reference")
    reproducers = luigi.Parameter(default=corpus.REPRODUCERS, description="where --locate saves a program of that op")


class CheckBundle(Checking):
    label = internal()
    entry = internal()

    @property
    def record(self) -> Path:
        return self.context.records / f"{records.digest(self.label)}.json"

    def complete(self) -> bool:
        return self.record.exists()

    def run(self) -> None:
        with self.running():
            entry = msgspec.json.decode(self.entry, type=index.Entry | None)
            reproducers = Path(self.reproducers).expanduser().absolute() if self.locate else None
            check = BundleCheck(self.context.artifacts, self.label, entry, self.runner, self.stage_timeout, reproducers)
            cases = []
            for case in check.cases():
                table.tell(case, entry)
                cases.append(case)
            records.write(self.record, cases)

    def cases(self) -> list[Case]:
        return records.read(self.record, list[Case]) or [Case(self.label, "", "failed", "its result was lost")]


class Check(Checking):
    """Verifies each bundle of a folder by its hashes, and by running each program on its samples."""

    only = luigi.Parameter(default="", description="a pattern for the id, the name or name/recipe/target")
    junit = luigi.Parameter(default="", description="a file for the results as JUnit XML")

    @cached_property
    def prepared(self) -> list[CheckBundle] | ConversionError | OSError:
        """The bundles' tasks, or why no work may start. Luigi must not see an error before `run`."""
        try:
            found = corpus.find_bundles(self.context.artifacts, self.only)
            if self.junit:
                self._prepare_junit()
            if error := isolation.call(self._require_runner, self.stage_timeout).error:
                raise InputError(f"--runner: {error}")
        except (ConversionError, OSError) as error:
            return error
        flags = {"runner": self.runner, "locate": self.locate, "reproducers": self.reproducers, **self.shared_flags()}
        return [CheckBundle(label=label, entry=msgspec.json.encode(found[label]).decode(), **flags) for label in found]

    @property
    def junit_file(self) -> Path:
        return Path(self.junit).expanduser().absolute()

    def _prepare_junit(self) -> None:
        if self.junit_file.is_dir():
            raise InputError(f"--junit must name a file, and {self.junit_file} is a folder")
        self.junit_file.parent.mkdir(parents=True, exist_ok=True)

    def _require_runner(self) -> None:
        from compiler.verify.check.runners import (
            require_runner,  # brings NumPy, which a warm run of another task spares
        )

        require_runner(self.runner)

    def requires(self) -> list[CheckBundle]:
        return self.prepared[::-1] if isinstance(self.prepared, list) else []  # Luigi starts with the last

    def run(self) -> None:
        with self.running():
            if not isinstance(self.prepared, list):
                raise self.prepared
            cases = [case for task in self.prepared for case in task.cases()]
            is_good = table.conclude(cases)
            if self.junit:
                records.write_text(self.junit_file, junit_text(cases, Path(self.runner).name))
            if not is_good:
                raise Unsuccessful
