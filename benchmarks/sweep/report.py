"""The sweep's results as a page of the docs."""

import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Iterable

import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.sweep.generating import IN_BUCKETS, TASKS, Task
from benchmarks.sweep.trial import FAILED, NOT_BUILT, NOT_CAPTURED, NOT_LOADED, TARGETS, VERIFIED, Outcome

_INTRODUCTION = """\
# Architectures

<!-- Written by `make sweep`. -->

The compiler has no code for any one architecture, so this page is a measurement and not a list of what is allowed.
It counts one forward pass. Whether a model generates is a sweep of its own, which adds a section at the end.

`make sweep` takes the model types that `AutoModel` knows in transformers {version}, in a fixed random order. It shrinks
each default config to one layer of each kind, makes every parameter random, and saves the model as a checkpoint. That
folder is then loaded as an `id` is, and converted in float to TOSA and StableHLO. *Verified* means that on both targets
the program is legal, runs on the target's own runtime, and matches PyTorch to 70 dB on inputs other than the traced
ones. A model that takes several kinds of input may be verified on its main one alone, such as text. Where a default
config does not build or run, `benchmarks/sweep/stated.py` gives the settings that it lacks. To save time, XLA
compiles without its optimizations here, so a conversion's own verification may still fail where they are at fault.

{summary}

This took {minutes:.0f} minutes of CPU time on an AMD EPYC (2 cores, 24 GiB).

| Command | Runs |
|---|---|
| `make sweep` | The types that have no result yet. `build/sweep.jsonl` keeps each result, with its message. |
| `make sweep ARGS="--minutes 10"` | The same, for ten minutes |
| `make sweep ARGS="bert t5"` | The named types |
| `make sweep ARGS="--retry failed"` | Also those that ended so |
| `make sweep ARGS=--fresh` | Everything again |
| `make sweep ARGS="--task text"` | The language models, or with `picture` the vision-language models |
"""
_SECTIONS = {
    FAILED: ("Captured, but not verified", "These are refused by a target, or miss on it."),
    NOT_CAPTURED: ("Not captured", "These run in PyTorch, but could not be made into a graph."),
    NOT_LOADED: (
        "Not loaded",
        "The loader found no inputs on which the tiny model runs. Either it takes special inputs, which a `factory` "
        "can give, or its default config is not consistent, and a real checkpoint may well convert.",
    ),
    NOT_BUILT: (
        "Not built",
        "The sweep could not make a tiny model from the default config. That says nothing about converting a real one.",
    ),
}
_REASON_LENGTH = 200


