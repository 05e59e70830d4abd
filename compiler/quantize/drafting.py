"""Make plans for one graph and recipe, in mixed precision: any set of layers may be promoted to a higher one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from uuid import uuid4

import torch

from compiler import progress
from compiler.formats.base import format_of
from compiler.formats.matrices import QuantizedMatrix, quantize_matrix, require_supported, restored
from compiler.graph.layers import Site, sharing_weights
from compiler.graph.storage import load_value, save_value
from compiler.graph.weights import loaded
from compiler.lowering.plan import Layer, Plan
from compiler.quantize.fitting import Fit
from compiler.spec.recipes import Recipe, Scheme


@dataclass(frozen=True)
class Promotion:
    """A higher precision for a weight, with all its users, or for a layer's activations. It saves the loss `gain`."""

    part: Literal["weights", "activations"]
    sites: tuple[Site, ...]
    gain: float
    # For a weight, in place of the format's next wider one.
    scheme: Scheme | None = field(default=None, kw_only=True)


class Drafter:
    """Makes the plans that the search tries.

    Without fits, weights are rounded to nearest and nothing is smoothed or corrected.

    Each weight that is quantized here goes to a file in `folder`, so that a plan takes no memory.
    """

    def __init__(self, recipe: Recipe, sites: Sequence[Site], fits: dict[str, Fit], folder: Path) -> None:
        self.recipe, self.fits, self.folder = recipe, fits, folder
        self.scheme, self.activations = require_supported(recipe), recipe.activations
        casts = self.activations is not None and self.activations.is_cast
        self.sites = [site for site in sites if site.kind != "attention" or casts]
        self.owners = sharing_weights(self.sites)
        self._weights = {(owner, self.scheme): fit.weight for owner, fit in fits.items() if fit.weight}
        self._corrections: dict[tuple[Site, QuantizedMatrix], torch.Tensor] = {}

    def steps(self) -> list[Promotion]:
        steps = [Promotion("activations", (site,), self._fit(site).activation_cost) for site in self.sites]
        for users in self.owners.values():
            steps.append(Promotion("weights", tuple(users), sum(self._fit(site).weight_cost for site in users)))
        return [step for step in steps if step.gain]

    def reach(self, site: Site) -> tuple[float, float]:
        """The lowest and highest input to expect of the layer, after smoothing."""
        return self._fit(site).reach

    def plan(self, promoted: Collection[Promotion] = ()) -> Plan:
        plan = Plan(self.recipe.name)
        in_float = {site for step in promoted if step.part == "activations" for site in step.sites}
        usual = format_of(self.scheme).wider
        wider = {step.sites[0].key: step.scheme or usual for step in promoted if step.part == "weights"}
        for owner, users in progress.track(self.owners.items(), "quantizing the weights"):
            scheme = wider.get(owner, self.scheme)
            if scheme is None:
                continue
            plan.weights[owner] = weight = self._weight(users[0], scheme)
            for site in users:
                activations = self.activations if site.multiplies and site not in in_float else None
                activations = None if owner in wider and scheme.is_cast else activations
                parameters = self._fit(site).input_parameters if activations and activations.is_static else (1.0, 0)
                plan.layers[site.key] = Layer(owner, activations, *parameters, self._correction(site, weight))
        plan.layers |= {site.key: Layer(None, self.activations) for site in self.sites if site.kind == "attention"}
        return plan

    def _fit(self, site: Site) -> Fit:
        return self.fits.get(site.key) or Fit()

    def _weight(self, site: Site, scheme: Scheme) -> QuantizedMatrix:
        if (site.key, scheme) not in self._weights:
            file = self.folder / f"quantized-{uuid4().hex}.json"
            save_value(
                quantize_matrix(site.matrix, scheme, None if scheme.is_cast else self._fit(site).smoothing), file
            )
            weight = self._weights[site.key, scheme] = load_value(file, QuantizedMatrix)
            if weight.smoothing is not None:  # layers share a multiplication if they have the very same factors
                weight.smoothing = self._fit(site).smoothing
        return self._weights[site.key, scheme]

    def _correction(self, site: Site, weight: QuantizedMatrix) -> torch.Tensor | None:
        """Take out of the bias what the weight's rounding adds to a mean input."""
        if (mean := self._fit(site).mean) is None or weight.scheme.is_cast:
            return None

        def output(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            by_channel = matrix.reshape(site.groups, len(matrix) // site.groups, site.matrix.shape[1], -1)
            by_channel = by_channel[..., 0] if site.kind == "linear" else by_channel.sum(-1)
            return (by_channel @ x.reshape(site.groups, -1, 1)).flatten()

        if (site, weight) not in self._corrections:
            smoothed = mean if weight.smoothing is None else mean / weight.smoothing
            self._corrections[site, weight] = output(loaded(site.matrix), mean) - output(restored(weight), smoothed)
        return self._corrections[site, weight]
