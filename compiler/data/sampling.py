"""Which of the user's samples calibrate, and which evaluate."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from compiler.spec.data_files import DataFile

logger = logging.getLogger("compiler")

MAX_CALIBRATION_SAMPLES = 512
MAX_EVALUATION_SAMPLES = 4096
_HELD_OUT_EVERY = 4

Sample = TypeVar("Sample")


class Given(NamedTuple):
    samples: Sequence[Any]
    file: DataFile | None = None


def at_most(samples: Sequence[Sample], limit: int, purpose: str) -> list[Sample]:
    """An evenly spaced choice, since files are often sorted by class."""
    if len(samples) <= limit:
        return list(samples)
    logger.warning("using %d of the %d %s samples, evenly spaced", limit, len(samples), purpose)
    return [samples[index * len(samples) // limit] for index in range(limit)]


def hold_out(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Three quarters for calibration and the rest for evaluation. A single sample goes to calibration."""
    if len(samples) < 2:
        return list(samples), []
    # Not every fourth: a file that cycles through its classes would lose one of them.
    held = set(np.random.default_rng(0).permutation(len(samples))[: math.ceil(len(samples) / _HELD_OUT_EVERY)])
    return (
        [sample for index, sample in enumerate(samples) if index not in held],
        [sample for index, sample in enumerate(samples) if index in held],
    )


def choose_samples(
    calibration: Given | None,
    evaluation: Given | None,
    key: Callable[[Any], object],
    limit: int = MAX_EVALUATION_SAMPLES,
) -> tuple[list[Any], list[Any], list[DataFile]]:
    """The samples for each purpose, within the limits and disjoint by `key`, and what became of each file."""
    fitting, judging = _disjoint(calibration and calibration.samples, evaluation and evaluation.samples, key)
    fitting = at_most(fitting, min(limit, MAX_CALIBRATION_SAMPLES), "calibration")
    judging = at_most(judging, min(limit, MAX_EVALUATION_SAMPLES), "evaluation")
    chosen, files = {id(sample) for sample in (*fitting, *judging)}, []
    for samples, file in filter(None, (calibration, evaluation)):
        if file is not None:
            files.append(msgspec.structs.replace(file, used=sum(id(sample) in chosen for sample in samples)))
            logger.info("read %s", files[-1])
            for warning in file.warnings:
                logger.warning(warning)
    return fitting, judging, files


def _disjoint(
    calibration: Sequence[Sample] | None, evaluation: Sequence[Sample] | None, key: Callable[[Sample], object]
) -> tuple[Sequence[Sample], Sequence[Sample]]:
    if calibration is not None and evaluation is None:
        distinct = list({key(sample): sample for sample in calibration}.values())
        calibration, evaluation = hold_out(distinct)
    elif calibration is not None and evaluation is not None:
        judged = {key(sample) for sample in evaluation}
        unseen = [sample for sample in calibration if key(sample) not in judged]
        if not unseen:
            logger.warning("calibration and evaluation hold the same samples, so they are split between the two")
            calibration, evaluation = hold_out(list({key(sample): sample for sample in evaluation}.values()))
        else:
            if len(unseen) < len(calibration):
                shared = len(calibration) - len(unseen)
                logger.warning("%d calibration samples are also evaluation samples, and are left out", shared)
            calibration = unseen
    return calibration or [], evaluation or []
