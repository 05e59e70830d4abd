"""What quantization cost, and whether the budget allows it."""

from typing import Literal

from msgspec import Struct

# Built-in data is real text. Synthetic data can neither calibrate nor judge.
DataSource = Literal["user", "built-in", "synthetic"]
Verdict = Literal["within", "over", "unjudged"]


class Quality(Struct):
    """A quantized model against its float original. `loss` is what `max_loss` limits, and `interval` is its 95%."""

    metric: str
    float_value: float
    value: float
    loss: float
    interval: tuple[float, float]
    samples: int
    data: DataSource = "user"


class Judgement(Struct, kw_only=True):
    """The part of the manifest's "quantization" that says whether the recipe kept its budget."""

    max_loss: float | None = None
    quality: Quality | None = None
    # For people: what was lost, and what to try.
    message: str | None = None

    @property
    def verdict(self) -> Verdict:
        if self.max_loss is None or self.quality is None or self.quality.data == "synthetic":
            return "unjudged"
        return "within" if self.quality.interval[0] <= self.max_loss else "over"
