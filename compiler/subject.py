"""What the compiler needs to know of a model, wherever the model came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

Inputs = tuple[torch.Tensor, ...]
Outputs = dict[str, torch.Tensor]


@dataclass
class Program:
    """One function to convert.

    `module` is in eval mode, takes tensors by position, and returns a flat dict of tensors under their final
    names. It holds the user's model as its attribute `model`, which module paths and weight names leave out.
    """

    name: str
    module: torch.nn.Module
    input_names: list[str]
    example: Inputs
    # Inputs for verification, other than `example`. Lazy, because making them may run the model.
    samples: Callable[[], list[Inputs]]
    # Input name -> axis -> symbol, and each symbol's inclusive bounds. `example` has distinct sizes >= 2 there.
    symbolic_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    # In place of `samples`, for a decode program: successive steps, from the function that gives its expected outputs
    # and the first program's first call.
    steps: Callable[[Callable[..., Outputs], Inputs, Outputs], list[Inputs]] | None = None


@dataclass
class Batch:
    """One call of the probe program, for calibration or evaluation."""

    inputs: Inputs
    # Bool [batch, tokens] masks of the real positions: one, or the encoder's and the decoder's.
    masks: tuple[torch.Tensor, ...] = ()
    labels: torch.Tensor | None = None


@dataclass
class Quality:
    """A quantized model against its float original. `loss` is what `max_loss` limits."""

    metric: str
    float_value: float
    value: float
    loss: float
    interval: tuple[float, float]  # 95%, of the loss
    samples: int


class Metric(Protocol):
    def summarize(self, outputs: Outputs, batch: Batch) -> Any:
        """The little that `compare` needs of one call, so that logits are not all held at once."""

    def compare(self, original: Sequence[Any], quantized: Sequence[Any]) -> Quality: ...

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        """A smooth stand-in for the loss, on real positions: KL divergence for logits, else relative error."""


@dataclass
class Data:
    """Disjoint samples, all in the shapes of the probe's example."""

    calibration: Sequence[Batch]
    evaluation: Sequence[Batch]
    metric: Metric
    # "user", "built-in" (real text) or "synthetic" (cannot calibrate or judge quality)
    calibration_source: str
    evaluation_source: str


@dataclass
class Subject:
    programs: list[Program]
    # The static, cache-free program on which quantization is calibrated and judged; often `programs[0]`.
    probe: Program
    data: Callable[[], Data]
    # Writes the tokenizer or processor files and the label names into a folder.
    save_files: Callable[[Path], None] = lambda folder: None
    # JSON values for the manifest's "model" section: task, licence, seeded weights, notes.
    facts: dict[str, Any] = field(default_factory=dict)
