"""A format's `dequantize` as nodes of a graph. It is run on stand-ins, which write down each op and compute nothing."""

from collections.abc import Callable
from typing import Any, Self

import torch

from compiler.formats.base import QuantizedTensor, format_of
from compiler.graph.ir import Kwargs, Ref
from compiler.graph.torch_internals import Op, complete_arguments, without_storage
from compiler.graph.trees import leaves, map_leaves

AddNode = Callable[[Op, tuple[Any, ...], Kwargs, Ref], None]


class _StandIn(torch.Tensor):
    ref: Ref
    add_node: AddNode

    def __new__(cls, ref: Ref, add_node: AddNode) -> Self:
        stand_in = without_storage(cls, _shape_only(ref))
        stand_in.ref, stand_in.add_node = ref, add_node
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = next(leaf for leaf in leaves(args) if isinstance(leaf, cls)), kwargs or {}
        if op is torch.ops.aten.view.default:
            op = torch.ops.aten.reshape.default  # a graph has no memory layout
        if op.is_view and first.ref.data is not None:
            return cls(Ref.constant(op(first.ref.data, *args[1:], **kwargs), first.ref.name), first.add_node)
        args = map_leaves(_as_ref, tuple(args))
        like = op(*map_leaves(lambda leaf: _shape_only(leaf) if isinstance(leaf, Ref) else leaf, args), **kwargs)
        result = Ref(tuple(like.shape), like.dtype)
        first.add_node(op, *complete_arguments(op, args, kwargs), result)
        return cls(result, first.add_node)


def dequantized(stored: QuantizedTensor, name: str, add_node: AddNode) -> Ref:
    """The real values, in any shape. `name` is the weight's, and `add_node` is given each op that makes them."""
    format = format_of(stored.scheme)
    parts: dict[str, Any] = {
        key: _StandIn(Ref.constant(x, name if key == "values" else ""), add_node) if torch.is_tensor(x) else x
        for key, x in vars(format.unpack(stored)).items()
    }
    return _as_ref(format.dequantize(type(stored)(**parts)))


def _as_ref(leaf: Any) -> Any:
    return leaf.ref if isinstance(leaf, _StandIn) else Ref.constant(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _shape_only(ref: Ref) -> torch.Tensor:
    return torch.empty(ref.shape, dtype=ref.dtype, device="meta")
