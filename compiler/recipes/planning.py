"""From a float graph and data to a plan: calibrate, search, and measure on data that neither saw."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from msgspec import structs

from compiler.data.batches import Batch, Data
from compiler.errors import InputError
from compiler.graph import op_sets
from compiler.graph.ir import Graph
from compiler.quantize.layers import Site, find_sites, prepared, without_kept
from compiler.quantize.plan import Plan
from compiler.quantize.rewrite import with_plan
from compiler.recipes import quality
from compiler.recipes.calibration import Statistics, gather_statistics
from compiler.recipes.drafting import Drafter, Step
from compiler.recipes.search import Goal, search, within_shares
from compiler.spec.quantization import LayerReport, QuantizationReport, QuantizedShare, RaisedLayer
from compiler.spec.recipes import RECIPES, Dtype
from compiler.spec.variant import Variant

# Limits in multiplications. BERT-base takes 1.4e10 for 128 tokens.
_CALIBRATION_WORK = 1.2e12
_SEARCH_WORK = 2.5e11
_BUILT_IN_WORK = 4e11
_MAX_CALIBRATION_BATCHES = 256
_MAX_SEARCH_BATCHES = 32


class Planner:
    """Plans one recipe for one graph. A kind of recipe that works another way overrides the public methods."""

    def __init__(self, graph: Graph, data: Data, variant: Variant) -> None:
        self.data, self.variant = data, variant
        self.recipe, self.budget = RECIPES[variant.recipe.name], variant.recipe.max_loss
        self.graph = self.prepared(graph)
        self.all_sites = find_sites(self.graph)
        self.sites = self.chosen_sites()
        self.searches = bool(self.sites) and self.budget is not None and data.calibration_source != "synthetic"
        # Why a layer is raised whatever the search finds, by its key.
        self.required: dict[str, str] = {}
        self.fitting, self.held_out = self._split_calibration()

    def plan(self) -> Plan:
        raised = self._search(self.budget) if self.searches and self.budget is not None else []
        plan = self.draft(raised)
        plan.report = self.report(plan, raised)
        if self.data.evaluation_source == "synthetic":
            plan.warnings.append(
                "quality was not measured on real data: give `calibration` or `evaluation` to judge it"
            )
        return plan

    def prepared(self, graph: Graph) -> Graph:
        if any(node.op.overloadpacket in op_sets.QUANTIZATION for node in graph.nodes):
            name = self.recipe.name
            raise InputError(f"the model is already quantized, so {name} does not apply. Use `quantize: none`.")
        return prepared(graph)

    def chosen_sites(self) -> list[Site]:
        self.require_real_calibration()
        sites = list(without_kept(self.all_sites, self.variant.recipe.keep_float).values())
        if not any(site.weight_at is not None for site in self.all_sites.values()):
            raise InputError(
                f"{self.recipe.name} has nothing to work on: the model has no matmul, convolution or embedding with "
                "float32 weights. Use `quantize: none`, or cast the model with .float()."
            )
        return sites

    def require_real_calibration(self) -> None:
        if self.recipe.needs_calibration and self.data.calibration_source == "synthetic" and self.budget is not None:
            raise InputError(
                f"{self.recipe.name} sets its scales from data, and the built-in samples for this model are synthetic. "
                "Give `calibration`, or set `max_loss: null` if you only want the IR."
            )

    @cached_property
    def drafter(self) -> Drafter:
        calibrates = self.recipe.needs_calibration or self.data.calibration_source == "user" or self.searches
        is_cast = self.recipe.weights is None or self.recipe.weights.is_cast
        return Drafter(self.recipe, self.sites, self._statistics if calibrates and self.sites and not is_cast else {})

    def draft(self, raised: Sequence[Step]) -> Plan:
        return self.drafter.plan(raised)

    def model(self, plan: Plan) -> quality.Model:
        return quality.runnable(with_plan(plan, self.graph))

    def steps(self) -> tuple[list[Step], float]:
        """What can be raised, and the estimated loss if nothing is."""
        steps = self.drafter.steps()
        return steps, sum(step.gain for step in steps)

    def goals(self, budget: float) -> list[Goal]:
        """Half of the budget, to leave room for data that the search has not seen, if that costs little. Then the
        budget itself, for anything that leaves most of the model as the recipe says."""
        little = (1, 1, 0.25) if self.drafter.scheme.dtype == Dtype.INT4 else (0.15, 0.5, 0.06)
        sites = self.drafter.sites
        return [within_shares(budget / 2, sites, *little), within_shares(budget, sites, 0.49, 0.49, 0.49)]

    def precision(self, plan: Plan, key: str) -> str:
        layer = plan.layers.get(key)
        if layer is None or layer.weight is None:
            return "float"
        dtype = plan.weights[layer.weight].scheme.dtype
        if layer.activations is None:
            return f"{dtype}-weight"
        mode = "dynamic" if layer.activations.dynamic else "static"
        return str(dtype) if layer.activations.is_cast else f"{dtype}-{mode}"

    def advice(self) -> str:
        more = "Try a wider recipe, `keep_float` for the most sensitive layers in the manifest, or a larger `max_loss`."
        is_own = self.data.calibration_source == "user"
        return more if is_own else f"Give `calibration` data like your real inputs. {more}"

    def report(self, plan: Plan, raised: Sequence[Step]) -> QuantizationReport:
        sites, raised_sites = list(self.all_sites.values()), {site for step in raised for site in step.sites}
        agreement = quality.layer_agreement(self.graph, with_plan(plan, self.graph), sites, self._evaluation()[0])
        report = self.basic_report(plan, raised, [site for site in sites if site.weight_at is not None], agreement)
        products = [site for site in sites if site.multiplies]
        as_asked = [site for site in products if site.key in plan.layers and site not in raised_sites]
        work = [sum(site.multiplications() for site in each) for each in (as_asked, products)]
        report.quantized_share = QuantizedShare(
            round(len(as_asked) / max(len(products), 1), 4), round(work[0] / max(work[1], 1), 4)
        )
        return report

    def basic_report(
        self, plan: Plan, raised: Sequence[Step], listed: Sequence[Site], agreement: dict[str, float | None]
    ) -> QuantizationReport:
        measured = quality.measure(quality.runnable(self.graph), self.model(plan), self._evaluation(), self.data)
        steps, total = self.steps()
        total, shares = total or 1, defaultdict[str, float](float)
        reasons = defaultdict(list, {key: [reason] for key, reason in self.required.items()})
        for step in steps:
            for site in step.sites:
                shares[site.key] += step.gain / total / len(step.sites)
        for step in raised:
            for site in step.sites:
                reasons[site.key].append(f"rounding its {step.part} was {step.gain / total:.1%} of the estimated loss")
        rounded = {key: round(share, 5) for key, share in shares.items()}
        return QuantizationReport(
            recipe=plan.recipe,
            **structs.asdict(quality.judge(measured, self.data, self.budget, self.advice())),
            calibration=self.data.calibration_source if self.drafter.statistics else None,
            raised=tuple(
                RaisedLayer(self.all_sites[key].name, self.precision(plan, key), "; ".join(why))
                for key, why in reasons.items()
            ),
            layers=tuple(
                LayerReport(s.name, self.precision(plan, s.key), agreement.get(s.key), rounded.get(s.key))
                for s in listed
            ),
        )

    @cached_property
    def _statistics(self) -> dict[str, Statistics]:
        compensates = self.recipe.weights is not None and self.recipe.weights.dtype == Dtype.INT4
        histograms = self.recipe.needs_calibration
        return gather_statistics(self.graph, self.sites, self.fitting, self.data.metric, histograms, compensates)

    def _search(self, budget: float) -> list[Step]:
        metric, batches, original = self.data.metric, self.held_out, quality.runnable(self.graph)
        references = [original(batch.inputs) for batch in batches]
        summaries = list(map(metric.summarize, references, batches))

        def loss_with(steps: Sequence[Step]) -> float:
            """The metric itself is noisy on so few samples, and the divergence can miss what the metric sees."""
            model, found, divergence = self.model(self.draft(steps)), [], 0.0
            for batch, reference in zip(batches, references, strict=True):
                outputs = model(batch.inputs)
                found.append(metric.summarize(outputs, batch))
                divergence += metric.divergence(reference, outputs, batch) / len(batches)
            return max(divergence, metric.compare(summaries, found).loss)

        if (loss := loss_with([])) <= budget / 2:
            return []
        self.drafter.statistics = self._statistics
        return search(*self.steps(), self.goals(budget), loss_with, loss)

    def _split_calibration(self) -> tuple[list[Batch], list[Batch]]:
        """Batches to fit scales on, and others for the search to measure on, where there are enough for both."""
        batches, sites = self.data.calibration, self.sites or list(self.all_sites.values())
        work = _CALIBRATION_WORK if self.data.calibration_source == "user" else _BUILT_IN_WORK
        indices, apart = range(len(batches)), self.searches and len(batches) >= 8
        held_out = quality.affordable(
            (indices[3::4] if apart else indices)[:_MAX_SEARCH_BATCHES], sites, _SEARCH_WORK, 3
        )
        others = [index for index in indices if not (apart and index in held_out)]
        fitting = quality.affordable(others, sites, work, 6)[:_MAX_CALIBRATION_BATCHES]
        return [batches[index] for index in fitting], [batches[index] for index in held_out]

    def _evaluation(self) -> Sequence[Batch]:
        """All of the user's batches, and as many of the built-in ones as is quick."""
        if self.data.evaluation_source == "user":
            return self.data.evaluation
        return quality.affordable(self.data.evaluation, list(self.all_sites.values()), _BUILT_IN_WORK, 8)
