"""How each op runs on padded tensors. A rule takes the op's own arguments, and gives its padded results."""

import torch

from compiler.graph.ir import Node, Ref
from compiler.graph.passes.building import Term
from compiler.graph.passes.padding import Padding
from compiler.graph.passes.padding_rules import elementwise, indexing, reductions, shapes  # noqa: F401  (they register rules)
from compiler.graph.passes.padding_rules.registry import NO_RULE, RULES
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten

_SIZED_BY_DATA = (aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount)


def needs_padding(p: Padding, node: Node) -> bool:
    family, sizes = node.op.overloadpacket, [ref.shape for ref in (*node.operands, *node.results)]
    if p.unknowns((node.args, node.kwargs, sizes)) or family in _SIZED_BY_DATA:
        return True
    if family in (aten.index, aten.index_put):
        given = [index for index in node.args[1] if index is not None]
        has_mask = any(indexing.is_mask(index) and index.data is None for index in given)
        return has_mask and (family is aten.index or len(given) > 1)  # a write under one mask is only a choice
    return family is aten.repeat_interleave and node.kwargs.get("output_size") is None


def pad(p: Padding, node: Node) -> list[Ref]:
    """Adds the nodes that compute this one, and gives its results."""
    is_pointwise = torch.Tag.pointwise in node.op.tags
    rule = RULES.get(node.op.overloadpacket, elementwise.pointwise if is_pointwise else None)
    if rule is None or (node.op not in p.g.lowered and node.op.overloadpacket not in _SIZED_BY_DATA):
        raise Refusal(NO_RULE)
    p.node = node
    results = rule(p, *node.args, **node.kwargs)
    pairs = zip(node.results, [results] if isinstance(results, Term) else results, strict=True)
    return [p.tensor(ref.shape, padded.to(ref.dtype)) for ref, padded in pairs]
