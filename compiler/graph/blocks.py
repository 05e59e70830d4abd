"""A graph with static shapes as a chain of blocks, each of which can be worked on in a bounded amount of memory."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from compiler.graph.ir import Graph, Node, Ref, fixed_refs, numel


def size_in_bytes(ref: Ref) -> int:
    return numel(ref.shape) * ref.dtype.itemsize


def live_bytes(graph: Graph) -> list[int]:
    """The size of the activations that exist before each node, and after the last."""
    changes = [0] * (len(graph.nodes) + 2)
    for ref, (first, last) in _lifetimes(graph).items():
        changes[first] += size_in_bytes(ref)
        changes[last + 1] -= size_in_bytes(ref)
    return list(accumulate(changes))[:-1]


def split(graph: Graph, memory: Callable[[Node], int], limit: int) -> list[Graph]:
    """Each block's outputs are the next one's inputs, and the last one's are the graph's.

    A block takes nodes until their `memory` passes the limit, and ends where the least data crosses, in its later half.
    That is between the layers of a network, without knowing what those are.
    """
    used, live, cuts = [0, *accumulate(map(memory, graph.nodes))], live_bytes(graph), [0]
    while used[-1] - used[start := cuts[-1]] > limit:
        end = next(at for at in range(start + 1, len(used)) if used[at] - used[start] > limit)
        candidates = [at for at in range(end, start, -1) if used[at] - used[start] >= limit / 2]
        if (cut := min(candidates, key=live.__getitem__)) == len(graph.nodes):
            break
        cuts.append(cut)

    lifetimes, fixed = _lifetimes(graph), fixed_refs(graph)
    edges = [
        {str(number): ref for number, (ref, (first, last)) in enumerate(lifetimes.items()) if first <= cut <= last}
        for cut in cuts[1:]
    ]
    blocks = []
    spans, ends = pairwise([*cuts, len(graph.nodes)]), pairwise([graph.inputs, *edges, graph.outputs])
    for (start, end), (inputs, outputs) in zip(spans, ends, strict=True):
        nodes = [node for at, node in enumerate(graph.nodes[:end]) if at >= start or node.results[0] in fixed]
        blocks.append(Graph(inputs, outputs, nodes))
        blocks[-1].prune()
    return blocks


def _lifetimes(graph: Graph) -> dict[Ref, tuple[int, int]]:
    """For each activation, the first and the last position at which it exists. Position n is just before node n."""
    fixed, lifetimes = fixed_refs(graph), dict.fromkeys(graph.inputs.values(), (0, 0))
    for at, node in enumerate(graph.nodes):
        lifetimes |= {ref: (lifetimes[ref][0], at) for ref in node.operands if ref in lifetimes}
        lifetimes |= {ref: (at + 1, at) for ref in node.results if ref not in fixed}
    end = len(graph.nodes)
    return lifetimes | {ref: (lifetimes[ref][0], end) for ref in graph.outputs.values() if ref in lifetimes}
