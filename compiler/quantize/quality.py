"""Is the quantization good enough? Compare a quantized graph with float, in PyTorch."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from msgspec import structs

from compiler import progress
from compiler.data.batches import Batch, Data
from compiler.graph.layers import Site
from compiler.graph.program import Inputs, Outputs
from compiler.spec.quality import Judgement, Quality

Item = TypeVar("Item")
Model = Callable[[Inputs], Outputs]

_NOTABLE_LOSS = 0.01


def affordable(batches: Sequence[Item], sites: Sequence[Site], multiplications: float, least: int) -> Sequence[Item]:
    """As many batches as a fixed amount of arithmetic allows. A limit in seconds would not be repeatable."""
    count = max(int(multiplications / max(sum(site.multiplications() for site in sites), 1)), least)
    return batches if count >= len(batches) else [batches[index * len(batches) // count] for index in range(count)]


def measure(original: Iterable[Outputs], quantized: Iterable[Outputs], batches: Sequence[Batch], data: Data) -> Quality:
    """The quality of the quantized model, from both models' outputs on the batches."""
    summaries: tuple[list[Any], list[Any]] = ([], [])
    for batch, *pair in zip(progress.track(batches, "measuring quality"), original, quantized, strict=True):
        for outputs, found in zip(pair, summaries, strict=True):
            found.append(data.metric.summarize(outputs, batch))
    return data.metric.compare(*summaries)


def judge(worst: Quality, data: Data, max_loss: float | None, advice: str) -> Judgement:
    """A measured loss over the budget is over it, however few the samples."""
    # The task's own measure says the most to people, so it is shown unless another one has something to report.
    shown = worst.outputs[0] if worst.outputs and worst.outputs[0].output is None else worst
    shown = shown if worst.loss <= (_NOTABLE_LOSS if max_loss is None else max_loss) else worst
    quality = structs.replace(_rounded(shown), data=data.evaluation_source, outputs=tuple(map(_rounded, worst.outputs)))
    if max_loss is None or data.evaluation_source == "synthetic":
        return Judgement(max_loss=max_loss, quality=quality)
    if worst.loss <= max_loss:
        return Judgement(max_loss=max_loss, quality=quality, verdict="within")
    low, high = worst.interval
    message = (
        f"{worst.metric}{f' of {worst.output}' if worst.output else ''} went from {worst.float_value:.4g} to "
        f"{worst.value:.4g}: a loss of {worst.loss:.1%}{f' (at least {low:.1%})' if low > max_loss else ''}, over the "
        f"budget of {max_loss:.1%}."
    )
    if not low > max_loss:
        message += (
            f" With {worst.samples} sample{'s' * (worst.samples != 1)} it may be anywhere from {low:.1%} to "
            f"{high:.1%}, so give more `evaluation` data to be sure."
        )
    return Judgement(max_loss=max_loss, quality=quality, verdict="over", message=f"{message} {advice}")


def _rounded(quality: Quality) -> Quality:
    def finite(value: float) -> float:
        return round(value, 6) if math.isfinite(value) else 1e30  # JSON has no infinity

    figures = {name: finite(getattr(quality, name)) for name in ("float_value", "value", "loss")}
    return structs.replace(quality, **figures, interval=tuple(map(finite, quality.interval)), outputs=())
