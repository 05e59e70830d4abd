"""The model that an entry names: a checkpoint folder, a saved program or a factory."""

import importlib
import random
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from compiler.errors import ConversionError, InputError
from compiler.frontend.modules.saved_programs import load_saved_program
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.frontend.subject import Subject
from compiler.spec.variant import Variant

_SEED = 0


def load_subject(snapshot: Path | None, variant: Variant) -> Subject:
    """Loads the model that an entry names.

    `snapshot` is a checkpoint folder or a .pt2 file; None stands for the entry's `factory`.
    """
    if snapshot is None:
        if variant.source.factory is None:
            raise InputError("an entry needs `id` or `factory`")
        return subject_from_module(*_call_factory(variant.source.factory), variant)
    if snapshot.is_dir():  # transformers takes seconds to import, and only checkpoints need it
        from compiler.frontend.checkpoints.checkpoint import load_checkpoint
        from compiler.generation.subjects import subject_from_checkpoint

        return subject_from_checkpoint(load_checkpoint(snapshot, variant), variant)
    if not snapshot.exists():
        raise InputError(f"{snapshot} does not exist. Check the path.")
    return subject_from_module(load_saved_program(snapshot, variant.source.trust_remote_code), (), None, variant)


def _call_factory(factory: str) -> tuple[Any, Any, Any]:
    location, _, function_name = factory.rpartition(":")
    try:
        # Each stage builds the model again, and all must get the same random weights.
        random.seed(_SEED)
        np.random.seed(_SEED)
        torch.manual_seed(_SEED)
        module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
        function = getattr(module, function_name, None)
        if not callable(function):
            raise InputError(f"{location} has no function {function_name!r}. Write `factory: file.py:function`.")
        result = function()
    except (ConversionError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.filename == location]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise InputError(f"the factory {factory} failed{line}: {type(error).__name__}: {error}") from error
    if isinstance(result, torch.export.ExportedProgram):
        return result, (), None
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise InputError(
            f"the factory {factory} returned a {type(result).__name__}. "
            "Return (module, args) or (module, args, kwargs)."
        )
    return result[0], result[1], result[2] if len(result) == 3 else None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"the factory file {path} does not exist. Paths are relative to the model list.")
    # The file may import its neighbours, also later, from inside `forward`.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    name = f"_factory_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Compiled from the source each time: cached bytecode misses an edit that keeps the size within one second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
