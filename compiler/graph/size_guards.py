"""A trace with symbolic sizes takes each Python branch on a size as its example does. That must not show."""

import itertools
from collections.abc import Iterator, Mapping

import sympy
import torch
from torch.export import ExportedProgram

from compiler.errors import UnsupportedError
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph
from compiler.graph.passes.padded_outputs import as_captured
from compiler.graph.program import Inputs, Program
from compiler.graph.torch_internals import size_expression, size_guards
from compiler.graph.tracing import traced_sizes

# Each size up to here is tried against the guards, and above it those beside the numbers that they name.
_EVERY_SIZE_UP_TO = 1024
_MAX_CALLS = 8
_TOLERANCE = 1e-2


def resized(
    names: list[str], inputs: Inputs, axes: Mapping[str, Mapping[int, str]], sizes: Mapping[str, int]
) -> Inputs:
    """The inputs repeated or cut along each axis whose symbol is in `sizes`."""
    result = []
    for name, tensor in zip(names, inputs, strict=True):
        for axis, label in axes.get(name, {}).items():
            if label in sizes:
                tensor = tensor.index_select(axis, torch.arange(sizes[label]) % tensor.shape[axis])
        result.append(tensor)
    return tuple(result)


def require_one_path(exported: ExportedProgram, program: Program, graph: Graph) -> None:
    """Most guards are PyTorch's own, and change no value. So run both where a guard fails, and compare."""
    module = as_captured(program, graph).module
    for sizes in itertools.islice(_sizes_that_fail_a_guard(exported, program), _MAX_CALLS):
        inputs = resized(program.input_names, program.example, program.symbolic_axes, sizes)
        try:
            with torch.no_grad():
                expected = module(*inputs)
        except Exception:  # a model may reject a size with any exception
            continue
        try:
            agrees = all(map(_agree, expected.values(), run(graph, inputs).values()))
        except (RuntimeError, IndexError):
            agrees = False
        if not agrees:
            named = " and ".join(f"{label} is {size}" for label, size in sizes.items())
            raise UnsupportedError(
                f"the model's Python code takes another path when {named}, and a program holds only one.\n"
                "Give the size as a number or as a list of buckets, or write the branch with torch.cond."
            )


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = (x.double().nan_to_num(0, 0, 0) for x in (expected, actual))
    return bool((expected - actual).norm() <= _TOLERANCE * expected.norm())


def _sizes_that_fail_a_guard(exported: ExportedProgram, program: Program) -> Iterator[dict[str, int]]:
    traced = traced_sizes(exported, program)
    labels = {size_expression(size): label for label, size in traced}
    usual = {
        label: tensor.shape[axis]
        for name, tensor in zip(program.input_names, program.example, strict=True)
        for axis, label in program.symbolic_axes.get(name, {}).items()
    }
    tried = []
    for guard in dict.fromkeys(size_guards(traced[0][1]) if traced else ()):
        symbols = list(guard.free_symbols)
        if not symbols or not set(symbols) <= set(labels):
            continue
        holds = sympy.lambdify(symbols, guard, "math")
        named = [abs(int(number)) + step for number in guard.atoms(sympy.Integer) for step in (-1, 0, 1)]
        for label in sorted({labels[symbol] for symbol in symbols}):
            low, high, *step = program.bounds[label]
            valid = range(low, high + 1, *step)
            for size in sorted({*valid[:_EVERY_SIZE_UP_TO], *filter(valid.__contains__, named), valid[-1]}):
                try:
                    fails = not holds(*((usual | {label: size})[labels[symbol]] for symbol in symbols))
                except (ZeroDivisionError, NameError):  # the latter for a function of strides, which Python lacks
                    continue
                if fails:
                    if {label: size} not in tried:
                        tried.append({label: size})
                        yield tried[-1]
                    break
