"""Make plans for one graph and recipe, with any set of layers raised to a higher precision."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from compiler.quantize import histogram
from compiler.quantize.layers import Site, sharing_weights
from compiler.quantize.plan import Layer, Plan, RoundedWeight
from compiler.quantize.rounding import require_supported, restored, rounded, smoothed
from compiler.recipes import costs
from compiler.recipes.calibration import Statistics
from compiler.recipes.smoothing import choose_smoothing, families, sharing_inputs
from compiler.spec.recipes import FP16, INT8_CHANNELS, Dtype, Recipe, Scheme

# What a weight is raised to. From 16 bits, it goes back to float32.
_WIDER = {Dtype.INT4: INT8_CHANNELS, Dtype.INT8: FP16}


@dataclass(frozen=True)
class Step:
    """Raising one weight, with all of its users, or one layer's activations. `gain` is the loss that this saves."""

    part: Literal["weights", "activations"]
    sites: tuple[Site, ...]
    gain: float


class Drafter:
    """Without statistics, weights are rounded to nearest and nothing is smoothed or corrected."""

    def __init__(self, recipe: Recipe, sites: Sequence[Site], statistics: dict[str, Statistics]) -> None:
        self.recipe, self.statistics = recipe, statistics
        self.scheme, self.activations = require_supported(recipe), recipe.activations
        casts = self.activations is not None and self.activations.is_cast
        self.sites = [site for site in sites if site.kind != "attention" or casts]
        self.owners = sharing_weights(self.sites)
        self.smoothing: dict[str, torch.Tensor | None] = dict.fromkeys((site.key for site in self.sites), None)
        self.grids: dict[str, tuple[float, int]] = {}
        self._weights: dict[tuple[str, Scheme], RoundedWeight] = {}
        self._corrections: dict[tuple[Site, RoundedWeight], torch.Tensor | None] = {}
        observed = [site for site in self.sites if site.key in statistics]
        if not self.scheme.is_cast:
            for family in families(observed):
                factors = choose_smoothing(family, statistics, self.scheme, self.activations)
                self.smoothing |= {site.key: factors for site in family}
        if recipe.needs_calibration:
            for group in sharing_inputs(observed):
                low, high, _ = costs.static_range([statistics[s.key] for s in group], self.smoothing[group[0].key])
                self.grids |= {site.key: histogram.scale_and_zero_point(low, high) for site in group}

    def steps(self) -> list[Step]:
        steps = []
        for group in sharing_inputs([site for site in self.sites if site.key in self.statistics]):
            found = [self.statistics[site.key] for site in group]
            gains = costs.activation_costs(group, found, self.activations, self.smoothing[group[0].key])
            steps += [Step("activations", (site,), gain) for site, gain in zip(group, gains, strict=True) if gain]
        for users in self.owners.values():
            observed = [site for site in users if site.key in self.statistics]
            gain = sum(
                costs.weight_cost(s, self.statistics[s.key], self.scheme, self.smoothing[s.key]) for s in observed
            )
            steps += [Step("weights", tuple(users), gain)] if gain else []
        return steps

    def reach(self, site: Site) -> tuple[float, float]:
        """The lowest and highest input to expect of the layer, after smoothing."""
        return self.statistics[site.key].reach(self.smoothing[site.key])

    def plan(self, raised: Collection[Step] = ()) -> Plan:
        plan = Plan(self.recipe.name)
        in_float = {site for step in raised for site in step.sites}
        wider = {step.sites[0].key for step in raised if step.part == "weights"}
        for owner, users in self.owners.items():
            scheme = _WIDER.get(self.scheme.dtype) if owner in wider else self.scheme
            if scheme is None:
                continue
            plan.weights[owner] = weight = self._weight(owner, scheme)
            for site in users:
                activations = self.activations if site.multiplies and site not in in_float else None
                grid = self.grids[site.key] if activations and activations.is_static else (1.0, 0)
                plan.layers[site.key] = Layer(owner, activations, *grid, self._correction(site, weight))
        plan.layers |= {site.key: Layer(None, self.activations) for site in self.sites if site.kind == "attention"}
        return plan

    def _weight(self, owner: str, scheme: Scheme) -> RoundedWeight:
        if (owner, scheme) not in self._weights:
            users = self.owners[owner]
            found = [
                self.statistics[s.key] for s in users if s.key in self.statistics and s.multiplies and s.groups == 1
            ]
            importance = torch.stack([each.second_moment for each in found]).sum(0) if found else None
            hessians = [each.hessian for each in found if each.hessian is not None]
            # Compensation shifts error to where the product does not see it, but a lookup of the same weight would.
            hessian = torch.stack(hessians).sum(0) if len(hessians) == len(users) else None
            self._weights[owner, scheme] = rounded(users[0].matrix, scheme, self.smoothing[owner], importance, hessian)
        return self._weights[owner, scheme]

    def _correction(self, site: Site, weight: RoundedWeight) -> torch.Tensor | None:
        """Take out of the bias what the weight's rounding adds to a mean input."""
        statistics = self.statistics.get(site.key)
        if statistics is None or weight.scheme.is_cast or not costs.corrects_bias(site, statistics):
            return None
        if (site, weight) not in self._corrections:
            mean = statistics.mean if weight.smoothing is None else statistics.mean / weight.smoothing
            error = restored(weight).sub_(smoothed(site.matrix, weight.smoothing).flatten(1))
            by_channel = error.reshape(site.groups, len(error) // site.groups, site.matrix.shape[1], -1).sum(-1)
            self._corrections[site, weight] = -(by_channel @ mean.reshape(site.groups, -1, 1)).flatten()
        return self._corrections[site, weight]
