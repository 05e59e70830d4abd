"""`torch.export`, with its failures explained in the model's own terms."""

import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram

from compiler.errors import UnsupportedError
from compiler.graph import substitutes
from compiler.graph.example_values import ExampleValues
from compiler.graph.ir import Origin, symbol
from compiler.graph.program import Program
from compiler.graph.recurrent import traceable_recurrence
from compiler.graph.torch_internals import (
    aten,
    counting_from_zero,
    current_tracer,
    needed_a_value,
    scanning_over_constants,
    size_expression,
    skipping_idle_casts,
    traced_as,
    when_a_call_fails,
    when_a_size_is_fixed,
    when_python_branches,
    when_python_needs_a_value,
)

_LIBRARY_FRAME = re.compile(r"[/\\](torch|compiler)[/\\]|^<")
_READS_MEMORY = ("numpy", "__array__", "__dlpack__", "data_ptr")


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


@dataclass(frozen=True)
class SizeBranch:
    """A condition on symbolic sizes that held in the trace, and the file whose code branched on it."""

    condition: sympy.Basic
    origin: Origin
    file: str


@dataclass
class Trace:
    exported: ExportedProgram
    # Where Python needed a tensor's value and was given the example's, the condition that it has that value.
    value_branches: dict[sympy.Basic, Origin] = field(default_factory=dict)
    # What Python code outside PyTorch asked of symbolic sizes.
    size_branches: list[SizeBranch] = field(default_factory=list)


def trace(program: Program) -> Trace:
    with substitutes.sparse_as_dense(program.module):
        try:
            return _export(program)
        except UnsupportedError as error:
            if substitutes.takes_gradients(program):
                return _export(substitutes.with_gradients_spelled_out(program))
            if not needed_a_value(error):
                raise
        return _export_along_example(program)


def _export_along_example(program: Program) -> Trace:
    """Where Python needs a tensor's value, it gets the one that the tensor has on the example."""
    module, branches, found = program.module, dict[sympy.Basic, Origin](), list[ExampleValues]()
    real: list[torch.Tensor] = [tensor for _, tensor in module.named_parameters(remove_duplicate=False)]
    real += [tensor.clone() for _, tensor in module.named_buffers(remove_duplicate=False)]
    real += [tensor.clone() for tensor in program.example]

    def note(condition: sympy.Basic) -> None:
        branches.setdefault(condition, _current_place(program))

    with (
        module.register_forward_pre_hook(lambda *_: found.append(ExampleValues(current_tracer(), real))),
        module.register_forward_hook(lambda *_: found.clear()),
        when_python_needs_a_value(lambda expression: found[0].of(expression) if found else expression, note),
    ):
        return replace(_export(program), value_branches=branches)


def _export(program: Program) -> Trace:
    example = tuple(tensor.clone() for tensor in program.example)  # one tensor given twice would be traced as one
    shapes: Any = None
    if program.symbolic_axes:
        shapes = torch.export.ShapesCollection()
        for name, tensor in zip(program.input_names, example, strict=True):
            shapes[tensor] = dict.fromkeys(program.symbolic_axes.get(name, {}), Dim.AUTO)
    fixed_in: list[Origin] = []
    watching = when_a_size_is_fixed(lambda: fixed_in.append(_current_place(program)))
    branches: list[SizeBranch] = []

    def note(condition: sympy.Basic, file: str) -> None:
        branches.append(SizeBranch(condition, _current_place(program), file))

    with (
        _exporting(program), torch.no_grad(), watching, traceable_recurrence(), skipping_idle_casts(),
        _catching_nothing(program), when_python_branches(note),
    ):  # fmt: skip
        exported = torch.export.export(program.module, example, dynamic_shapes=shapes, strict=False)
    _require_free_sizes(exported, program, next(iter(fixed_in), Origin()))
    return Trace(exported, size_branches=branches)


@contextlib.contextmanager
def _catching_nothing(program: Program) -> Iterator[None]:
    """A model's `try` may catch an error that only a trace raises, and go on along a path that no real call takes."""
    caught: list[tuple[Exception, Origin]] = []

    def note(error: Exception, function: str) -> None:
        if needed_a_value(error) or function in _READS_MEMORY:
            caught.append((error, _current_place(program)))

    with when_a_call_fails(note, substitutes.FUNCTIONS):
        yield
    if caught:
        raise _failure(*caught[0]) from caught[0][0]


