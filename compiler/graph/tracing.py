"""`torch.export`, with its failures explained in the model's own terms."""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from compiler.errors import UnsupportedError
from compiler.graph.ir import Origin
from compiler.graph.program import Program
from compiler.graph.torch_internals import needed_a_value, size_expression, when_a_size_is_fixed

_LIBRARY_FRAME = re.compile(r"[/\\](torch|compiler)[/\\]|^<")


def module_path(path: str) -> str:
    """The path inside the user's model, without the wrapper's attribute."""
    return "" if path == "model" else path.removeprefix("model.")


def source_line(frames: list[tuple[str, Any]]) -> str:
    """The innermost frame that is the model's own code, or failing that the innermost of all."""
    own = [frame for frame in frames if not _LIBRARY_FRAME.search(frame[0])]
    return next((f"{PurePath(file).name}:{line}" for file, line in reversed(own or frames)), "")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failing trace prints its partial graph and pages of log, all of which the error replaces."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def trace(program: Program) -> ExportedProgram:
    example = tuple(tensor.clone() for tensor in program.example)  # one tensor given twice would be traced as one
    shapes: Any = None
    if program.symbolic_axes:
        shapes = torch.export.ShapesCollection()
        for name, tensor in zip(program.input_names, example, strict=True):
            shapes[tensor] = dict.fromkeys(program.symbolic_axes.get(name, {}), Dim.AUTO)
    fixed_in: list[Origin] = []

    def note_place() -> None:
        fixed_in.append(_place(list(traceback.walk_stack(None))[::-1], program))

    try:
        with torch.no_grad(), quietly(), when_a_size_is_fixed(note_place):
            exported = torch.export.export(program.module, example, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise explain(error, program) from error
    traced = exported.graph.find_nodes(op="placeholder")[::-1]
    for name, node in zip(reversed(program.input_names), traced, strict=False):
        if any(size_expression(node.meta["val"].shape[axis]).is_number for axis in program.symbolic_axes.get(name, {})):
            raise UnsupportedError(
                f"the model fixes a size that was asked to be dynamic, in {next(iter(fixed_in), Origin())}\n"
                "Give that size as a number, or as a list of buckets."
            )
    return exported


def explain(error: Exception, program: Program) -> UnsupportedError:
    text = str(error).strip()
    reason = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}"
    remedy = "Change that line so that the model runs on tensors whose values are unknown."
    if needed_a_value(error):
        reason = "its control flow or a size depends on a tensor's values"
        remedy = "Use torch.where or a mask in place of the branch, or make the value a constant."
    place = _place(list(traceback.walk_tb(error.__traceback__)), program)
    return UnsupportedError(f"torch.export cannot capture {place}: {reason}\n{remedy}")


def _place(frames: list[tuple[Any, int]], program: Program) -> Origin:
    paths = {id(module): module_path(path) for path, module in program.module.named_modules()}
    owners = [paths[id(frame.f_locals["self"])] for frame, _ in frames if id(frame.f_locals.get("self")) in paths]
    return Origin(owners[-1] if owners else "", source_line([(f.f_code.co_filename, line) for f, line in frames]))
