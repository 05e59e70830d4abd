"""Tell whether a program misses only because of a tie, which a correct program may decide otherwise than PyTorch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from compiler.errors import ConversionError
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Kwargs, Node, Ref, fixed_refs, is_static, map_refs
from compiler.graph.torch_internals import aten
from compiler.spec.variant import Variant
from compiler.verify.exported import Sample
from compiler.verify.layers import Tapped
from compiler.verify.references import float_miss

_STEP_FUNCTIONS = (aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign)
# They give values and their indices. The order of equal values is not defined.
_ORDERINGS = (aten.topk, aten.sort)


def first_tie(graph: Graph, sample: Sample, variant: Variant) -> str | None:
    """A sentence for the error, if PyTorch gives the program's outputs once it takes the program's side at each tie."""
    fixed = fixed_refs(graph)
    if not (choices := {node: None for node in graph.nodes if node.results[0] not in fixed and _chooses(node)}):
        return None
    refs = dict.fromkeys(ref for node in choices for ref in (*node.operands, *node.results))
    tapped = replace(graph, outputs=graph.outputs | {f"hf2mlir_choice_{index}": ref for index, ref in enumerate(refs)})
    try:
        with Tapped(tapped).opened(variant) as (_, run_program):
            observed = run_program(sample.inputs)
    except ConversionError:
        return None
    found = {ref: torch.from_numpy(np.array(observed[name])).to(ref.dtype) for name, ref in tapped.outputs.items()}
    if not all(_is_allowed(node, found) for node in choices):
        return None
    ties: list[str] = []

    def execute(node: Node, args: tuple[Any, ...], kwargs: Kwargs) -> Sequence[torch.Tensor]:
        results = call(node, args, kwargs)
        if node not in choices:
            return results
        if count := int((results[-1] != found[node.results[-1]]).sum()):
            ties.append(f"{node.op} in {node.origin}, for {count} of {results[-1].numel()} values")
        return [found[ref] for ref in node.results]

    followed = run(tapped, list(sample.inputs.values()), execute)
    if not ties or float_miss(followed, {name: found[ref] for name, ref in tapped.outputs.items()}):
        return None
    return (
        f"The program decides a tie otherwise than PyTorch, first at {ties[0]}. Those are equal, or differ only in "
        "their last bits, and everything else agrees. Use other example inputs, or end the model before that op."
    )


def _chooses(node: Node) -> bool:
    """Whether the op's result jumps as a float operand changes, as in a rounding, a comparison or an argmax."""
    last = node.results[-1]
    jumps = node.op.overloadpacket in _STEP_FUNCTIONS or not (last.dtype.is_floating_point or last.dtype.is_complex)
    return jumps and is_static(last.shape) and any(ref.dtype.is_floating_point for ref in node.operands)


def _is_allowed(node: Node, found: dict[Ref, torch.Tensor]) -> bool:
    """Whether the program's results of the op are right for the program's own operands."""
    results = call(node, *map_refs(found.__getitem__, (node.args, node.kwargs)))
    same = [torch.equal(result, found[ref]) for result, ref in zip(results, node.results, strict=True)]
    if all(same) or not same[0] or node.op.overloadpacket not in _ORDERINGS:
        return all(same)
    x, (values, indices) = found[node.operands[0]], (found[ref] for ref in node.results)
    # The indices must lead to the values along one axis, and none may come twice.
    return any(
        bool(((indices >= 0) & (indices < size)).all() and indices.sort(axis).values.diff(dim=axis).all())
        and torch.equal(x.gather(axis, indices), values)
        for axis, size in enumerate(x.shape)
    )
