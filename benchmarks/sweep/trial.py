"""One architecture, from its config to both runtimes."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.sweep import tiny
from compiler import conversion
from compiler.data.modalities import setting
from compiler.errors import UnsupportedError
from compiler.frontend.pretrained import subject_from_transformers
from compiler.frontend.subject import Subject
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs

TARGETS = ("tosa", "stablehlo")
NOT_BUILT, NOT_STATIC, FAILED, VERIFIED = "not built", "not static", "failed", "verified"

_OPTIONS = Variant.of(task="feature-extraction", batch_size=(2,), sequence_length=(16,), audio_seconds=0.5)
_NOT_STATIC = re.compile("torch.export cannot capture|depends on the data|read from a tensor at run time")
_IMAGE_SIZE = (64, 64)

Outcome = dict[str, Any]


def _reason(error: BaseException) -> str:
    """Without the closing advice, and without this machine's paths."""
    lines = str(error).strip().splitlines()
    text = " ".join(lines[:-1] if isinstance(error, UnsupportedError) and len(lines) > 1 else lines)
    return re.sub(r"(?<![\w.:/])/(?:[\w.+-]+/)+", "", " ".join(text.split()))[:400] or type(error).__name__


def _subject(model_type: str) -> Subject:
    errors = []
    for config in tiny.candidates(model_type):
        try:
            variant = _OPTIONS if setting(config, "image_size") else _OPTIONS.but(image_size=_IMAGE_SIZE)
            return subject_from_transformers(tiny.random_model(config), None, variant)
        except Exception as error:  # a model may reject a config or an input with any exception
            errors.append(error)
            if isinstance(error, ImportError) or "none of these is text" in str(error):
                break
    raise errors[0]


def outcomes(model_type: str) -> Iterator[Outcome]:
    """What is known after each step. The last one counts, so a process that dies is charged to the right step."""
    yield {"status": NOT_BUILT, "reason": "building it ran out of time or memory"}
    try:
        subject = _subject(model_type)
    except Exception as error:
        yield {"status": NOT_BUILT, "reason": _reason(error)}
        return
    yield {"status": FAILED, "reason": "capturing it ran out of time or memory"}
    try:
        exported = conversion.export(subject, None)
    except Exception as error:
        unusable = "PyTorch itself" in str(error)
        status = NOT_BUILT if unusable else NOT_STATIC if _NOT_STATIC.search(str(error)) else FAILED
        yield {"status": status, "reason": _reason(error)}
        return
    figures: dict[str, float | None] = {}
    reasons: dict[str, str] = {}
    for target in TARGETS:
        yield {"status": FAILED, "sqnr_db": figures, "reason": f"{target} crashed, or ran out of time or memory"}
        try:
            with tempfile.TemporaryDirectory() as folder:
                variant = _OPTIONS.but(target=target)
                lowered = write_programs(exported.graphs, variant, Path(folder))
                verified = conversion.verify(exported, lowered, Path(folder), variant, Path(folder) / "mismatch")
                figures[target] = verified.verification.min_sqnr_db
        except Exception as error:
            reasons[target] = _reason(error)
    reason = next((f"{' and '.join(reasons)}: {text}" for text in reasons.values()), "")
    yield {"status": FAILED if reasons else VERIFIED, "sqnr_db": figures, "reason": reason}
