"""Run a program on its samples, and compare every output with PyTorch's."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from compiler.common.agreement import FLOAT_FLOOR_DB, MASK_MAGNITUDE, decibels, powers, reported, sqnr
from compiler.data.fidelity import slices
from compiler.errors import VerificationError
from compiler.runtime.runners import Arguments, Runtime
from compiler.runtime.samples import replay
from compiler.spec.manifest import ProgramSpec
from compiler.spec.verification import GenerationAgreement, OutputAgreement
from compiler.verify.exported import Sample, Tolerance, as_array

# A slice of small values must reach this, unless its error is as far below the whole output as float32's own noise.
_SLICE_FLOOR_DB, _NOISE_DB = 30.0, 100.0
# Fewer values may be near zero by chance.
_LEAST_SLICE = 16
# Rounded activations let errors build up from one step to the next.
_CHAIN_MARGIN_DB = 6.0


class Mismatch(VerificationError):
    """A program ran, and gave other values than PyTorch on this sample."""

    def __init__(self, reason: str, program: str = "", sample: int | None = None) -> None:
        super().__init__(reason if sample is None else f"on sample {sample} of {program}, {reason}")
        self.reason, self.program, self.sample = reason, program, sample or 0


def slice_shortfall(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Why a float output is wrong although it agrees as a whole: its large values hide an error in its small ones."""
    if sqnr(expected, actual) >= _NOISE_DB + 10:  # no slice of a tenth or more can then be above the noise
        return None
    real = np.abs(expected) < MASK_MAGNITUDE
    want, got = (np.where(real, array.astype(np.float64), 0) for array in (expected, actual))
    noise = np.square(want).mean() * 10 ** (-_NOISE_DB / 10)
    for mask in (mask for mask in slices(want, np.zeros_like(want)) if mask.sum() >= _LEAST_SLICE):
        signal, error = powers(want[mask], got[mask])
        if error > noise * mask.sum() and (found := decibels(signal, error)) < _SLICE_FLOOR_DB:
            size = math.sqrt(signal / mask.sum())
            return f"has values of about {size:.2g} beside larger ones, which agree with PyTorch to only {found:.1f} dB"
    return None


def check_program(
    program: ProgramSpec, runtime: Runtime, samples: Sequence[Sample], tolerances: dict[str, Tolerance]
) -> dict[str, OutputAgreement]:
    worst = dict.fromkeys(tolerances, math.inf)
    distances = {name: np.zeros(2) for name, tolerance in tolerances.items() if tolerance.to_original is not None}
    for index, replayed in enumerate(replay(runtime, program, (sample.arrays() for sample in samples))):
        if miss := replayed.miss():
            raise Mismatch(f"the output {miss}", program.name, index)
        for name in (name for name, tolerance in tolerances.items() if tolerance.to_expected == FLOAT_FLOOR_DB):
            if miss := slice_shortfall(replayed.sample[name], replayed.outputs[name]):
                raise Mismatch(f"the output {name} {miss}", program.name, index)
        worst = {name: min(worst[name], found) for name, found in replayed.agreement().items()}
        for name in distances:
            distances[name] += powers(as_array(samples[index].original[name]), replayed.outputs[name])

    figures = {name: OutputAgreement(reported(found)) for name, found in worst.items()}
    for name, sums in distances.items():
        found, floor = decibels(*sums), tolerances[name].to_original
        if floor is not None and found < floor:
            raise Mismatch(
                f"the output {name} of {program.name} is {found:.1f} dB from the float model, further than "
                f"quantization explains ({floor:g} dB)",
                program.name,
            )
        figures[name].sqnr_to_float_db, figures[name].min_sqnr_to_float_db = reported(found), floor
    return figures


def digest(arrays: Arguments) -> bytes:
    return b"".join(hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest() for array in arrays)


def recorded(runtime: Runtime, digests: list[bytes]) -> Runtime:
    """The runtime, adding a digest of each call's outputs to the list."""

    def run(arrays: Arguments) -> list[np.ndarray]:
        outputs = runtime(arrays)
        digests.append(digest(outputs))
        return outputs

    return run


def weak_checks(program: ProgramSpec, samples: Sequence[Sample]) -> Iterator[str]:
    for output in program.outputs:
        first, *others = (sample.expected[output.name] for sample in samples)
        if others and not output.check and all(torch.equal(first, other) for other in others):
            yield f"no sample changed the output {output.name} of {program.name}, so its check is weak"


def check_generation(calls: Sequence[tuple[ProgramSpec, Runtime, Sample]]) -> GenerationAgreement:
    """A prompt and then its decode steps, each call taking the caches that the programs themselves gave."""
    given: dict[str, np.ndarray] = {}
    worst = math.inf
    for step, (program, runtime, sample) in enumerate(calls):
        carried = {spec.name: given[spec.carried_from] for spec in program.inputs if spec.carried_from in given}
        (replayed,) = replay(runtime, program, [sample.arrays()], carried)
        given |= replayed.outputs
        for output, found in zip(program.outputs, replayed.agreement().values(), strict=True) if step else ():
            floor = output.min_sqnr_db or FLOAT_FLOOR_DB
            floor = FLOAT_FLOOR_DB if floor >= FLOAT_FLOOR_DB else floor - _CHAIN_MARGIN_DB
            if not found >= floor:
                raise VerificationError(
                    f"generation step {step} disagrees with PyTorch when it takes the programs' own cache: "
                    f"{output.name} is at {found:.1f} dB, and needs {floor:.1f}"
                )
            worst = min(worst, found)
    return GenerationAgreement(len(calls) - 1, reported(worst))
