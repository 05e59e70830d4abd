"""The plan of an integer-only recipe: static scales for the layers, every tensor's range, and what to widen."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import torch

from compiler.data.batches import Batch
from compiler.devices.npus import profile_of
from compiler.errors import InputError
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.layers import Site, without_kept
from compiler.graph.op_sets import QUANTIZE
from compiler.graph.program import Outputs
from compiler.lowering.integer.canonical import is_quantized, prepared, tensor_keys
from compiler.lowering.integer.fixed import HEADROOM
from compiler.lowering.integer.matmul import WIDENED
from compiler.lowering.integer.profile import Costs
from compiler.lowering.integer.spectra import spectral_nodes
from compiler.lowering.plan import IntegerPlan, Layer, Plan
from compiler.quantize.drafting import Promotion
from compiler.quantize.integer import widening
from compiler.quantize.integer.float_distance import require_near_float
from compiler.quantize.integer.observation import observe
from compiler.quantize.integer.rewrite import lowered, simulate, with_plan
from compiler.quantize.integer.sensitivity import estimated_losses
from compiler.quantize.integer.widening import Tensor, Widening
from compiler.quantize.planner import Planner
from compiler.quantize.search import Goal, within_shares
from compiler.spec.quantization import QuantizationReport
from compiler.spec.recipes import INT7_CHANNELS, Scheme

_CHECKED_BATCHES = 4
_RANKING_BATCHES = 6
# A step that saves less than this share of the loss that is left is never taken.
_LEAST_SHARE = 0.0005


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
            sites = [site for site in self.all_sites.values() if site.kind != "bank" and site.node not in spectral]
            widening.price_smoothing(self.graph, sites, self._costs)
            return sites
        if self.variant.recipe.keep_float or any(_is_dynamic(node) for node in self.graph.nodes):
            raise InputError(
                f"{self.recipe.name} takes a quantized model as it is, so its scales must be static, and `keep_float` "
                "does not apply. Use `quantize: none`, or start from the float model."
            )
        return []

    def draft(self, promoted: Sequence[Promotion]) -> Plan:
        bits = dict.fromkeys(self._kept_tensors, 16)
        for step in promoted:
            if isinstance(step, Widening) and isinstance(tensor := step.sites[0], Tensor):
                bits[tensor.key] = max(bits.get(tensor.key, 8), step.bits)
        of_weights = [*self._required_weights, *(step for step in promoted if step.part == "weights")]
        plan = replace(self.drafter.plan(of_weights), integer=replace(self.integer, bits=bits))
        # A linear layer has the key of its result, so widening that tensor widens the layer's input too.
        widened = {
            *self.required,
            *(site.key for step in promoted if step.part == "activations" for site in step.sites),
        }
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
        """A weight can go from four bits to eight, and no further."""
        done = {step.sites for step in self._required_weights}
        of_layers = [step for step in self.drafter.steps() if step.part == "activations" or step.sites not in done]
        widened = [widening.of_layer(step, self._costs) for step in of_layers if step.part == "activations"]
        widened += [widening.of_weight(step) for step in of_layers if step.part == "weights" and self._uses_gptq]
        return [*self._widenings, *widened], sum(step.gain for step in (*of_layers, *self._widenings))

    def aim(self, budget: float) -> float:
        return budget / 2

    def goals(self, budget: float) -> list[Goal]:
        """A few tensors can ruin the first measurement, which then says nothing of how much else to widen. So the
        first goal takes only what the estimates themselves ask for."""
        all_steps, total = self.steps()
        of_weights = sum(step.gain for step in all_steps if step.part == "weights")

        def allows(enough: float, steps: Sequence[Promotion]) -> bool:
            left = total - of_weights - sum(step.gain for step in steps[:-1])
            is_open = steps[-1].part == "activations" and self._is_open(steps[-1])
            return is_open and left > enough and steps[-1].gain > _LEAST_SHARE * left

        def cycles(step: Promotion) -> float:
            return cast(Widening, step).cycles + 1

        if self._uses_gptq:
            # Wider weights give up what the recipe is for, so they come last: a few, and more only to keep the budget.
            few, most = (within_shares(0, self.drafter.sites, 1, 1, share).allows for share in (0.05, 0.49))
            return [
                Goal(budget / 4, cycles, partial(allows, budget / 10)),
                Goal(budget / 4, cycles, lambda steps: steps[-1].part == "weights" and few(_of_weights(steps))),
                Goal(0.75 * budget, cycles, lambda steps: self._is_open(steps[-1]) and most(_of_weights(steps))),
            ]
        # A search that is needed at all aims low, since the first steps cost almost no cycles.
        # An estimate is a squared error, which is twice the loss.
        return [Goal(budget / 4, cycles, partial(allows, enough)) for enough in (budget / 2, 0)]

    def _is_open(self, step: Promotion) -> bool:
        """Whether the entry leaves it to the search. A wider attention would need a wider cache."""
        is_pinned = step.sites[0].kind == "attention" and self.variant.shapes.cache_dtype == "int8"
        return step.sites[0].key not in self.required and not is_pinned

    def precision(self, plan: Plan, key: str) -> str:
        if plan.integer and key in plan.integer.bits and key not in plan.layers:
            return f"int{plan.integer.bits[key]}"
        is_wide = key in plan.layers and plan.layers[key].activations == WIDENED
        weight = plan.weights.get(plan.layers[key].weight or "") if key in plan.layers else None
        if weight and weight.scheme.dtype != self.drafter.scheme.dtype:
            return f"{weight.scheme.dtype}-weights" + "-int16-activations" * is_wide
        return "int16-activations" if is_wide else self.recipe.name

    def advice(self) -> str:
        return "Give more `calibration` data like your real inputs, or use int8-static or a larger `max_loss`."

    def report(self, plan: Plan, promoted: Sequence[Promotion]) -> QuantizationReport:
        self.all_sites |= {s.key: s for step in promoted for s in step.sites if s.key not in self.all_sites}
        distances = require_near_float(self.graph, plan, self.held_out[:_CHECKED_BATCHES])
        report = self.basic_report(plan, promoted, list(self.all_sites.values()), {})
        report.calibration, report.sqnr_to_model_db = self.data.calibration_source if self.ranges else None, distances
        return report

    @cached_property
    def _costs(self) -> Costs:
        return profile_of(self.variant.recipe.npu).costs

    @cached_property
    def _required_weights(self) -> list[Promotion]:
        """The weights that get more bits in any case.

        A table for lookups takes a byte for each value whatever it holds. A head that is tied to it is stored once
        more, compressed, and is a step's largest layer: seven bits make it an eighth smaller, for little loss.
        """
        owners = self.drafter.owners.values() if self._uses_gptq else ()
        wide = (users for users in owners if any(s.kind == "embedding" or s.key in self.required for s in users))

        def scheme(users: Sequence[Site]) -> Scheme | None:
            is_head = any(site.multiplies for site in users) and not any(site.key in self.required for site in users)
            return INT7_CHANNELS if is_head and self.variant.recipe.npu else None

        return [Promotion("weights", tuple(users), 0, scheme=scheme(users)) for users in wide]

    @cached_property
    def _kept_tensors(self) -> list[str]:
        """The keys of the tensors that the modules in `keep_float` make."""
        sites = {site.key: site for site in widening.tensor_sites(self.graph).values()}
        return sorted(sites.keys() - without_kept(self.all_sites | sites, self.variant.recipe.keep_float).keys())

    @cached_property
    def _widenings(self) -> list[Widening]:
        """The ways to widen tensors and products of activations, which the calibration of layers does not see."""
        if not self.searches:
            return []
        _, stored = lowered(self.draft([]), self.graph)
        products = {site.node: site for site in self.sites if site.kind == "attention"}
        batches = self.fitting[:_RANKING_BATCHES] if stored or products else []
        losses = estimated_losses(self.graph, batches, self.data.metric, stored, products, self.ranges)
        return [
            *widening.of_tensors(self.graph, stored, losses, self._costs),
            *(widening.of_product(site, losses[node], self._costs) for node, site in products.items()),
        ]


def _of_weights(steps: Sequence[Promotion]) -> list[Promotion]:
    return [step for step in steps if step.part == "weights"]


def _is_dynamic(node: Node) -> bool:
    return node.op.overloadpacket in QUANTIZE and isinstance(node.args[1], Ref) and node.args[1].data is None
