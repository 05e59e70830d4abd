"""From a float graph and data to a plan: calibrate, search, and measure on data that neither saw."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from compiler.data.batches import Batch, Data
from compiler.errors import InputError
from compiler.frontend.subject import Subject
from compiler.graph.ir import Graph
from compiler.quantize.layers import Site, find_sites, prepared, without_kept
from compiler.quantize.plan import Plan
from compiler.quantize.rewrite import with_plan
from compiler.quantize.rounding import HALF_TYPES
from compiler.recipes import quality
from compiler.recipes.calibration import Statistics, gather_statistics
from compiler.recipes.drafting import Drafter, Step
from compiler.recipes.search import search
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant

# Limits in multiplications. BERT-base takes 1.4e10 for 128 tokens.
_CALIBRATION_WORK = 1.2e12
_SEARCH_WORK = 2.5e11
_BUILT_IN_WORK = 4e11
_MAX_CALIBRATION_BATCHES = 256
_MAX_SEARCH_BATCHES = 32


def make_plan(graph: Graph, subject: Subject, variant: Variant) -> Plan:
    if RECIPES[variant.recipe.name].integer_only:
        from compiler.recipes.integer import planner

        return planner.make_plan(graph, subject, variant)
    if any("quantize" in node.op.name() for node in graph.nodes):
        raise InputError(
            f"the model is already quantized, so {variant.recipe.name} does not apply. Use `quantize: none`."
        )
    graph, data = prepared(graph), subject.data()
    require_real_calibration(data, variant)
    everything = find_sites(graph)
    sites = list(without_kept(everything, variant.recipe.keep_float).values())
    if not any(site.weight_at is not None for site in everything.values()):
        raise InputError(
            f"{variant.recipe.name} has nothing to work on: the model has no matmul, convolution or embedding with "
            "float32 weights. Use `quantize: none`, or cast the model with .float()."
        )
    drafter, raised = _tune(graph, sites, data, variant)
    plan = drafter.plan(raised)
    plan.report = _report(graph, plan, drafter, raised, data, variant)
    if data.evaluation_source == "synthetic":
        plan.warnings.append("quality was not measured on real data: give `calibration` or `evaluation` to judge it")
    return plan


def require_real_calibration(data: Data, variant: Variant) -> None:
    if (
        RECIPES[variant.recipe.name].needs_calibration
        and data.calibration_source == "synthetic"
        and variant.recipe.max_loss is not None
    ):
        raise InputError(
            f"{variant.recipe.name} sets its scales from data, and the built-in samples for this model are synthetic. "
            "Give `calibration`, or set `max_loss: null` if you only want the IR."
        )


def _tune(graph: Graph, sites: list[Site], data: Data, variant: Variant) -> tuple[Drafter, list[Step]]:
    recipe, budget = variant.recipe.name, variant.recipe.max_loss
    searches = budget is not None and data.calibration_source != "synthetic"
    fitting, held_out = split_calibration(data, sites, searches)

    @cache
    def statistics() -> dict[str, Statistics]:
        return gather_statistics(graph, sites, fitting, data.metric, recipe == "int8-static", recipe == "int4-weight")

    calibrates = RECIPES[recipe].needs_calibration or data.calibration_source == "user" or searches
    drafter = Drafter(recipe, sites, statistics() if calibrates and recipe not in HALF_TYPES else {})
    if budget is None or not searches:
        return drafter, []

    original = quality.runnable(graph)
    references = [original(batch.inputs) for batch in held_out]
    summaries = [data.metric.summarize(outputs, batch) for outputs, batch in zip(references, held_out, strict=True)]

    def loss_with(steps: Sequence[Step]) -> float:
        """The metric itself is noisy on so few samples, and the divergence can miss what the metric sees."""
        model, found, divergence = quality.runnable(with_plan(drafter.plan(steps), graph)), [], 0.0
        for batch, reference in zip(held_out, references, strict=True):
            outputs = model(batch.inputs)
            found.append(data.metric.summarize(outputs, batch))
            divergence += data.metric.divergence(reference, outputs, batch) / len(held_out)
        return max(divergence, data.metric.compare(summaries, found).loss)

    loss = loss_with([])
    if loss <= budget / 2:
        return drafter, []
    drafter.statistics = statistics()
    return drafter, search(drafter, loss_with, loss, budget)


def split_calibration(data: Data, sites: list[Site], searches: bool) -> tuple[Sequence[Batch], Sequence[Batch]]:
    """Batches to fit scales on, and others for the search to measure on, where there are enough for both."""
    work = _CALIBRATION_WORK if data.calibration_source == "user" else _BUILT_IN_WORK
    indices: Sequence[int] = range(len(data.calibration))
    held_out = indices[3::4] if searches and len(indices) >= 8 else indices
    held_out = quality.affordable(held_out[:_MAX_SEARCH_BATCHES], sites, _SEARCH_WORK, 3)
    others = [index for index in indices if index not in held_out or not searches or len(indices) < 8]
    fitting = quality.affordable(others, sites, work, 6)[:_MAX_CALIBRATION_BATCHES]
    return [data.calibration[index] for index in fitting], [data.calibration[index] for index in held_out]


def evaluation_batches(data: Data, sites: Sequence[Site]) -> Sequence[Batch]:
    """All of the user's, and as many of the built-in ones as is quick."""
    if data.evaluation_source == "user":
        return data.evaluation
    return quality.affordable(data.evaluation, sites, _BUILT_IN_WORK, 8)


