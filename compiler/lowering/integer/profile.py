"""What the integer rules and the planner know of a device. The defaults describe the generic one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from compiler.primitives.primitive import P, Primitive


@dataclass(frozen=True)
class Costs:
    """The cycles that each way of widening adds. The search ranks its steps by them, so only their ratios matter."""

    # For each multiplication of a layer, and of a product of two activations.
    layer: float = 1 / 256
    product: float = 3 / 256
    # For each element of a tensor, by its new number of bits, and on top of that if a table reads the tensor.
    element: Mapping[int, float] = field(default_factory=dict)
    table: float = 0.0
    # Smoothing that needs an op of its own costs as much as this many outputs of a linear layer.
    smoothing: int = 0


@dataclass(frozen=True)
class Profile:
    name: str = "integer-only TOSA"
    # Primitives that it has no op for, and those that it takes only with int8 operands.
    lacks: frozenset[Primitive] = frozenset()
    int8_only: frozenset[Primitive] = frozenset({P.CONV, P.MATMUL, P.CLAMP})
    has_bools: bool = True
    has_3d_kernels: bool = True
    # A device that has what this one lacks, for the error to name.
    alternative: str | None = None

    # The bits of a tensor between two ops, unless the plan widens it.
    storage_bits: int = 32
    takes_channels_last: bool = False
    # Whether the result of a 16-bit table is rounded to int16, without the 7 more bits that TOSA gives it.
    rounds_tables: bool = False
    # The step to which a softmax in 8 bits rounds its scores.
    score_step: float = 0.0

    # Its own rules, by ATen op or by `Overridable` step. One that returns None leaves the op to the common rule.
    rules: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    costs: Costs = Costs()
