"""Ops that a trace keeps whole, although plain PyTorch says what they do, such as `flex_attention` and custom ops."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from compiler.errors import UnsupportedError
from compiler.graph.embedding_bags import BAG_OPS
from compiler.graph.torch_internals import Op, complete_arguments, indexing_under_vmap, python_kernel
from compiler.graph.vision_ops import VISION_OPS

Tensor = torch.Tensor
# By the op's name. One that gives a tuple leaves out the op's later results.
_PLAIN_FORMS: dict[str, Callable[..., Any]] = {**VISION_OPS, **BAG_OPS}


def open_up(module: fx.GraphModule, known: Collection[Op]) -> None:
    """Make each such op a call of its Python code, which the next trace then follows. `known` ops stay."""
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.nodes:
            if node.target is getattr(torch.ops.higher_order, "flex_attention", ...):
                _open_flex_attention(part, node)
            elif isinstance(node.target, Op) and node.target.name() in _PLAIN_FORMS:
                _open_plain_form(part, node, node.target)
            elif isinstance(node.target, Op) and node.target not in known and (body := python_kernel(node.target)):
                node.target = _explained(node.target, body)
        for unused in [node for node in part.graph.find_nodes(op="get_attr") if not node.users]:
            part.graph.erase_node(unused)
        part.recompile()


def _open_plain_form(module: fx.GraphModule, node: fx.Node, op: Op) -> None:
    for other in [user for user in node.users if user.target is operator.getitem and user.args[1] != 0]:
        if other.users:
            raise UnsupportedError(f"a later result of {op} is only for its gradient. Use the first alone.")
        module.graph.erase_node(other)
    node.target, (node.args, node.kwargs) = _PLAIN_FORMS[op.name()], complete_arguments(op, node.args, node.kwargs)


def _explained(op: Op, body: Callable[..., Any]) -> Callable[..., Any]:
    def custom_op(*args: Any, **kwargs: Any) -> Any:
        try:
            return body(*args, **kwargs)
        except Exception as error:  # code that needs real tensors may fail in any way
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise UnsupportedError(
                f"the custom op {op} is not plain PyTorch: {reason}\nWrite its body with PyTorch's own ops."
            ) from error

    return custom_op


def _at_every_score(function: Callable[..., Tensor], scores: list[Tensor], shape: torch.Size, extra: Any) -> Tensor:
    """Applies a function at every attention score.

    `function` takes one score, if any, and its batch, head, query and key.
    """
    for axis in reversed(range(4)):
        mapped = [0] * len(scores) + [0 if other == axis else None for other in range(4)] + [None] * len(extra)
        function = torch.vmap(function, in_dims=tuple(mapped))
    with indexing_under_vmap():
        return function(*scores, *map(torch.arange, shape), *extra)


def _open_flex_attention(module: fx.GraphModule, node: fx.Node) -> None:
    query, key, value, score_mod, block_mask, scale, _, *buffers = node.args
    functions = [getattr(module, str(part.target)).forward for part in (score_mod, block_mask[-1])]  # type: ignore[union-attr,index]

    def flex_attention(*args: Any) -> Any:
        return _attend(*functions, *args)

    node.target, node.args = flex_attention, (query, key, value, scale, *buffers)


def _attend(score_mod: Any, mask_mod: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    scale, score_buffers, mask_buffers = rest
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.transpose(-2, -1)).float() * scale
    seen = _at_every_score(mask_mod, [], scores.shape, mask_buffers)
    scores = torch.where(seen, _at_every_score(score_mod, [scores], scores.shape, score_buffers), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype)
    return weights @ value, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
