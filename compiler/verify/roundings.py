"""Where a graph rounds its activations, and how far a correct program may be from the exact value there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler.common.agreement import MASK_MAGNITUDE, decibels
from compiler.graph.interpreter import call
from compiler.graph.ir import Graph, Kwargs, Node, Ref, fixed_refs
from compiler.graph.op_sets import CHOOSE_QPARAMS, DEQUANTIZE, PER_CHANNEL, QUANTIZE
from compiler.graph.passes.batch_norms import CONVOLUTIONS
from compiler.graph.torch_internals import aten, may_alias
from compiler.graph.trees import map_leaves
from compiler.lowering.registry import RULES

Tensor = torch.Tensor

_ATTENTION = aten.scaled_dot_product_attention.default
_CASTS = (aten._to_copy, aten.to, aten.type_as)
_CLAMPS = (aten.relu, aten.clamp, aten.hardtanh)
# By op, where its bias is among its first three arguments.
_BIAS_AT = {aten.linear.default: 2, aten.addmm.default: 0} | dict.fromkeys(CONVOLUTIONS, 2)
# A zero point may be the one that inputs this share of their range higher or lower would get.
_RANGE_NUDGE = 1e-4


@dataclass
class Rounded:
    """One result of a program, beside the exact value. A correct one is within `step / 2 + hidden` of it."""

    exact: Tensor
    actual: Tensor
    step: Tensor | float = 0.0
    # What roundings inside the op may add.
    hidden: Tensor | float = 0.0

    def sqnr(self) -> float:
        """An estimate of how closely the program had the exact value before it rounded, in dB.

        An error e, in steps, takes a share |e| of the values past the half step, and by |e| / 2 on average. So twice
        the mean excess estimates the mean of e squared. The excess's own square covers errors of more than a step.
        """
        distance = (self.actual - self.exact).abs_()
        distance[(self.actual == self.exact) | (self.actual.isnan() & self.exact.isnan())] = 0
        # Among few values, one that happens to lie on a tie would be taken for a trend.
        reach = self.step * (0.5 + min(0.02, 10 / distance.numel())) + self.hidden
        excess = torch.where(distance == 0, 0, (distance - reach).clamp_(min=0)).double()
        signal = torch.where(self.exact.abs() < MASK_MAGNITUDE, self.exact, 0).double().square().sum()
        return decibels(float(signal), float(torch.where(excess == 0, 0, excess * (excess + 2 * self.step)).sum()))


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def rounding_nodes(graph: Graph) -> list[Node]:
    """The ops that quantize an activation, or give one in a float of under 32 bits."""
    fixed = fixed_refs(graph)
    return [
        node
        for node in graph.nodes
        if node.results[0] not in fixed and (node.op.overloadpacket in QUANTIZE or _rounds_to_narrow(node))
    ]


def _rounds_to_narrow(node: Node) -> bool:
    dtype = node.results[0].dtype
    if not is_narrow(dtype) or node.op is aten.view.dtype:
        return False
    is_copy = may_alias(node.op) or node.op.overloadpacket is aten.clone
    return not is_copy or node.operands[0].dtype != dtype


def undoes_rounding(node: Node) -> bool:
    """Whether the op only gives the real numbers that rounded ones stand for."""
    is_cast = node.op.overloadpacket in _CASTS and is_narrow(node.args[0].dtype) > is_narrow(node.results[0].dtype)
    return is_cast or node.op.overloadpacket in DEQUANTIZE


def _moves(node: Node) -> bool:
    family = node.op.overloadpacket
    return family in _CASTS or (node.op in RULES and RULES[node.op].moves and family not in QUANTIZE | DEQUANTIZE)


def quantization_step(node: Node, args: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """A quantize op's scale and zero point, in shapes that broadcast to its operand."""
    scale, zero = (torch.as_tensor(0 if part is None else part).float() for part in args[1:3])
    if node.op.overloadpacket not in PER_CHANNEL:
        return scale, zero
    shape = [-1 if axis == args[3] % args[0].dim() else 1 for axis in range(args[0].dim())]
    return scale.reshape(shape), zero.reshape(shape)


