"""Reading a .pt2 file without letting its pickles run."""

import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from compiler.errors import InputError

# Entries that `torch.export.load` would run as they are: native code, and objects that it gives to `pickle.loads`.
_EXECUTABLE_ENTRY = re.compile(r"data/aotinductor/|data/constants/(?:.*/)?(?:custom|opaque)_obj")
_REMEDY = "Save a program that holds only tensors, or set `trust_remote_code: true` if you trust the file."


def load_saved_program(path: Path, trusted: bool) -> torch.export.ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a program saved by torch.export.save")
    with zipfile.ZipFile(path) as archive:
        if not trusted and any(map(_EXECUTABLE_ENTRY.search, archive.namelist())):
            raise InputError(f"{path} holds compiled code or pickled objects, which would run when it loads. {_REMEDY}")
    try:
        with path.open("rb") as file, nullcontext() if trusted else _only_tensors_unpickled():
            program = torch.export.load(file)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} holds a pickle that would run code when it loads. {_REMEDY}") from error
    except Exception as error:  # the loader reports a bad archive with many kinds of exception
        raise InputError(
            f"cannot load {path}: {' '.join(str(error).split())[:300]} Save it with torch {torch.__version__}, from a "
            "model that returns tensors in plain tuples or dicts, or build the model in a `factory`."
        ) from error
    if not program.example_inputs:
        raise InputError(f"{path} has no example inputs. Load it in a `factory` that returns it with some.")
    return program


@contextmanager
def _only_tensors_unpickled() -> Iterator[None]:
    """The loader asks for unrestricted pickles in several places, and only this variable overrules it."""
    name = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
