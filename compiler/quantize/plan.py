"""A quantization plan: what to do with each layer, for any shape that the model is traced at."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from compiler.graph.ir import map_leaves
from compiler.graph.storage import TensorStore


@dataclass(eq=False)
class Weight:
    """A stored weight, with output channels (or an embedding's rows) along its first axis.

    "int8" has a scale for each channel. "int4" is flattened to a matrix, with a scale and a zero point for each group
    of columns. "fp16" and "bf16" have neither.
    """

    form: str
    values: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    # Each input channel of the original was multiplied by this.
    smoothing: torch.Tensor | None = None
    checksum: list[float] = field(default_factory=list)


@dataclass
class Layer:
    """How one matmul, convolution or lookup runs.

    `weight` is a key of `Plan.weights`, or None to stay in float. `activations` is "float", "fp16", "bf16", "dynamic",
    or "static" with `scale` and `zero_point`. `correction` is added to the bias.
    """

    weight: str | None = None
    activations: str = "float"
    scale: float = 1.0
    zero_point: int = 0
    correction: torch.Tensor | None = None


@dataclass
class Plan:
    recipe: str
    # By module path, op and ordinal, since node names change from one trace to the next.
    layers: dict[str, Layer] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    # The manifest's "quantization" section.
    report: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # What else a recipe needs in order to apply itself: JSON values and tensors.
    extras: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        store = TensorStore()
        fields = vars(self) | {
            "layers": {key: vars(layer) for key, layer in self.layers.items()},
            "weights": {key: vars(weight) for key, weight in self.weights.items()},
        }
        plain = map_leaves(
            lambda leaf: {"$tensor": store.add(leaf)} if isinstance(leaf, torch.Tensor) else leaf, fields
        )
        (folder / "plan.json").write_text(json.dumps(plain))
        store.save(folder / "plan.safetensors")

    @staticmethod
    def load(folder: Path) -> "Plan":
        store = TensorStore.load(folder / "plan.safetensors")
        fields = json.loads(
            (folder / "plan.json").read_text(),
            object_hook=lambda item: store.get(*item["$tensor"]) if "$tensor" in item else item,
        )
        fields["layers"] = {key: Layer(**layer) for key, layer in fields["layers"].items()}
        fields["weights"] = {key: Weight(**weight) for key, weight in fields["weights"].items()}
        return Plan(**fields)
