"""The targets, as far as a model list and a bundle need to know them."""

from msgspec import Struct

TARGETS = ("tosa", "stablehlo", "linalg")
DEFAULT_TARGETS = ("tosa", "stablehlo")
DEFAULT_STABLEHLO_VERSION = "1.9.0"
TOSA_EXTENSIONS = (
    "int16", "int4", "bf16", "fp8e4m3", "fp8e5m2", "fft", "variable", "controlflow", "doubleround", "inexactround",
    "dynamic",
)  # fmt: skip


class TosaSection(Struct, frozen=True):
    """Exactly what the programs need of a device."""

    version: str
    profiles: list[str]
    level: str
    extensions: list[str]


class StablehloSection(Struct, frozen=True):
    version: str
    quantized_types: bool


class LinalgSection(Struct, frozen=True):
    dialects: list[str]
