"""Whether padding a call along one symbolic size leaves its outputs as they are, shown from the graph."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from compiler.graph.intervals import families
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.padding_proof import computing as computing
from compiler.graph.padding_proof.analysis import Analysis
from compiler.graph.padding_proof.facts import PLAIN, Fact
from compiler.graph.padding_proof.facts import Reached as Reached
from compiler.graph.padding_proof.spans import EITHER, FINITE, NONNEGATIVE, Span, exactly
from compiler.graph.torch_internals import aten

_AND, _NOT = families("bitwise_and __and__ logical_and"), families("bitwise_not logical_not")


@dataclass(frozen=True)
class Proof:
    # The axes of each output from which the padding is cut off.
    cut: dict[str, list[int]]
    # Inputs of which each row must start with a value that is not the padding's.
    masks: list[str]


def prove_padding(graph: Graph, label: str, on_left: bool, fills: Mapping[str, float]) -> Proof:
    """Raises `Reached`, with the reason. Inputs that `fills` leaves out are padded with any valid values."""
    inputs = {}
    for name, ref in graph.inputs.items():
        axes = [axis for axis, size in enumerate(ref.shape, -len(ref.shape)) if str(size) == label]
        valid = _valid_values(graph, name)
        padding = exactly(fills[name]) if name in fills else valid
        inputs[ref] = Fact.by_region(dict.fromkeys(axes, PLAIN), lambda at: padding if at else valid)  # noqa: B023
    a = Analysis(graph, label, on_left, inputs)
    carried, producers = {each.carried_from for each in graph.annotations.values()}, graph.producers()
    cut = {}
    for name, ref in graph.outputs.items():
        if graph.annotation(name).check and _fails_if_unpadded_fails(a, ref, producers):
            continue
        if ref in a.culprits:
            node = a.culprits[ref]
            raise Reached(f"it may reach {name} through {node.op.overloadpacket.__name__} in {node.origin}")
        layouts = a[ref].layouts
        if any(layout != PLAIN or ref.shape[axis] != a.size or name in carried for axis, layout in layouts.items()):
            raise Reached(f"it may reach {name}, from which it cannot be cut off")
        cut[name] = sorted(axis + len(ref.shape) for axis in layouts)
    return Proof(cut, [name for name, ref in graph.inputs.items() if ref in a.soft_masks])


def _valid_values(graph: Graph, name: str) -> Span:
    dtype = graph.inputs[name].dtype
    if ends := graph.annotation(name).range:
        return Span(*ends)
    if dtype == torch.bool:
        return EITHER
    return NONNEGATIVE if name == "attention_mask" and not dtype.is_floating_point else FINITE


def _fails_if_unpadded_fails(a: Analysis, check: Ref, producers: Mapping[Ref, Node]) -> bool:
    """Padding may fail a check, which is loud. It must not hide a failure."""
    if check not in a.culprits:
        return True
    node = producers[check]
    if node.op.overloadpacket in _AND:
        return all(_fails_if_unpadded_fails(a, x, producers) for x in node.operands)
    inner = producers.get(node.operands[0]) if node.op.overloadpacket in _NOT else None
    if inner is None or inner.op.overloadpacket is not aten.any or inner.args[0] in a.culprits:
        return False
    return not any(layout.spoiled for layout in a[inner.args[0]].layouts.values())
