"""The float graph in the form that integer rules work on, and names for its tensors that any trace shares."""

from collections import Counter
from typing import Any

import torch

from compiler.graph import layers
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Node, Ref, fixed_refs
from compiler.graph.op_sets import QUANTIZATION
from compiler.graph.torch_internals import aten
from compiler.lowering import shapes
from compiler.lowering.integer.positions import with_tables_by_position
from compiler.lowering.integer.spectra import without_complex_numbers

_UNCHANGING = (aten._to_copy, aten.to, aten.type_as, aten.clone, aten.alias)
VIEWS = {op.overloadpacket for op in (*shapes.COPIES, *shapes.RESHAPES)}
VIEWS |= {aten.permute, aten.transpose, aten.t, aten.expand}
_SHAPED_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones)


def is_quantized(graph: Graph) -> bool:
    return any(node.op.overloadpacket in QUANTIZATION for node in graph.nodes)


def prepared(graph: Graph) -> Graph:
    graph = layers.prepared(_with_constants_folded(graph))
    without_complex_numbers(graph)
    with_tables_by_position(graph)
    _drop_copies(graph)
    producers = graph.producers()
    for node in graph.nodes:
        _as_rms_norm(node, producers)
    graph.nodes = [part for node in graph.nodes for part in _without_select(node, producers)]
    graph.prune()
    return graph


def tensor_keys(graph: Graph) -> dict[Ref, str]:
    """For the float tensors: an input's name, or a module path, an op and an ordinal.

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
    """Without the views."""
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


def _drop_copies(graph: Graph) -> None:
    copies = [n for n in graph.nodes if n.op.overloadpacket in _UNCHANGING and n.args[0].dtype == n.results[0].dtype]
    graph.substitute({node.results[0]: node.args[0] for node in copies})
    graph.prune()


def _without_select(node: Node, producers: dict[Ref, Node]) -> list[Node]:
    """PReLU is captured as `where(x > 0, x, slope * x)`. As a sum of two clamps it needs no bools."""
    if node.op is not aten.where.self or not all(ref in producers for ref in node.args[::2]):
        return [node]
    x, (test, product) = node.args[1], (producers[ref] for ref in node.args[::2])
    is_sign = test.op.overloadpacket in (aten.gt, aten.ge) and test.args[0] is x and test.args[1] == 0
    if not is_sign or product.op is not aten.mul.Tensor or x not in product.args or x.shape != node.results[0].shape:
        return [node]
    above, below, scaled = (Ref(x.shape, x.dtype) for _ in range(3))
    return [
        Node(aten.relu.default, (x,), {}, [above], node.origin),
        Node(aten.clamp.default, (x, None, 0), {}, [below], node.origin),
        Node(aten.mul.Tensor, (below, product.args[product.args[0] is x]), {}, [scaled], node.origin),
        Node(aten.add.Tensor, (above, scaled), {}, node.results, node.origin),
    ]


def _as_rms_norm(node: Node, producers: dict[Ref, Node]) -> None:
    """Models spell this norm out. Its squares span too many octaves for any one scale, so it must be done whole."""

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
