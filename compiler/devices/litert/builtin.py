"""One of LiteRT's own ops among the primitives, as the attribute of a `COMPOSITE`."""

from dataclasses import dataclass
from typing import Any

from compiler.primitives.primitive import VIEWS, P
from compiler.primitives.value import Value

PRODUCTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")


@dataclass(frozen=True)
class Builtin:
    """The operands of a product are its input, its weight, its bias and, for an int8 weight, its scales.

    Every int8 activation has a scale of 1 in the file, so that its integers can be read exactly. The real scales are
    in the weights' and in the float ops around them.
    """

    name: str
    options: tuple[tuple[str, Any], ...] = ()
    # The zero points of its first operand and of its result, where those are int8.
    input_zero_point: int = 0
    zero_point: int = 0
    # Whether the operands are an input, int4 weights and the scales of their groups.
    is_blockwise: bool = False


def builtin_of(x: Value, *names: str) -> Builtin | None:
    op = x.attributes["composite"] if x.kind == P.COMPOSITE else None
    return op if op and not op.is_blockwise and (not names or op.name in names) else None


def zero_point_of(x: Value) -> int:
    """The one that an int8 tensor has in the file."""
    while x.kind in VIEWS | {P.PAD, P.CLAMP, P.POOL2D}:
        x = x.source
    return op.zero_point if (op := builtin_of(x)) else 0
