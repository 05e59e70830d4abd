"""Running one program of a bundle on its stored samples, with the time that this takes."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from compiler.runtime.runners import Arguments, Runner, open_program
from compiler.runtime.samples import replay, stored_samples
from compiler.spec.manifest import Manifest, ProgramSpec

log = logging.getLogger("compiler")


@dataclass
class Replayed:
    # The first sample that misses a floor, by its place in the program's list, and how it misses.
    miss: tuple[int, str] | None
    lowest_sqnr_db: float
    compile_seconds: float
    run_seconds: float


def replay_timed(folder: Path, manifest: Manifest, program: ProgramSpec, runner: Runner) -> Replayed:
    """Logs each sample's name before it runs, so that the caller can tell which one crashed the runtime."""
    start = time.perf_counter()
    runtime = open_program(folder, manifest, program, runner)
    compile_times, run_times = [time.perf_counter() - start], list[float]()

    def timed(arrays: Arguments) -> list[np.ndarray]:
        log.info(program.samples[len(run_times)])
        start = time.perf_counter()
        if program.symbols:  # a runtime compiles for each shape that it meets
            runtime(arrays)
        middle, results = time.perf_counter(), runtime(arrays)
        run_times.append(time.perf_counter() - middle)
        compile_times.append(max(middle - start - run_times[-1], 0))
        return results

    first_miss, figures = None, list[float]()
    for place, call in enumerate(replay(timed, program, stored_samples(folder, program))):
        if (miss := call.miss()) and not first_miss:
            first_miss = place, miss
        if all(call.outputs[y.name].shape == call.sample[y.name].shape for y in program.outputs):
            figures += call.agreement().values()
    return Replayed(first_miss, min(figures, default=-math.inf), sum(compile_times), min(run_times))
