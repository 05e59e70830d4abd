"""What a run would do, found without doing any of it."""

from collections.abc import Sequence

from compiler.files import readable_size
from pipelines import terminal
from pipelines.cache import keys
from pipelines.execution import memory
from pipelines.execution.steps import Job
from pipelines.results.tables import STAGES


def show(jobs: Sequence[Job]) -> None:
    rows, failures, current = [], [], 0
    stages = [stage for stage in STAGES if stage != "deploy" or any(job.variant.target.deploy for job in jobs)]
    for job in jobs:
        forecast = job.forecast(calls_factory=True)
        if error := forecast.outcome.error:
            failures.append((job.variant.name, error))
            states = ["would fail", *[""] * (len(stages) - 1)]
        else:
            pending = set(map(keys.kind_of, forecast.pending))
            states = ["would run" if stage in pending else "cached" for stage in stages]
            current += not forecast.pending
        peak = readable_size(forecast.memory) if forecast.memory else "unknown" if "would run" in states else ""
        rows.append([job.variant.name, job.variant.recipe.name, job.variant.target.name, *states, peak])
    terminal.say(terminal.table(("model", "recipe", "target", *stages, "memory"), rows))
    for name, error in dict.fromkeys(failures):
        terminal.say(f"\n{name} would fail: {error}")
    limit = readable_size(memory.budget(jobs[0].run.memory_gib))
    terminal.say(f"\nmemory is the estimated peak of the largest stage that would run; the limit is {limit}")
    terminal.say(f"{current} of {len(rows)} bundles are up to date")
