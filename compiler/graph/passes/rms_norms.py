"""Find the RMS norms that models spell out, as `x * rsqrt(mean(x ** 2) + eps)` or its like."""

from typing import Any

from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.torch_internals import aten

_COPIES = (aten._to_copy, aten.to, aten.type_as, aten.clone, aten.alias)


def recognize_rms_norms(graph: Graph) -> None:
    """Each becomes `aten.rms_norm(x, shape, None, eps)`, and its gain stays a multiplication after that.

    Copies and casts that change nothing are dropped from the whole graph, since they would hide the pattern.
    """
    copies = [n for n in graph.nodes if n.op.overloadpacket in _COPIES and n.args[0].dtype == n.results[0].dtype]
    graph.substitute({node.results[0]: node.args[0] for node in copies})
    producers = graph.producers()
    for node in graph.nodes:
        _as_rms_norm(node, producers)
    graph.prune()


def _as_rms_norm(node: Node, producers: dict[Ref, Node]) -> None:
    def made_by(ref: Any, *families: Any) -> tuple[Any, ...]:
        source = producers.get(ref) if isinstance(ref, Ref) else None
        return source.args if source and source.op.overloadpacket in families else (None, None, None)

    def power_of(ref: Any, exponent: float, family: Any) -> Any:
        base, found, *_ = made_by(ref, aten.pow)
        return base if found == exponent else made_by(ref, family)[0]

    if node.op is aten.mul.Tensor:
        pairs = [(x, power_of(factor, -0.5, aten.rsqrt)) for x, factor in (node.args, node.args[::-1])]
    elif node.op is aten.div.Tensor:
        pairs = [(node.args[0], power_of(node.args[1], 0.5, aten.sqrt))]
    else:
        return
    for x, padded in pairs:
        variance, eps, *_ = made_by(padded, aten.add)
        squares, *how = made_by(variance, aten.mean)
        is_square = power_of(squares, 2, aten.square) is x or made_by(squares, aten.mul)[:2] == (x, x)
        if is_square and isinstance(eps, float) and len(how) == 2 and how[0] and how[1]:
            rank = len(x.shape)
            if sorted(axis % rank for axis in how[0]) == list(range(rank - len(how[0]), rank)):
                node.op, node.args = aten.rms_norm.default, (x, list(x.shape[-len(how[0]) :]), None, eps)
                node.kwargs = {}
                return
