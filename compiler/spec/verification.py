"""The manifest's "verification": how closely the files that ship matched PyTorch. None stands for equality."""

from msgspec import Struct


class OutputAgreement(Struct, omit_defaults=True):
    """In dB: the worst sample against the reference, and all samples against float where a recipe rounds."""

    sqnr_db: float | None
    sqnr_to_float_db: float | None = None
    min_sqnr_to_float_db: float | None = None


class GenerationAgreement(Struct):
    """Of decode steps that each took the cache that the programs themselves gave."""

    steps: int
    min_sqnr_db: float | None


class Verification(Struct, omit_defaults=True):
    runtime: str
    min_sqnr_db: float | None
    # By program, then by output.
    programs: dict[str, dict[str, OutputAgreement]] = {}
    generation: GenerationAgreement | None = None


class Verified(Struct):
    """What the verify stage hands on. Its warnings join those of the manifest."""

    verification: Verification
    warnings: list[str]
