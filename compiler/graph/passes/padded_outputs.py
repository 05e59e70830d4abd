"""What a program reports of its padding and its assumptions: lengths and checks, which follow its own outputs."""

import functools
import logging
import operator
from collections.abc import Sequence
from dataclasses import replace

import torch

from compiler.errors import InputError, UnsupportedError
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Origin
from compiler.graph.passes.building import Term
from compiler.graph.passes.padding import Padding
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.refusals import Refusal

logger = logging.getLogger("compiler")

_WITHIN_BOUND, _PATH_HOLDS = "within_size_bound", "takes_traced_path"
_MAX_NAMED_PLACES = 3


def pad_output(p: Padding, graph: Graph, name: str) -> None:
    """With zeros in its padding, and its length as one more output."""
    ref = graph.outputs[name]
    axis, *others = p.varying_axes(ref)
    if others:
        raise Refusal("more than one of its sizes depends on the data")
    graph.outputs[name] = p.filled(ref, 0).ref
    length = _add_output(graph, f"{name}.length", p.number(ref.shape[axis]).to(torch.int32))
    graph.annotate(name, length=length, length_axis=axis)
    if p.room(ref.shape[axis]) == p.size_bound:
        p.bounded.pop(ref.shape[axis], None)  # the length itself tells


def add_checks(p: Padding, graph: Graph, assumed_in: Sequence[Origin]) -> None:
    places = " and ".join(list(dict.fromkeys(map(str, assumed_in)))[:_MAX_NAMED_PLACES])
    checks = {
        _WITHIN_BOUND: (
            list(p.bounded.values()),
            f"a size that depends on the data is above the size_bound of {p.size_bound}. Convert with a larger one.",
        ),
        _PATH_HOLDS: (
            p.assumed,
            f"on these inputs the model takes another path than on its example, in {places}. "
            "Use torch.where or torch.cond there, so that the program holds both.",
        ),
    }
    for name, (conditions, meaning) in checks.items():
        if conditions:
            graph.annotate(_add_output(graph, name, functools.reduce(operator.and_, conditions)), check=meaning)


def _add_output(graph: Graph, name: str, value: Term) -> str:
    while name in graph.outputs or name in graph.inputs:
        name += "_"
    graph.outputs[name] = value.ref
    return name


class _Padded(torch.nn.Module):
    """The model's own outputs, in the graph's shapes, with their lengths. Each check holds."""

    def __init__(self, module: torch.nn.Module, graph: Graph) -> None:
        super().__init__()
        self.module, self.graph = module, graph

    def forward(self, *inputs: torch.Tensor) -> Outputs:
        outputs = self.module(*inputs)
        sizes = dict(
            zip(*([n for x in xs for n in x.shape] for xs in (self.graph.inputs.values(), inputs)), strict=True)
        )
        for name, ref in self.graph.outputs.items():
            annotation = self.graph.annotation(name)
            if annotation.check:
                outputs[name] = torch.tensor(True)
            elif annotation.length:
                real, axis = outputs[name], annotation.length_axis
                room = ref.shape[axis] if isinstance(ref.shape[axis], int) else int(ref.shape[axis].subs(sizes))
                amounts = [0, 0] * (real.dim() - 1 - axis) + [0, room - real.shape[axis]]
                outputs[name] = torch.nn.functional.pad(real, amounts)
                outputs[annotation.length] = torch.tensor(real.shape[axis], dtype=torch.int32)
        return {name: outputs[name] for name in self.graph.outputs}


def as_captured(program: Program, graph: Graph) -> Program:
    """The program with the outputs that its graph has, and without the samples that pass its `size_bound`."""
    if not any(annotation.length or annotation.check for annotation in graph.annotations.values()):
        return program

    def samples() -> list[Inputs]:
        made = program.samples()
        kept = [inputs for inputs in made if _excess(graph, inputs) is None]
        if kept and len(kept) < len(made):
            logger.warning("%d of %d samples pass size_bound, and are left out", len(made) - len(kept), len(made))
        if not kept and (excess := _excess(graph, program.example)) is not None:
            raise InputError(f"size_bound is {program.size_bound}, and every sample passes it{excess}. Raise it.")
        return kept or [program.example]

    return replace(program, module=_Padded(program.module, graph), samples=functools.cache(samples))


def _excess(graph: Graph, inputs: Inputs) -> str | None:
    outputs = run(graph, inputs)
    for name, annotation in graph.annotations.items():
        if (
            annotation.length
            and (length := int(outputs[annotation.length])) > outputs[name].shape[annotation.length_axis]
        ):
            return f": {name} has the length {length}"
    if _WITHIN_BOUND in graph.annotations and not outputs[_WITHIN_BOUND]:
        return ""
    if _PATH_HOLDS in graph.annotations and not outputs[_PATH_HOLDS]:
        raise UnsupportedError(
            "the model's control flow depends on a tensor's values, and its samples do not agree: "
            + str(graph.annotation(_PATH_HOLDS).check).replace("on these inputs", "on one of them")
        )
    return None
