"""GPTQ (Frantar et al., 2022): round a column at a time, and let the later columns make up for its error.

This is its LDL form (Chee et al., 2023), which needs one Cholesky factor and no inverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from compiler.formats.base import Format

# A wider layer is split into spans that compensate on their own, so memory and time grow only linearly with width.
_MAX_SPAN = 4096
_DAMPING = 0.02
# With few rows for its columns, a Gram matrix shows directions as unused that other inputs do use.
_DAMPING_FOR_FEW_ROWS = 0.35


def empty_hessians(channels: int) -> list[torch.Tensor]:
    """Zeros for the Gram matrix of each span of a layer's inputs."""
    spans = torch.arange(channels).tensor_split(-(-channels // _MAX_SPAN))
    return [torch.zeros(len(span), len(span)) for span in spans]


@dataclass
class Compensation:
    """How GPTQ spreads rounding errors within the span of columns that starts at `first`."""

    first: int
    order: torch.Tensor
    feedback: torch.Tensor  # [k, j]: how much of the error of the j-th column in `order` is added to the k-th
    error_share: float  # of the loss from rounding to nearest, what it is expected to leave

    def codes(
        self, span: torch.Tensor, format: Format, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
    ) -> torch.Tensor:
        """The format's codes for the span. `scales` and `zeros` are those of the whole matrix."""
        errors = span.t()[self.order]  # each row holds its weights until it is rounded, and then its error
        wanted, groups = errors.clone(), ((self.order + self.first) // group).tolist()
        steps = scales.t().contiguous().unbind()
        offsets = [None] * len(steps) if zeros is None else zeros.t().contiguous().unbind()

        def solve(start: int, end: int) -> None:
            if end - start == 1:
                step = steps[groups[start]]
                wanted[start] = levels = format.nearest(wanted[start] / step, offsets[groups[start]])
                errors[start].addcmul_(levels, step, value=-1)
            else:
                solve(start, middle := (start + end) // 2)
                wanted[middle:end].addmm_(self.feedback[middle:end, start:middle], errors[start:middle])
                solve(middle, end)

        solve(0, len(wanted))
        return format.encode(wanted, None if zeros is None else zeros.t()[groups])[self.order.argsort()].t()


def compensations(hessians: Sequence[torch.Tensor], smoothing: torch.Tensor | None, rows: int) -> list[Compensation]:
    """GPTQ's compensation for each span of columns, from the Gram matrices of `rows` input rows.

    Empty if one cannot be factored, as when the inputs overflow.
    """
    found, first = [], 0
    for hessian in hessians:
        divisors = torch.ones(len(hessian)) if smoothing is None else smoothing[first : first + len(hessian)]
        # The columns with the largest inputs are rounded first, and come last in the factor.
        backwards = (hessian.diagonal() / divisors.square()).argsort(descending=True, stable=True).flip(0)
        matrix = hessian[backwards][:, backwards].div_(divisors[backwards]).div_(divisors[backwards, None])
        damping = max(_DAMPING, _DAMPING_FOR_FEW_ROWS * min(len(hessian) / max(rows, 1), 1))
        matrix.diagonal().add_(damping * (matrix.diagonal() + matrix.diagonal().median()) + 1e-12)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed or not factor.sum().isfinite():
            return []
        share = float(factor.diagonal().square().sum() / matrix.diagonal().sum())
        feedback = factor.div_(factor.diagonal().clone()).t().flip(0, 1)
        found.append(Compensation(first, backwards.flip(0), feedback, share))
        first += len(hessian)
    return found