def _report(
    graph: Graph, plan: Plan, drafter: Drafter, raised: list[Step], data: Data, variant: Variant
) -> dict[str, Any]:
    sites = list(find_sites(graph).values())
    by_key = {site.key: site for site in sites}
    quantized, batches = with_plan(plan, graph), evaluation_batches(data, sites)
    measured = quality.measure(quality.runnable(graph), quality.runnable(quantized), batches, data)
    agreement = quality.layer_agreement(graph, quantized, sites, batches[0])

    steps = drafter.steps()
    total = sum(step.gain for step in steps) or 1
    sensitivity = dict.fromkeys((site.key for step in steps for site in step.sites), 0.0)
    for step in steps:
        for site in step.sites:
            sensitivity[site.key] += step.gain / total / len(step.sites)
    reasons: dict[str, list[str]] = {}
    for step in raised:
        for site in step.sites:
            reasons.setdefault(site.key, []).append(
                f"rounding its {step.part} was {step.gain / total:.1%} of the estimated loss"
            )

    advice = "Try a wider recipe, `keep_float` for the most sensitive layers in the manifest, or a larger `max_loss`."
    if data.calibration_source != "user":
        advice = f"Give `calibration` data like your real inputs. {advice}"
    products = [site for site in sites if site.multiplies]
    as_asked = [s for s in products if s.key in plan.layers and s.key not in reasons]
    return {
        "recipe": plan.recipe,
        **quality.verdict(measured, data, variant.recipe.max_loss, advice),
        "calibration": data.calibration_source if drafter.statistics else None,
        "quantized_share": {
            "layers": round(len(as_asked) / max(len(products), 1), 4),
            "arithmetic": round(
                sum(s.multiplications() for s in as_asked) / max(sum(s.multiplications() for s in products), 1), 4
            ),
        },
        "raised": [
            {"name": by_key[key].name, "precision": _precision(plan, key), "reason": "; ".join(why)}
            for key, why in reasons.items()
        ],
        "layers": [
            {
                "name": site.name,
                "precision": _precision(plan, site.key),
                "sqnr_db": agreement.get(site.key),
                "sensitivity": round(sensitivity[site.key], 5) if site.key in sensitivity else None,
            }
            for site in sites
            if site.weight_at is not None
        ],
    }


def _precision(plan: Plan, key: str) -> str:
    layer = plan.layers.get(key)
    if layer is None or layer.weight is None:
        return "float"
    form = plan.weights[layer.weight].form
    if layer.activations == "float":
        return f"{form}-weight"
    return form if form in HALF_TYPES else f"{form}-{layer.activations}"
