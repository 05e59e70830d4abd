"""Chains of pointwise ops on one tensor, which a table can stand in for."""

from collections.abc import Callable
from typing import Any

import torch

from compiler.graph.interpreter import call
from compiler.graph.ir import Node, Ref, map_refs
from compiler.graph.passes.folding import without_repeats
from compiler.graph.torch_internals import aten

Curve = Callable[[torch.Tensor], torch.Tensor]
_UNTAGGED = (aten.hardswish, aten.leaky_relu, aten.elu, aten.softplus, aten.hardtanh, aten.relu6, aten.gelu)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _UNTAGGED


def extended(node: Node, curve_of: Callable[[Ref], tuple[Any, Curve] | None]) -> tuple[Any, Curve] | None:
    """The node's result as a function of one source, if each operand is such a function of it, or one number."""
    if not is_pointwise(node) or len(node.results) != 1:
        return None
    sources, curves = [], dict[Ref, Curve]()
    for ref in node.operands:
        if ref.data is not None and (number := without_repeats(ref.data)).numel() == 1:
            curves[ref] = number.reshape(()).expand_as
        elif ref.shape == node.results[0].shape and (known := curve_of(ref)) is not None:
            sources.append(known[0])
            curves[ref] = known[1]
        else:
            return None
    if not sources or any(source is not sources[0] for source in sources):
        return None
    last: list[torch.Tensor] = []

    def curve(x: torch.Tensor) -> torch.Tensor:
        if not last or last[0] is not x:  # an operand that is used twice would otherwise double the work at each op
            last[:] = x, call(node, *map_refs(lambda ref: curves[ref](x), (node.args, node.kwargs)))[0]
        return last[1]

    return sources[0], curve
