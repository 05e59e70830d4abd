"""The commands that look after a cache or an artifacts directory, and convert nothing."""

import luigi

from compiler import files, locks
from compiler.errors import InputError
from pipelines import model_list, terminal
from pipelines.cache import pruning
from pipelines.results import comparison
from pipelines.tasks.base import Task, Unsuccessful, absolute


class Housekeeping(Task):
    changes_nothing = True  # in the sense of joining no run and adding nothing to the cache


class Prune(Housekeeping):
    """Frees the cache that a model list no longer needs. Bundles and Hub downloads are left alone."""

    config = luigi.Parameter(default="", description="the model list; your own configs/models.yaml by default")
    dry_run = luigi.BoolParameter(description="print how much would be freed, and change nothing")

    def run(self) -> None:
        with self.running():
            store = self.context.store
            asked = model_list.load_own(str(self.config))
            for note in asked.notes:
                terminal.say(f"note: {note}")
            with locks.absence(store.users) as is_alone:
                if not is_alone:
                    raise InputError(f"a run is using {store.root}; prune when it has ended")
                paths = pruning.unneeded(store, asked.variants)
                size = files.readable_size(pruning.freed_bytes(paths))
                if not self.dry_run:
                    pruning.remove(paths)
            terminal.say(f"{'would free' if self.dry_run else 'freed'} {size} in {store.root}")


class Compare(Housekeeping):
    """Sets the artifacts directory beside an earlier one, and fails if a bundle has regressed."""

    before = luigi.Parameter(description="the earlier artifacts directory")

    def run(self) -> None:
        with self.running():
            if not comparison.compare(absolute(self.before), self.context.artifacts):
                raise Unsuccessful
