"""Calibration and evaluation data, and the measure of quality on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from compiler.graph.program import Inputs, Outputs
from compiler.spec.data_files import DataFile
from compiler.spec.quality import DataSource, Quality


@dataclass
class Batch:
    """The inputs of one call of the model, for calibration or evaluation."""

    inputs: Inputs
    # Bool [batch, tokens] masks of the real positions: one, or the encoder's and the decoder's.
    masks: tuple[torch.Tensor, ...] = ()
    labels: torch.Tensor | None = None


class Metric(Protocol):
    def class_axis_of(self, output: str) -> int | None:
        """Where the classes are, if the metric reads this output as logits."""

    def summarize(self, outputs: Outputs, batch: Batch) -> Any:
        """The little that `compare` needs of one call, so that logits are not all held at once."""

    def compare(self, original: Sequence[Any], quantized: Sequence[Any]) -> Quality:
        """The quality of the quantized outputs, by the worst of its measures.

        Its `outputs` then lists them all, with the task's own first.
        """

    def divergence(self, original: Outputs, quantized: Outputs, batch: Batch) -> float:
        """A smooth stand-in for the loss, on real positions: KL divergence for logits, else relative error."""


@dataclass
class Data:
    """Disjoint samples for calibration and evaluation, all in the shapes of the calibration graph's inputs."""

    calibration: Sequence[Batch]
    evaluation: Sequence[Batch]
    metric: Metric
    calibration_source: DataSource
    evaluation_source: DataSource
    files: list[DataFile] = field(default_factory=list)
    # A module's example, which is the user's own even where the other samples are made from it.
    example: Sequence[Batch] = ()
