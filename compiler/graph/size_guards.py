"""A trace with symbolic sizes takes each branch on a size as its example does. Each such guard is an assumption.

A guard that holds at every size within the bounds is proved. One that does not often chooses between two ways to the
same result, as when padding by 0 is skipped. To tell, the model runs where the guard fails:

- With another result than the graph's, the model is refused.
- With the same result, a guard of PyTorch or transformers is taken to be such a shortcut. So is one of the model's own
  whose two paths do the same arithmetic. Any other becomes a check.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.overrides import TorchFunctionMode

from compiler.errors import UnsupportedError
from compiler.graph.assumptions import TRACED_SIZES
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node, Origin, is_static, symbol
from compiler.graph.passes.building import NodeBuilder
from compiler.graph.passes.padded_outputs import as_captured
from compiler.graph.passes.padding import Padding
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.torch_internals import Op, as_finally_traced, size_guards
from compiler.graph.tracing import Trace, labelled_symbols

# A guard is evaluated at every combination of its sizes, if there are no more than this many.
_MAX_COMBINATIONS = 1 << 20
_TOLERANCE = 1e-2
_LIBRARY = re.compile(r"[/\\](transformers|compiler)[/\\]")
# The functions that only move values or make constants, whatever the values are.
_NO_ARITHMETIC = frozenset({
    "__get__", "__getitem__", "arange", "cat", "clone", "contiguous", "expand", "flatten", "narrow", "new_zeros", "pad",
    "permute", "reshape", "squeeze", "to", "transpose", "unsqueeze", "view", "zeros",
})  # fmt: skip

Sizes = dict[str, int]


def resized(
    names: list[str], inputs: Inputs, axes: Mapping[str, Mapping[int, str]], sizes: Mapping[str, int]
) -> Inputs:
    """The inputs repeated or cut along each axis whose symbol is in `sizes`."""
    named, result = dict(zip(names, inputs, strict=True)), []
    before = {label: named[name].shape[axis] for name in names for axis, label in axes.get(name, {}).items()}
    for name, tensor in named.items():
        own = axes.get(name, {})
        are_offsets = bool(own) and _are_offsets(tensor)
        for axis, label in own.items():
            if label in sizes:
                places = torch.arange(sizes[label]) % tensor.shape[axis]
                tensor = tensor.index_select(axis, places.sort().values if are_offsets else places)
        # Offsets stay within the axis that they divide, which is the shortest that holds them.
        if are_offsets and (axes_held := [s for s in before if s not in own.values() and before[s] >= named[name][-1]]):
            divided = min(axes_held, key=before.__getitem__)
            old, new = before[divided], sizes.get(divided, before[divided])
            tensor = tensor * new // old if new < old or named[name][-1] == old else tensor
        result.append(tensor)
    return tuple(result)


def _are_offsets(x: torch.Tensor) -> bool:
    """Whether it may be the starts of bags or of rows, which a model reads wrongly unless they ascend from 0."""
    is_vector = x.ndim == 1 and x.dtype in (torch.int32, torch.int64) and len(x) > 1
    return is_vector and bool(x[0] == 0 and (x.diff() >= 0).all())


def record_size_guards(traced: Trace, program: Program, graph: Graph, lowered: Collection[Op]) -> None:
    """Adds to the graph the guards that have to be checked."""
    if not program.symbolic_axes:
        return
    trials, g = _Trials(program, graph), NodeBuilder(lowered)
    p = Padding(g, map(symbol, program.bounds), None, {})
    for guard, origin in _guards(traced, program).items():
        failures, searched_all = _failures(guard, program.bounds)
        failures = failures if origin else failures[:1]
        outcomes = [trials.at(sizes, origin) for sizes in failures]
        if origin:
            needs_check = not (failures or searched_all) or any(x is None or not x.is_alike for x in outcomes)
        else:
            needs_check = any(x is not None and x.wrong_shape_in is not None for x in outcomes)
        if needs_check:
            g.origin = origin or next(x.wrong_shape_in for x in outcomes if x and x.wrong_shape_in)
            p.assume(TRACED_SIZES, p.number(guard))
    graph.nodes += g.nodes
    graph.assumptions += p.assumed


def _guards(traced: Trace, program: Program) -> dict[sympy.Basic, Origin | None]:
    """The trace's conditions on the program's symbols, each with its place if the model's own code made it."""
    labels = labelled_symbols(traced.exported, program)
    found = [(x.condition, None if _LIBRARY.search(x.file) else x.origin) for x in traced.size_branches]
    guards: dict[sympy.Basic, Origin | None] = {}
    for condition, origin in dict.fromkeys(
        [*found, *((condition, None) for condition in size_guards(traced.exported))]
    ):
        guard = as_finally_traced(condition, traced.exported)
        if guard.free_symbols and guard.free_symbols <= set(labels):
            guards[guard.xreplace(labels)] = guards.get(guard.xreplace(labels)) or origin
    for label in program.bounds:  # a trace assumes this without a guard
        guards.setdefault(symbol(label) > 1, None)
    return {guard: origin for guard, origin in guards.items() if guard.free_symbols}


