"""What all tasks share: the common flags, and how a command starts and ends."""

import logging
import multiprocessing
import os
import signal
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import luigi
from luigi.cmdline_parser import CmdlineParser

from compiler.errors import ConversionError, InputError
from pipelines import terminal
from pipelines.cache.store import Store
from pipelines.execution import interruption, isolation, leftovers, preloading, run


class Unsuccessful(Exception):
    """Fails a task whose reasons have been printed already."""


def _flag(kind: Any, name: str, default: Any, description: str) -> Any:
    return kind(default=default, description=description, config_path={"section": "hf2mlir", "name": name})


def internal(default: str = "") -> Any:
    return luigi.Parameter(default=default, description="set by the task above")


class Task(luigi.Task):
    artifacts_dir = _flag(luigi.Parameter, "artifacts_dir", "artifacts", "where the bundles and the reports go")
    cache_dir = _flag(luigi.Parameter, "cache_dir", ".cache/hf2mlir", "where finished stages are kept")
    stage_timeout = _flag(luigi.FloatParameter, "stage_timeout", 4 * 3600.0, "seconds after which a stage is stopped")
    hub_timeout = _flag(luigi.FloatParameter, "hub_timeout", 10.0, "seconds to wait for an answer from the Hub")
    memory_gib = _flag(luigi.FloatParameter, "memory_gib", 0.0, "memory that stages may share; 0 is the machine's")
    run_id = luigi.Parameter(default="", description="workers under luigid share a batch by giving the same id")
    # The folder of this run's outcomes. A task that is given none is the command itself.
    records = internal()
    # Makes each command a task of its own, so that every worker reports, and exits, by the whole batch's result.
    caller = internal()

    @classmethod
    def get_param_values(cls, params: Any, args: Any, kwargs: Any) -> Any:
        if not kwargs.get("records"):
            kwargs = {**kwargs, "caller": uuid.uuid4().hex}
        return super().get_param_values(params, args, kwargs)

    @property
    def is_command(self) -> bool:
        return not self.records

    @property
    def retry_count(self) -> int:  # type: ignore[override]
        """A command's failure is final. Another task fails only with its worker, and is then taken over."""
        return 1 if self.is_command else 5

    @property
    def changes_nothing(self) -> bool:
        return False

    @cached_property
    def context(self) -> run.Run:
        cache, artifacts = absolute(self.cache_dir), absolute(self.artifacts_dir)
        store = Store(cache, read_only=self.changes_nothing or not Store(cache).is_writable)
        if self.is_command:
            clean_up = partial(leftovers.remove, store, None if self.changes_nothing else artifacts)
            _start_command(clean_up)
            if min(self.stage_timeout, self.hub_timeout) <= 0 or self.memory_gib < 0:
                raise InputError("--stage-timeout, --hub-timeout and --memory-gib must be above 0")
            records = run.private_records() if self.changes_nothing else run.join(store, self.run_id)
            clean_up()
        else:
            records = Path(self.records)
        limits = (self.stage_timeout, self.hub_timeout, self.memory_gib)
        return run.Run(artifacts, store, records, *limits)

    def complete(self) -> bool:
        return False

    def shared_flags(self) -> dict[str, str | float]:
        """The parameters of the tasks that this one requires."""
        return {
            "artifacts_dir": str(self.context.artifacts),
            "cache_dir": str(self.context.store.root),
            "stage_timeout": self.stage_timeout,
            "hub_timeout": self.hub_timeout,
            "memory_gib": self.memory_gib,
            "records": str(self.context.records),
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a task's `run`, which Luigi calls in a process of its own when there are several workers."""
        logging.getLogger("luigi-interface").addFilter(_is_unexplained)
        parent = multiprocessing.parent_process()
        if parent and isinstance(multiprocessing.current_process(), luigi.worker.TaskProcess):
            isolation.die_with_parent(parent.pid or 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            yield
        except (ConversionError, OSError) as error:
            if self.is_command:
                terminal.end_live()
            terminal.say(f"error: {isolation.describe(error)}", is_error=True)
            raise Unsuccessful from error


@Task.event_handler(luigi.Event.PROCESS_FAILURE)
def _tell_of_lost_process(task: Task, message: str) -> None:
    terminal.say(f"warning: {message}", is_error=True)


def absolute(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _start_command(clean_up: Callable[[], None]) -> None:
    workers = luigi.interface.core().workers
    if workers > 1:
        preloading.share_cores(workers)
        multiprocessing.set_start_method("fork", force=True)  # any other would import torch again for each task
    if CmdlineParser.get_instance():  # a program that calls luigi.build keeps its KeyboardInterrupt
        interruption.stop_on_interrupt(clean_up)


def _is_unexplained(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], Unsuccessful))
