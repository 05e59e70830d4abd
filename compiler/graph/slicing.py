"""A part of a graph as a graph of its own."""

from collections.abc import Sequence

import torch

from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref, fixed_refs


def subgraph(graph: Graph, chosen: Sequence[Node]) -> Graph:
    """The chosen nodes with their weights. Inputs and outputs are the tensors that cross the border."""
    inside, fixed = set(chosen), fixed_refs(graph)
    made = {result for node in chosen for result in node.results}
    inputs = dict.fromkeys(
        ref for node in chosen for ref in node.operands if ref.data is None and ref not in made and ref not in fixed
    )
    wanted = {ref for node in graph.nodes if node not in inside for ref in node.operands} | set(graph.outputs.values())
    outputs = [result for node in chosen for result in node.results if result in wanted and result not in fixed]
    part = Graph(
        {f"input_{index}": ref for index, ref in enumerate(inputs)},
        {f"output_{index}": ref for index, ref in enumerate(outputs)},
        [node for node in graph.nodes if node in inside or node.results[0] in fixed],
        graph.bounds,
    ).copy()
    part.prune()
    return part


def activations(graph: Graph, inputs: Sequence[torch.Tensor], wanted: Sequence[Ref]) -> list[torch.Tensor]:
    """The values that some of a graph's tensors take on these inputs."""
    probe = Graph(graph.inputs, {str(index): ref for index, ref in enumerate(wanted)}, graph.nodes, graph.bounds)
    probe.prune()
    return list(run(probe, inputs, call).values())
