"""The manifest's "verification": how closely the files that ship matched PyTorch. None stands for equality."""

from typing import Literal

from msgspec import Struct


class OutputAgreement(Struct, omit_defaults=True):
    """One output's agreement in dB: its worst sample against the reference, and all samples against float."""

    sqnr_db: float | None
    sqnr_to_float_db: float | None = None
    min_sqnr_to_float_db: float | None = None


class GenerationAgreement(Struct):
    """The agreement of decode steps that each took the cache that the programs themselves gave."""

    steps: int
    min_sqnr_db: float | None


class LayerAgreement(Struct):
    """The result of the layer-by-layer check, in which PyTorch goes on from the program's own quantized values."""

    roundings: int
    samples: int
    # The worst estimate for a value before its rounding. None where each one was rounded as PyTorch's would be.
    min_sqnr_db: float | None
    outputs_sqnr_db: float | None
    # Whether the copy that shows its roundings gave the shipped program's outputs bit for bit.
    same_outputs: bool


class RuleAgreement(Struct):
    """The result of checking an integer-only program's ops against PyTorch's, each on the same operands."""

    ops: int
    samples: int
    # By op: the worst of its kind.
    sqnr_db: dict[str, float | None]


class AnswerAgreement(Struct, omit_defaults=True):
    """Of one raw input, through the bundle's own files, beside the library that owns the model."""

    # A float bundle is never published as "different".
    status: Literal["same", "different", "unchecked"]
    library: str
    input: str | None = None
    # What differs, or why nothing was compared.
    reason: str | None = None
    # The outputs that were compared, and the worst of them.
    outputs: list[str] = []
    sqnr_db: float | None = None
    # The class that the bundle chose, or the text that it wrote.
    answer: str | None = None


class Verification(Struct, omit_defaults=True):
    runtime: str
    min_sqnr_db: float | None
    # By program, then by output.
    programs: dict[str, dict[str, OutputAgreement]] = {}
    generation: GenerationAgreement | None = None
    answer: AnswerAgreement | None = None
    # By program, where they apply.
    layers: dict[str, LayerAgreement] = {}
    integer_rules: dict[str, RuleAgreement] = {}


class Verified(Struct):
    """What the verify stage hands on. Its warnings join those of the manifest."""

    verification: Verification
    warnings: list[str]
