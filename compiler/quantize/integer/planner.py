"""The plan of an integer-only recipe: static scales for the layers, every tensor's range, and what to widen."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from compiler.data.batches import Batch
from compiler.errors import InputError
from compiler.graph.interpreter import run
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.layers import Site, without_kept
from compiler.graph.op_sets import QUANTIZE
from compiler.graph.program import Outputs
from compiler.lowering.integer.canonical import is_quantized, prepared, tensor_keys
from compiler.lowering.integer.fixed import HEADROOM
from compiler.lowering.integer.matmul import WIDENED
from compiler.lowering.integer.spectra import spectral_nodes
from compiler.lowering.plan import IntegerPlan, Layer, Plan
from compiler.quantize.drafting import Promotion
from compiler.quantize.integer.float_distance import require_near_float, rounding
from compiler.quantize.integer.observation import observe
from compiler.quantize.integer.rewrite import simulate, with_plan
from compiler.quantize.planner import Planner
from compiler.quantize.search import Goal
from compiler.spec.quantization import QuantizationReport

_CHECKED_BATCHES = 4
_RANKING_BATCHES = 2
# A layer whose rounding is less than this share of the estimated loss is never widened.
_LEAST_SHARE = 0.002


class IntegerPlanner(Planner):
    def plan(self) -> Plan:
        is_real = self.data.calibration_source != "synthetic"
        batches = [*self.fitting, *self.held_out] if is_real or self.budget is None else []
        observed = observe(self.graph, batches)
        self.ranges, keys = observed.ranges, tensor_keys(self.graph)
        self.integer = IntegerPlan(
            {keys[ref]: ends for ref, ends in self.ranges.items()},
            self.variant.target.tosa_extensions,
            self.variant.recipe.npu,
            score_peaks={keys[ref]: peak for ref, peak in observed.score_peaks.items()},
            int32_outputs=observed.uneven_outputs(),
        )
        # Refuse what has no integer form before the long work.
        with_plan(Plan(self.recipe.name, integer=self.integer), self.graph)
        # There is no float to keep a layer in, so `keep_float` gives it the most that there is.
        spared = without_kept(self.all_sites, self.variant.recipe.keep_float)
        named = [site for site in self.sites if site.key not in spared and site.kind != "embedding"]
        self.required = {site.key: "`keep_float` names it" for site in named}
        return super().plan()

    def prepared(self, graph: Graph) -> Graph:
        return prepared(graph)

    def chosen_sites(self) -> list[Site]:
        if not is_quantized(self.graph):
            self.require_real_calibration()
            spectral = spectral_nodes(self.graph)  # these have no layer's tolerance for rounding
            return [site for site in self.all_sites.values() if site.kind != "bank" and site.node not in spectral]
        if self.variant.recipe.keep_float or any(_is_dynamic(node) for node in self.graph.nodes):
            raise InputError(
                f"{self.recipe.name} takes a quantized model as it is, so its scales must be static, and `keep_float` "
                "does not apply. Use `quantize: none`, or start from the float model."
            )
        return []

    def draft(self, raised: Sequence[Promotion]) -> Plan:
        plan = replace(self.drafter.plan(), integer=self.integer)
        widened = {*self.required, *(site.key for step in raised for site in step.sites)}
        for site in self.sites:
            if site.kind == "attention":
                plan.layers[site.key] = Layer(None, WIDENED if site.key in widened else self.recipe.activations)
            elif site.key in widened:
                scale = (max(map(abs, self.drafter.reach(site))) or 1) * HEADROOM[torch.int16] / 32767
                plan.layers[site.key] = replace(plan.layers[site.key], activations=WIDENED, scale=scale, zero_point=0)
        return plan

    def outputs(self, plan: Plan, batches: Sequence[Batch]) -> Iterable[Outputs]:
        integer = with_plan(plan, self.graph)
        return (simulate(integer, batch.inputs) for batch in batches)

    def steps(self) -> tuple[list[Promotion], float]:
        """Only activations are widened, so nothing saves the loss from the weights."""
        steps = [*self.drafter.steps(), *self._attention_steps]
        return [step for step in steps if step.part == "activations"], sum(step.gain for step in steps)

    def goals(self, budget: float) -> list[Goal]:
        least = _LEAST_SHARE * self.steps()[1]
        return [Goal(budget / 2, allows=lambda steps: steps[-1].gain > least and self.is_open(steps[-1]))]

    def is_open(self, step: Promotion) -> bool:
        """Whether the entry leaves it to the search. A wider attention would need a wider cache."""
        is_pinned = step.sites[0].kind == "attention" and self.variant.shapes.cache_dtype == "int8"
        return step.sites[0].key not in self.required and not is_pinned

    def precision(self, plan: Plan, key: str) -> str:
        is_wide = key in plan.layers and plan.layers[key].activations == WIDENED
        return "int16-activations" if is_wide else self.recipe.name

    def advice(self) -> str:
        return "Give more `calibration` data like your real inputs, or use int8-static or a larger `max_loss`."

    def report(self, plan: Plan, raised: Sequence[Promotion]) -> QuantizationReport:
        distances = require_near_float(self.graph, plan, self.held_out[:_CHECKED_BATCHES])
        report = self.basic_report(plan, raised, list(self.all_sites.values()), {})
        report.calibration, report.sqnr_to_model_db = self.data.calibration_source if self.ranges else None, distances
        return report

    @cached_property
    def _attention_steps(self) -> list[Promotion]:
        """Calibration does not see products of activations, so what their rounding loses is measured."""
        gains = {site: 0.0 for site in self.sites if site.kind == "attention" and self.searches}
        for batch in self.held_out[:_RANKING_BATCHES] if gains else ():
            expected = run(self.graph, batch.inputs)
            for site in gains:
                actual = rounding(self.graph, [site.key], self.ranges)(batch.inputs)
                gains[site] += self.data.metric.divergence(expected, actual, batch)
        return [Promotion("activations", (site,), gain) for site, gain in gains.items()]


def _is_dynamic(node: Node) -> bool:
    return node.op.overloadpacket in QUANTIZE and isinstance(node.args[1], Ref) and node.args[1].data is None
