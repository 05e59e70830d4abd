"""report.html: one page that needs no other file and no network."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from compiler import files
from pipelines.results import charts
from pipelines.results.summary import Summary
from pipelines.results.tables import STAGES

BEGINNING = "<!doctype html>\n<!-- hf2mlir report -->"
_STATUSES = ("failed", "degraded", "unverified", "verified")
_MAX_LOG_CHARACTERS = 20_000
_MODELS_SHOWN_OPEN = 4


def render(summaries: Sequence[Summary], artifacts: Path) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["size"] = files.readable_size
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))
    counts = Counter[str](summary.entry.status for summary in summaries)
    models = _quantized_models(summaries)
    body = template.render(
        summaries=summaries,
        counts={status: counts[status] for status in _STATUSES if counts[status]},
        unjudged=sum(summary.verdict == "unjudged" for summary in summaries),
        failures=_failures(summaries, artifacts),
        models=models,
        model_numbers={name: number for number, name in enumerate(models)},
        models_open=len(models) <= _MODELS_SHOWN_OPEN,
        stages=STAGES,
        longest=max([0.1, *(sum((summary.entry.seconds or {}).values()) for summary in summaries)]),
        charts=charts,
    )
    return f"{BEGINNING}\n{body}\n"


def _quantized_models(summaries: Sequence[Summary]) -> dict[str, list[Summary]]:
    """The bundles of each quantized model, by its name.

    A model's targets share a quantization, so one bundle stands for each recipe.
    """
    by_name: defaultdict[str, dict[str, Summary]] = defaultdict(dict)
    for summary in summaries:
        if summary.bytes is not None:
            by_name[summary.entry.name].setdefault(summary.entry.quantize, summary)
    return {name: list(recipes.values()) for name, recipes in by_name.items() if set(recipes) != {"none"}}


def _failures(summaries: Sequence[Summary], artifacts: Path) -> list[tuple[list[Summary], str]]:
    """The variants that failed for one cause, with their log."""
    groups: defaultdict[tuple[str, str], list[Summary]] = defaultdict(list)
    for summary in summaries:
        if summary.entry.status == "failed":
            groups[summary.entry.name, summary.entry.error].append(summary)
    return [(group, _log(artifacts, group[0])) for group in groups.values()]


def _log(artifacts: Path, summary: Summary) -> str:
    file = (artifacts / str(summary.entry.log)).resolve()
    if not file.is_relative_to(artifacts) or not file.is_file():
        return ""
    return file.read_text(encoding="utf-8", errors="replace")[-_MAX_LOG_CHARACTERS:]
