"""From a float graph and a plan to a graph of integer primitives."""

from collections.abc import Sequence

import torch

from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Ref
from compiler.graph.program import Outputs
from compiler.lowering.integer.canonical import first_of_each, prepared
from compiler.lowering.integer.walker import IntegerWalker
from compiler.lowering.plan import Plan
from compiler.primitives.simulation import as_graph, program_inputs, real_values
from compiler.quantize.integer.host import host_nodes


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    return {name: with_plan(plan, prepared(graph)) for name, graph in graphs.items()}


def with_plan(plan: Plan, graph: Graph) -> Graph:
    walker = IntegerWalker(graph, plan)
    integer = as_graph(walker.lower(graph))
    integer.annotations = dict(graph.annotations)
    for name, grid in walker.grids.items():
        integer.annotate(name, scale=grid.scale, zero_point=grid.zero_point, layout=grid.layout)
    if walker.b.device:
        host_nodes(integer, walker.b.device)  # raises for what neither the device nor the host can take
    return integer


def stored_tensors(plan: Plan, graph: Graph) -> dict[Ref, tuple[tuple[float, float], int]]:
    """The range and the bits of each tensor that an NPU's program rounds between two ops."""
    walker = IntegerWalker(graph, plan)
    walker.lower(graph)
    return {ref: walker.b.rounded[key] for ref, key in first_of_each(walker.keys).items() if key in walker.b.rounded}


def simulate(graph: Graph, inputs: Sequence[torch.Tensor]) -> Outputs:
    """Run an integer graph, from floats to floats."""
    return real_values(graph, run(graph, list(program_inputs(graph, inputs).values())))
