"""From the statistics of a family of layers to the little that drafting plans needs of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from compiler.formats import gptq
from compiler.formats.base import format_of
from compiler.formats.int8 import scale_and_zero_point
from compiler.formats.matrices import QuantizedMatrix, quantize_matrix, scheme_for
from compiler.graph.layers import Site, sharing_weights
from compiler.quantize import costs
from compiler.quantize.smoothing import choose_smoothing, sharing_inputs
from compiler.quantize.statistics import Statistics
from compiler.spec.recipes import Scheme


@dataclass
class Fit:
    """The costs are the losses that quantizing the layer's weight and its input are expected to add."""

    smoothing: torch.Tensor | None = None
    weight_cost: float = 0.0
    activation_cost: float = 0.0
    rotated_activation_cost: float = 0.0  # of a static input, if it were rotated at run time
    reach: tuple[float, float] = (0.0, 0.0)  # the lowest and highest input to expect, after smoothing
    input_parameters: tuple[float, int] = (1.0, 0)  # the scale and zero point of a static input
    mean: torch.Tensor | None = None  # of the input, if the bias is to be corrected for it
    weight: QuantizedMatrix | None = None  # with its first user
    missed_gptq: bool = False


def is_compensated(users: Sequence[Site], scheme: Scheme) -> bool:
    """Whether GPTQ rounds this weight. A head that is tied to an embedding gains far more than the lookup loses."""
    kinds = {site.kind for site in users} - {"embedding"}
    return kinds == {"linear"} and format_of(scheme_for(users[0].matrix, scheme)).is_coarse


def compensates_rows(site: Site) -> bool:
    """Whether the layer is small enough for its rows to make up for each other."""
    return len(site.matrix) <= gptq.MAX_SPAN and site.matrix.numel() <= gptq.GPTQ_WEIGHTS


def fit_family(
    family: Sequence[Site],
    statistics: Mapping[str, Statistics],
    hessians: Sequence[torch.Tensor],
    scheme: Scheme,
    activations: Scheme | None,
) -> dict[str, Fit]:
    samples = {site.key: costs.WeightSample(site, statistics[site.key]) for site in family}
    inputs = [costs.SharedInput(group, statistics, activations) for group in sharing_inputs(family)]

    def cost(factors: torch.Tensor | None) -> float:
        return sum(each.cost(scheme, factors) for each in samples.values()) + sum(each.cost(factors) for each in inputs)

    smoothing = None if scheme.is_cast else choose_smoothing(family, statistics, cost, activations is not None)
    fits = {}
    for site in family:
        found = statistics[site.key]
        fit = fits[site.key] = Fit(smoothing, samples[site.key].cost(scheme, smoothing), reach=found.reach(smoothing))
        fit.mean = found.mean if costs.corrects_bias(site, found) else None
    for shared in inputs:
        parameters = scale_and_zero_point(*shared.static_range(smoothing)[:2]) if shared.counts else (1.0, 0)
        for site, share in zip(shared.sites, shared.costs(smoothing), strict=True):
            fits[site.key].activation_cost, fits[site.key].input_parameters = share, parameters
        for site, cost_rotated in zip(shared.sites, shared.rotated_costs(), strict=False):
            fits[site.key].rotated_activation_cost = cost_rotated
    if scheme.is_cast:
        return fits

    compensation = gptq.compensations(hessians, smoothing, max(each.rows for each in statistics.values()))
    for owner, users in sharing_weights(family).items():
        moments = [statistics[site.key].second_moment for site in users if site.multiplies and site.groups == 1]
        importance, compensates = torch.stack(moments).sum(0) if moments else None, is_compensated(users, scheme)
        grams = [gram for site in users if (gram := statistics[site.key].output_gram) is not None]
        gram = torch.stack(grams).sum(0) if grams else None
        weight = quantize_matrix(users[0].matrix, scheme, smoothing, importance, compensation * compensates, gram)
        fits[owner].weight = weight
        fits[owner].missed_gptq = compensates and not compensation
        for site in (site for site in users if site.multiplies and compensates and compensation):
            fits[site.key].weight_cost *= sum(part.error_share for part in compensation) / len(compensation)
    return fits
