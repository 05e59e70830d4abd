"""From a float graph and a plan to a graph of integer primitives."""

from collections.abc import Sequence

import torch

from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Ref
from compiler.graph.program import Outputs
from compiler.lowering.integer.canonical import prepared
from compiler.lowering.integer.walker import IntegerWalker
from compiler.primitives.simulation import as_graph, program_inputs
from compiler.quantize.plan import Plan


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    return {name: with_plan(plan, prepared(graph)) for name, graph in graphs.items()}


def with_plan(plan: Plan, graph: Graph) -> Graph:
    walker = IntegerWalker(graph, plan)
    integer = as_graph(walker.lower(graph))
    integer.annotations = dict(graph.annotations)
    for name, grid in walker.grids.items():
        integer.annotate(name, scale=grid.scale, zero_point=grid.zero_point, layout=grid.layout)
    return integer


def stored_tensors(plan: Plan, graph: Graph) -> dict[Ref, tuple[tuple[float, float], int]]:
    """The range and the bits of each tensor that an NPU's program rounds between two ops."""
    walker = IntegerWalker(graph, plan)
    walker.lower(graph)
    return {ref: walker.b.rounded[key] for ref, key in walker.keys.items() if key in walker.b.rounded}


def simulate(graph: Graph, inputs: Sequence[torch.Tensor]) -> Outputs:
    """Run an integer graph, from floats to floats."""
    outputs = run(graph, list(program_inputs(graph, inputs).values()))
    for name, tensor in outputs.items():
        if (grid := graph.annotation(name)).scale is not None:
            outputs[name] = (tensor.float() - (grid.zero_point or 0)) * grid.scale
    return outputs
