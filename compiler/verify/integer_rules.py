"""Each op of an integer-only program against PyTorch's own op, on the program's own operands.

The program and its simulation come from the same rules, so their being equal cannot show a rule to be wrong. An op may
be as far from PyTorch's as the bits that it works in explain, which is measured by disturbing PyTorch's operands.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compiler.common.agreement import decibels, reported
from compiler.errors import VerificationError
from compiler.graph.interpreter import call
from compiler.graph.ir import Graph, Kwargs, Ref, map_refs
from compiler.graph.op_sets import QUANTIZE
from compiler.graph.torch_internals import aten
from compiler.graph.trees import map_leaves
from compiler.lowering.integer.canonical import is_quantized, prepared
from compiler.lowering.integer.fixed import HEADROOM, MASK_LEVEL, WIDE, Fixed
from compiler.lowering.integer.profile import Profile
from compiler.lowering.integer.weights import as_int8
from compiler.lowering.plan import Plan
from compiler.spec.verification import RuleAgreement
from compiler.verify.exported import Sample
from compiler.verify.integer_trace import ATTENTION, LAYERS, IntegerTrace, Simulation, TracedOp
from compiler.verify.roundings import quantization_step, widened

Tensor = torch.Tensor

_SOFTMAXES = (aten.softmax, aten._softmax, aten._safe_softmax)
# An op this close to PyTorch's is right whatever its bits: the tables of roots and exponentials cost about that.
_ENOUGH_DB = 60.0
# How much further off than the disturbed op a rule may be. The error of a few values varies more.
_MARGIN_DB, _MARGIN_OF_FEW_DB, _FEW_VALUES = 6.0, 15.0, 256


def check_rules(captured: Graph, plan: Plan, samples: Sequence[Sample]) -> RuleAgreement:
    """Checks each op of an integer program against PyTorch's.

    `samples` hold the inputs of the integer program. Raises at the first op that is wrong.
    """
    trace, worst = IntegerTrace(prepared(captured), plan), dict[str, float]()
    for index, sample in enumerate(samples):
        checker = _Checker(trace.simulated(list(sample.inputs.values())), is_quantized(captured))
        for step in trace.steps:
            for found in checker.compared(step):
                found.require(f"on sample {index}, the integer form of {step.node.op} in {step.node.origin}")
                name = step.node.op.overloadpacket.__name__
                worst[name] = min(worst.get(name, math.inf), decibels(found.signal, found.noise))
        for name, rounded in trace.outputs.items():
            found = checker.rounding("its rounding", trace.graph.outputs[name], [rounded])
            found.require(f"on sample {index}, the output {name}")
    return RuleAgreement(len(trace.steps), len(samples), {name: reported(worst[name]) for name in sorted(worst)})


@dataclass
class _Found:
    """Summed squares: of a tensor, of its error beyond its own rounding, and of the most that error may be."""

    what: str
    signal: float
    noise: float
    allowed: float

    def require(self, place: str) -> None:
        if not self.noise <= self.allowed:
            raise VerificationError(
                f"{place} is wrong: {self.what} agrees with PyTorch to {decibels(self.signal, self.noise):.1f} dB on "
                f"the same operands, and its bits explain {decibels(self.signal, self.allowed):.1f}. Use int8-static."
            )


@dataclass
class _Checker:
    simulation: Simulation
    has_rounded_weights: bool
    # A user may get a tensor by a shorter way, with another error than it has here. This is that error's size.
    fuzz: dict[Ref, float] = field(default_factory=dict)
    # What PyTorch gives for a tensor on the way through an 8-bit table, whose operand is rounded first.
    by_narrow_table: dict[Ref, Tensor] = field(default_factory=dict)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def compared(self, step: TracedOp) -> Iterator[_Found]:
        node, trace = step.node, self.simulation.trace
        operands = {ref: self.simulation.of(ref) for ref in node.operands}
        if not all(math.prod(ref.shape) for ref in (*node.operands, *node.results)):
            return
        for at, parts in step.factors.items():
            yield self.rounding(f"the rounding of its operand {at}", node.args[at], parts, _smoothing(step))
        yield from self._follow_narrow_tables(step, operands)
        exact = self._called(step, operands)
        inside = {ref: _clamped(x, trace.reals.get(ref)) for ref, x in operands.items()}
        is_inside = bool(step.factors) or all(map(torch.equal, inside.values(), operands.values()))
        clamped = exact if is_inside else self._called(step, inside)
        variants = list(self._variants(step, operands, exact))
        for at, ref in enumerate(node.results):
            others = [variant[at] for variant in variants]
            if ref in trace.reals or node.op.overloadpacket in QUANTIZE:
                yield self._real_result(step, ref, exact[at], clamped[at], others)
            elif ref in trace.values and len(node.results) == 1:  # a sort's order among equal values is its own
                sure = torch.stack([other == exact[at] for other in (clamped[at], *others)]).all(0)
                wrong = int((sure & (self.simulation.of(ref) != exact[at])).sum())
                yield _Found("its result", sure.numel(), wrong, int((~sure).sum()))

    def _follow_narrow_tables(self, step: TracedOp, operands: dict[Ref, Tensor]) -> Iterator[_Found]:
        trace, results = self.simulation.trace, step.node.results
        others = {ref: self.by_narrow_table[ref] for ref in operands if ref in self.by_narrow_table}
        if index := trace.narrow_indices.get(results[0]):
            source, curve = trace.curves[results[0]]
            yield self.rounding("the rounding of its operand", source, [index])
            self.by_narrow_table[results[0]] = curve(self.simulation.real(index))
        elif others and results[0] in trace.reals and trace.reals[results[0]].narrowing and not step.factors:
            self.by_narrow_table.update(zip(results, self._called(step, operands | others), strict=True))

    def rounding(self, what: str, ref: Ref, parts: list[Fixed], smoothing: Tensor | float = 1.0) -> _Found:
        """Checks that the parts sum to the quantized value that is nearest to the tensor divided by `smoothing`."""
        low = sum((torch.iinfo(x.values.dtype).min - x.zero) * float(x.scale) for x in parts)
        high = sum((torch.iinfo(x.values.dtype).max - x.zero) * float(x.scale) for x in parts)
        exact, spacing = (self.simulation.of(ref) / smoothing).clamp(low, high), min(float(x.scale) for x in parts)
        distance = (self._sum(parts) - exact).abs()
        if (other := self.by_narrow_table.get(ref)) is not None:
            distance = distance.fmin((self._sum(parts) - (other / smoothing).clamp(low, high)).abs())
        error = distance - 0.51 * spacing - 4 * self.fuzz.get(ref, 0) / smoothing
        signal = _power(exact)
        return _Found(what, signal, _power(error.clamp(min=0)), _least(signal))

    def _real_result(self, step: TracedOp, ref: Ref, exact: Tensor, clamped: Tensor, variants: list[Tensor]) -> _Found:
        x, actual = self.simulation.trace.reals.get(ref), self.simulation.of(ref).float()
        if x is not None and x.masked is not None:  # any large negative number is a mask
            exact, clamped, actual, *variants = (y.clamp(min=MASK_LEVEL) for y in (exact, clamped, actual, *variants))
        # Beyond the range that calibration saw, a rule may saturate.
        beyond = (exact - clamped).abs() + (exact - _clamped(exact, x)).abs()
        error = (actual - exact).abs() - 0.51 * (1 if x is None else x.scale.float()) - 2 * beyond
        # Left out: a row that is masked throughout, and a value that a change in its operands' last bit would ruin.
        known = torch.stack([y.isfinite() for y in (exact, clamped, *variants)]).all(0)
        explained = sum(_power((variant - exact)[known]) for variant in variants)
        if x is not None:
            own = self._spacing(step, x, exact) ** 2 / 12 + (x.error * (4 if self._profile.rounds_tables else 1)) ** 2
            explained += own * exact.numel()
            if x.narrowing or ref in self.simulation.trace.curves:
                self.fuzz[ref] = math.sqrt(explained / exact.numel() + float(x.scale.max()) ** 2 / 12)
        signal = _power(exact[known & (exact > MASK_LEVEL)] if x and x.masked is not None else exact[known])
        margin = _MARGIN_DB if exact.numel() >= _FEW_VALUES else _MARGIN_OF_FEW_DB
        allowed = explained * 10 ** (margin / 10) + _least(signal)
        return _Found("its result", signal, _power(error[known].clamp(min=0)), allowed)

    @property
    def _profile(self) -> Profile:
        return self.simulation.trace.b.profile

    def _sum(self, parts: list[Fixed]) -> Tensor:
        return torch.stack([self.simulation.real(x) for x in parts]).sum(0)

    def _arguments(self, step: TracedOp, operands: dict[Ref, Tensor]) -> tuple[list[Any], Kwargs]:
        """The arguments for PyTorch's op, with the factors and a layer's weights quantized as in the program."""
        args, kwargs = map_leaves(widened, map_refs(operands.__getitem__, (list(step.node.args), step.node.kwargs)))
        for at, parts in step.factors.items():
            args[at] = self._sum(parts)
        if step.planned is not None:
            weight, layer = step.planned.weight, step.planned.layer
            assert weight.scales is not None
            values = weight.values.float() * weight.scales.reshape(-1, *[1] * (weight.values.dim() - 1))
            if step.node.op.overloadpacket not in LAYERS:  # an embedding
                args[0] = values if weight.smoothing is None else values / weight.smoothing
            else:
                args[1] = values
                args[2] = (
                    args[2] if layer.correction is None else layer.correction + (0 if args[2] is None else args[2])
                )
        return args, kwargs

    def _called(self, step: TracedOp, operands: dict[Ref, Tensor]) -> Sequence[Tensor]:
        node, (args, kwargs) = step.node, self._arguments(step, operands)
        family = node.op.overloadpacket
        if family in QUANTIZE:  # in steps, without the rounding
            scale, zero = quantization_step(node, tuple(args))
            return [(args[0] / scale + zero).clamp(*args[-3:-1])]
        if family is ATTENTION:
            weights, value = _attention_weights(step, args, kwargs)
            return [weights @ value]
        results = call(node, tuple(args), kwargs)
        if family in _SOFTMAXES:
            return [results[0].masked_fill((args[0] <= MASK_LEVEL).all(args[1], keepdim=True), math.nan)]
        return results

    def _variants(
        self, step: TracedOp, operands: dict[Ref, Tensor], exact: Sequence[Tensor]
    ) -> Iterator[Sequence[Tensor]]:
        """PyTorch's results with each kind of error that a correct rule may have."""
        node, reals = step.node, self.simulation.trace.reals
        family = node.op.overloadpacket
        if family is ATTENTION:
            weights, value = _attention_weights(step, *self._arguments(step, operands))
            yield from ([coarse @ value] for coarse in self._coarse(weights, -1, step.is_wide))
        elif family in _SOFTMAXES:
            yield from ([coarse] for coarse in self._coarse(exact[0], node.args[1], step.bits > 8))
        if step.planned is None and (family in LAYERS or family is aten.embedding):
            weight = node.args[0 if family is aten.embedding else 1]
            if weight.data is not None and not (self.has_rounded_weights and _has_qparams(weight.data)):
                half_step = operands[weight].abs().max() / 254
                yield self._called(step, operands | {weight: operands[weight] + half_step * self._noise(weight)})
        factors = {node.args[at] for at in step.factors}
        sizes = {ref: self._size(step, ref, x) for ref, x in operands.items() if ref in reals and ref not in factors}
        if sizes:
            # Equal values are rounded alike, so their errors do not cancel in a sum as independent ones do.
            for noise in (self._noise, lambda ref: 0.5, lambda ref: -0.5):
                yield self._called(step, operands | {ref: operands[ref] + sizes[ref] * noise(ref) for ref in sizes})

    def _noise(self, ref: Ref) -> Tensor:
        return torch.randint(2, ref.shape, generator=self.generator) * 2.0 - 1

    def _size(self, step: TracedOp, ref: Ref, tensor: Tensor) -> Tensor:
        """The typical error with which the op may get this operand."""
        x = self.simulation.trace.reals[ref]
        # Where tensors are stored narrowly, a norm rounds the mean to its operand's own grid.
        rounds_mean = self._profile.storage_bits < 32 and step.summed > 1
        spacing = max(self._spacing(step, x, tensor), float(x.scale.max()) * rounds_mean)
        last_bits = tensor.abs().clamp(max=-MASK_LEVEL) * 2**-21
        return last_bits + math.sqrt(spacing**2 / 12 + self.fuzz.get(ref, 0) ** 2)

    def _spacing(self, step: TracedOp, x: Fixed, tensor: Tensor) -> float:
        """The coarsest step in which the op may hold this operand or result."""
        real = tensor[tensor.isfinite() & (tensor > MASK_LEVEL)] if x.observed is None else torch.tensor(x.observed)
        low, high = (min(float(real.min()), 0), max(float(real.max()), 0)) if real.numel() else (0, 0)
        # A product's narrow types hold its factors, which are known exactly.
        bits = 32 if step.factors or step.node.op.overloadpacket in QUANTIZE else step.bits
        if max(bits, self._profile.storage_bits) == 8:
            return (high - low) / 255
        if min(bits, x.bits) <= 16:
            return max(-low, high) * HEADROOM[torch.int16] / 32767
        # A sum needs room for all of its terms.
        terms = max(step.summed, *tensor.shape, 1)
        return max(-low, high) * HEADROOM[torch.int32] * terms / WIDE

    def _coarse(self, weights: Tensor, dim: int, is_wide: bool) -> Iterator[Tensor]:
        """A softmax's result from exponentials that are rounded, against the largest of their row."""
        if score_step := self._profile.score_step:
            noise = torch.rand(weights.shape, generator=self.generator) - 0.5
            yield weights * (noise * score_step * (not is_wide)).exp()
        spacing = weights.amax(dim, keepdim=True) * (HEADROOM[torch.int16] / 32767 if is_wide else 1 / 255)
        rounded = (weights / spacing).round() * spacing
        yield rounded
        yield rounded / rounded.sum(dim, keepdim=True)


