"""`compiler.convert`: one model in memory to one bundle."""

import contextlib
import gc
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from compiler import conversion
from compiler.bundle.loading import Bundle, load_bundle
from compiler.bundle.publishing import new_bundle
from compiler.bundle.writing import complete_bundle
from compiler.errors import ConversionError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.spec.entries import variant_for_call
from compiler.spec.manifest import Source


def convert(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str,
    out_dir: str | os.PathLike[str],
    quantize: str = "none",
    calibration: Iterable[Any] | None = None,
    verify: bool = True,
    **entry_keys: Any,
) -> Bundle:
    """Write `model(*args, **kwargs)` as a bundle in `out_dir`, and return it.

    `model` is an `nn.Module`, a `GraphModule` or an `ExportedProgram`, and is left unchanged. `calibration` is an
    iterable of argument tuples. `entry_keys` are keys of a model list's entry, such as `max_loss` or `weights`.
    `out_dir` must be new, empty or an earlier bundle, which is replaced only on success. Every failure is a
    `ConversionError`.
    """
    if isinstance(calibration, str | os.PathLike):
        entry_keys, calibration = {**entry_keys, "calibration": calibration}, None
    variant = variant_for_call(target, quantize, entry_keys)
    reproducer = Path(tempfile.gettempdir()) / f"hf2mlir-mismatch-{uuid.uuid4().hex[:8]}"
    try:
        with _older_objects_frozen(), new_bundle(Path(out_dir)) as folder:
            subject = subject_from_module(model, args, kwargs, variant, calibration)
            exported = conversion.export(subject, conversion.quantize(subject, variant), thorough=verify)
            lowered = conversion.lower(exported, variant, folder)
            verified = conversion.verify(exported, lowered, folder, variant, reproducer) if verify else None
            for device in variant.target.deploy:
                lowered = conversion.deploy(exported, lowered, folder, variant, device, folder)
            complete_bundle(folder, exported, lowered, verified, variant, Source(class_name=type(model).__name__))
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(f"the conversion failed with {type(error).__name__}: {error}") from error
    return load_bundle(out_dir)


@contextlib.contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Tracing sets off full collections, each of which would walk every object of torch and transformers."""
    if gc.get_freeze_count():  # the caller manages this
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
