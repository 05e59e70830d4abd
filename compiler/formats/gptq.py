"""GPTQ (Frantar et al., 2022): round a column at a time, and let the later columns make up for its error.

This is its LDL form (Chee et al., 2023), which needs one Cholesky factor and no inverse. Later rows can make up for
earlier ones in the same way, by the Gram matrix of the outputs' gradients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from compiler.formats.base import Format

# The most weights that are rounded together.
GPTQ_WEIGHTS = 1 << 24
# A wider layer is split into spans that compensate on their own, so memory and time grow only linearly with width.
MAX_SPAN = 4096
_DAMPING = 0.02
# With few rows for its columns, a Gram matrix shows directions as unused that other inputs do use.
_DAMPING_FOR_FEW_ROWS = 0.35
# Each share of the rows is a pass over all columns. Four of them reach most of the gain.
_ROW_SHARES, _ROW_DAMPING = 4, 0.3


def empty_hessians(channels: int) -> list[torch.Tensor]:
    """Zeros for the Gram matrix of each span of a layer's inputs."""
    spans = torch.arange(channels).tensor_split(-(-channels // MAX_SPAN))
    return [torch.zeros(len(span), len(span)) for span in spans]


@dataclass
class Compensation:
    """How GPTQ spreads rounding errors within the span of columns that starts at `first`."""

    first: int
    order: torch.Tensor
    feedback: torch.Tensor  # [k, j]: how much of the error of the j-th column in `order` is added to the k-th
    # What an error in each column costs once later columns have made up for it, in the weight's own order.
    importance: torch.Tensor
    error_share: float  # of the loss from rounding to nearest, what it is expected to leave

    def codes(
        self, span: torch.Tensor, format: Format, scales: torch.Tensor, zeros: torch.Tensor | None, group: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The format's codes for the span, and their errors. `scales` and `zeros` are those of the whole matrix."""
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
        codes, back = format.encode(wanted, None if zeros is None else zeros.t()[groups]), self.order.argsort()
        return codes[back].t(), errors[back].t()


def compensated_rows(matrix: torch.Tensor, gram: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Some rows' numbers, and the values to round for them. The caller overwrites those values with their errors."""
    backwards = gram.diagonal().argsort(stable=True)
    factor = _damped_factor(gram[backwards][:, backwards] / (gram.diagonal().mean() + 1e-30), _ROW_DAMPING)
    factor = torch.eye(len(gram)) if factor is None else factor.t().flip(0, 1)
    errors, start = matrix[backwards.flip(0)], 0
    for rows in backwards.flip(0).tensor_split(min(_ROW_SHARES, len(gram))):
        share = slice(start, start := start + len(rows))
        earlier = factor[share, : share.start] @ errors[: share.start]
        correction = torch.linalg.solve_triangular(factor[share, share], earlier, upper=False)
        yield rows, errors[share].add_(correction)
        errors[share] -= correction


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
        if (factor := _damped_factor(matrix, damping)) is None:
            return []
        share = float(factor.diagonal().square().sum() / matrix.diagonal().sum())
        importance = factor.diagonal().square()[backwards.argsort()]
        feedback = factor.div_(factor.diagonal().clone()).t().flip(0, 1)
        found.append(Compensation(first, backwards.flip(0), feedback, importance, share))
        first += len(hessian)
    return found


def _damped_factor(gram: torch.Tensor, damping: float) -> torch.Tensor | None:
    """Damps the matrix in place, and gives its Cholesky factor if it has one."""
    gram.diagonal().add_(damping * (gram.diagonal() + gram.diagonal().median()) + 1e-12)
    factor, failed = torch.linalg.cholesky_ex(gram)
    return None if failed or not factor.sum().isfinite() else factor