def _attention_weights(step: TracedOp, args: list[Any], kwargs: Kwargs) -> tuple[Tensor, Tensor]:
    """PyTorch's attention weights, with NaN in a row that is masked throughout, and the values that they mix."""
    query, key, value, mask, *rest = args
    if mask is not None and mask.is_floating_point():
        mask = mask.masked_fill(mask <= MASK_LEVEL, -math.inf)
    identity = torch.eye(key.shape[-2]).expand(*key.shape[:-1], -1)
    (weights,) = call(step.node, (query, key, identity, mask, *rest), kwargs)
    if kwargs.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return weights / weights.sum(-1, keepdim=True), value


def _smoothing(step: TracedOp) -> Tensor | float:
    if step.planned is None or step.planned.weight.smoothing is None:
        return 1.0
    return step.planned.weight.smoothing.reshape(-1, *[1] * (step.planned.weight.values.dim() - 2))


def _has_qparams(weight: Tensor) -> bool:
    """Whether int8 holds the weight exactly, as it does those of a model that arrived quantized."""
    parts = as_int8(weight)
    exact = sum(part.values.flatten(1) * part.scales[:, None] for part in parts if part.scales is not None)
    return torch.allclose(torch.as_tensor(exact), weight.float().flatten(1), atol=1e-5 * float(weight.abs().max()))


def _clamped(tensor: Tensor, x: Fixed | None) -> Tensor:
    return tensor if x is None or x.observed is None or x.masked is not None else tensor.clamp(*x.observed)


def _power(tensor: Tensor) -> float:
    return float(tensor.double().square().sum())


def _least(signal: float) -> float:
    return signal * 10 ** (-_ENOUGH_DB / 10)
