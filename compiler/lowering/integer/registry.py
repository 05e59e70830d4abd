"""The table of integer rules."""

from collections.abc import Callable
from typing import Any

from compiler.graph.torch_internals import OpFamily

# `rule(builder, *arguments)` gives the op's results. A float tensor arrives as a `Fixed`, or as a torch tensor if it is
# a constant, and any other tensor as a `Value`.
INTEGER_RULES: dict[OpFamily, Callable[..., Any]] = {}


def integer_rule(*families: OpFamily) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        for family in families:
            if INTEGER_RULES.setdefault(family, lower) is not lower:
                raise ValueError(f"{family} is registered twice")
        return lower

    return register
