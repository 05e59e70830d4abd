"""Raise the precision of as few layers as it takes to meet a budget."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.quantize.layers import Site
from compiler.recipes.drafting import Drafter, Step

log = logging.getLogger("compiler")

_MAX_TRIALS = 6


@dataclass(frozen=True)
class Allowance:
    """The shares of the layers, of their arithmetic and of the weights that may be raised."""

    layers: float
    arithmetic: float
    weights: float


# The search aims at half of the budget, to leave room for data that it has not seen, but gives up little for that.
_FOR_MARGIN = {"int4": Allowance(1, 1, 0.25), "other": Allowance(0.15, 0.5, 0.06)}
# For the budget itself it gives up anything that leaves most of the model as the recipe says.
_FOR_BUDGET = Allowance(0.49, 0.49, 0.49)


def search(
    drafter: Drafter, loss_with: Callable[[Sequence[Step]], float], first_loss: float, budget: float
) -> list[Step]:
    """The steps to take. Their order comes from calibration's estimates, and their number from measurements."""
    steps = drafter.steps()
    total = sum(step.gain for step in steps)
    trials: list[tuple[list[Step], float]] = [([], first_loss)]
    margin = _FOR_MARGIN["int4" if drafter.form == "int4" else "other"]
    for goal, allowance in ((budget / 2, margin), (budget, _FOR_BUDGET)):
        while trials[-1][1] > goal and len(trials) <= _MAX_TRIALS:
            taken, loss = trials[-1]
            remaining = total - sum(step.gain for step in taken)
            # The estimates rank layers well, but need scaling to the loss that was measured.
            more = _next_steps(drafter, steps, taken, remaining * (1 - 0.85 * goal / loss), allowance)
            if not more:
                break
            trials.append((taken + more, loss_with(taken + more)))
            log.info(
                "search: loss %.2f%% with %d raised, aiming at %.2f%%",
                100 * trials[-1][1],
                len(taken + more),
                100 * goal,
            )
    least = min(loss for _, loss in trials)
    return next(taken for taken, loss in trials if loss <= max(least * 1.05, budget / 2))


def _next_steps(
    drafter: Drafter, steps: list[Step], taken: list[Step], wanted: float, allowance: Allowance
) -> list[Step]:
    products = [site for site in drafter.sites if site.multiplies]
    all_arithmetic = sum(site.multiplications() for site in products) or 1
    all_weights = sum(users[0].weight.numel() for users in drafter.owners.values())

    def shares(chosen: Sequence[Step]) -> Allowance:
        layers: set[Site] = {site for step in chosen for site in step.sites if site.multiplies}
        return Allowance(
            len(layers) / max(len(products), 1),
            sum(site.multiplications() for site in layers) / all_arithmetic,
            sum(step.sites[0].weight.numel() for step in chosen if step.part == "weights") / all_weights,
        )

    def worth(step: Step) -> float:
        price = shares([step])
        return step.gain / (max(price.layers / allowance.layers, price.weights / allowance.weights) + 1e-9)

    more: list[Step] = []
    for step in sorted((step for step in steps if step not in taken), key=worth, reverse=True):
        if wanted <= 0:
            break
        used = shares([*taken, *more, step])
        if all(share <= limit for share, limit in zip(vars(used).values(), vars(allowance).values(), strict=True)):
            more.append(step)
            wanted -= step.gain
    return more
