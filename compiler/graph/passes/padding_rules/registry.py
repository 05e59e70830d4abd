"""The table of padding rules, and what they share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from compiler.graph.ir import Ref, Shape
from compiler.graph.passes.building import Term
from compiler.graph.passes.padding import Padding
from compiler.graph.torch_internals import OpFamily

Rule = Callable[..., Term | Sequence[Term]]
Function = TypeVar("Function", bound=Rule)
Dims = int | list[int] | None

RULES: dict[OpFamily, Rule] = {}
NO_RULE = "it has no rule for a size or a number that depends on the data"


def padding_rule(*families: OpFamily) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(families, function))
        return function

    return register


def axes_of(x: Ref, dims: Dims) -> list[int]:
    return [dim % max(len(x.shape), 1) for dim in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))]


def worst(dtype: torch.dtype, for_largest: bool) -> Any:
    """What loses every comparison. 64-bit integers are computed in 32 bits."""
    if dtype == torch.bool or dtype.is_floating_point:
        return not for_largest if dtype == torch.bool else -math.inf if for_largest else math.inf
    limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
    return limits.min if for_largest else limits.max


def aligned(p: Padding, x: Ref, shape: Shape, padded: Term | None = None) -> Term:
    """An operand with as much padding as the shape that it broadcasts to."""
    sizes = zip(x.shape[::-1], (*shape[::-1], *[1] * len(x.shape)), strict=False)
    return p.fit(padded or p[x], p.capacity(tuple(1 if own == 1 else size for own, size in sizes)[::-1]))


def last_in_order(dtype: torch.dtype, descending: bool) -> Any:
    return math.nan if dtype.is_floating_point and not descending else worst(dtype, descending)
