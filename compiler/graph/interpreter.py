"""Run a graph in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from compiler.graph.ir import Graph, Kwargs, Node, Ref, symbol
from compiler.graph.trees import map_leaves

# Takes a node and its real arguments, and gives its results. `call` is the plain one.
Executor = Callable[[Node, tuple[Any, ...], Kwargs], Sequence[torch.Tensor]]


def call(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
    result = node.op(*args, **kwargs)
    return [result] if isinstance(result, torch.Tensor) else [item for item in result if item is not None]


def run(graph: Graph, inputs: Sequence[torch.Tensor], execute: Executor = call) -> dict[str, torch.Tensor]:
    values: dict[Ref, torch.Tensor] = dict(zip(graph.inputs.values(), inputs, strict=True))
    sizes = {
        size: actual
        for ref, tensor in values.items()
        for size, actual in zip(ref.shape, tensor.shape, strict=True)
        if size in map(symbol, graph.bounds)
    }

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return values[leaf] if leaf.data is None else leaf.data
        if isinstance(leaf, sympy.Basic):
            number = leaf.subs(sizes)
            return int(number) if number.is_Integer else float(number)
        return leaf

    last_user = {operand: node for node in graph.nodes for operand in node.operands}
    kept = set(graph.outputs.values())
    with torch.no_grad():
        for node in graph.nodes:
            results = execute(node, *map_leaves(resolve, (node.args, node.kwargs)))
            values.update(zip(node.results, results, strict=True))
            for operand in node.operands:
                if last_user[operand] is node and operand not in kept:
                    values.pop(operand, None)
    return {name: resolve(ref) for name, ref in graph.outputs.items()}
