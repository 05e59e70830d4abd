"""A quantization plan: what to do with each layer, for any shape that the model is traced at."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from compiler.formats.matrices import QuantizedMatrix
from compiler.graph.storage import load_value, save_value
from compiler.spec.quantization import QuantizationReport
from compiler.spec.recipes import Scheme


@dataclass
class Layer:
    """How one matmul, convolution or lookup runs. None stands for float."""

    weight: str | None = None  # a key of `Plan.weights`
    activations: Scheme | None = None
    scale: float = 1.0  # of static activations
    zero_point: int = 0
    correction: torch.Tensor | None = None  # added to the bias
    # For each channel, if the output is quantized too: the size of a step, and the value that 0 stands for.
    output_steps: torch.Tensor | None = None
    output_centres: torch.Tensor | None = None


@dataclass
class IntegerPlan:
    """What an integer-only program needs beyond its layers' scales."""

    # The lowest and highest value of each float tensor, by its key.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    extensions: tuple[str, ...] | None = None
    # The entry's `npu`. A tensor is stored in that device's usual bits, unless `bits` has more for its key.
    device: str | None = None
    bits: dict[str, int] = field(default_factory=dict)
    # The largest score in each attention, by the key of its result.
    score_peaks: dict[str, float] = field(default_factory=dict)
    # Outputs with slices too small for int16 to hold beside the rest.
    int32_outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rotated:
    """How each side of a layer is rotated: with the residual "stream", with attention's "heads", or at "run time"."""

    input: str | None = None
    output: str | None = None


@dataclass
class Plan:
    recipe: str
    # By module path, op and ordinal, since node names change from one trace to the next.
    layers: dict[str, Layer] = field(default_factory=dict)
    weights: dict[str, QuantizedMatrix] = field(default_factory=dict)
    # The float graph is rotated first, and the rest of the plan is for the rotated graph.
    rotations: dict[str, Rotated] = field(default_factory=dict)
    integer: IntegerPlan | None = None
    report: QuantizationReport | None = None
    warnings: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        save_value(self, folder / "plan.json")

    @staticmethod
    def load(folder: Path) -> "Plan":
        return load_value(folder / "plan.json", Plan)
