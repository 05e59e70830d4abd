"""A value is the result of one primitive. Values and their operands form the program."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from compiler.graph.ir import Origin, Shape
from compiler.primitives.primitive import Attributes, P, Primitive


@dataclass(eq=False, repr=False)
class Value:
    builder: Any  # the `Builder` that made it, whose module imports this one
    kind: Primitive
    operands: tuple["Value", ...]
    shape: Shape
    dtype: torch.dtype
    attributes: Attributes = field(default_factory=Attributes)
    origin: Origin = field(default_factory=Origin)
    data: torch.Tensor | None = None  # of a constant
    fixed: bool = False  # depends on constants alone

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def source(self) -> "Value":
        return self.operands[0]

    def axis(self, dim: int) -> int:
        """PyTorch's `dim`, which may be negative, as an index."""
        return dim % max(self.rank, 1)

    def __repr__(self) -> str:
        return f"{self.kind}{list(self.shape)}:{self.dtype}"

    def __add__(self, other: Any) -> "Value":
        return self.builder.binary(P.ADD, self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.builder.binary(P.SUB, self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.builder.binary(P.SUB, other, self)

    def __mul__(self, other: Any) -> "Value":
        return self.builder.binary(P.MUL, self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.builder.binary(P.DIV, self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.builder.binary(P.DIV, other, self)

    def __and__(self, other: Any) -> "Value":
        return self.builder.binary(P.AND, self, other)

    def __or__(self, other: Any) -> "Value":
        return self.builder.binary(P.OR, self, other)

    def __xor__(self, other: Any) -> "Value":
        return self.builder.binary(P.XOR, self, other)

    def __lshift__(self, other: Any) -> "Value":
        return self.builder.binary(P.SHL, self, other)

    def __rshift__(self, other: Any) -> "Value":
        return self.builder.binary(P.SHR, self, other)

    def __gt__(self, other: Any) -> "Value":
        return self.builder.binary(P.GT, self, other)

    def __ge__(self, other: Any) -> "Value":
        return self.builder.binary(P.GE, self, other)

    def __lt__(self, other: Any) -> "Value":
        return self.builder.binary(P.GT, other, self)

    def __le__(self, other: Any) -> "Value":
        return self.builder.binary(P.GE, other, self)

    def __neg__(self) -> "Value":
        return self.builder.unary(P.NEG, self)

    def __invert__(self) -> "Value":
        return self.builder.unary(P.NOT, self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value while the program is being built; compare it with None")

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True)
class Integers:
    """The real numbers `(values - zero) * scale`. `zero` is int32, and it and `scale` broadcast to `values`."""

    values: Value
    scale: Value
    zero: Value


@dataclass(eq=False)
class Function:
    """A finished program. `weights` follow the inputs as arguments."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    weights: dict[str, Value] = field(default_factory=dict)
    # The output that each carried input takes from the call before.
    carried: dict[str, str] = field(default_factory=dict)


def in_order(outputs: Iterable[Value]) -> list[Value]:
    """Every value that the outputs need, each after its operands."""
    ordered: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            ordered[value] = None
        elif value not in ordered:
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.operands))
    return list(ordered)
