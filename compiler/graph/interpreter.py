"""Run a graph in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from compiler.graph.blocks import live_bytes
from compiler.graph.ir import Graph, Kwargs, Node, Ref, fixed_refs, is_static, map_refs, symbol
from compiler.graph.torch_internals import aten
from compiler.graph.trees import map_leaves
from compiler.graph.weights import loaded

_TOGETHER_BYTES = 1 << 28

# Takes a node and its real arguments, and gives its results. `call` is the plain one.
Executor = Callable[[Node, tuple[Any, ...], Kwargs], Sequence[torch.Tensor]]


def call(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
    if "body" in kwargs:  # a loop: see control_flow.py
        carried, captured = args
        while carried[0]:
            carried = list(run(kwargs["body"], [*carried, *captured]).values())
        return carried
    result = node.op(*args, **kwargs)
    return [result] if isinstance(result, torch.Tensor) else [item for item in result if item is not None]


def run(graph: Graph, inputs: Sequence[torch.Tensor], execute: Executor = call) -> dict[str, torch.Tensor]:
    return _run_together(graph, [inputs], execute)[0]


def run_each(graph: Graph, calls: Sequence[Sequence[torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    """`run` for each of many calls. With static shapes, several share each reading and dequantizing of a weight."""
    is_fixed_size = all(is_static(ref.shape) for node in graph.nodes for ref in node.results) and not graph.bounds
    count = max(_TOGETHER_BYTES // max([1, *live_bytes(graph)]), 1) if is_fixed_size else 1
    for first in range(0, len(calls), count):
        results = _run_together(graph, calls[first : first + count], call)
        while results:
            yield results.pop(0)


def _run_together(
    graph: Graph, calls: Sequence[Sequence[torch.Tensor]], execute: Executor
) -> list[dict[str, torch.Tensor]]:
    frames = [_Frame(graph, inputs) for inputs in calls]
    last_user = {operand: node for node in graph.nodes for operand in node.operands}
    kept, fixed = set(graph.outputs.values()), fixed_refs(graph)
    with torch.no_grad():
        for node in graph.nodes:
            operands = node.operands
            for frame, results in zip(frames, _results(node, frames, fixed, execute), strict=True):
                frame.values.update(zip(node.results, results, strict=True))
                for operand in operands:
                    if last_user[operand] is node and operand not in kept:
                        frame.values.pop(operand, None)
    return [loaded(frame.resolve(graph.outputs)) for frame in frames]


class _Frame:
    """The tensors and the sizes of one call."""

    def __init__(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> None:
        self.values: dict[Ref, torch.Tensor] = dict(zip(graph.inputs.values(), inputs, strict=True))
        self.sizes = {
            size: actual
            for ref, tensor in self.values.items()
            for size, actual in zip(ref.shape, tensor.shape, strict=True)
            if size in map(symbol, graph.bounds)
        }

    def resolve(self, tree: Any) -> Any:
        return map_leaves(self._leaf, tree)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return self.values[leaf] if leaf.data is None else leaf.data
        if isinstance(leaf, sympy.Basic):
            number = leaf.subs(self.sizes)
            return int(number) if number.is_Integer else float(number)
        return leaf


def _results(node: Node, frames: list[_Frame], fixed: set[Ref], execute: Executor) -> list[Sequence[torch.Tensor]]:
    def constant(ref: Ref) -> Ref | torch.Tensor:
        is_lookup = node.op is aten.embedding.default and ref is node.args[0]  # which reads only the rows that it uses
        return ref if ref.data is None or is_lookup else loaded(ref.data)

    arguments = map_refs(constant, (node.args, node.kwargs))
    if node.results[0] in fixed:
        return [execute(node, *frames[0].resolve(arguments))] * len(frames)
    calls = [frame.resolve(arguments) for frame in frames]
    shares_weight = all(ref.data is not None or ref in fixed for ref in node.operands[1:])
    if len(calls) > 1 and node.op is aten.linear.default and shares_weight:  # one tall product is faster than many
        (whole,) = execute(node, (torch.stack([args[0] for args, _ in calls]), *calls[0][0][1:]), {})
        return [[part] for part in whole]
    return [execute(node, *each) for each in calls]
