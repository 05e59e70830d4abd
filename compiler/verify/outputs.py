"""Is the lowering right? Run the files that ship, and compare every output with PyTorch's."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compiler.errors import VerificationError
from compiler.graph.refusals import Refusal
from compiler.lowering.dtypes import narrow
from compiler.runtime.agreement import decibels, powers, shortfall, sqnr
from compiler.runtime.runners import RUNTIME_NAMES, Runtime
from compiler.targets.tosa.files import validate
from compiler.verify.exported import Exported, Sample, Tolerance
from compiler.verify.references import as_array

log = logging.getLogger("compiler")

_WEAK_FLOOR_DB = 10


class Mismatch(VerificationError):
    """A program ran, and gave other values than PyTorch on this sample."""

    def __init__(self, reason: str, program: str = "", sample: int | None = None) -> None:
        super().__init__(reason if sample is None else f"on sample {sample} of {program}, {reason}")
        self.reason, self.program, self.sample = reason, program, sample or 0


def program_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    """A sample's tensor in the program's dtype."""
    try:
        return np.array(as_array(narrow(tensor)), order="C")
    except Refusal as refusal:
        raise VerificationError(f"{name} cannot be narrowed, since programs have no 64-bit types: {refusal}") from None


def check_programs(
    exported: Exported, lowered: dict[str, Any], folder: Path, runtime: Callable[[str], Runtime]
) -> dict[str, Any]:
    """The manifest's "verification" section. Any miss raises."""
    figures, warnings = {}, []
    for program in lowered["programs"]:
        name = program["name"]
        if lowered["target"] == "tosa":
            validate(folder / program["mlir"], lowered["tosa"])
        samples, tolerances = exported.samples[name], exported.tolerances[name]
        log.info("running %s on %s", name, RUNTIME_NAMES[lowered["target"]])
        figures[name] = check_program(name, runtime(name), samples, tolerances)
        for output, tolerance in tolerances.items():
            first, *others = (sample.expected[output] for sample in samples)
            if others and all(torch.equal(first, other) for other in others):
                warnings.append(f"no sample changed the output {output} of {name}, so its check is weak")
            if tolerance.to_expected is not None and tolerance.to_expected < _WEAK_FLOOR_DB:
                warnings.append(f"rounding alone moves the output {output} of {name} so much that its check is weak")
    found = [
        each["sqnr_db"] for outputs in figures.values() for each in outputs.values() if each["sqnr_db"] is not None
    ]
    return {
        "runtime": RUNTIME_NAMES[lowered["target"]],
        "min_sqnr_db": min(found, default=None),
        "programs": figures,
        "warnings": warnings,
    }


def check_program(
    program: str, runtime: Runtime, samples: Sequence[Sample], tolerances: dict[str, Tolerance]
) -> dict[str, Any]:
    agreement = dict.fromkeys(tolerances, math.inf)
    distances = {name: np.zeros(2) for name in tolerances}
    for index, sample in enumerate(samples):
        results = runtime([program_array(*item) for item in sample.inputs.items()])
        for (name, tolerance), actual in zip(tolerances.items(), results, strict=True):
            expected = program_array(name, sample.expected[name])
            if reason := shortfall(expected, actual, tolerance.to_expected):
                raise Mismatch(f"the output {name} {reason}", program, index)
            agreement[name] = min(agreement[name], sqnr(expected, actual))
            if tolerance.to_original is not None:
                distances[name] += powers(as_array(sample.original[name]), actual)

    figures: dict[str, Any] = {name: {"sqnr_db": _finite(found)} for name, found in agreement.items()}
    for name, tolerance in tolerances.items():
        if tolerance.to_original is not None:
            found = decibels(*distances[name])
            if found < tolerance.to_original:
                raise Mismatch(
                    f"the output {name} of {program} is {found:.1f} dB from the float model, further than "
                    f"quantization explains ({tolerance.to_original:g} dB)",
                    program,
                )
            figures[name] |= {"sqnr_to_float_db": _finite(found), "min_sqnr_to_float_db": tolerance.to_original}
    return figures


def _finite(decibel: float) -> float | None:
    return round(decibel, 1) if math.isfinite(decibel) else None