def _failures(guard: sympy.Basic, bounds: Mapping[str, tuple[int, ...]]) -> tuple[list[Sizes], bool]:
    """The least sizes at which the guard fails, and for one size the greatest. Also whether no size was left out."""
    symbols = sorted(guard.free_symbols, key=str)
    valid = [range(low, high + 1, *step) for low, high, *step in (bounds[size.name] for size in symbols)]
    searches_all = np.prod([float(len(sizes)) for sizes in valid]) <= _MAX_COMBINATIONS
    named = [abs(int(number)) + step for number in guard.atoms(sympy.Integer) for step in (-1, 0, 1)]
    share = int(_MAX_COMBINATIONS ** (1 / len(symbols))) // 2

    def some(sizes: range) -> list[int]:
        spread = sizes[:: len(sizes) // share + 1]
        return sorted({*sizes[:share], *spread, *filter(sizes.__contains__, named), sizes[-1]})

    grid = np.meshgrid(*(np.array(sizes if searches_all else some(sizes), float) for sizes in valid), indexing="ij")
    try:
        with np.errstate(all="ignore"):
            fails = ~sympy.lambdify(symbols, guard, np)(*grid)
    except NameError:  # a function of strides, which NumPy lacks
        return [], False
    points = np.stack([axis[fails] for axis in grid], -1).astype(int)
    ends = [points[points.prod(-1).argmin()], *points[1:][-1:][: len(symbols) == 1]] if len(points) else []
    return [{size.name: int(n) for size, n in zip(symbols, point, strict=True)} for point in ends], bool(searches_all)


@dataclass
class _Outcome:
    """What was seen at sizes where the model and the graph give the same result."""

    same_arithmetic: bool
    # Where a tensor does not have the shape that the trace gave it, as after `x[:100]` of more than 100 rows.
    wrong_shape_in: Origin | None

    @property
    def is_alike(self) -> bool:
        return self.same_arithmetic and self.wrong_shape_in is None


class _Arithmetic(TorchFunctionMode):
    """Lists the functions that compute tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and func.__name__ not in _NO_ARITHMETIC:
            self.names.append(func.__name__)
        return result


class _Trials:
    """Runs the model beside its graph, once for each set of sizes."""

    def __init__(self, program: Program, graph: Graph) -> None:
        self.program, self.graph, self.module = program, graph, as_captured(program, graph).module
        self.usual = {
            label: tensor.shape[axis]
            for name, tensor in zip(program.input_names, program.example, strict=True)
            for axis, label in program.symbolic_axes.get(name, {}).items()
        }
        self._outcomes: dict[tuple[Any, ...], _Outcome | None] = {}

    def at(self, sizes: Sizes, origin: Origin | None) -> _Outcome | None:
        """Compares the model and the graph at these sizes.

        None if the model itself rejects these sizes. Arithmetic is compared only for a guard with an `origin`.
        """
        key = (*sizes.items(), origin is None)
        if key not in self._outcomes:
            self._outcomes[key] = self._try(sizes, origin)
        return self._outcomes[key]

    def _try(self, sizes: Sizes, origin: Origin | None) -> _Outcome | None:
        program = self.program
        inputs = resized(program.input_names, program.example, program.symbolic_axes, sizes)
        try:
            with torch.no_grad():
                expected = self.module(*inputs)
        except Exception:  # a model may reject a size with any exception
            return None
        try:
            actual, wrong_shape_in = self._run_graph(inputs, self.usual | sizes)
            agrees = all(map(_agree, expected.values(), actual.values()))
        except (RuntimeError, IndexError):
            agrees = False
        if not agrees:
            named = " and ".join(f"{label} is {size}" for label, size in sizes.items())
            raise UnsupportedError(
                f"the model's Python code takes another path when {named}{f', in {origin}' if origin else ''}, and a "
                "program holds only one.\n"
                "Give the size as a number or as a list of buckets, or write the branch with torch.cond."
            )
        return _Outcome(bool(origin) and self._arithmetic(inputs) == self._arithmetic(program.example), wrong_shape_in)

    def _arithmetic(self, inputs: Inputs) -> list[str]:
        with torch.no_grad(), _Arithmetic() as called:
            self.module(*inputs)
        return called.names

    def _run_graph(self, inputs: Inputs, sizes: Sizes) -> tuple[Outputs, Origin | None]:
        values, wrong = {symbol(label): sympy.Integer(size) for label, size in sizes.items()}, []

        def as_a_program(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
            results = list(call(node, args, kwargs))
            for index, (ref, result) in enumerate(zip(node.results, results, strict=True)):
                shape = [size if is_static([size]) else int(size.xreplace(values)) for size in ref.shape]
                if list(result.shape) != shape and result.numel() == np.prod(shape):  # as after `squeeze()`
                    results[index] = result.reshape(shape)
                elif list(result.shape) != shape:
                    wrong.append(node.origin)
            return results

        return run(self.graph, inputs, as_a_program), next(iter(wrong), None)


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if expected.shape != actual.shape:
        return False
    expected, actual = (x.double().nan_to_num(0, 0, 0) for x in (expected, actual))
    return bool((expected - actual).norm() <= _TOLERANCE * expected.norm())
