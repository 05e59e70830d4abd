"""One architecture, from its config, through a saved checkpoint and the loader that users get, to both runtimes."""

import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from benchmarks.sweep import tiny
from compiler import conversion
from compiler.data.modalities import setting
from compiler.errors import ConversionError, UnsupportedError, VerificationError
from compiler.frontend.subject import Subject
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs

TARGETS = ("tosa", "stablehlo")
# Its file is made from the last of the targets.
DEVICE = "litert"
NOT_BUILT, NOT_LOADED, NOT_CAPTURED, FAILED, VERIFIED = "not built", "not loaded", "not captured", "failed", "verified"
UNFINISHED = "unfinished"

# The audio gives 64 frames, a number that every usual subsampling factor divides.
_OPTIONS = Variant.of(batch_size=(2,), sequence_length=(16,), audio_seconds=0.64, size_bound=256)
_IMAGE_SIZE = (64, 64)


class Outcome(Struct):
    """`status` is the step at which the model stopped, `cause` the kind of failure, and `reason` its message."""

    model_type: str
    status: str
    cause: str = UNFINISHED
    reason: str = ""
    sqnr_db: dict[str, float | None] = {}
    cpu_seconds: float = 0
    # Of a verified model: why its file for the device is not, or "" if it is.
    device_miss: str = UNFINISHED


def failure(model_type: str, status: str, error: Exception) -> Outcome:
    lines = str(error).strip().splitlines()
    text = " ".join(lines[:-1] if isinstance(error, UnsupportedError) and len(lines) > 1 else lines)  # not the advice
    reason = re.sub(r"(?<![\w.:/])/(?:[\w.+-]+/)+", "", " ".join(text.split()))[:400] or type(error).__name__
    if isinstance(error, ConversionError):
        return Outcome(
            model_type, status, "not verified" if isinstance(error, VerificationError) else "refused", reason
        )
    return Outcome(model_type, status, "missing library" if isinstance(error, ImportError) else "error", reason)


def _loaded(checkpoint: Path, config: Any) -> Subject:
    """On noise if that works, since a default processor gives inputs of full size."""
    try:
        has_size = setting(config, "image_size")
        return load_subject(checkpoint, _OPTIONS if has_size else _OPTIONS.but(image_size=_IMAGE_SIZE))
    except UnsupportedError:
        if not (processors := list(tiny.default_processors(config))):
            raise
    for processor in processors:
        processor.save_pretrained(checkpoint)
    return load_subject(checkpoint, _OPTIONS)


def first_subject(
    model_type: str, folder: Path, build: Callable[[Any], Any], load: Callable[[Path, Any], Subject]
) -> tuple[Subject, Path] | Outcome:
    """Of the most shrunken config that works, with its checkpoint, or the failure that got furthest."""
    failures = []
    for index, config in enumerate(tiny.candidates(model_type)):
        status, checkpoint = NOT_BUILT, folder / f"checkpoint{index}"
        try:
            (model := build(config)).save_pretrained(checkpoint)
            if model.config.model_type != config.model_type:  # of a model's part, which no Auto class knows
                config.save_pretrained(checkpoint)
            status = NOT_LOADED
            return load(checkpoint, config), checkpoint
        except Exception as error:  # a model may reject a config or an input with any exception
            failures.append(failure(model_type, status, error))
            # Without a cause, it was not the model that failed, so another size will not help.
            if isinstance(error, ImportError) or (isinstance(error, UnsupportedError) and error.__cause__ is None):
                break
    return min(failures, key=lambda each: each.status == NOT_BUILT)


def outcomes(model_type: str) -> Iterator[Outcome]:
    """What is known before each step, and at the end. So a process that dies is charged to the right step."""
    with tempfile.TemporaryDirectory() as scratch:
        status = NOT_BUILT
        try:
            yield Outcome(model_type, status)
            if isinstance(found := first_subject(model_type, Path(scratch), tiny.random_model, _loaded), Outcome):
                yield found
                return
            yield Outcome(model_type, status := NOT_CAPTURED)
            exported, figures = conversion.export(found[0], None), {}
            for target in TARGETS:
                yield Outcome(model_type, status := FAILED, reason=f"on {target}")
                (folder := Path(scratch, target)).mkdir()
                variant = _OPTIONS.but(target=target)
                lowered = write_programs(exported.graphs, variant, folder)
                verified = conversion.verify(exported, lowered, folder, variant, folder / "mismatch")
                figures[target] = verified.verification.min_sqnr_db
        except Exception as error:
            yield failure(model_type, status, error)
            return
        yield (outcome := Outcome(model_type, VERIFIED, "", sqnr_db=figures))
        try:
            (program, *_) = conversion.deploy(exported, lowered, folder, variant, DEVICE, folder).programs
            outcome.device_miss = program.deployed[DEVICE].reason or ""
        except Exception as error:
            outcome.device_miss = failure(model_type, FAILED, error).reason
        yield outcome
