"""A format's `dequantize` as nodes of a graph. It is run on stand-ins, which write down each op and compute nothing."""

from typing import Any, Self

import torch

from compiler.formats.base import QuantizedTensor, format_of
from compiler.graph.ir import Ref
from compiler.graph.passes.building import NodeBuilder
from compiler.graph.torch_internals import Op, without_storage
from compiler.graph.trees import leaves, map_leaves


class _StandIn(torch.Tensor):
    ref: Ref
    g: NodeBuilder

    def __new__(cls, ref: Ref, g: NodeBuilder) -> Self:
        stand_in = without_storage(cls, _shape_only(ref))
        stand_in.ref, stand_in.g = ref, g
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = next(leaf for leaf in leaves(args) if isinstance(leaf, cls)), kwargs or {}
        if op is torch.ops.aten.view.default:
            op = torch.ops.aten.reshape.default  # a graph has no memory layout
        if op.is_view and first.ref.data is not None:
            return cls(Ref.constant(op(first.ref.data, *args[1:], **kwargs), first.ref.name), first.g)
        args = map_leaves(_as_ref, tuple(args))
        like = op(*map_leaves(lambda leaf: _shape_only(leaf) if isinstance(leaf, Ref) else leaf, args), **kwargs)
        (result,) = first.g.call(op, args, kwargs, [Ref(tuple(like.shape), like.dtype)])
        return cls(result.ref, first.g)


def dequantized(stored: QuantizedTensor, name: str, g: NodeBuilder) -> Ref:
    """The real values, in any shape. `name` is the weight's, and the ops that make them are added to `g`."""
    format = format_of(stored.scheme)
    parts: dict[str, Any] = {
        key: _StandIn(Ref.constant(x, name if key == "values" else ""), g) if torch.is_tensor(x) else x
        for key, x in vars(format.unpack(stored)).items()
    }
    return _as_ref(format.dequantize(type(stored)(**parts)))


def _as_ref(leaf: Any) -> Any:
    return leaf.ref if isinstance(leaf, _StandIn) else Ref.constant(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _shape_only(ref: Ref) -> torch.Tensor:
    return torch.empty(ref.shape, dtype=ref.dtype, device="meta")
