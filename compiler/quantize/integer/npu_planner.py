"""The plan for an NPU: every tensor starts in 8 bits, and the search widens by loss saved for the cycles spent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from compiler.graph.ir import Node, Ref, numel
from compiler.graph.layers import Site, without_kept
from compiler.graph.torch_internals import aten
from compiler.lowering import curves
from compiler.lowering.integer.canonical import first_of_each, tensor_keys
from compiler.lowering.plan import Plan
from compiler.quantize.drafting import Promotion
from compiler.quantize.integer.planner import IntegerPlanner
from compiler.quantize.integer.rewrite import stored_tensors
from compiler.quantize.integer.sensitivity import estimated_losses
from compiler.quantize.search import Goal
from compiler.spec.devices import DEVICES
from compiler.spec.quantization import QuantizationReport

_RANKING_BATCHES = 6
# A step that saves less than this share of the loss that is left is never taken.
_LEAST_SHARE = 0.0005
# These take a scale for each channel of their result at no cost. After any other op, smoothing is an op of its own.
_SMOOTHING_FREELY = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.layer_norm, aten.native_layer_norm)
# That op costs as much as this many outputs of a linear layer, and must cut the error by as large a share.
_SMOOTHING_COST = 512
# The cycles that widening adds for each element, from Vela's estimates for an NPU of 256 MACs.
_ELEMENT_CYCLES = {16: 0.25, 32: 4.0}
_TABLE_CYCLES, _EMULATED_TABLE_CYCLES, _EMULATED_PRODUCT_CYCLES = 1.5, 12.0, 1.2


class Tensor(Site):
    """A tensor between two ops, as something that the search can widen and the report can name."""

    @property
    def name(self) -> str:
        module, op, ordinal = self.key.rsplit(":", 2) if self.key.count(":") > 1 else (self.key, "input", "0")
        return f"{module or '(top)'} ({op})" + f" #{int(ordinal) + 1}" * (ordinal != "0")


@dataclass(frozen=True)
class Widening(Promotion):
    bits: int
    cycles: float


class NpuPlanner(IntegerPlanner):
    def chosen_sites(self) -> list[Site]:
        self.device = DEVICES[self.variant.recipe.npu or ""]
        producers, users, sites = self.graph.producers(), self.graph.users(), super().chosen_sites()
        for site in (site for site in sites if site.multiplies):
            source = producers.get(site.input)
            if source and source.op.overloadpacket is aten.relu:
                source = producers.get(source.args[0])
            is_alone = all(user.op is site.node.op for user in users[site.input])
            if source is None or source.op.overloadpacket not in _SMOOTHING_FREELY or not is_alone:
                gain = 1.15 + _SMOOTHING_COST / len(site.weight)
                site.smoothing_gain = gain if site.kind == "linear" else float("inf")
        return sites

    def draft(self, raised: Sequence[Promotion]) -> Plan:
        plan, bits = super().draft(raised), dict.fromkeys(self._kept_tensors, 16)
        for step in raised:
            if isinstance(step, Widening) and isinstance(site := step.sites[0], Tensor):
                bits[site.key] = max(bits.get(site.key, 8), step.bits)
        return replace(plan, integer=replace(self.integer, bits=bits))

    def steps(self) -> tuple[list[Promotion], float]:
        steps, all_steps = list[Promotion](self._widenings), self.drafter.steps()
        for step in (step for step in all_steps if step.part == "activations"):
            steps.append(
                Widening(step.part, step.sites, step.gain, 16, step.sites[0].multiplications() / self.device.macs)
            )
        return steps, sum(step.gain for step in (*all_steps, *self._widenings))

    def goals(self, budget: float) -> list[Goal]:
        """A few tensors can ruin the first measurement, which then says nothing of how much else to widen. So the
        first goal takes only what the estimates themselves ask for."""
        total = self.steps()[1]

        def allows(enough: float, steps: Sequence[Promotion]) -> bool:
            left = total - sum(step.gain for step in steps[:-1])
            return left > enough and steps[-1].gain > _LEAST_SHARE * left and self.is_open(steps[-1])

        def cycles(step: Promotion) -> float:
            return cast(Widening, step).cycles + 1

        # A search that is needed at all aims low, since the first steps cost almost no cycles.
        # An estimate is a squared error, which is twice the loss.
        return [Goal(budget / 4, cycles, partial(allows, enough)) for enough in (budget / 2, 0)]

    def precision(self, plan: Plan, key: str) -> str:
        assert plan.integer is not None
        return f"int{plan.integer.bits[key]}" if key in plan.integer.bits else super().precision(plan, key)

    def report(self, plan: Plan, raised: Sequence[Promotion]) -> QuantizationReport:
        self.all_sites |= {site.key: site for step in raised for site in step.sites}
        return super().report(plan, raised)

    @cached_property
    def _tensors(self) -> dict[Ref, Site]:
        producers, users = self.graph.producers(), self.graph.users()
        keys = {
            ref: key for ref, key in first_of_each(tensor_keys(self.graph)).items() if ref in producers or users[ref]
        }
        return {ref: Tensor(key, "tensor", producers.get(ref) or users[ref][0], None) for ref, key in keys.items()}

    @cached_property
    def _kept_tensors(self) -> list[str]:
        """Those that the modules in `keep_float` make."""
        sites = {site.key: site for site in self._tensors.values()}
        return sorted(sites.keys() - without_kept(self.all_sites | sites, self.variant.recipe.keep_float).keys())

    @cached_property
    def _widenings(self) -> list[Widening]:
        """For tensors and products of activations, which the calibration of layers does not see."""
        if not self.searches:
            return []
        stored = stored_tensors(self.draft([]), self.graph)
        products = {site.node: site for site in self.sites if site.kind == "attention"}
        batches, users = self.fitting[:_RANKING_BATCHES], self.graph.users()
        losses = estimated_losses(self.graph, batches, self.data.metric, stored, products, self.ranges)
        steps = []
        for ref, (_, now) in stored.items():
            site = self._tensors[ref]
            for bits in (16, 32)[now // 16 :]:
                each = _ELEMENT_CYCLES[bits] + self._table_cycles(users[ref])
                cycles = numel(ref.shape) * each * 256 / min(self.device.macs, 256)
                steps.append(Widening("activations", (site,), losses[ref, bits // 2], bits, cycles))
        for node, site in products.items():
            steps.append(Widening("activations", (site,), losses[node], 16, self._product_cycles(node)))
        return steps

    def _table_cycles(self, users: Sequence[Node]) -> float:
        arithmetic = (aten.add, aten.sub, aten.mul, aten.relu, aten.clamp, aten.hardtanh)
        if not any(curves.is_pointwise(user) and user.op.overloadpacket not in arithmetic for user in users):
            return 0
        return _EMULATED_TABLE_CYCLES if "table" in self.device.int8_only else _TABLE_CYCLES

    def _product_cycles(self, node: Node) -> float:
        is_attention = node.op is aten.scaled_dot_product_attention.default
        depth = 2 * node.args[1].shape[-2] if is_attention else node.args[0].shape[-1]
        each = (
            3 / self.device.macs if self.device.has_matmul_unit else _EMULATED_PRODUCT_CYCLES * 256 / self.device.macs
        )
        return numel(node.results[0].shape) * depth * each
