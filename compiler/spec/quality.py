"""What quantization cost, and whether the budget allows it."""

from typing import Literal

from msgspec import Struct

# Built-in data is real text. Synthetic data can neither calibrate nor judge.
DataSource = Literal["user", "built-in", "synthetic"]
Verdict = Literal["within", "over", "unjudged"]


class Quality(Struct, omit_defaults=True):
    """A quantized model against its float original. `loss` is what `max_loss` limits, and `interval` is its 95%."""

    metric: str
    float_value: float
    value: float
    loss: float
    interval: tuple[float, float]
    samples: int
    data: DataSource | None = None
    # The output that this is of, unless it is the task's own measure.
    output: str | None = None
    # Every measure that was taken, where there are several. Each must be within the budget.
    outputs: "tuple[Quality, ...]" = ()


class Judgement(Struct, kw_only=True):
    """The part of the manifest's "quantization" that says whether the recipe kept its budget."""

    max_loss: float | None = None
    quality: Quality | None = None
    verdict: Verdict = "unjudged"
    # For people: what was lost, and what to try.
    message: str | None = None

    def __post_init__(self) -> None:
        """A manifest from before there was a verdict has a message exactly if it is over its budget."""
        if (
            self.verdict == "unjudged"
            and self.max_loss is not None
            and self.quality
            and self.quality.data != "synthetic"
        ):
            self.verdict = "over" if self.message else "within"
