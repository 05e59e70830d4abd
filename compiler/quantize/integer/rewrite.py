"""From a float graph and a plan to a graph of integer primitives."""

from collections.abc import Sequence

import torch

from compiler.devices.host import host_nodes
from compiler.devices.npus import builder_for
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Ref
from compiler.graph.program import Outputs
from compiler.lowering.integer.canonical import first_of_each, prepared
from compiler.lowering.integer.walker import IntegerWalker
from compiler.lowering.plan import Plan
from compiler.primitives.simulation import as_graph, program_inputs, real_values

# The range and the bits of each tensor.
Stored = dict[Ref, tuple[tuple[float, float], int]]


def apply_plan(plan: Plan, graphs: dict[str, Graph]) -> dict[str, Graph]:
    return {name: with_plan(plan, prepared(graph)) for name, graph in graphs.items()}


def with_plan(plan: Plan, graph: Graph) -> Graph:
    return lowered(plan, graph)[0]


def lowered(plan: Plan, graph: Graph) -> tuple[Graph, Stored]:
    """The integer graph, and the tensors of `graph` that it rounds between two ops."""
    b = builder_for(graph, plan)
    walker = IntegerWalker(b, plan)
    integer = as_graph(walker.lower(graph))
    integer.annotations = dict(graph.annotations)
    for name, qparams in walker.all_qparams.items():
        integer.annotate(name, scale=qparams.scale, zero_point=qparams.zero_point, layout=qparams.layout)
    host_nodes(integer, b.profile)  # raises for what neither the device nor the host can take
    return integer, {ref: b.rounded[key] for ref, key in first_of_each(walker.keys).items() if key in b.rounded}


def simulate(graph: Graph, inputs: Sequence[torch.Tensor]) -> Outputs:
    """Run an integer graph, from floats to floats."""
    return real_values(graph, run(graph, list(program_inputs(graph, inputs).values())))
