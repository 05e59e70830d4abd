"""The layers that a quantized checkpoint leaves in 16 bits, as a rule its embedding and its output layer."""

from collections.abc import Hashable

from compiler.graph.ir import Graph, Ref
from compiler.graph.passes.building import NodeBuilder
from compiler.graph.torch_internals import aten
from compiler.graph.weights import before_cast, identity

_WEIGHT_AT = {aten.embedding.default: 0, aten.linear.default: 1}


def keep_stored_types(graph: Graph) -> None:
    """Keeps a checkpoint's 16-bit weights as stored, and casts each where it is used.

    In float32 they could outweigh all the quantized ones.
    """
    widened: dict[Hashable, Ref] = {}
    g = NodeBuilder(folds=False)
    for node in graph.nodes:
        at = _WEIGHT_AT.get(node.op)
        if at is not None and (weight := node.args[at]).data is not None:
            stored = before_cast(weight.data)
            if stored.dtype.itemsize == 2 and stored.dtype != weight.dtype:
                if (key := identity(stored)) not in widened:
                    g.origin = node.origin
                    widened[key] = g.term(Ref.constant(stored, weight.name)).to(weight.dtype).ref
                node.args = (*node.args[:at], widened[key], *node.args[at + 1 :])
        g.nodes.append(node)
    graph.nodes = g.nodes
