"""Fourier transforms and the magnitudes of their bins, in an integer-only program."""

from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.passes.building import NodeBuilder
from compiler.graph.passes.complex_numbers import DFT, split_complex_numbers
from compiler.graph.refusals import unsupported
from compiler.graph.torch_internals import aten
from compiler.lowering import curves
from compiler.lowering.registry import RULES, moving_ops


def without_complex_numbers(graph: Graph) -> None:
    """A magnitude becomes the root of a sum of squares, and the square of a magnitude that sum itself."""
    if problems := split_complex_numbers(graph, moving_ops()):
        raise unsupported(problems, "cannot be lowered to integer-only TOSA")
    g, powers = NodeBuilder(RULES), dict[Ref, Ref]()
    for node in graph.nodes:
        g.origin = node.origin
        if node.op is aten.hypot.default:
            x, y = map(g.term, node.args)
            powers[node.results[0]] = (x * x + y * y).ref
            node.op, node.args = aten.sqrt.default, (powers[node.results[0]],)
        elif node.op is aten.pow.Tensor_Scalar and node.args[1] == 2 and node.args[0] in powers:
            node.op, node.args = aten.alias.default, (powers[node.args[0]],)
        g.nodes.append(node)
    graph.nodes = g.nodes
    graph.prune()


def spectral_nodes(graph: Graph) -> set[Node]:
    """The transforms, and the ops from there to a logarithm. A spectrum's quiet bins count as much as its loud ones."""
    nodes, spectra = set(), set[Ref]()
    for node in graph.nodes:
        weights = [ref.data for ref in node.operands if ref.data is not None]
        is_product = node.op in (aten.matmul.default, aten.linear.default, aten.mm.default, aten.bmm.default)
        if is_product and any(ref.name == DFT for ref in node.operands):
            follows = True
        elif is_product:  # a bank of filters, and no layer
            follows = not spectra.isdisjoint(node.operands) and len(weights) == 1 and bool((weights[0] >= 0).all())
        else:
            passes = curves.is_pointwise(node) or (node.op in RULES and RULES[node.op].moves)
            follows = passes and not spectra.isdisjoint(node.operands)
        if follows:
            nodes.add(node)
            if node.op.overloadpacket not in (aten.log, aten.log10, aten.log2, aten.log1p):
                spectra.update(node.results)
    return nodes
