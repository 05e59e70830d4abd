"""The float graph in the form that integer rules work on, and names for its tensors that any trace shares."""

from collections import Counter
from typing import Any

import torch

from compiler.graph import layers
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Node, Ref, fixed_refs
from compiler.graph.op_sets import QUANTIZATION
from compiler.graph.passes.building import NodeBuilder
from compiler.graph.passes.position_tables import with_tables_by_position
from compiler.graph.passes.rms_norms import recognize_rms_norms
from compiler.graph.torch_internals import aten
from compiler.lowering import shapes
from compiler.lowering.integer.spectra import without_complex_numbers

VIEWS = {op.overloadpacket for op in (*shapes.COPIES, *shapes.RESHAPES)}
VIEWS |= {aten.permute, aten.transpose, aten.t, aten.expand}
_SHAPED_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones)


def is_quantized(graph: Graph) -> bool:
    return any(node.op.overloadpacket in QUANTIZATION for node in graph.nodes)


def prepared(graph: Graph) -> Graph:
    graph = layers.prepared(_with_constants_folded(graph))
    without_complex_numbers(graph)
    with_tables_by_position(graph)
    recognize_rms_norms(graph)  # a norm's squares span too many octaves for any one scale, so it is done whole
    _split_prelus(graph)
    return graph


def tensor_keys(graph: Graph) -> dict[Ref, str]:
    """A stable key for each float tensor: an input's name, or a module path, an op and an ordinal.

    A view has its operand's key: it holds the same values, and a trace with a cache has more of them.
    """
    keys, ordinals = {ref: name for name, ref in graph.inputs.items()}, Counter[str]()
    for node in graph.nodes:
        for ref in (ref for ref in node.results if ref.dtype.is_floating_point):
            if node.op.overloadpacket in VIEWS and node.args[0] in keys:
                keys[ref] = keys[node.args[0]]
                continue
            place = f"{node.origin.module}:{node.op.overloadpacket.__name__}"
            keys[ref] = f"{place}:{ordinals[place]}"
            ordinals[place] += 1
    return {ref: key for ref, key in keys.items() if ref.dtype.is_floating_point}


def first_of_each(keys: dict[Ref, str]) -> dict[Ref, str]:
    """The first tensor of each key, which leaves out the views of it."""
    firsts = {key: ref for ref, key in reversed(keys.items())}
    return {ref: key for ref, key in keys.items() if firsts[key] is ref}


def _with_constants_folded(graph: Graph) -> Graph:
    """Capture leaves some weights to be dequantized or expanded at run time. Here each is rounded anew anyway."""
    graph = graph.copy()
    for node in graph.nodes:
        if node.op.overloadpacket in _SHAPED_LIKE:
            like = Ref.constant(torch.zeros((), dtype=node.args[0].dtype).expand(node.args[0].shape))
            node.args = (like, *node.args[1:])
    fixed = list(fixed_refs(graph))
    weights = Graph({}, {str(index): ref for index, ref in enumerate(fixed)}, graph.nodes)
    weights.prune()
    graph.substitute({ref: Ref.constant(data) for ref, data in zip(fixed, run(weights, []).values(), strict=True)})
    graph.prune()
    return graph


def _split_prelus(graph: Graph) -> None:
    """PReLU is captured as `where(x > 0, x, slope * x)`. As a sum of two clamps it needs no bools."""
    g, producers = NodeBuilder(()), graph.producers()
    for node in graph.nodes:
        if (slope := _prelu_slope(node, producers)) is not None:
            g.origin, x = node.origin, g.term(node.args[1])
            above, below = x.apply(aten.relu.default), x.apply(aten.clamp.default, None, 0)
            node.op, node.args = aten.add.Tensor, (above.ref, below.apply(aten.mul.Tensor, slope).ref)
        g.nodes.append(node)
    graph.nodes = g.nodes
    graph.prune()


def _prelu_slope(node: Node, producers: dict[Ref, Node]) -> Any:
    if node.op is not aten.where.self or not all(ref in producers for ref in node.args[::2]):
        return None
    x, (test, product) = node.args[1], (producers[ref] for ref in node.args[::2])
    is_sign = test.op.overloadpacket in (aten.gt, aten.ge) and test.args[0] is x and test.args[1] == 0
    if not is_sign or product.op is not aten.mul.Tensor or x not in product.args or x.shape != node.results[0].shape:
        return None
    return product.args[product.args[0] is x]
