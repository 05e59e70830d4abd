"""The op that an integer program is made of: one of the builder's own primitives."""

import torch

from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import Primitive
from compiler.primitives.simulation import parsed, primitive
from compiler.primitives.value import Value


@rule(primitive, moves=True)
def replay(
    b: Builder, operands: list[Value], kind: str, shape: list[int], dtype: torch.dtype, attributes: str
) -> Value:
    return b.node(Primitive(kind), operands, shape, dtype, **parsed(attributes))
