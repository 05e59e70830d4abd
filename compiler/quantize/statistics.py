"""What calibration learns of a layer: the values that it sees, and how much an error in each matters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from compiler.graph.layers import Site
from compiler.quantize import histogram

_MAX_ROWS = 2048  # per batch and layer, of an image's pixels
# Every real value gets this share of the mean weight, so that what calibration happened not to need is not destroyed.
_WEIGHT_FLOOR = 0.02
# A value is a surprise by as much as it exceeds this many times what its channel had reached before.
_EXPECTED_GROWTH = 2


@dataclass
class Statistics:
    """Sums over the real tokens of all batches. Channels are the layer's input channels, or an embedding's columns."""

    low: torch.Tensor
    high: torch.Tensor
    sums: torch.Tensor
    squares: torch.Tensor
    # An error in an input of channel k costs input_weights[k] * error^2. The histogram splits that by value.
    input_weights: torch.Tensor
    histogram: torch.Tensor | None
    # An error in weight [n, k] costs output_weights[n] * second_moment[k] * error^2.
    output_weights: torch.Tensor
    # Channels that fire for few inputs, such as one for each class, are mostly dark in calibration. The surprises
    # of its later batches say what any channel may yet hold, as a histogram for one channel.
    surprises: torch.Tensor
    # Of the output's gradients, for a layer whose rows make up for each other's errors.
    output_gram: torch.Tensor | None = None
    mass: float = 0.0
    rows: int = 0
    # Absolute values of some tokens, drawn by how much they matter.
    tokens: list[torch.Tensor] = field(default_factory=list)

    @classmethod
    def empty(cls, site: Site, with_histogram: bool) -> Self:
        outputs, channels = site.matrix.shape[0], site.matrix.shape[1] * site.groups
        low, high, sums, squares, weights = (torch.zeros(channels) for _ in range(5))
        counts = torch.zeros(channels, histogram.BINS) if with_histogram and site.multiplies else None
        return cls(low, high, sums, squares, weights, counts, torch.zeros(outputs), torch.zeros(1, histogram.BINS))

    @property
    def mean(self) -> torch.Tensor:
        return self.sums / (self.mass or 1)

    @property
    def second_moment(self) -> torch.Tensor:
        return self.squares / (self.mass or 1)

    @property
    def peak(self) -> torch.Tensor:
        return torch.maximum(-self.low, self.high)

    def reach(self, smoothing: torch.Tensor | None) -> tuple[float, float]:
        """The lowest and highest values to expect after smoothing, if any channel may meet the largest surprise."""
        divisors = 1.0 if smoothing is None else smoothing
        lowest, highest = histogram.extremes(self.surprises[0])
        low, high = self.low.clamp(max=lowest) / divisors, self.high.clamp(min=highest) / divisors
        return float(low.min()), float(high.max())

    def add_output_gradients(self, gradients: torch.Tensor) -> None:
        weights = gradients.square()
        self.output_weights += weights.sum(0)
        if self.output_gram is not None:
            rows = weights.sum(1)
            tempered = gradients * (rows + _WEIGHT_FLOOR * rows.mean() + 1e-30)[:, None] ** -0.25
            self.output_gram.addmm_(tempered.t(), tempered)

    def add_lookup(self, indices: torch.Tensor, gradients: torch.Tensor) -> None:
        weights = gradients.square()
        # The rows that calibration uses say little about which rows later inputs will use.
        self.output_weights.index_add_(0, indices, weights.sum(1) / 2)
        self.output_weights += weights.sum() / 2 / len(self.output_weights)
        self.squares += weights.sum(0)
        self.mass += float(weights.sum())

    def add_product(
        self, x: torch.Tensor, gradients: torch.Tensor, tokens: int, generator: torch.Generator, is_late: bool
    ) -> None:
        """Adds one batch of a layer's inputs and gradients to its statistics. `x` is [rows, channels], and finite."""
        self.rows += len(x)
        expected = _EXPECTED_GROWTH * self.peak
        self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
        share = max(len(x) / _MAX_ROWS, 1)
        if share > 1:
            chosen = torch.randperm(len(x), generator=generator)[:_MAX_ROWS]
            x, gradients = x[chosen], gradients[chosen]
        weights = gradients.square().mul_(share)
        weights += _WEIGHT_FLOOR * weights.mean() + 1e-30
        row_weights = weights.sum(1)
        self.input_weights += weights.sum(0)
        self.sums += row_weights @ x
        self.squares += row_weights @ x.square()
        self.mass += float(row_weights.sum())
        self.tokens.append(x[torch.multinomial(row_weights, tokens, True, generator=generator)].abs())
        if self.histogram is not None:
            histogram.add(self.histogram, x, weights)
            if is_late and (columns := (self.peak > expected).nonzero()[:, 0]).numel():
                excess = (x[:, columns].abs() - expected[columns]).clamp_(min=0) * x[:, columns].sign()
                # Half of the batches stand for all, and each channel gets an equal share.
                shares = weights[:, columns] * 2 / x.shape[1]
                histogram.add(self.surprises, excess.reshape(-1, 1), shares.reshape(-1, 1))


def add_to_hessians(hessians: Sequence[torch.Tensor], x: torch.Tensor, row_weights: torch.Tensor) -> None:
    # A few tokens have most of the weight, and would leave the matrix with too low a rank.
    tempered = (row_weights + _WEIGHT_FLOOR * row_weights.mean() + 1e-30).sqrt()
    x = x * (tempered / tempered.square().mean().sqrt()).sqrt()[:, None]
    for hessian, span in zip(hessians, x.split([len(each) for each in hessians], 1), strict=True):
        hessian.addmm_(span.t(), span)
