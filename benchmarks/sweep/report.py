"""The sweep's results as a page of the docs."""

import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Iterable

import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.sweep.trial import FAILED, NOT_BUILT, NOT_STATIC, TARGETS, VERIFIED, Outcome

_INTRODUCTION = """\
# Architectures

<!-- Written by `make sweep`. -->

The compiler has no code for any one architecture, so this page is a measurement and not a list of what is allowed.
`make sweep` takes each model type that `AutoModel` knows in transformers {version}, shrinks its default config to one
layer of each kind, makes every parameter and norm statistic random, and converts it in float to TOSA and StableHLO.
*Verified* means that on both targets the program is legal, runs on the target's own runtime, and matches PyTorch to
70 dB on inputs other than the traced ones. A model that takes several kinds of input is run on its main one where it
allows that, so a vision-language model may be verified on text alone.

{summary}

The sweep took {minutes:.0f} minutes of CPU time on an AMD EPYC (2 cores, 24 GiB). It goes on from where it stopped;
`make sweep ARGS="--retry failed"` repeats the failures, `ARGS="bert t5"` those named, and `ARGS=--fresh` everything.
"""
_SECTIONS = {
    FAILED: ("Captured, but not verified", "These have static shapes, and are refused or miss on a target."),
    NOT_STATIC: (
        "Not captured with static shapes",
        "`torch.export` fails on these, or a size in them depends on the data. The error names the line to change.",
    ),
    NOT_BUILT: (
        "Not built",
        "The sweep could not make a tiny model that runs in PyTorch: the default config is incomplete or does not "
        "shrink, a library is missing, or the model takes special inputs. That says nothing about converting it: give "
        "a real checkpoint, or a `factory` with example inputs.",
    ),
}
_REASON_LENGTH = 200


def summary(results: dict[str, Outcome]) -> str:
    counts = Counter(outcome["status"] for outcome in results.values())
    static = counts[VERIFIED] + counts[FAILED]
    known = len(MODEL_MAPPING_NAMES)
    tried = f"all {known}" if len(results) == known else f"the {len(results)} tried, in a random order, of {known}"
    share = counts[VERIFIED] / max(static, 1)
    return (
        f"**{counts[VERIFIED]} architectures are verified on both targets**, {share:.1%} of "
        f"the {static} that `torch.export` captures with static shapes.\nOf {tried} model types, "
        f"{counts[NOT_STATIC]} more are not captured so, and {counts[NOT_BUILT]} could not be built."
    )


def _cell(reason: str) -> str:
    return re.sub(r"([|<>*_`\\[])", r"\\\1", textwrap.shorten(reason, _REASON_LENGTH, placeholder=" ..."))


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 120, break_on_hyphens=False)


def page(results: dict[str, Outcome]) -> str:
    minutes = sum(outcome.get("cpu_seconds", 0) for outcome in results.values()) / 60
    lines = [_INTRODUCTION.format(version=transformers.__version__, summary=summary(results), minutes=minutes)]
    verified = {name: outcome for name, outcome in sorted(results.items()) if outcome["status"] == VERIFIED}
    lines += ["## Verified", "", "| Target | Median agreement | Lowest |", "|---|---|---|"]
    for target in TARGETS:
        figures = [figure for outcome in verified.values() if (figure := outcome["sqnr_db"][target]) is not None]
        lines += [f"| {target} | {statistics.median(figures):.0f} dB | {min(figures):.0f} dB |"] if figures else []
    lines += ["", _listed(verified)]
    for status, (title, meaning) in _SECTIONS.items():
        if found := {name: outcome for name, outcome in sorted(results.items()) if outcome["status"] == status}:
            rows = [f"| `{name}` | {_cell(outcome['reason'])} |" for name, outcome in found.items()]
            body = [_listed(found)] if status == NOT_BUILT else ["| Model type | Why |", "|---|---|", *rows]
            lines += ["", f"## {title}", "", textwrap.fill(meaning, 120), "", *body]
    return "\n".join(lines) + "\n"
