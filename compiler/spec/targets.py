"""The targets, as far as a model list and a bundle need to know them."""

from dataclasses import dataclass

from msgspec import Struct

DEFAULT_TARGETS = ("tosa", "stablehlo")
DEFAULT_STABLEHLO_VERSION = "1.9.0"
TOSA_EXTENSIONS = (
    "int16", "int4", "bf16", "fp8e4m3", "fp8e5m2", "fft", "variable", "controlflow", "doubleround", "inexactround",
    "dynamic",
)  # fmt: skip


@dataclass(frozen=True)
class Target:
    """A kind of program that a bundle can hold.

    Its code is named as an entry point is, "module:attribute", so that reading this imports none of it.
    """

    name: str
    # A `Backend`, which writes and validates programs.
    backend: str
    # The `Runner` that verifies and runs them unless another is chosen.
    runner: str
    symbolic_sizes: bool = False
    integer_only: bool = False


TARGETS: dict[str, Target] = {}


def register_target(target: Target) -> None:
    TARGETS[target.name] = target


_RUNNERS = "compiler.runtime.runners"
register_target(Target("tosa", "compiler.targets.tosa.backend:TOSA", f"{_RUNNERS}:REFERENCE_MODEL", integer_only=True))
register_target(
    Target("stablehlo", "compiler.targets.stablehlo.backend:STABLEHLO", f"{_RUNNERS}:XLA", symbolic_sizes=True)
)
register_target(Target("linalg", "compiler.targets.linalg.backend:LINALG", f"{_RUNNERS}:IREE"))
register_target(Target("torch", "compiler.targets.torch_dialect.backend:TORCH", f"{_RUNNERS}:IREE"))


class TosaSection(Struct, frozen=True, omit_defaults=True):
    """Exactly what the programs need of a device."""

    version: str
    profiles: list[str]
    level: str
    extensions: list[str]
    npu: str | None = None


class StablehloSection(Struct, frozen=True):
    version: str
    quantized_types: bool


class LinalgSection(Struct, frozen=True):
    dialects: list[str]
