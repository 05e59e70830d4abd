"""Adding ops to a graph, for passes that compute with tensors of their own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from compiler.graph.ir import Kwargs, Node, Origin, Ref, Shape, Size, map_refs, numel, simplify
from compiler.graph.passes import folding
from compiler.graph.ranges import INDEX_ARGUMENT, valid_indices
from compiler.graph.torch_internals import Op, aten, complete_arguments
from compiler.graph.trees import map_leaves


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def _operator(op: Op, reflected: bool = False) -> Any:
    return lambda self, other: self.builder.pointwise(op, *((other, self) if reflected else (self, other)))


def _on_bits(logical: Op, bitwise: Op) -> Any:
    return lambda self, other: self.builder.pointwise(logical if self.dtype == torch.bool else bitwise, self, other)


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor of the graph that is being built. Python's operators on it add nodes."""

    builder: "NodeBuilder"
    ref: Ref

    @property
    def shape(self) -> Shape:
        return self.ref.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.ref.dtype

    @property
    def rank(self) -> int:
        return len(self.ref.shape)

    __add__ = __radd__ = _operator(aten.add.Tensor)
    __mul__ = __rmul__ = _operator(aten.mul.Tensor)
    __sub__, __rsub__ = _operator(aten.sub.Tensor), _operator(aten.sub.Tensor, reflected=True)
    __floordiv__ = _operator(aten.floor_divide.default)
    __rfloordiv__ = _operator(aten.floor_divide.default, reflected=True)
    __mod__, __rmod__ = _operator(aten.remainder.Tensor), _operator(aten.remainder.Tensor, reflected=True)
    __truediv__ = _operator(aten.div.Tensor)
    __lt__, __le__ = _operator(aten.lt.Tensor), _operator(aten.le.Tensor)
    __gt__, __ge__ = _operator(aten.gt.Tensor), _operator(aten.ge.Tensor)
    __and__ = _on_bits(aten.logical_and.default, aten.bitwise_and.Tensor)
    __or__ = _on_bits(aten.logical_or.default, aten.bitwise_or.Tensor)
    __xor__ = _on_bits(aten.logical_xor.default, aten.bitwise_xor.Tensor)
    __lshift__, __rshift__ = _operator(aten.bitwise_left_shift.Tensor), _operator(aten.bitwise_right_shift.Tensor)
    equals, differs = _operator(aten.eq.Tensor), _operator(aten.ne.Tensor)
    at_least, at_most = _operator(aten.maximum.default), _operator(aten.minimum.default)

    def __invert__(self) -> "Term":
        return self.builder.pointwise(aten.logical_not.default, self)

    def apply(self, op: Op, *args: Any, shape: Shape | None = None, dtype: torch.dtype | None = None) -> "Term":
        """`op(self, *args)`, which has this tensor's shape and type unless they are given."""
        return self.builder.op(op, (self, *args), self.shape if shape is None else shape, dtype or self.dtype)

    def to(self, dtype: torch.dtype) -> "Term":
        if dtype == self.dtype:
            return self
        return self.builder.op(aten._to_copy.default, (self,), self.shape, dtype, dtype=dtype)

    def reshape(self, shape: Sequence[Size]) -> "Term":
        shape = tuple(map(simplify, shape))
        return self if shape == self.shape else self.apply(aten.reshape.default, list(shape), shape=shape)

    def flatten(self) -> "Term":
        return self.reshape((numel(self.shape),))

    def along(self, axis: int, rank: int) -> "Term":
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(replaced([1] * rank, axis, numel(self.shape)))

    def expand(self, shape: Shape) -> "Term":
        return self if shape == self.shape else self.apply(aten.expand.default, list(shape), shape=shape)

    def narrow(self, axis: int, start: Size, length: Size) -> "Term":
        if start == 0 and length == self.shape[axis]:
            return self
        end, shape = simplify(start + length), replaced(self.shape, axis, length)
        return self.apply(aten.slice.Tensor, axis, start, end, shape=shape)

    def take(self, axis: int, places: "Term") -> "Term":
        places = places.flatten()
        return self.apply(aten.index_select.default, axis, places, shape=replaced(self.shape, axis, *places.shape))

    def sum(self, axes: Sequence[int] = ()) -> "Term":
        """The sum over the axes, which stay with size 1, or over the whole tensor if none is given."""
        dtype = self.dtype if self.dtype.is_floating_point else torch.int64
        if not axes:
            return self.apply(aten.sum.default, shape=(), dtype=dtype)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        return self.apply(aten.sum.dim_IntList, list(axes), True, shape=shape, dtype=dtype)

    def any(self) -> "Term":
        return self.apply(aten.any.default, shape=(), dtype=torch.bool)

    def where(self, condition: "Term", other: Any) -> "Term":
        return self.builder.pointwise(aten.where.self, condition, self, self.builder.term(other, self.dtype))


