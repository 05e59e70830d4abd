"""The table of lowering rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from compiler.graph.torch_internals import Op

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """`lower(builder, *arguments)` gives a value for each result of the op.

    Tensors arrive in the type that arithmetic is done in, unless the rule only `moves` data. The walker casts and
    reshapes each result to what PyTorch gives, so a rule may leave reduced axes in place. A `Refusal` in
    place of one result is raised only if something uses that result.
    """

    lower: Callable[..., Any]
    moves: bool


RULES: dict[Op, Rule] = {}
# Tried before an op's rule, with the same arguments. One that returns None leaves the op to the rule.
FUSIONS: dict[Op, Callable[..., Any]] = {}


def rule(*ops: Op, moves: bool = False) -> Callable[[Function], Function]:
    return lambda lower: _register(RULES, ops, Rule(lower, moves), lower)


def fusion(*ops: Op) -> Callable[[Function], Function]:
    return lambda fuse: _register(FUSIONS, ops, fuse, fuse)


def _register(table: dict[Op, Any], ops: tuple[Op, ...], entry: Any, function: Function) -> Function:
    for op in ops:
        if op in table:
            raise ValueError(f"{op} is registered twice")
        table[op] = entry
    return function
