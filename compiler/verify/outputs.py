"""Run a program on its samples, and compare every output with PyTorch's."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from compiler.errors import VerificationError
from compiler.runtime.agreement import FLOAT_FLOOR_DB, decibels, powers, reported
from compiler.runtime.runners import Arguments, Runtime
from compiler.runtime.samples import replay
from compiler.spec.manifest import ProgramSpec
from compiler.spec.verification import GenerationAgreement, OutputAgreement
from compiler.verify.exported import Sample, Tolerance, as_array

# Rounded activations let errors build up from one step to the next.
_CHAIN_MARGIN_DB = 6.0


class Mismatch(VerificationError):
    """A program ran, and gave other values than PyTorch on this sample."""

    def __init__(self, reason: str, program: str = "", sample: int | None = None) -> None:
        super().__init__(reason if sample is None else f"on sample {sample} of {program}, {reason}")
        self.reason, self.program, self.sample = reason, program, sample or 0


def check_program(
    program: ProgramSpec, runtime: Runtime, samples: Sequence[Sample], tolerances: dict[str, Tolerance]
) -> dict[str, OutputAgreement]:
    worst = dict.fromkeys(tolerances, math.inf)
    distances = {name: np.zeros(2) for name, tolerance in tolerances.items() if tolerance.to_original is not None}
    for index, replayed in enumerate(replay(runtime, program, (sample.arrays() for sample in samples))):
        if miss := replayed.miss():
            raise Mismatch(f"the output {miss}", program.name, index)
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
