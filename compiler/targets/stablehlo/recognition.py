"""Modules that spell out a norm or an activation, as many of transformers' do, become PyTorch's op for it.

They are known by what they compute, on values of every magnitude, since each family spells them in its own way.
"""

from collections.abc import Iterator
from itertools import groupby

import torch

from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref, numel
from compiler.graph.torch_internals import aten
from compiler.graph.weights import loaded

_MOST_OPS = 16
_FEWEST_VALUES = 4096
_CASTS = (aten.to, aten._to_copy, aten.type_as)


def with_whole_ops(graph: Graph) -> Graph:
    graph, nodes = graph.copy(), []
    users, outputs = graph.users(), set(graph.outputs.values())
    for _, group in groupby(graph.nodes, key=lambda node: node.origin.module):
        ops = list(group)
        while ops and ops[0].op.overloadpacket in _CASTS:  # after one that changes nothing, all use its result
            nodes.append(ops.pop(0))
        made = {ref for node in ops for ref in node.results}
        inputs = {ref for node in ops for ref in node.operands if ref not in made and ref.data is None}
        needed = {ref for ref in made if ref in outputs or any(user not in ops for user in users[ref])}
        is_simple = 1 < len(ops) <= _MOST_OPS and len(inputs) == len(needed) == 1 and all(map(_may_be_part, ops))
        whole = _recognized(ops, inputs.pop(), needed.pop()) if is_simple else None
        nodes += [whole] if whole else ops
    graph.nodes = nodes
    return graph


def _may_be_part(node: Node) -> bool:
    is_known = torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in (aten.mean, *_CASTS)
    return is_known and all(ref.dtype == torch.float32 for ref in node.results)


def _recognized(ops: list[Node], x: Ref, y: Ref) -> Node | None:
    if not x.shape or not numel(x.shape) or (x.shape, x.dtype) != (y.shape, y.dtype):
        return None
    spelled, generator = Graph({"x": x}, {"y": y}, ops), torch.Generator().manual_seed(0)
    # Small rows show an epsilon, and large values a clamp.
    scales = [10.0**power for power in range(-6, 4)] * -(-_FEWEST_VALUES // (10 * numel(x.shape)))
    probes = [torch.randn(x.shape, generator=generator) * scale for scale in scales]

    def agrees(node: Node, probe: torch.Tensor) -> bool:
        args = [probe, *(loaded(each.data) if isinstance(each, Ref) else each for each in node.args[1:])]
        expected = run(spelled, [probe])["y"]
        slack = 1e-6 * float(expected.abs().max() + probe.abs().max().clamp(max=1))
        return torch.allclose(call(node, tuple(args), node.kwargs)[0], expected, rtol=1e-5, atol=slack)

    return next((node for node in _candidates(ops, x, y) if all(agrees(node, probe) for probe in probes)), None)


def _candidates(ops: list[Node], x: Ref, y: Ref) -> Iterator[Node]:
    origin = ops[-1].origin
    if not any(node.op.overloadpacket is aten.mean for node in ops):
        yield from (Node(aten.gelu.default, (x,), {"approximate": form}, [y], origin) for form in ("none", "tanh"))
        yield from (Node(op, (x,), {}, [y], origin) for op in (aten.silu.default, aten.mish.default))
        return
    weights = [ref for node in ops for ref in node.operands if ref.data is not None and ref.shape == x.shape[-1:]]
    for eps in (arg for node in ops for arg in node.args if isinstance(arg, float)):
        for weight in (*weights, None):
            yield Node(aten.rms_norm.default, (x, list(x.shape[-1:]), weight, eps), {}, [y], origin)
