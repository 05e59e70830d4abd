"""The plan for `int8-integer`: int8-static's weights and scales, every tensor's range, and what to widen."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from compiler.data.batches import Batch, Data
from compiler.errors import InputError
from compiler.frontend.subject import Subject
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.op_sets import QUANTIZE
from compiler.lowering.integer.canonical import is_quantized, prepared, tensor_keys
from compiler.lowering.integer.fixed import HEADROOM
from compiler.lowering.integer.matmul import WIDENED
from compiler.quantize.layers import Site, find_sites, without_kept
from compiler.quantize.plan import Layer, Plan
from compiler.recipes import planner, quality
from compiler.recipes.calibration import gather_statistics, real_rows
from compiler.recipes.drafting import Drafter
from compiler.recipes.integer.float_distance import require_near_float, with_rounded_attention
from compiler.recipes.integer.rewrite import simulate, with_plan
from compiler.spec.variant import Variant

log = logging.getLogger("compiler")

_MAX_TRIALS = 5
_CHECKED_BATCHES = 4
_RANKING_BATCHES = 2
# A layer whose rounding is less than this share of the estimated loss is never widened.
_LEAST_SHARE = 0.002


def make_plan(graph: Graph, subject: Subject, variant: Variant) -> Plan:
    graph, data = prepared(graph), subject.data()
    arrived_quantized = is_quantized(graph)
    if not arrived_quantized:
        planner.require_real_calibration(data, variant)
    elif variant.recipe.keep_float or any(_is_dynamic(node) for node in graph.nodes):
        raise InputError(
            "int8-integer takes a quantized model as it is, so its scales must be static, and `keep_float` does not "
            "apply. Use `quantize: none`, or start from the float model."
        )
    everything = find_sites(graph)
    sites = [] if arrived_quantized else [site for site in everything.values() if site.kind != "bank"]
    is_real = data.calibration_source != "synthetic"
    searches = bool(sites) and is_real and variant.recipe.max_loss is not None
    fitting, held_out = planner.split_calibration(data, list(everything.values()), searches)
    ranges = _ranges(graph, [*fitting, *held_out]) if is_real or variant.recipe.max_loss is None else {}
    extras = {
        "extensions": variant.target.tosa_extensions,
        "ranges": {key: ranges[ref] for ref, key in tensor_keys(graph).items() if ref in ranges},
    }
    with_plan(Plan("int8-integer", extras=extras), graph)  # refuse what has no integer form before the long work
    statistics = gather_statistics(graph, sites, fitting, data.metric, with_histograms=True) if sites else {}
    drafter = Drafter("int8-static", [site for site in sites if site.key in statistics], statistics)

    # There is no float to keep a layer in, so `keep_float` gives it the most that there is.
    spared = without_kept(everything, variant.recipe.keep_float)
    reasons = {
        site.key: "`keep_float` names it" for site in sites if site.key not in spared and site.kind != "embedding"
    }
    draft = partial(_draft, drafter, sites, extras)
    gains, unavoidable = _gains(graph, drafter, sites if searches else [], ranges, held_out, data)
    total = sum(gains.values()) + unavoidable or 1
    if searches and variant.recipe.max_loss is not None:
        loss_with = _measurer(graph, held_out, data, lambda keys: draft([*reasons, *keys]))
        found = _search(
            {k: gain for k, gain in gains.items() if k not in reasons},
            unavoidable,
            loss_with,
            variant.recipe.max_loss / 2,
        )
        reasons |= {
            key: f"rounding its activations was {gains[key] / total:.1%} of the estimated loss" for key in found
        }

    plan = draft(list(reasons))
    integer = with_plan(plan, graph)
    distances = require_near_float(graph, plan, integer, held_out[:_CHECKED_BATCHES])
    batches = planner.evaluation_batches(data, list(everything.values()))
    measured = quality.measure(partial(run, graph), partial(simulate, integer), batches, data)
    advice = "Give more `calibration` data like your real inputs, or use int8-static or a larger `max_loss`."
    plan.report = {
        "recipe": plan.recipe,
        **quality.verdict(measured, data, variant.recipe.max_loss, advice),
        "calibration": data.calibration_source if ranges else None,
        "sqnr_to_model_db": distances,
        "raised": [
            {"name": everything[k].name, "precision": _precision(plan, k), "reason": why} for k, why in reasons.items()
        ],
        "layers": [
            {
                "name": site.name,
                "precision": _precision(plan, key),
                "sqnr_db": None,
                "sensitivity": round(gains[key] / total, 5) if key in gains else None,
            }
            for key, site in everything.items()
        ],
    }
    if data.evaluation_source == "synthetic":
        plan.warnings.append("quality was not measured on real data: give `calibration` or `evaluation` to judge it")
    return plan


def _is_dynamic(node: Node) -> bool:
    return node.op.overloadpacket in QUANTIZE and isinstance(node.args[1], Ref) and node.args[1].data is None


def _precision(plan: Plan, key: str) -> str:
    return "int16-activations" if key in plan.layers and plan.layers[key].activations == WIDENED else "int8-integer"


def _ranges(graph: Graph, batches: Sequence[Batch]) -> dict[Ref, list[float]]:
    """The lowest and highest finite value of each float tensor, without padding where its shape shows that."""
    ranges: dict[Ref, list[float]] = {}

    def observe(batch: Batch, refs: Sequence[Ref], tensors: Sequence[torch.Tensor]) -> None:
        for ref, tensor in zip(refs, tensors, strict=True):
            if not tensor.is_floating_point():
                continue
            if batch.masks and tensor.dim() > 1:
                has_heads = tensor.dim() == 4 and any(tensor.shape[::2] == mask.shape for mask in batch.masks)
                tensor = real_rows(tensor.transpose(1, 2).flatten(2) if has_heads else tensor, -1, batch)
            ends = torch.stack(tensor.aminmax()) if tensor.numel() else tensor
            if not ends.isfinite().all():
                ends = tensor[tensor.isfinite()]
            if ends.numel():
                low, high = ranges.get(ref, (float("inf"), -float("inf")))
                ranges[ref] = [min(low, float(ends.min())), max(high, float(ends.max()))]

    def execute(batch: Batch, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[torch.Tensor]:
        results = call(node, args, kwargs)
        observe(batch, node.results, results)
        return results

    for batch in batches:
        observe(batch, list(graph.inputs.values()), batch.inputs)
        run(graph, batch.inputs, partial(execute, batch))
    return ranges


def _draft(drafter: Drafter, sites: Sequence[Site], extras: dict[str, Any], widened: Sequence[str]) -> Plan:
    plan = replace(drafter.plan(), recipe="int8-integer", extras=extras)
    for site in sites:
        if site.kind == "attention":
            plan.layers[site.key] = Layer(None, WIDENED if site.key in widened else "static")
        elif site.key in widened:
            peak = max(map(abs, drafter.statistics[site.key].reach(drafter.smoothing[site.key]))) or 1
            scale = peak * HEADROOM[torch.int16] / 32767
            plan.layers[site.key] = replace(plan.layers[site.key], activations=WIDENED, scale=scale, zero_point=0)
    return plan


def _gains(
    graph: Graph, drafter: Drafter, sites: Sequence[Site], ranges: dict[Ref, Any], batches: Sequence[Batch], data: Data
) -> tuple[dict[str, float], float]:
    """The loss that widening each layer would save, and the loss from the weights, which nothing saves."""
    steps = drafter.steps()
    gains = {step.sites[0].key: step.gain for step in steps if step.part == "activations"}
    products = [site for site in sites if site.kind == "attention"]
    for batch in batches[:_RANKING_BATCHES] if products else ():
        expected = run(graph, batch.inputs)
        for site in products:
            actual = with_rounded_attention(graph, [site.key], ranges)(batch.inputs)
            gains[site.key] = gains.get(site.key, 0) + data.metric.divergence(expected, actual, batch)
    return gains, sum(step.gain for step in steps if step.part == "weights")


def _measurer(
    graph: Graph, batches: Sequence[Batch], data: Data, draft: Callable[[Sequence[str]], Plan]
) -> Callable[[Sequence[str]], float]:
    references = [run(graph, batch.inputs) for batch in batches]
    summaries = list(map(data.metric.summarize, references, batches))

    def loss_with(widened: Sequence[str]) -> float:
        integer, found, divergence = with_plan(draft(widened), graph), [], 0.0
        for batch, reference in zip(batches, references, strict=True):
            outputs = simulate(integer, batch.inputs)
            found.append(data.metric.summarize(outputs, batch))
            divergence += data.metric.divergence(reference, outputs, batch) / len(batches)
        loss = max(divergence, data.metric.compare(summaries, found).loss)
        log.info("search: loss %.2f%% with %d layers widened", 100 * loss, len(widened))
        return loss

    return loss_with


def _search(
    gains: dict[str, float], unavoidable: float, loss_with: Callable[[Sequence[str]], float], goal: float
) -> list[str]:
    """The layers to widen. Their order comes from estimates, and their number from measurements."""
    remaining = sum(gains.values()) + unavoidable
    queue = [key for key in sorted(gains, key=gains.__getitem__) if gains[key] > _LEAST_SHARE * remaining]
    trials: list[tuple[list[str], float]] = [([], loss_with([]))]
    while trials[-1][1] > goal and queue and len(trials) <= _MAX_TRIALS:
        taken = list(trials[-1][0])
        enough = remaining * 0.85 * goal / trials[-1][1]
        while queue and remaining > enough:
            taken.append(queue.pop())
            remaining -= gains[taken[-1]]
        trials.append((taken, loss_with(taken)))
    least = min(loss for _, loss in trials)
    return next(taken for taken, loss in trials if loss <= max(least * 1.05, goal))
