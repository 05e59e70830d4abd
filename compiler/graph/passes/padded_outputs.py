"""What a program reports of its padding and its assumptions: lengths and checks, which follow its own outputs."""

import functools
import logging
from dataclasses import replace

import torch

from compiler.errors import ConversionError, InputError, UnsupportedError
from compiler.graph.assumptions import TRACED_PATH, WITHIN_BOUND
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph
from compiler.graph.passes.building import Term
from compiler.graph.passes.padding import Padding
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.refusals import Refusal

logger = logging.getLogger("compiler")


def pad_output(p: Padding, graph: Graph, name: str) -> None:
    """Fills the padding of the output `name` with zeros, and adds its length as one more output."""
    ref = graph.outputs[name]
    axis, *others = p.varying_axes(ref)
    if others:
        raise Refusal("more than one of its sizes depends on the data")
    graph.outputs[name] = p.filled(ref, 0).ref
    length = add_output(graph, f"{name}.length", p.number(ref.shape[axis]).to(torch.int32))
    graph.annotate(name, length=length, length_axis=axis)
    if p.capacity(ref.shape[axis]) == p.size_bound:
        p.bounded.pop(ref.shape[axis], None)  # the length itself tells


def add_output(graph: Graph, name: str, value: Term) -> str:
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
                capacity = ref.shape[axis] if isinstance(ref.shape[axis], int) else int(ref.shape[axis].subs(sizes))
                amounts = [0, 0] * (real.dim() - 1 - axis) + [0, capacity - real.shape[axis]]
                outputs[name] = torch.nn.functional.pad(real, amounts)
                outputs[annotation.length] = torch.tensor(real.shape[axis], dtype=torch.int32)
        return {name: outputs[name] for name in self.graph.outputs}


def as_captured(program: Program, graph: Graph) -> Program:
    """The program with the outputs that its graph has, and without the samples that the runtime would refuse."""
    adds_outputs = any(annotation.length or annotation.check for annotation in graph.annotations.values())

    def error_of(inputs: Inputs) -> ConversionError | None:
        return _outside_range(graph, inputs) or (_failed_check(program, graph, inputs) if adds_outputs else None)

    def samples() -> list[Inputs]:
        made = program.samples()
        kept = [inputs for inputs in made if error_of(inputs) is None]
        if kept and len(kept) < len(made):
            left_out = len(made) - len(kept)
            logger.warning("%d of %d samples pass a limit of the program, and are left out", left_out, len(made))
        if made and not kept and (error := error_of(program.example)):
            raise error
        return kept or ([program.example] if made else [])

    module = _Padded(program.module, graph) if adds_outputs else program.module
    return replace(program, module=module, samples=functools.cache(samples))


def _outside_range(graph: Graph, inputs: Inputs) -> InputError | None:
    for name, x in zip(graph.inputs, inputs, strict=True):
        if (ends := graph.annotation(name).range) and ((x.double() < ends[0]) | (x.double() > ends[1])).any():
            return InputError(f"{name} has values outside {ends[0]} to {ends[1]} in every sample. Give valid ones.")
    return None


def _failed_check(program: Program, graph: Graph, inputs: Inputs) -> ConversionError | None:
    outputs, too_large = run(graph, inputs), f"size_bound is {program.size_bound}, and every sample passes it"
    for name, output in outputs.items():
        annotation = graph.annotation(name)
        if annotation.length and (length := int(outputs[annotation.length])) > output.shape[annotation.length_axis]:
            return InputError(f"{too_large}: {name} has the length {length}. Raise it.")
    for name in (name for name, output in outputs.items() if graph.annotation(name).check and not output):
        meaning = str(graph.annotation(name).check)
        if name.startswith(TRACED_PATH.check):
            raise UnsupportedError(
                "the model's control flow depends on a tensor's values, and its samples do not agree: "
                + meaning.replace("these inputs", "one of them")
            )
        if name.startswith(WITHIN_BOUND.check):
            return InputError(f"{too_large}. Raise it.")
        return UnsupportedError(f"the model cannot be converted: {meaning.replace('these inputs', 'its example')}")
    return None
