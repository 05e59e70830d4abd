"""Modules that spell out a norm or an activation, as many of transformers' do, become PyTorch's op for it.

An activation is known by what it computes, on values of every magnitude, since each family spells it in its own way.
"""

from collections.abc import Iterator
from itertools import groupby

import torch

from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref, numel
from compiler.graph.passes.rms_norms import recognize_rms_norms
from compiler.graph.torch_internals import aten

_MOST_OPS = 16
_FEWEST_VALUES = 4096


def with_whole_ops(graph: Graph) -> Graph:
    graph, nodes = graph.copy(), []
    recognize_rms_norms(graph)
    _fold_gains(graph)
    users, outputs = graph.users(), set(graph.outputs.values())
    for _, group in groupby(graph.nodes, key=lambda node: node.origin.module):
        ops = list(group)
        made = {ref for node in ops for ref in node.results}
        inputs = {ref for node in ops for ref in node.operands if ref not in made and ref.data is None}
        needed = {ref for ref in made if ref in outputs or any(user not in ops for user in users[ref])}
        is_simple = 1 < len(ops) <= _MOST_OPS and len(inputs) == len(needed) == 1 and all(map(_may_be_part, ops))
        whole = _recognized(ops, inputs.pop(), needed.pop()) if is_simple else None
        nodes += [whole] if whole else ops
    graph.nodes = nodes
    return graph


def _fold_gains(graph: Graph) -> None:
    """The constant that multiplies an RMS norm's result becomes the norm's weight."""
    producers = graph.producers()
    for node in (node for node in graph.nodes if node.op is aten.mul.Tensor and len(node.operands) == 2):
        for normalized, gain in (node.args, node.args[::-1]):
            norm = producers.get(normalized)
            if norm and norm.op is aten.rms_norm.default and norm.args[2] is None and gain.data is not None:
                x, shape, _, eps = norm.args
                if list(gain.shape) == shape and gain.dtype == x.dtype:
                    node.op, node.args = norm.op, (x, shape, gain, eps)
    graph.prune()


def _may_be_part(node: Node) -> bool:
    return torch.Tag.pointwise in node.op.tags and all(ref.dtype == torch.float32 for ref in node.results)


def _recognized(ops: list[Node], x: Ref, y: Ref) -> Node | None:
    if not x.shape or not numel(x.shape) or (x.shape, x.dtype) != (y.shape, y.dtype):
        return None
    spelled, generator = Graph({"x": x}, {"y": y}, ops), torch.Generator().manual_seed(0)
    # Large values show a clamp.
    scales = [10.0**power for power in range(-6, 4)] * -(-_FEWEST_VALUES // (10 * numel(x.shape)))
    probes = [torch.randn(x.shape, generator=generator) * scale for scale in scales]

    def agrees(node: Node, probe: torch.Tensor) -> bool:
        expected = run(spelled, [probe])["y"]
        slack = 1e-6 * float(expected.abs().max() + probe.abs().max().clamp(max=1))
        return torch.allclose(call(node, (probe,), node.kwargs)[0], expected, rtol=1e-5, atol=slack)

    return next((node for node in _candidates(ops, x, y) if all(agrees(node, probe) for probe in probes)), None)


def _candidates(ops: list[Node], x: Ref, y: Ref) -> Iterator[Node]:
    origin = ops[-1].origin
    yield from (Node(aten.gelu.default, (x,), {"approximate": form}, [y], origin) for form in ("none", "tanh"))
    yield from (Node(op, (x,), {}, [y], origin) for op in (aten.silu.default, aten.mish.default))
