"""The tables of lowering rules: for floats, for ops between quantized layers, and for integer-only programs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from compiler.graph.torch_internals import Op, OpFamily

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """How one op is lowered.

    `lower(builder, *arguments)` gives a value for each result of the op.

    Tensors arrive in the type that arithmetic is done in, unless the rule only `moves` data. The walker casts and
    reshapes each result to what PyTorch gives, so a rule may leave reduced axes in place. A `Refusal` in
    place of one result is raised only if something uses that result.
    """

    lower: Callable[..., Any]
    moves: bool


RULES: dict[Op, Rule] = {}
# Tried before an op's rule, to work on the integers behind its operands. None leaves the op to the rule.
FUSIONS: dict[Op | OpFamily, Callable[..., Any]] = {}
# A float tensor arrives as a `Fixed`, or as a torch tensor if it is a constant, and any other tensor as a `Value`.
INTEGER_RULES: dict[OpFamily, Callable[..., Any]] = {}


def rule(*ops: Op, moves: bool = False) -> Callable[[Function], Function]:
    return lambda lower: _register(RULES, ops, Rule(lower, moves), lower)


def moving_ops() -> set[Op]:
    return {op for op, each in RULES.items() if each.moves}


def fusion(*ops: Op | OpFamily) -> Callable[[Function], Function]:
    return lambda fuse: _register(FUSIONS, ops, fuse, fuse)


def integer_rule(*families: OpFamily) -> Callable[[Function], Function]:
    return lambda lower: _register(INTEGER_RULES, families, lower, lower)


def _register(table: dict[Any, Any], ops: tuple[Op | OpFamily, ...], entry: Any, function: Function) -> Function:
    for op in ops:
        if op in table:
            raise ValueError(f"{op} is registered twice")
        table[op] = entry
    return function
