"""How long a program takes on its target's runtime, estimated from its arithmetic so that it is repeatable."""

import math

from compiler.graph.ir import Graph, Node, is_static
from compiler.graph.passes.batch_norms import CONVOLUTIONS
from compiler.graph.torch_internals import aten

# By op, the argument whose last axis is summed over.
_PRODUCTS = dict.fromkeys((aten.linear, aten.mm, aten.bmm, aten.matmul), 0) | {aten.addmm: 1, aten.baddbmm: 1}


def multiplications(graph: Graph) -> int:
    """The multiplications in one call's products, convolutions and attention, as far as their sizes are known."""
    return sum(count for count in map(_multiplications, graph.nodes) if is_static([count]))


def _multiplications(node: Node) -> int:
    results = math.prod(node.results[0].shape)
    if node.op in CONVOLUTIONS:
        return results * math.prod(node.args[1].shape[1:])
    if node.op is aten.scaled_dot_product_attention.default:
        return 2 * results * node.args[1].shape[-2]
    at = _PRODUCTS.get(node.op.overloadpacket)
    return 0 if at is None else results * node.args[at].shape[-1]


def readable_duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 7200 else f"{round(seconds / 60)} minutes"
