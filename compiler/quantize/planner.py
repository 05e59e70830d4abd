"""From a float graph and data to a plan: calibrate, search, and measure on data that neither saw."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from msgspec import UNSET, UnsetType, structs

from compiler import progress
from compiler.data.batches import Batch, Data
from compiler.data.metrics import EveryOutput, Perplexity
from compiler.errors import InputError
from compiler.formats.base import format_of
from compiler.formats.matrices import require_supported, stored_bits
from compiler.graph import op_sets
from compiler.graph.interpreter import run_each
from compiler.graph.ir import Graph
from compiler.graph.layers import Site, find_sites, prepared, sharing_weights, without_kept
from compiler.graph.program import Outputs
from compiler.lowering.plan import Plan, Rotated
from compiler.quantize import quality
from compiler.quantize.calibration import Calibration, calibrate
from compiler.quantize.drafting import Drafter, Promotion
from compiler.quantize.fitting import Fit
from compiler.quantize.layer_agreement import layer_agreement
from compiler.quantize.outputs import OutputRanges
from compiler.quantize.overflow import overflowing_layers
from compiler.quantize.rewrite import shipped, with_plan
from compiler.quantize.search import Goal, search, within_shares
from compiler.spec.quality import Judgement, Quality
from compiler.spec.quantization import LayerReport, QuantizationReport, QuantizedShare, RaisedLayer
from compiler.spec.recipes import FP16, INT8_CHANNELS, RECIPES
from compiler.spec.variant import Variant

# Limits in multiplications. BERT-base takes 1.4e10 for 128 tokens.
_CALIBRATION_WORK = 1.2e12
_SEARCH_WORK = 2.5e11
_BUILT_IN_WORK = 4e11
_QUICK_WORK = 1e11
_MAX_CALIBRATION_BATCHES = 256
_MAX_SEARCH_BATCHES = 32
_LEAST_BATCHES, _LEAST_GPTQ_BATCHES = 6, 16
# Tokens or pixels, in every layer, that are enough to fit its scales, and to see that no search is needed.
_CALIBRATION_ROWS, _FIRST_LOOK_ROWS = 1000, 350
# Rows of an example that are enough to show how each output varies.
_LEAST_OBSERVATIONS = 8
_NOTABLE_SHARE = 0.05


class Planner:
    """Plans one recipe for one graph. A kind of recipe that works another way overrides the public methods.

    `folder` holds what would not fit in memory, and what a run that was killed had finished. `rotations` are those
    that the graph already has.
    """

    def __init__(self, graph: Graph, data: Data, variant: Variant, folder: Path, rotations: dict[str, Rotated]) -> None:
        self.data, self.variant, self.folder, self.rotations = data, variant, folder, rotations
        self.recipe, self.budget = RECIPES[variant.recipe.name], variant.recipe.max_loss
        self.graph = self.prepared(graph)
        self.all_sites = find_sites(self.graph)
        self.sites = self.chosen_sites()
        self.searches = bool(self.sites) and self.budget is not None and data.calibration_source != "synthetic"
        # Why a layer is promoted whatever the search finds, by its key.
        self.required: dict[str, str] = {}
        self.fitting, self.held_out = self._split_calibration()
        self._held_out_references: list[Outputs] = []

    def plan(self) -> Plan:
        if FP16 in (self.recipe.weights, self.recipe.activations):
            self._keep_overflowing_layers_in_float()
        promoted = self._search(self.budget) if self.budget is not None and self._is_hard else []
        plan = self.draft(promoted)
        plan.rotations = self.rotations
        plan.report = self.report(plan, promoted)
        plan.warnings += [warning for file in self.data.files for warning in file.warnings]
        plan.warnings += self._calibration.warnings if self.drafter.fits else []
        if self.data.evaluation_source == "synthetic" and plan.report.verdict == "unjudged":
            plan.warnings.append(
                "quality was not measured on real data: give `calibration` or `evaluation` to judge it"
            )
        return plan

    def fits_if_hard(self) -> dict[str, Fit]:
        """What a quick calibration learns of static inputs. Empty where there is no loss to cut, or no data."""
        if not self.recipe.needs_calibration or self.data.calibration_source == "synthetic":
            return {}
        if not self._uses_gptq:
            return self.drafter.fits if self._is_hard else {}
        recipe = replace(self.recipe, weights=INT8_CHANNELS)  # so that nothing waits for GPTQ
        return calibrate(self.graph, self.sites, self._quick_sample(), self.data.metric, recipe, self.folder).fits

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
        return Drafter(
            self.recipe, self.sites, self._calibration.fits if calibrates and not is_cast else {}, self.folder
        )

    def draft(self, promoted: Sequence[Promotion]) -> Plan:
        plan = self.drafter.plan(promoted)
        if self.variant.quantizes_outputs:
            self._output_ranges.add_to(plan)
        return plan

    def outputs(self, plan: Plan, batches: Sequence[Batch]) -> Iterable[Outputs]:
        """What the graph that ships gives."""
        return run_each(shipped(plan, self.graph), [batch.inputs for batch in batches])

    def steps(self) -> tuple[list[Promotion], float]:
        """What can be promoted, and the estimated loss if nothing is."""
        steps = self.drafter.steps()
        total = sum(step.gain for step in steps)
        if self._uses_gptq:  # beside such weights, few inputs lose enough to give up an int8 product for
            steps = [step for step in steps if step.part == "weights" or step.gain > _NOTABLE_SHARE * total]
        return steps, total

    def aim(self, budget: float) -> float:
        """The loss at which the search stops. What is fitted to data needs a wider margin for other data."""
        task = self.data.metric.task if isinstance(self.data.metric, EveryOutput) else self.data.metric
        # Perplexity counts each small error, most of which change no class and no ranking.
        is_fitted_perplexity = self.recipe.needs_calibration and isinstance(task, Perplexity)
        return budget / (6 if self._uses_gptq else 5 if is_fitted_perplexity else 2)

    def goals(self, budget: float) -> list[Goal]:
        """The aim, if that costs little. Then the budget, if that leaves most of the model as the recipe says."""
        sites, is_coarse = self.drafter.sites, format_of(self.drafter.scheme).is_coarse
        aim = within_shares(self.aim(budget), sites, *((1, 1, 0.28) if is_coarse else (0.15, 0.5, 0.06)))
        most, total = within_shares(budget, sites, 0.49, 0.49, 0.49), self.steps()[1]

        def is_dominant(steps: Sequence[Promotion]) -> bool:
            """A small model's tied head may be most of the loss, and yet more weights than the aim allows."""
            return len(steps) == 1 and steps[0].gain > total / 2 and most.allows(steps) and not aim.allows(steps)

        return [Goal(budget / 2, allows=is_dominant), aim, most] if is_coarse else [aim, most]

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

    def report(self, plan: Plan, promoted: Sequence[Promotion]) -> QuantizationReport:
        sites, promoted_sites = list(self.all_sites.values()), {site for step in promoted for site in step.sites}
        agreement = layer_agreement(self.graph, with_plan(plan, self.graph), sites, self._evaluation()[0])
        report = self.basic_report(plan, promoted, [site for site in sites if site.weight_at is not None], agreement)
        products = [site for site in sites if site.multiplies]
        as_asked = [site for site in products if site.key in plan.layers and site not in promoted_sites]
        work = [sum(site.multiplications() for site in each) for each in (as_asked, products)]
        report.quantized_share = QuantizedShare(
            round(len(as_asked) / max(len(products), 1), 4), round(work[0] / max(work[1], 1), 4)
        )
        return report

    def basic_report(
        self, plan: Plan, promoted: Sequence[Promotion], listed: Sequence[Site], agreement: dict[str, float | None]
    ) -> QuantizationReport:
        steps, total = self.steps()
        total, shares = total or 1, defaultdict[str, float](float)
        reasons = defaultdict(list, {key: [reason] for key, reason in self.required.items()})
        for step in steps:
            for site in step.sites:
                shares[site.key] += step.gain / total / len(step.sites)
        for step in promoted:
            for site in step.sites:
                reasons[site.key].append(f"rounding its {step.part} was {step.gain / total:.1%} of the estimated loss")
        sensitivities = {key: round(share, 5) for key, share in shares.items()}
        return QuantizationReport(
            recipe=plan.recipe,
            **structs.asdict(self._judge_only_sample(plan) or self._judge(plan)),
            calibration=self.data.calibration_source if self.drafter.fits else None,
            data=tuple(self.data.files),
            mean_bits=_mean_bits(plan, list(self.all_sites.values())),
            raised=tuple(
                RaisedLayer(self.all_sites[key].name, self.precision(plan, key), "; ".join(why))
                for key, why in reasons.items()
            ),
            layers=tuple(
                LayerReport(
                    s.name,
                    self.precision(plan, s.key),
                    agreement.get(s.key),
                    sensitivities.get(s.key),
                    self.rotations.get(s.key, Rotated()).input or UNSET,
                )
                for s in listed
            ),
        )

    @cached_property
    def _calibration(self) -> Calibration:
        return self._calibrated_on(self._fitting_sample())

    def _keep_overflowing_layers_in_float(self) -> None:
        is_given = self.data.calibration_source == "user"
        made_up = [*self.data.example, *quality.affordable(self.fitting, self.sites, _QUICK_WORK, 2)]
        self.required |= overflowing_layers(self.graph, self.sites, self._fitting_sample() if is_given else made_up)
        self.sites = [site for site in self.sites if site.key not in self.required]
        self.searches &= bool(self.sites)

    @cached_property
    def _output_ranges(self) -> OutputRanges:
        return OutputRanges(self.graph, self.sites, self.fitting)

    def _calibrated_on(self, batches: Sequence[Batch]) -> Calibration:
        return calibrate(self.graph, self.sites, batches, self.data.metric, self.recipe, self.folder)

    def _judge(self, plan: Plan) -> Judgement:
        """A few built-in samples can clear a plan, but it takes all of them to find it over the budget."""
        for batches in (self._evaluation(), self.data.evaluation):
            measured = quality.measure(self._references(batches), self.outputs(plan, batches), batches, self.data)
            judgement = quality.judge(measured, self.data, self.budget, self.advice())
            if judgement.verdict != "over" or len(batches) == len(self.data.evaluation):
                break
        return judgement

    def _judge_only_sample(self, plan: Plan) -> Judgement | None:
        """Without evaluation data, the user's one batch or example cannot clear a plan, but can find it too lossy."""
        is_given = self.data.calibration_source == "user"
        batches = self.data.calibration if is_given else self.data.example
        if self.data.evaluation_source != "synthetic" or self.budget is None or not batches:
            return None
        data = replace(self.data, evaluation_source="user")
        if isinstance(data.metric, EveryOutput):
            data.metric = replace(data.metric, least_observations=_LEAST_OBSERVATIONS)
        measured = quality.measure(self._references(batches), self.outputs(plan, batches), batches, data)
        advice = f"That is on {'the only calibration sample' if is_given else 'the example'}. {self.advice()}"
        judgement = quality.judge(measured, data, self.budget, advice)
        return judgement if judgement.verdict == "over" else None

    def _references(self, batches: Sequence[Batch]) -> Iterable[Outputs]:
        return run_each(self.graph, [batch.inputs for batch in batches])

    def _trial(self, steps: Sequence[Promotion], ends: Sequence[int]) -> Iterator[tuple[float, Quality]]:
        """The divergence and the metric, over the held-out batches up to each of `ends`."""
        metric, batches, references = self.data.metric, self.held_out, self._held_out_references
        plan, summaries, divergence = self.draft(steps), [], 0.0
        for start, end in pairwise([0, *ends]):
            references.extend(self._references(batches[len(references) : end]))
            found = progress.track(batches[start:end], "searching"), self.outputs(plan, batches[start:end])
            for batch, outputs, reference in zip(*found, references[start:end], strict=True):
                summaries.append([metric.summarize(each, batch) for each in (reference, outputs)])
                divergence += metric.divergence(reference, outputs, batch)
            yield divergence / end, metric.compare(*zip(*summaries, strict=True))

    def _loss_with(self, steps: Sequence[Promotion]) -> float:
        """The divergence can miss what the metric sees, and the metric is noisy on so few samples."""
        ((divergence, measured),) = self._trial(steps, [len(self.held_out)])
        return max(divergence, measured.loss)

    @cached_property
    def _first_loss(self) -> float:
        """The loss before any layer gets a higher precision. It is 0 if the first few batches are far below the aim."""
        count, far_below = len(self.held_out), self.aim(self.budget or 0) / 2
        few = self._batches_for(_FIRST_LOOK_ROWS, self.held_out, 3)
        ends = sorted({min(end, count) for end in (few, 2 * few, count)})
        for end, (divergence, measured) in zip(ends, self._trial([], ends), strict=True):
            if end < count and divergence <= far_below and measured.interval[0] <= far_below:
                return 0.0
        return max(divergence, measured.loss)

    @property
    def _is_hard(self) -> bool:
        return self.searches and self._first_loss > self.aim(self.budget or 0)

    def _search(self, budget: float) -> list[Promotion]:
        loss = self._first_loss
        if not self.drafter.fits or len(self._fitting_sample()) < len(self.fitting):
            # A model that is hard to quantize gets all the data before any of its layers is promoted.
            self._calibration = self._calibrated_on(self.fitting)
            self.drafter = Drafter(self.recipe, self.sites, self._calibration.fits, self.folder)
            loss = loss if self.drafter.scheme.is_cast else self._loss_with([])
        return search(*self.steps(), self.goals(budget), self._loss_with, loss)

    def _split_calibration(self) -> tuple[list[Batch], list[Batch]]:
        """Batches to fit scales on, and others for the search to measure on, where there are enough for both."""
        batches, sites = self.data.calibration, self.sites or list(self.all_sites.values())
        work = _CALIBRATION_WORK if self.data.calibration_source == "user" else _BUILT_IN_WORK
        indices, apart = range(len(batches)), self.searches and len(batches) >= 8
        candidates = (indices[3::4] if apart else indices)[:_MAX_SEARCH_BATCHES]
        held_out = quality.affordable(candidates, sites, _SEARCH_WORK, 3)
        others = [index for index in indices if not (apart and index in held_out)]
        least = _LEAST_GPTQ_BATCHES if self._uses_gptq else _LEAST_BATCHES
        fitting = quality.affordable(others, sites, work, least)[:_MAX_CALIBRATION_BATCHES]
        return [batches[index] for index in fitting], [batches[index] for index in held_out]

    @property
    def _uses_gptq(self) -> bool:
        return format_of(require_supported(self.recipe)).is_coarse

    def _fitting_sample(self) -> Sequence[Batch]:
        """GPTQ gains from every row, and a model that needed rotations is known to be hard."""
        return self.fitting if self._uses_gptq or self.rotations else self._quick_sample()

    def _quick_sample(self) -> Sequence[Batch]:
        enough = self._batches_for(_CALIBRATION_ROWS, self.fitting, _LEAST_BATCHES)
        return quality.affordable(self.fitting, self.sites, _QUICK_WORK, enough)

    def _batches_for(self, rows: int, batches: Sequence[Batch], least: int) -> int:
        """How many batches give every layer this many real rows. A classifier's head gets only one from each."""
        shares = [min((float(mask.float().mean()) for mask in batch.masks), default=1.0) for batch in batches]
        fewest = min((site.rows() for site in self.sites if site.multiplies), default=0) * sum(shares) / len(shares)
        return max(math.ceil(rows / max(fewest, 1)), least)

    def _evaluation(self) -> Sequence[Batch]:
        """All of the user's batches if there is a budget to judge by, and otherwise as many as is quick."""
        if self.budget is not None and self.data.evaluation_source == "user":
            return self.data.evaluation
        work, least = (_QUICK_WORK, 2) if self.budget is None else (_BUILT_IN_WORK, 8)
        return quality.affordable(self.data.evaluation, list(self.all_sites.values()), work, least)


def _mean_bits(plan: Plan, sites: Sequence[Site]) -> float | UnsetType:
    """The mean bits for each of the layers' weights, of which a tied one counts once.

    Unset for a model that arrived quantized.
    """
    counts = {owner: users[0].weight.numel() for owner, users in sharing_weights(sites).items()}
    bits = sum(stored_bits(plan.weights[key], n) if key in plan.weights else 32 * n for key, n in counts.items())
    return round(bits / sum(counts.values()), 2) if plan.weights else UNSET
