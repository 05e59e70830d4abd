"""The base of the builder: making values, each only once, with constants folded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Unpack, cast

import sympy
import torch

from compiler.graph.ir import Origin, Size, is_static, numel, simplify
from compiler.graph.refusals import Refusal
from compiler.graph.weights import identity, raw_bytes
from compiler.primitives.evaluate import FOLDED, evaluate
from compiler.primitives.primitive import VIEWS, Attributes, P, Primitive
from compiler.primitives.value import Value, in_order

# Constants of up to this many elements are compared by value, and copied freely.
SMALL = 1024
_GROWTH_ALLOWED = 16384


class Dag:
    def __init__(self) -> None:
        self.origin = Origin()
        self._values: dict[Any, Value] = {}

    def legalize(self, value: Value) -> Value | None:
        """A target's replacement for a primitive that it lacks, or None to keep it."""
        return None

    def node(
        self,
        kind: Primitive,
        operands: Sequence[Value],
        shape: Iterable[Size],
        dtype: torch.dtype,
        **attributes: Unpack[Attributes],
    ) -> Value:
        shape = tuple(map(simplify, shape))
        key = (kind, *operands, shape, dtype, *attributes.items())
        if key not in self._values:
            fixed = bool(operands) and all(operand.fixed for operand in operands)
            value = Value(cast(Any, self), kind, tuple(operands), shape, dtype, attributes, self.origin, None, fixed)
            if 0 in shape and kind != "input":
                value = self.literal(torch.empty([size if isinstance(size, int) else 1 for size in shape], dtype=dtype))
            elif _folds(value):
                data = evaluate(value, *(operand.data for operand in operands))
                value = self.literal(data, operands[0].attributes["name"])
            elif (replacement := self.legalize(value)) is not None:
                value = replacement
            self._values[key] = value
        return self._values[key]

    def input(self, name: str, shape: Iterable[Size], dtype: torch.dtype) -> Value:
        return self.node(P.INPUT, [], shape, dtype, name=name)

    def literal(self, data: torch.Tensor, name: str = "") -> Value:
        """A constant, exactly as given. Rules call `const`, which also sees through views."""
        key = (data.shape, data.dtype, bytes(raw_bytes(data))) if data.numel() <= SMALL else identity(data)
        if key not in self._values:
            self._values[key] = Value(
                cast(Any, self), P.CONST, (), tuple(data.shape), data.dtype, {"name": name}, self.origin, data, True
            )
        return self._values[key]

    def scalar(self, number: Any, dtype: torch.dtype) -> Value:
        """A number or a symbolic size, as a value of rank 0."""
        if isinstance(number, sympy.Basic) and not number.is_number:
            size = self.node(P.SIZE, [], (), torch.int32 if number.is_integer else torch.float32, expression=number)
            return size if size.dtype == dtype else self.node(P.CAST, [size], (), dtype)
        if dtype.is_floating_point:
            return self.literal(torch.tensor(float(number), dtype=torch.float64).to(dtype))
        if dtype != torch.bool and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
            raise Refusal(f"the number {number} does not fit in {torch.iinfo(dtype).bits} bits")
        return self.literal(torch.tensor(int(number)).to(dtype))


def constant_data(value: Value) -> torch.Tensor | None:
    """The contents of a constant, or of a view of one."""
    if value.data is None and value.fixed and (_is_static_view(value) or value.kind == P.BROADCAST):
        source = constant_data(value.source)
        return None if source is None or not is_static(value.shape) else evaluate(value, source)
    return value.data


def _folds(value: Value) -> bool:
    if value.kind not in FOLDED or not is_static(value.shape):
        return False
    symbolic = any(isinstance(start, sympy.Basic) for start in value.attributes.get("starts", ()))
    if symbolic or any(operand.data is None for operand in value.operands):
        return False
    largest = max(numel(operand.shape) for operand in value.operands)
    if value.kind in VIEWS:
        return largest <= SMALL  # a large constant may have other users: see `settle_views`
    if value.kind == P.CAST and value.dtype.itemsize > value.source.dtype.itemsize:
        is_matrix = sum(size > 1 for size in value.shape) > 1
        return not is_matrix or (value.source.dtype == torch.bool and largest <= _GROWTH_ALLOWED)
    return numel(value.shape) <= max(sum(numel(operand.shape) for operand in value.operands), _GROWTH_ALLOWED)


def settle_views(outputs: Iterable[Value]) -> None:
    """Store each large constant in the layout that its users want, unless that would store it twice."""
    outputs = list(outputs)
    ordered, users = in_order(outputs), defaultdict(list)
    for value in ordered:
        for operand in value.operands:
            users[operand].append(value)
    for value in ordered:
        views = users[value]
        if value.data is None or value in outputs or not all(map(_is_static_view, views)):
            continue
        if sum(numel(view.shape) for view in views) <= numel(value.shape):
            for view in views:
                view.data = evaluate(view, value.data)
                view.kind, view.operands, view.attributes = P.CONST, (), value.attributes.copy()


def _is_static_view(value: Value) -> bool:
    return value.kind in VIEWS and is_static((*value.shape, *value.attributes.get("starts", ())))