def summary(results: dict[str, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in results.values())
    known, loaded = len(MODEL_MAPPING_NAMES), len(results) - counts[NOT_BUILT] - counts[NOT_LOADED]
    tried = f"all {known} model types" if len(results) == known else f"a random sample of {len(results)} of the {known}"
    return (
        f"**Of {tried}, {counts[VERIFIED]} are verified on both targets**, out of {loaded} that were loaded.\n"
        f"{counts[NOT_BUILT]} could not be built, and {counts[NOT_LOADED]} more could not be loaded."
    )


def _cell(reason: str) -> str:
    return re.sub(r"([|<>*_`\\[])", r"\\\1", textwrap.shorten(reason, _REASON_LENGTH, placeholder=" ..."))


def _listed(outcomes: Iterable[Outcome]) -> str:
    return ", ".join(f"`{outcome.model_type}`" for outcome in outcomes)


def _table(status: str, found: list[Outcome]) -> list[str]:
    if status in (NOT_BUILT, NOT_LOADED):
        causes = sorted({outcome.cause for outcome in found})
        rows = [f"| {cause} | {_listed(o for o in found if o.cause == cause)} |" for cause in causes]
        return ["| Cause | Model types |", "|---|---|", *rows]
    rows = [f"| `{o.model_type}` | {o.cause} | {_cell(o.reason)} |" for o in found]
    return ["| Model type | Cause | Message |", "|---|---|---|", *rows]


def _on_device(verified: list[Outcome]) -> list[str]:
    misses = [f"| `{o.model_type}` | {_cell(o.device_miss)} |" for o in verified if o.device_miss]
    count = (
        f"**Of those {len(verified)} types, {len(verified) - len(misses)} are also verified on LiteRT**: the file of "
        "`deploy: litert` ran on LiteRT's interpreter, and reached the same floors."
    )
    return [textwrap.fill(count, 120), *(["", "| Model type | Reason |", "|---|---|", *misses] if misses else [])]


def page(results: dict[str, Outcome]) -> str:
    outcomes = [outcome for _, outcome in sorted(results.items())]
    minutes = sum(outcome.cpu_seconds for outcome in outcomes) / 60
    lines = [_INTRODUCTION.format(version=transformers.__version__, summary=summary(results), minutes=minutes)]
    verified = [outcome for outcome in outcomes if outcome.status == VERIFIED]
    lines += ["## Verified", "", "| Target | Median agreement | Lowest |", "|---|---|---|"]
    for target in TARGETS:
        figures = [figure for outcome in verified if (figure := outcome.sqnr_db[target]) is not None]
        lines += [f"| {target} | {statistics.median(figures):.0f} dB | {min(figures):.0f} dB |"] if figures else []
    lines += ["", textwrap.fill(_listed(verified), 120, break_on_hyphens=False)]
    lines += ["", "## On LiteRT", "", *_on_device(verified)]
    for status, (title, meaning) in _SECTIONS.items():
        if found := [outcome for outcome in outcomes if outcome.status == status]:
            lines += ["", f"## {title}", "", textwrap.fill(meaning, 120), "", *_table(status, found)]
    return "\n".join(lines) + "\n"


def task_summary(task: Task, results: dict[str, Outcome]) -> str:
    counts, known = Counter(outcome.status for outcome in results.values()), len(task.model_types)
    tried = f"all {known} model types" if len(results) == known else f"a random sample of {len(results)} of the {known}"
    prompt = "a prompt" if task is TASKS["text"] else "a prompt with a picture"
    return (
        f"**Of {tried}, {counts[VERIFIED]} generate**: converted with `kv_cache`, each is verified on StableHLO and "
        f"continues {prompt} with the tokens of transformers' `generate`."
    )


def task_section(task: Task, results: dict[str, Outcome]) -> str:
    outcomes = [outcome for _, outcome in sorted(results.items())]
    passed = _listed(outcome for outcome in outcomes if outcome.status == VERIFIED)
    misses = [
        f"| `{o.model_type}` | {o.status} | {_cell(o.reason or o.cause)} |" for o in outcomes if o.status != VERIFIED
    ]
    sized = _listed(outcome for outcome in outcomes if outcome.status == VERIFIED and outcome.reason == IN_BUCKETS)
    texts = task_summary(task, results), passed, sized and f"These take only the sizes in `picture_sizes`: {sized}"
    paragraphs = [textwrap.fill(text, 120, break_on_hyphens=False) for text in texts]
    table = "\n".join(["| Model type | Outcome | Reason |", "|---|---|---|", *misses] if misses else [])
    return "\n\n".join(filter(None, [f"## {task.title}", *paragraphs, table])) + "\n"


def updated(old: str, task: Task | None, results: dict[str, Outcome]) -> str:
    """The page with the part of one task written anew. None stands for the forward pass."""
    headings = "|".join(f"(?=^## {each.title}$)" for each in TASKS.values())
    first, *others = re.split(headings, old, flags=re.MULTILINE)
    sections = {text.partition("\n")[0]: text for text in others}
    if task is not None:
        sections[f"## {task.title}"] = task_section(task, results)
    parts = [page(results) if task is None else first, *(text for _, text in sorted(sections.items()))]
    return "\n\n".join(part.rstrip() for part in parts) + "\n"
