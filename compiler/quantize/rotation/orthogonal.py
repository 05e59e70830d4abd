"""A rotation as a Kronecker product of small matrices, for weights and for activations."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from compiler.graph.ir import Ref
from compiler.graph.passes.building import Term
from compiler.graph.torch_internals import Op, aten
from compiler.graph.weights import deferred, is_lazy

_LARGEST_FACTOR = 128


@dataclass(frozen=True)
class Rotation:
    """`x @ R` for each run of `size` channels. Every entry of R is about as large as any other.

    Without `signs`, R turns a run's mean into its first channel, which a layer norm then only has to drop.
    """

    size: int
    signs: bool = True

    @cached_property
    def factors(self) -> list[torch.Tensor]:
        """One matrix, or an outer and an inner one whose Kronecker product is R."""
        inner = min(power_of_two_in(self.size), _LARGEST_FACTOR)
        factors, generator = [_spreading(self.size // inner), _spreading(inner)], torch.Generator().manual_seed(0)
        if self.size <= _LARGEST_FACTOR:
            factors = [torch.kron(*factors)]
        if self.signs:  # or a mean, as a ReLU leaves, would become one large channel
            factors = [(torch.randint(2, (len(each), 1), generator=generator) * 2 - 1) * each for each in factors]
        return [each.float() for each in factors]

    def of_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight, rotated along its last axis. A weight that is still in its file stays there."""
        *outer, inner = self.factors
        runs = lazily(aten.matmul.default, weight.unflatten(-1, (-1, len(inner))), inner)
        for factor in outer:
            runs = lazily(aten.matmul.default, factor.t(), runs.reshape(-1, len(factor), len(inner)))
        return runs.reshape(weight.shape)

    def of_activations(self, x: Term, inverse: bool = False) -> Term:
        """`x` rotated along its last axis, by ops that are added to the graph."""
        *outer, inner = self._weights[inverse]
        size = inner.shape[0]
        runs = x.reshape((*x.shape[:-1], x.shape[-1] // size, size)).apply(aten.linear.default, inner, None)
        for factor in outer:
            runs = _swapped(_swapped(runs).apply(aten.linear.default, factor, None))
        return runs.reshape(x.shape)

    @cached_property
    def _weights(self) -> dict[bool, list[Ref]]:
        """The weights of the linear layers that apply the rotation (under False) and that undo it (under True)."""
        return {
            inverse: [Ref.constant((each if inverse else each.t()).contiguous(), "rotation") for each in self.factors]
            for inverse in (False, True)
        }


@cache
def run_time_rotation(columns: int) -> Rotation:
    """The rotation of a layer's input at run time: a Hadamard transform of short runs, in one small product."""
    return Rotation(min(power_of_two_in(columns), _LARGEST_FACTOR))


def power_of_two_in(size: int) -> int:
    return size & -size


def lazily(op: Op, *args: Any) -> torch.Tensor:
    return deferred(op, *args) if any(map(is_lazy, args)) else op(*args)


def _spreading(size: int) -> torch.Tensor:
    """Hadamard's matrix for a power of two, and otherwise Hartley's. Both have a constant first column."""
    if size == power_of_two_in(size):
        matrix = torch.ones(1, 1, dtype=torch.float64)
        while len(matrix) < size:
            matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    else:
        steps = torch.arange(size, dtype=torch.float64)
        angles = steps[:, None] * steps * (2 * math.pi / size)
        matrix = angles.cos() + angles.sin()
    return matrix / math.sqrt(size)


def _swapped(x: Term) -> Term:
    return x.apply(aten.transpose.int, -1, -2, shape=(*x.shape[:-2], x.shape[-1], x.shape[-2]))