class NodeBuilder:
    """The one way in which a pass adds nodes. Ops on constants are folded, unless `folds` is false.

    `lowered` are the ops that have a rule. One of those is not folded if its result would be much larger.
    """

    def __init__(self, lowered: Collection[Op] = (), folds: bool = True) -> None:
        self.lowered, self.folds = lowered, folds
        self.nodes: list[Node] = []
        self.origin = Origin()
        # Set where ops may meet values that PyTorch would never give them. A target may crash on a bad index.
        self.clamps_indices = False

    def append(self, node: Node) -> None:
        if self.clamps_indices and (place := INDEX_ARGUMENT.get(node.op.overloadpacket)):
            clamped: dict[Ref, Term] = {}
            for index, low, high in valid_indices(node):
                if index.data is None or (index.data.numel() and not _all_within(index.data, low, high)):
                    clamped[index] = clamped.get(index, Term(self, index)).at_least(low).at_most(high).to(index.dtype)
            indices = map_refs(lambda ref: clamped[ref].ref if ref in clamped else ref, node.args[place])
            node.args = replaced(node.args, place, indices)
        if not (self.folds and folding.fold(node, self.lowered)):
            self.nodes.append(node)

    def call(self, op: Op, args: Sequence[Any], kwargs: Kwargs, results: list[Ref]) -> list[Term]:
        plain = map_leaves(lambda leaf: leaf.ref if isinstance(leaf, Term) else leaf, (tuple(args), kwargs))
        self.append(Node(op, *complete_arguments(op, *plain), results, self.origin))
        return [Term(self, ref) for ref in results]

    def op(self, op: Op, args: Sequence[Any], shape: Shape, result_type: torch.dtype, /, **kwargs: Any) -> Term:
        return self.call(op, args, kwargs, [Ref(tuple(map(simplify, shape)), result_type)])[0]

    def term(self, x: Any, dtype: torch.dtype | None = None) -> Term:
        """A tensor, a number or a symbolic size. Only the last two take on `dtype`."""
        if isinstance(x, Term | Ref):
            return x if isinstance(x, Term) else Term(self, x)
        if isinstance(x, sympy.Basic):
            dtype = dtype or (torch.int64 if x.is_integer else torch.float32)
            return self.op(aten.scalar_tensor.default, (x,), (), dtype, dtype=dtype)
        return Term(self, Ref.constant(torch.tensor(x, dtype=dtype)))

    def pointwise(self, op: Op, *operands: Any) -> Term:
        terms = list(map(self.term, operands))
        dtype = op(*(torch.ones((1,) * min(x.rank, 1), dtype=x.dtype) for x in terms)).dtype
        return self.op(op, terms, broadcast_shapes(*(x.shape for x in terms)), dtype)

    def arange(self, length: Size) -> Term:
        return self.op(aten.arange.default, (length,), (length,), torch.int64)

    def full(self, shape: Shape, number: Any, dtype: torch.dtype) -> Term:
        return self.term(number, dtype).to(dtype).expand(tuple(map(simplify, shape)))

    def cat(self, parts: Sequence[Term], axis: int) -> Term:
        shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.op(aten.cat.default, (list(parts), axis), shape, parts[0].dtype)


def _all_within(data: torch.Tensor, low: Size, high: Size) -> bool:
    return isinstance(high, int) and low <= int(data.min()) and int(data.max()) <= high
