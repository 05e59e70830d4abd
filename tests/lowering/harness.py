"""Run many small functions on the real runtimes, as one program, and compare each with PyTorch element by element."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from compiler.conversion import capture_program
from compiler.devices.deploying import Compilation, with_deployed
from compiler.errors import ConversionError, UnsupportedError, VerificationError
from compiler.graph.program import Program
from compiler.runtime.runners import open_program, runner_of
from compiler.spec.deployments import DEPLOYMENTS
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.verify.exported import program_array
from tests.support import TARGETS

PASSED, REFUSED, WRONG = "passed", "refused", "wrong"
_RELATIVE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(eq=False)
class Case:
    name: str
    function: Callable
    inputs: tuple
    # Errors allowed beside each value, and beside the largest value, which a sum's cancellation needs.
    relative: float = 2e-5
    of_largest: float = 2e-6
    # What the trace sees, if not `inputs`.
    example: tuple | None = None

    def __post_init__(self):
        with torch.no_grad():
            self.expected = [y.clone() for y in self(*self.inputs)]

    def __call__(self, *inputs):
        return [y for y in tree_leaves(self.function(*(x.clone() for x in inputs))) if isinstance(y, torch.Tensor)]


class Together(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, *inputs):
        given = iter(inputs)
        results = [case(*(next(given) for _ in case.inputs)) for case in self.cases]
        return {f"y{i}.{j}": y for i, outputs in enumerate(results) for j, y in enumerate(outputs)}


def difference(case, want, got):
    if got.shape != tuple(want.shape) or got.dtype != program_array("", want).dtype:
        return f"{got.dtype}{list(got.shape)} in place of {want.dtype}{list(want.shape)}"
    if not want.is_floating_point():
        same = got == want.numpy()
    else:
        coarse, got = _RELATIVE.get(want.dtype, 0), got.astype(np.float64)
        want = want.double()
        largest = float(want[want.abs() < 1e30].abs().max()) if (want.abs() < 1e30).any() else 0
        slack = max(case.of_largest, coarse) * largest
        same = np.isclose(got, want.numpy(), rtol=max(case.relative, coarse), atol=slack, equal_nan=True)
    if same.all():
        return None
    return f"{(~same).sum()} of {same.size} differ: {got[~same][:3]} in place of {want.numpy()[~same][:3]}"


def _refusal(error):
    return REFUSED if isinstance(error, UnsupportedError) else WRONG, f"{type(error).__name__}: {error}"


def _in_halves(attempt, cases):
    """Narrow an error down to the cases that cause it."""
    try:
        return attempt(cases)
    except ConversionError as error:
        if len(cases) == 1:
            return {cases[0]: _refusal(error)}
    return _in_halves(attempt, cases[: len(cases) // 2]) | _in_halves(attempt, cases[len(cases) // 2 :])


def _opened(graph, target, folder):
    """`target` may also be a value of `deploy`, or that and " stored" for a bundle that was converted without it."""
    device, _, stored = target.partition(" ")
    target = DEPLOYMENTS[device].targets[0] if device in DEPLOYMENTS else target
    lowered = write_programs({"main": graph}, Variant.of(target=target), folder)
    if device not in DEPLOYMENTS:
        return open_program(folder, lowered, lowered.programs[0])
    program = with_deployed(
        device, Compilation(folder, lowered, lowered.programs[0], folder, None if stored else graph)
    )
    return open_program(folder, lowered, program, runner_of(device))


def _run(graph, owners, cases, target):
    """The part of the graph that belongs to these cases."""
    part = graph.copy()
    part.inputs = {name: ref for name, ref in graph.inputs.items() if owners[name] in cases}
    part.outputs = {name: ref for name, ref in graph.outputs.items() if owners[name] in cases}
    part.prune()
    with tempfile.TemporaryDirectory() as folder:
        arrays = [program_array(case.name, x) for case in cases for x in case.inputs]
        results = iter(_opened(part, target, Path(folder))(arrays))
    found = {case: [difference(case, want, next(results)) for want in case.expected] for case in cases}
    return {case: (WRONG, "; ".join(filter(None, f))) if any(f) else (PASSED, "") for case, f in found.items()}


def _convert(cases, targets):
    inputs = {f"x{i}.{j}": x for i, case in enumerate(cases) for j, x in enumerate(case.example or case.inputs)}
    graph = capture_program(Program("main", Together(cases), list(inputs), tuple(inputs.values()), list))
    graph.outputs = {name: ref for name, ref in graph.outputs.items() if not graph.annotation(name).check}
    owners = {name: cases[int(name[1:].partition(".")[0])] for name in (*graph.inputs, *graph.outputs)}
    outcomes = {case: {} for case in cases}
    for target in targets:
        for case, outcome in _in_halves(functools.partial(_run, graph, owners, target=target), cases).items():
            outcomes[case][target] = outcome
    return outcomes


def outcomes_of(cases, targets=TARGETS):
    """{case: {target: (PASSED, REFUSED or WRONG, why)}}"""
    outcomes = {}
    for case in cases:
        try:
            for tensor in case.expected:
                program_array("a result", tensor)
        except VerificationError as error:  # as verification does
            outcomes[case] = REFUSED, str(error)
    if rest := [case for case in cases if case not in outcomes]:
        outcomes |= _in_halves(lambda some: _convert(some, targets), rest)
    return {case: dict.fromkeys(targets, o) if isinstance(o, tuple) else o for case, o in outcomes.items()}


def assert_all_pass(cases, targets=TARGETS):
    failures = [
        f"{case.name} is {status} on {target}: {why}"
        for case, by_target in outcomes_of(cases, targets).items()
        for target, (status, why) in by_target.items()
        if status != PASSED
    ]
    assert not failures, "\n".join(failures)
