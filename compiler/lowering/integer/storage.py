"""How each tensor is kept between ops: in how many bits, and in which layout."""

from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.torch_internals import aten
from compiler.lowering import curves
from compiler.lowering.integer.canonical import VIEWS, is_quantized, tensor_keys
from compiler.lowering.integer.fixed import QParams, Range, qparams, union
from compiler.lowering.integer.matmul import WIDENED
from compiler.lowering.integer.spectra import spectral_nodes
from compiler.lowering.integer.tables import spans_many_turns
from compiler.lowering.plan import IntegerPlan, Layer
from compiler.lowering.qdq_fusion import AVERAGE_POOLS, MAX_POOLS, SELECTIONS

# Their results hold their operands' values, so an operand needs as many bits as the result.
_PASSING = {*VIEWS, *SELECTIONS, *MAX_POOLS}
_PASSING |= {aten.cat, aten.constant_pad_nd, aten.relu, aten.clamp, aten.hardtanh}
_PASSING |= {aten.where, aten.index_put, aten.slice_scatter, aten.select_scatter, aten.copy, aten.neg}
_PASSING |= {aten.index_copy}
# Small values matter to these as much as large ones, which no one scale of 8 or 16 bits allows for.
_RELATIVE = {aten.log, aten.rsqrt, aten.sqrt, aten.reciprocal}
_WINDOWED = {aten.conv2d, aten.convolution, *MAX_POOLS, *AVERAGE_POOLS}


def planned_bits(graph: Graph, plan: IntegerPlan, layers: dict[Node, Layer]) -> dict[Ref, int]:
    """8, unless the plan widens the tensor or something that is made of its values."""
    # A model that arrives quantized says itself where it rounds to 8 bits.
    least, spectral = 16 if is_quantized(graph) else 8, spectral_nodes(graph)
    keys = tensor_keys(graph)
    bits = {ref: plan.bits.get(key, least) for ref, key in keys.items()}
    caches = {graph.annotation(name).carried_from for name in graph.inputs if name not in plan.ranges}

    def need(ref: Ref, count: int) -> None:
        if ref in bits:
            bits[ref] = max(bits[ref], count)

    for name, ref in graph.outputs.items():
        need(ref, 32 if name in plan.int32_outputs else 8 if name in caches else 16)
    for node in reversed(graph.nodes):
        wanted, family = max(bits.get(ref, 8) for ref in node.results), node.op.overloadpacket
        if family is aten.div and isinstance(node.args[1], Ref):
            need(node.args[1], 32)
        if family in (aten.sin, aten.cos) and spans_many_turns(plan.ranges.get(keys.get(node.args[0], ""))):
            need(node.args[0], 32)
        if family is aten.index and node.args[0].data is not None:  # a table of constants costs nothing to widen
            need(node.results[0], 16)
        if node in layers:
            wanted = 16 if layers[node].activations == WIDENED else 8
        elif family in _RELATIVE or node in spectral:
            wanted = 32
        elif family not in _PASSING and not (curves.is_pointwise(node) and len(set(node.operands) & bits.keys()) == 1):
            continue
        for ref in node.operands:
            need(ref, wanted)
    for node in graph.nodes:
        if node.op.overloadpacket in VIEWS and node.args[0] in bits:
            need(node.results[0], bits[node.args[0]])
    return bits


def carried_qparams(graph: Graph, observed: dict[Ref, Range], bits: dict[Ref, int]) -> dict[str, QParams]:
    """The scale and zero point that each output shares with the input that takes it in the next call.

    Both get their joint range.
    """
    all_qparams, producers = {}, graph.producers()
    for name, ref in graph.inputs.items():
        source = graph.annotation(name).carried_from or ""
        if ref.dtype.is_floating_point and (result := graph.outputs.get(source)):
            ends = union([observed.get(ref), _carried_range(result, producers, observed)])
            if ends is not None:
                # A module's state starts from zeros and feeds on its own errors. A cache does neither.
                all_qparams[source] = qparams(ends, 16 if ref in observed else min(bits[result], 16))
                observed[ref] = observed[result] = ends
    return all_qparams


def _carried_range(ref: Ref, producers: dict[Ref, Node], observed: dict[Ref, Range]) -> Range | None:
    """Calibration runs without a cache, so a cache has the range of what is written into it."""
    if ref in observed or ref not in producers or producers[ref].op.overloadpacket not in _PASSING:
        return observed.get(ref)
    return union(_carried_range(source, producers, observed) for source in producers[ref].operands)


def is_image(ref: Ref, users: dict[Ref, list[Node]]) -> bool:
    """Whether a convolution or a pool reads its axis 1 as channels, perhaps after padding or arithmetic."""
    return len(ref.shape) == 4 and any(
        node.op.overloadpacket in _WINDOWED
        or (
            (curves.is_pointwise(node) or node.op.overloadpacket in (aten.constant_pad_nd, aten.batch_norm, aten.cat))
            and is_image(node.results[0], users)
        )
        for node in users[ref]
    )