class Roundings:
    """Finds, as `nodes`, the ops after which two correct programs may differ by more than a float's last bits."""

    def __init__(self, graph: Graph) -> None:
        self._producers, fixed, visible = graph.producers(), fixed_refs(graph), set(rounding_nodes(graph))
        self.nodes = {
            node: None
            for node in graph.nodes
            if node.results[0] not in fixed and 0 not in node.results[0].shape
            if node in visible
            or node.op.overloadpacket in CHOOSE_QPARAMS
            or (node.op is aten.round.default and visible)
            or self._hidden_type(node)
        }

    def compared(
        self, node: Node, args: tuple[Any, ...], kwargs: Kwargs, actual: Sequence[Tensor | None]
    ) -> Iterator[Rounded]:
        """The program's results for one of `nodes`, of which the unused ones may be None, beside the exact ones."""
        family = node.op.overloadpacket
        if family in QUANTIZE:
            (scale, zero), (low, high) = quantization_step(node, args), args[-3:-1]
            exact = args[0].float().clamp((low - zero) * scale, (high - zero) * scale)
            assert actual[0] is not None
            yield Rounded(exact, (actual[0].float() - zero) * scale, scale, self._bias_error(node.args[0]))
        elif family in CHOOSE_QPARAMS:
            yield from _scale_and_zero_point(node, args, kwargs, actual)
        elif node.op is aten.round.default:
            assert actual[0] is not None
            yield Rounded(args[0].float(), actual[0].float(), 1.0)
        else:
            args, kwargs = map_leaves(widened, (args, kwargs))
            results = call(node, args, kwargs)
            hidden = self._hidden_error(node, args, kwargs, results[0])
            for ref, exact, found in zip(node.results, results, actual, strict=True):
                if found is not None:
                    yield _in_type(exact.float(), found.float(), ref.dtype, hidden)

    def _sources(self, ref: object) -> Iterator[Ref]:
        """The tensor, and those that it is only a copy, a view or a cast of."""
        while isinstance(ref, Ref):
            yield ref
            node = self._producers.get(ref)
            ref = node.args[0] if node and node.args and _moves(node) else None

    def _narrow_type(self, ref: object) -> torch.dtype | None:
        return next((source.dtype for source in self._sources(ref) if is_narrow(source.dtype)), None)

    def _hidden_type(self, node: Node) -> torch.dtype | None:
        """Attention rounds its weights to the type of its values, and TOSA a convolution's sum to its operands'."""
        if node.op is _ATTENTION and self._narrow_type(node.args[0]):
            return self._narrow_type(node.args[2])
        if node.op in CONVOLUTIONS and self._narrow_type(node.args[1]):
            return self._narrow_type(node.args[0])
        return None

    def _hidden_error(self, node: Node, args: tuple[Any, ...], kwargs: Kwargs, exact: Tensor) -> Tensor | float:
        if (dtype := self._hidden_type(node)) is None:
            return 0.0
        if node.op is _ATTENTION:
            value, info = args[2].abs(), torch.finfo(dtype)
            (mixed,) = call(node, (*args[:2], value, *args[3:]), kwargs)
            return (mixed + info.tiny * value.shape[-2] * value.max()) * info.eps / 2
        bias = 0 if args[2] is None else args[2].reshape(-1, *[1] * (args[1].dim() - 2))
        return _spacing(exact - bias, dtype) / 2

    def _bias_error(self, ref: Ref) -> float:
        """A product of integers that is quantized next adds its bias in whole steps of the product."""
        node = self._producers.get(ref)
        if node is None:
            return 0.0
        if node.op in _BIAS_AT:
            factors = list(node.args[:3])
            bias = factors.pop(_BIAS_AT[node.op])
            return 0.0 if bias is None else math.prod(map(self._largest_scale, factors)) / 2
        if _moves(node) or node.op.overloadpacket in _CLAMPS:
            return max(map(self._bias_error, node.operands), default=0.0)
        return 0.0

    def _largest_scale(self, ref: Ref) -> float:
        *_, origin = self._sources(ref)
        node = self._producers.get(origin)
        if node is None or node.op.overloadpacket not in DEQUANTIZE:
            return 0.0
        scale = node.args[1].data if isinstance(node.args[1], Ref) else torch.tensor(node.args[1])
        return 0.0 if scale is None else float(scale.max())


def widened(leaf: object) -> object:
    """An argument of an op that computes in float32 what this one does in fewer bits."""
    if isinstance(leaf, Tensor) and is_narrow(leaf.dtype):
        return leaf.float()
    return torch.float32 if isinstance(leaf, torch.dtype) and is_narrow(leaf) else leaf


def _spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the type's neighbouring values, at each value of `x`."""
    info = torch.finfo(dtype)
    return torch.exp2(x.abs().clamp_(info.tiny, info.max).log2_().floor_()).mul_(info.eps)


def _in_type(exact: Tensor, actual: Tensor, dtype: torch.dtype, hidden: Tensor | float) -> Rounded:
    if not is_narrow(dtype):
        return Rounded(exact, actual, hidden=hidden)
    # Near the type's limit a value is a mask, which may overflow or not, and would drown every real error.
    limit = torch.finfo(dtype).max * (1 if dtype.itemsize == 1 else 0.5)
    masks = (exact.abs() >= limit) & (actual * exact.sign() >= limit)
    exact, actual = exact.masked_fill(masks, 0), actual.masked_fill(masks, 0)
    return Rounded(exact, actual, _spacing(torch.maximum(exact.abs(), actual.abs()), dtype), hidden)


def _scale_and_zero_point(
    node: Node, args: tuple[Any, ...], kwargs: Kwargs, actual: Sequence[Tensor | None]
) -> Iterator[Rounded]:
    x, (scale, zero) = args[0], actual
    if scale is not None:
        exact = call(node, args, kwargs)[0].float()
        yield Rounded(exact, scale.float().reshape(exact.shape), _spacing(exact, x.dtype) if is_narrow(x.dtype) else 0)
    if zero is not None:
        nudge = _RANGE_NUDGE * x.abs().max()
        low, high = (call(node, (x + sign * nudge, *args[1:]), kwargs)[1].float() for sign in (1, -1))
        yield Rounded((low + high) / 2, zero.float().reshape(low.shape), hidden=(high - low).abs() / 2)
