"""A value is the result of one primitive. Values and their operands form the program."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from compiler.graph.ir import Origin, Shape

if TYPE_CHECKING:
    from compiler.primitives.builder import Builder

UNARY = frozenset(
    {"abs", "neg", "not", "clz", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt"}
    | {"reciprocal", "sin", "cos", "tanh", "sigmoid", "erf"}
)
COMPARISONS = frozenset({"eq", "gt", "ge"})
# `div` of integers truncates, `rem` has the dividend's sign, and `shr` keeps the sign.
BINARY = COMPARISONS | {"add", "sub", "mul", "div", "rounded_div", "rem", "pow", "atan2", "max", "min"}
BINARY |= {"and", "or", "xor", "shl", "shr"}
# `cast` truncates floats and wraps integers; `round_to` rounds floats to the nearest even integer and saturates.
ELEMENTWISE = UNARY | BINARY | {"select", "clamp", "cast", "round_to", "table"}
VIEWS = frozenset({"reshape", "transpose", "slice"})


@dataclass(eq=False, repr=False)
class Value:
    builder: "Builder"
    kind: str
    operands: tuple["Value", ...]
    shape: Shape
    dtype: torch.dtype
    attributes: dict[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    data: torch.Tensor | None = None  # of a "const"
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
        return self.builder.binary("add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.builder.binary("sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.builder.binary("sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return self.builder.binary("mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.builder.binary("div", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.builder.binary("div", other, self)

    def __and__(self, other: Any) -> "Value":
        return self.builder.binary("and", self, other)

    def __or__(self, other: Any) -> "Value":
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Any) -> "Value":
        return self.builder.binary("xor", self, other)

    def __lshift__(self, other: Any) -> "Value":
        return self.builder.binary("shl", self, other)

    def __rshift__(self, other: Any) -> "Value":
        return self.builder.binary("shr", self, other)

    def __gt__(self, other: Any) -> "Value":
        return self.builder.binary("gt", self, other)

    def __ge__(self, other: Any) -> "Value":
        return self.builder.binary("ge", self, other)

    def __lt__(self, other: Any) -> "Value":
        return self.builder.binary("gt", other, self)

    def __le__(self, other: Any) -> "Value":
        return self.builder.binary("ge", other, self)

    def __neg__(self) -> "Value":
        return self.builder.unary("neg", self)

    def __invert__(self) -> "Value":
        return self.builder.unary("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value while the program is being built; compare it with None")

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass
class Function:
    """A finished program. `weights` follow the inputs as arguments."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    weights: dict[str, Value] = field(default_factory=dict)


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
