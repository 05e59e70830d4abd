"""The loss that each rounding is expected to add, from calibration's statistics and without running the model."""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch

from compiler.formats.base import format_of
from compiler.formats.half import HALF_TYPES
from compiler.formats.matrices import scheme_for, smoothed
from compiler.graph.layers import Site
from compiler.graph.weights import loaded
from compiler.quantize import histogram
from compiler.quantize.rotation.orthogonal import run_time_rotation
from compiler.quantize.statistics import Statistics
from compiler.spec.recipes import Scheme

_ROWS_SAMPLED = 512
# A layer gets a bias that it did not have only if its inputs' mean is this share of their power.
_MEAN_SHARE = 0.5
# In deviations, how far the rest of a rotated input reaches, since some tokens are larger than others.
_ROTATED_REACH = 8


def corrects_bias(site: Site, statistics: Statistics) -> bool:
    if not site.multiplies:
        return False
    if site.node.args[2] is not None:
        return site.node.args[2].data is not None
    return bool(statistics.mean.square().sum() > _MEAN_SHARE * statistics.second_moment.sum())


class WeightSample:
    """Some rows of a layer's weight, which stand for all in estimating what quantizing it costs."""

    def __init__(self, site: Site, statistics: Statistics) -> None:
        self.groups, outputs = site.groups, len(site.matrix)
        stride = max(outputs // _ROWS_SAMPLED, 1) if site.groups == 1 else 1
        self.matrix = loaded(site.matrix[::stride]).contiguous()
        padding = (0, len(self.matrix) * stride - outputs)
        self.row_weights = torch.nn.functional.pad(statistics.output_weights, padding).view(-1, stride).sum(1)
        self.moments = statistics.second_moment
        if corrects_bias(site, statistics):
            self.moments = (self.moments - statistics.mean.square()).clamp(min=0)

    def cost(self, scheme: Scheme, smoothing: torch.Tensor | None) -> float:
        rows = smoothed(self.matrix, smoothing).flatten(1)
        moments = (self.moments if smoothing is None else self.moments / smoothing.square()).reshape(self.groups, -1)
        moments = moments.repeat_interleave(rows.shape[1] // moments.shape[1], 1)
        moments = moments.repeat_interleave(len(rows) // self.groups, 0) if self.groups > 1 else moments
        scheme = scheme_for(rows, scheme)
        errors = format_of(scheme).squared_errors(rows, scheme).clamp(max=1e20)
        return float(self.row_weights @ (errors * moments.reshape(len(moments), errors.shape[1], -1).sum(-1)).sum(1))


class SharedInput:
    """The input of one or more layers, which is quantized once for all of them."""

    def __init__(self, sites: Sequence[Site], statistics: Mapping[str, Statistics], scheme: Scheme | None) -> None:
        self.sites, self.statistics, self.scheme = sites, [statistics[site.key] for site in sites], scheme
        self.counts = [each.histogram + each.surprises for each in self.statistics if each.histogram is not None]
        self.all_counts = reduce(torch.add, self.counts) if self.counts else None

    def static_range(self, smoothing: torch.Tensor | None) -> tuple[float, float, float]:
        """The best range, and what it costs all the layers."""
        assert self.all_counts is not None
        pool = histogram.pooled(self.all_counts, smoothing)
        low, high = histogram.best_range(pool, *self.statistics[0].reach(smoothing))
        return low, high, float(histogram.range_error(pool, torch.tensor(low), torch.tensor(high)))

    def rotated_costs(self) -> list[float]:
        """Each layer's cost of quantizing its static input, if that were rotated.

        An outlier then shrinks by the root of its run's length.
        """
        if not self.counts:
            return []
        low, high, _ = self.static_range(None)
        outlier = max(-low, high) / run_time_rotation(len(self.statistics[0].low)).size ** 0.5
        reach = max(outlier, _ROTATED_REACH * float(self.statistics[0].second_moment.mean().sqrt()))
        return [(2 * reach / 255) ** 2 / 12 * float(each.input_weights.sum()) for each in self.statistics]

    def cost(self, smoothing: torch.Tensor | None) -> float:
        return self.static_range(smoothing)[2] if self.counts else sum(self.costs(smoothing))

    def costs(self, smoothing: torch.Tensor | None) -> list[float]:
        """Each layer's estimated cost of quantizing its input, under this smoothing."""
        if self.counts:
            low, high, _ = map(torch.tensor, self.static_range(smoothing))
            return [float(histogram.range_error(histogram.pooled(each, smoothing), low, high)) for each in self.counts]
        pairs = zip(self.sites, self.statistics, strict=True)
        return [_activation_cost(site, each, self.scheme, smoothing) for site, each in pairs]


def _activation_cost(
    site: Site, statistics: Statistics, scheme: Scheme | None, smoothing: torch.Tensor | None
) -> float:
    if scheme is None or not statistics.tokens:
        return 0.0
    if scheme.is_cast:
        limits = torch.finfo(HALF_TYPES[scheme.dtype])
        overflows = statistics.peak.max() > limits.max / 2
        return 1e6 if overflows else float(statistics.input_weights @ statistics.second_moment) * limits.eps**2 / 24
    divisors = torch.ones_like(statistics.low) if smoothing is None else smoothing
    peaks = statistics.peak[None] if site.kind == "conv" else torch.cat(statistics.tokens)  # one scale for an image
    steps = (peaks / divisors).amax(1) / 127
    return float(steps.square().mean() / 12 * (statistics.input_weights @ divisors.square()))
