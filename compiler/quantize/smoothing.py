"""Divide each input channel by a factor and multiply the weight by it, so that both round better.

The candidates are those of SmoothQuant (Xiao et al., 2022) and AWQ (Lin et al., 2023), at several strengths.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from compiler.graph.layers import Site
from compiler.graph.weights import identity, row_chunks
from compiler.quantize import histogram
from compiler.quantize.statistics import Statistics

# Smoothing may add a multiplication, which in a convolutional net also breaks a chain of integer layers.
_GAIN_NEEDED = {"linear": 1.15, "conv": 3.0}
_MAX_FACTOR = 1000


def sharing_inputs(sites: Sequence[Site]) -> list[list[Site]]:
    users: dict[object, list[Site]] = {}
    for site in sites:
        if site.multiplies:
            users.setdefault((site.input, site.channel_axis(site.input)), []).append(site)
    return list(users.values())


def families(sites: Sequence[Site]) -> list[list[Site]]:
    """Layers that must have the same factors, because they share an input or a weight."""
    family_of: dict[object, list[Site]] = {}
    for site in sites:
        links: list[object] = [identity(site.weight)]
        links += [(site.input, site.channel_axis(site.input))] * site.multiplies
        joined = list({id(family_of[link]): family_of[link] for link in links if link in family_of}.values())
        family = [member for each in joined for member in each] + [site]
        family_of |= {link: family for link, each in family_of.items() if any(each is old for old in joined)}
        family_of |= dict.fromkeys(links, family)
    return list({id(family): family for family in family_of.values()}.values())


def choose_smoothing(
    family: Sequence[Site],
    statistics: Mapping[str, Statistics],
    cost: Callable[[torch.Tensor | None], float],
    rounds_inputs: bool,
) -> torch.Tensor | None:
    products = [site for site in family if site.multiplies]
    if not products or any(site.groups > 1 for site in products):
        return None
    best, least = None, cost(None) / max(site.smoothing_gain or _GAIN_NEEDED[site.kind] for site in products)
    for candidate in _candidates(products, statistics, rounds_inputs):
        factors = (candidate / candidate.median()).clamp(1 / _MAX_FACTOR, _MAX_FACTOR)
        if (found := cost(factors)) < least:
            best, least = factors, found
    return best


def _candidates(
    sites: Sequence[Site], statistics: Mapping[str, Statistics], rounds_inputs: bool
) -> Iterator[torch.Tensor]:
    def floored(parts: list[torch.Tensor]) -> torch.Tensor:
        values = torch.stack(parts).amax(0)
        return values + 0.02 * values.mean() + 1e-12  # a channel that calibration never lit may be lit later

    peaks = floored([statistics[site.key].peak for site in sites])
    typical = floored([statistics[site.key].second_moment.sqrt() for site in sites])
    weights = floored([rows.abs().amax([0, *range(2, rows.dim())]) for s in sites for rows in row_chunks(s.matrix)])
    for strength in (0.25, 0.5):
        yield typical**strength
    yield (typical / weights).sqrt()
    if rounds_inputs:
        for strength in (0.35, 0.5, 0.65, 0.8):
            yield peaks**strength / weights ** (1 - strength)
        yield peaks**0.5
        yield peaks**0.75
    lowest, highest = histogram.extremes(statistics[sites[0].key].surprises[0])
    if surprise := max(-lowest, highest):
        for share in (0.25, 1):
            yield peaks.clamp(min=share * surprise) ** 0.75
