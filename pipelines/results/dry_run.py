"""What a run would do, found without doing any of it."""

from collections.abc import Sequence

from pipelines import terminal
from pipelines.cache import checkpoint
from pipelines.execution.steps import Job
from pipelines.results.tables import STAGES

_CACHED, _WOULD_RUN = "cached", "would run"


def show(jobs: Sequence[Job]) -> None:
    rows, failures = [], {}
    for job in jobs:
        planned = job.planned()
        if planned.error:
            failures[job.variant.name] = planned.error
            states = ["would fail", *[""] * (len(STAGES) - 1)]
        elif job.up_to_date():
            states = [_CACHED] * len(STAGES)
        else:
            cached = [checkpoint.is_downloaded(job.run.store, planned.checkpoint)]
            cached += [job.run.store.find(stage, planned.keys[stage]) is not None for stage in STAGES[1:-1]]
            states = [_CACHED if is_cached else _WOULD_RUN for is_cached in (*cached, False)]
        rows.append([job.variant.name, job.variant.recipe.name, job.variant.target.name, *states])
    terminal.say(terminal.table(("model", "recipe", "target", *STAGES), rows))
    for name, error in failures.items():
        terminal.say(f"\n{name} would fail: {error}")
    terminal.say(f"\n{sum(row[-1] == _CACHED for row in rows)} of {len(rows)} bundles are up to date")
