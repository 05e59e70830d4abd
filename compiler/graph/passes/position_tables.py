"""Rotary embeddings for positions that are an input: the angles span too many turns for a table of sines."""

import torch

from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Ref
from compiler.graph.torch_internals import aten

_MAX_POSITIONS = 2**16


def with_tables_by_position(graph: Graph) -> None:
    """A sine or cosine that depends on nothing but each token's position becomes a lookup by that position."""
    for node in graph.nodes:
        if node.op not in (aten.sin.default, aten.cos.default):
            continue
        part = Graph({}, {"result": node.results[0]}, graph.nodes)
        part.prune()
        used = {ref for each in part.nodes for ref in each.operands}
        part.inputs = {name: ref for name, ref in graph.inputs.items() if ref in used}
        if len(part.inputs) == 1 and (table := _table(part, graph.annotation(*part.inputs).range)) is not None:
            node.op, node.args = aten.index.Tensor, (Ref.constant(table), list(part.inputs.values()))
    graph.prune()


def _table(part: Graph, bounds: tuple[int, int] | None) -> torch.Tensor | None:
    (positions,), (result,) = part.inputs.values(), part.outputs.values()
    if (
        not bounds
        or bounds[0]
        or bounds[1] >= _MAX_POSITIONS
        or result.shape[: len(positions.shape)] != positions.shape
    ):
        return None
    count, each_call = bounds[1] + 1, torch.Size(positions.shape).numel()

    def at(places: torch.Tensor) -> torch.Tensor:
        return run(part, [places.to(positions.dtype).reshape(positions.shape)])["result"].reshape(each_call, -1)

    calls = (torch.arange(start, start + each_call).clamp(max=count - 1) for start in range(0, count, each_call))
    table = torch.cat(list(map(at, calls)))[:count]
    shuffled = torch.randint(count, (each_call,), generator=torch.Generator().manual_seed(0))
    is_by_token = torch.allclose(at(shuffled), table[shuffled], atol=1e-5)
    return table.reshape(count, *result.shape[len(positions.shape) :]) if is_by_token else None
