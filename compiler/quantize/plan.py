"""A quantization plan: what to do with each layer, for any shape that the model is traced at."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from compiler.graph.storage import load_value, save_value
from compiler.quantize.integer_plan import IntegerPlan
from compiler.spec.quantization import QuantizationReport
from compiler.spec.recipes import Scheme


@dataclass(eq=False)
class RoundedWeight:
    """Output channels (or an embedding's rows) are along the first axis.

    int4 is flattened to a matrix and packed: a group's first half is in the low nibbles, and its second in the high.
    """

    scheme: Scheme
    values: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    # Each input channel of the original was multiplied by this.
    smoothing: torch.Tensor | None = None
    checksum: list[float] = field(default_factory=list)


@dataclass
class Layer:
    """How one matmul, convolution or lookup runs. None stands for float."""

    weight: str | None = None  # a key of `Plan.weights`
    activations: Scheme | None = None
    scale: float = 1.0  # of static activations
    zero_point: int = 0
    correction: torch.Tensor | None = None  # added to the bias


@dataclass
class Plan:
    recipe: str
    # By module path, op and ordinal, since node names change from one trace to the next.
    layers: dict[str, Layer] = field(default_factory=dict)
    weights: dict[str, RoundedWeight] = field(default_factory=dict)
    integer: IntegerPlan | None = None
    report: QuantizationReport | None = None
    warnings: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        save_value(self, folder / "plan.json")

    @staticmethod
    def load(folder: Path) -> "Plan":
        return load_value(folder / "plan.json", Plan)
