"""Mixed precision: promote as few layers as it takes to meet a budget."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.graph.layers import Site, sharing_weights
from compiler.quantize.drafting import Promotion

log = logging.getLogger("compiler")

_MAX_TRIALS = 6


@dataclass(frozen=True)
class Goal:
    """A loss to get under. Steps are taken in the order of their gain for their cost, as long as they are allowed."""

    loss: float
    cost: Callable[[Promotion], float] = lambda step: 1
    allows: Callable[[Sequence[Promotion]], bool] = lambda steps: True


def within_shares(loss: float, sites: Sequence[Site], layers: float, arithmetic: float, weights: float) -> Goal:
    """A goal for which at most these shares of the layers, of their arithmetic and of the weights are promoted."""
    products = [site for site in sites if site.multiplies]
    all_arithmetic = sum(site.multiplications() for site in products) or 1
    all_weights = sum(users[0].weight.numel() for users in sharing_weights(sites).values())

    def used(steps: Sequence[Promotion]) -> tuple[float, float, float]:
        promoted = {site for step in steps for site in step.sites if site.multiplies}
        return (
            len(promoted) / max(len(products), 1) / layers,
            sum(step.sites[0].weight.numel() for step in steps if step.part == "weights") / all_weights / weights,
            sum(site.multiplications() for site in promoted) / all_arithmetic / arithmetic,
        )

    return Goal(loss, lambda step: max(used([step])[:2]) + 1e-9, lambda steps: max(used(steps)) <= 1)


def search(
    steps: Sequence[Promotion],
    total: float,
    goals: Sequence[Goal],
    loss_with: Callable[[Sequence[Promotion]], float],
    first: float,
) -> list[Promotion]:
    """The steps to take. Their order comes from calibration's estimates, and their number from measurements.

    `total` is the estimated loss without any step, and `first` the measured one. Goals are tried in their order.
    """
    trials: list[tuple[list[Promotion], float]] = [([], first)]
    for goal in goals:
        ranked = sorted(steps, key=lambda step: step.gain / goal.cost(step), reverse=True)
        while trials[-1][1] > goal.loss and len(trials) <= _MAX_TRIALS:
            before, loss = trials[-1]
            # The estimates rank layers well, but need scaling to the loss that was measured.
            wanted, taken = (total - sum(step.gain for step in before)) * (1 - 0.85 * goal.loss / loss), list(before)
            for step in ranked:
                if wanted > 0 and step not in taken and goal.allows([*taken, step]):
                    taken.append(step)
                    wanted -= step.gain
            if taken == before:
                break
            trials.append((taken, loss := loss_with(taken)))
            log.info("search: loss %.2f%% with %d promoted, aiming at %.2f%%", 100 * loss, len(taken), 100 * goal.loss)
    least = min(loss for _, loss in trials)
    return next(taken for taken, loss in trials if loss <= max(least * 1.05, min(goal.loss for goal in goals)))