def _max_pool1d(
    x: torch.Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> torch.Tensor:
    """A 1-D max pool as a 2-D one, because PyTorch's own would fix a symbolic length."""
    options = zip((1, 1, 0, 1), (kernel, stride or kernel, padding, dilation), strict=True)
    pairs = [[across, along if isinstance(along, int) else along[0]] for across, along in options]
    return aten.max_pool2d(x.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)


@contextlib.contextmanager
def _exporting(program: Program) -> Iterator[None]:
    try:
        with (
            quietly(),
            traced_as(aten.max_pool1d.default, _max_pool1d),
            scanning_over_constants(),
            counting_from_zero(),
        ):
            yield
    except Exception as error:
        raise explain(error, program) from error


def decomposed(exported: ExportedProgram, program: Program, table: dict[Any, Any]) -> ExportedProgram:
    """The exported program without mutation, and with the ops of `table` decomposed."""
    with _exporting(program):
        return exported.run_decompositions(table)


def traced_sizes(exported: ExportedProgram, program: Program) -> list[tuple[str, Any]]:
    """Each symbolic axis of the inputs: its symbol's name, and its size in the trace."""
    inputs = zip(program.input_names[::-1], exported.graph.find_nodes(op="placeholder")[::-1], strict=False)
    return [
        (label, node.meta["val"].shape[axis])
        for name, node in reversed(list(inputs))
        for axis, label in program.symbolic_axes.get(name, {}).items()
    ]


def labelled_symbols(exported: ExportedProgram, program: Program) -> dict[sympy.Basic, Any]:
    """Each symbol of the trace in terms of the program's. The trace may have found one size a multiple of another."""
    symbols: dict[sympy.Basic, Any] = {}
    for label, size in traced_sizes(exported, program):
        (part,) = size_expression(size).free_symbols
        symbols.setdefault(part, sympy.solve(size_expression(size) - symbol(label), part, check=False)[0])
    return symbols


def _require_free_sizes(exported: ExportedProgram, program: Program, fixed_in: Origin) -> None:
    labels: dict[sympy.Basic, str] = {}
    for label, size in traced_sizes(exported, program):
        if (expression := size_expression(size)).is_number:
            raise UnsupportedError(
                f"the model fixes a size that was asked to be dynamic, in {fixed_in}\n"
                f"Give that size ({label}) as a number, or as a list of buckets."
            )
        for part in expression.free_symbols:
            if labels.setdefault(part, label) != label:
                raise UnsupportedError(
                    f"the model ties the size {label} to {labels[part]}, so they cannot vary apart.\n"
                    "If they are equal, give both axes one symbol in `dynamic_axes`."
                )


def explain(error: Exception, program: Program) -> UnsupportedError:
    if isinstance(error, UnsupportedError):
        return UnsupportedError(str(error).partition("\n\nWhile executing")[0])  # fx adds its own lines
    return _failure(error, _place(list(traceback.walk_tb(error.__traceback__)), program))


def _failure(error: Exception, place: Origin) -> UnsupportedError:
    text = str(error).strip()
    reason = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}"
    remedy = "Change that line so that the model runs on tensors whose values are unknown."
    if needed_a_value(error):
        reason = "its control flow or a size depends on a tensor's values"
        remedy = "Use torch.where or a mask in place of the branch, or make the value a constant."
    elif "sparse" in text.lower():
        remedy = "Make that sparse tensor a buffer of the module, or dense."
    return UnsupportedError(f"torch.export cannot capture {place}: {reason}\n{remedy}")


def _current_place(program: Program) -> Origin:
    return _place(list(traceback.walk_stack(None))[::-1], program)


def _place(frames: list[tuple[Any, int]], program: Program) -> Origin:
    paths = {id(module): module_path(path) for path, module in program.module.named_modules()}
    owners = [paths[id(frame.f_locals["self"])] for frame, _ in frames if id(frame.f_locals.get("self")) in paths]
    return Origin(owners[-1] if owners else "", source_line([(f.f_code.co_filename, line) for f, line in frames]))
