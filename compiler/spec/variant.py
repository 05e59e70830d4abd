"""The settings of one variant: one model, one recipe, one target."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

TARGETS = ("tosa", "stablehlo", "linalg")

# Each recipe with its default `max_loss`.
RECIPES: dict[str, float | None] = {
    "none": None,
    "fp16": 0.01,
    "bf16": 0.01,
    "int8-weight": 0.02,
    "int4-weight": 0.15,
    "int8-dynamic": 0.02,
    "int8-static": 0.03,
    "int8-integer": 0.03,
}
CALIBRATED_RECIPES = ("int8-static", "int8-integer")
DEFAULT_STABLEHLO_VERSION = "1.9.0"

Sizes = tuple[int, ...] | Literal["dynamic"]


@dataclass(frozen=True)
class Options:
    """Checked values, with defaults filled in and paths absolute."""

    name: str = "model"
    id: str | None = None
    factory: str | None = None
    revision: str = "main"
    task: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    allow_missing_weights: bool = False
    trust_remote_code: bool = False

    batch_size: Sizes = (1,)
    sequence_length: Sizes = (128,)
    image_size: tuple[int, int] | None = None
    audio_seconds: float = 5.0
    kv_cache: int | None = None
    outputs: tuple[str, ...] | None = None

    quantize: str = "none"
    calibration: Path | None = None
    evaluation: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)
    max_loss: float | None = None  # None turns off the budget and the search
    keep_float: tuple[str, ...] = ()

    target: str = "stablehlo"
    weights: Literal["embedded", "external"] | None = None  # None decides by size
    stablehlo_version: str = DEFAULT_STABLEHLO_VERSION
    quantized_types: bool = False
    tosa_extensions: tuple[str, ...] | None = None  # None allows any
