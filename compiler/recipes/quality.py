"""Is the quantization good enough? Compare a quantized graph with float, in PyTorch."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec import structs

from compiler import progress
from compiler.data.batches import Batch, Data
from compiler.graph.program import Inputs, Outputs
from compiler.quantize.layers import Site
from compiler.spec.quality import Judgement, Quality

Item = TypeVar("Item")
Model = Callable[[Inputs], Outputs]


def affordable(batches: Sequence[Item], sites: Sequence[Site], multiplications: float, least: int) -> Sequence[Item]:
    """As many batches as a fixed amount of arithmetic allows. A limit in seconds would not be repeatable."""
    count = max(int(multiplications / max(sum(site.multiplications() for site in sites), 1)), least)
    return batches if count >= len(batches) else [batches[index * len(batches) // count] for index in range(count)]


def measure(original: Iterable[Outputs], quantized: Iterable[Outputs], batches: Sequence[Batch], data: Data) -> Quality:
    """From each model's outputs on the batches."""
    summaries: tuple[list[Any], list[Any]] = ([], [])
    for batch, *pair in zip(progress.track(batches, "measuring quality"), original, quantized, strict=True):
        for outputs, found in zip(pair, summaries, strict=True):
            found.append(data.metric.summarize(outputs, batch))
    return data.metric.compare(*summaries)


def judge(quality: Quality, data: Data, max_loss: float | None, advice: str) -> Judgement:
    figures = Quality(*map(_finite, structs.astuple(structs.replace(quality, data=data.evaluation_source))))
    judgement = Judgement(max_loss=max_loss, quality=figures)
    if judgement.verdict == "over":
        judgement.message = (
            f"{quality.metric} went from {quality.float_value:.4g} to {quality.value:.4g}: a loss of "
            f"{quality.loss:.1%} (at least {quality.interval[0]:.1%}), over the budget of {max_loss:.1%}. {advice}"
        )
    return judgement


def _finite(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_finite, value))
    return (round(value, 6) if math.isfinite(value) else 1e30) if isinstance(value, float) else value
