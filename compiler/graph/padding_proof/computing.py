"""The rules for ops that compute: elementwise ops, reductions, products, attention, norms and loops."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch

from compiler.graph import op_sets
from compiler.graph.intervals import families
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.padding_proof import spans
from compiler.graph.padding_proof.analysis import Analysis, rule
from compiler.graph.padding_proof.facts import PLAIN, VALID, Axis, Fact, Layout, Reached, combined, joined
from compiler.graph.padding_proof.moving import axis_of, without_axes
from compiler.graph.padding_proof.spans import EITHER, FINITE, NONNEGATIVE, UNKNOWN, Span, exactly, finite_from, join
from compiler.graph.torch_internals import aten, quantized

# Models write "masked" as a large negative number. These are the least that count so, before a softmax and a maximum.
_SOFTMAX_MASK, _MAXIMUM_MASK = 1e3, 1e9
_SUMMED: Axis = 0


@rule(*families("where masked_fill to _to_copy __and__ __or__ __xor__ __lshift__ __rshift__ rsub floor_divide"))
@rule(*families("hardtanh leaky_relu elu gelu mish silu"))
def _elementwise(a: Analysis, node: Node, *_: Any) -> Fact:
    places = [place for place, x in enumerate(node.args) if isinstance(x, Ref | sympy.Basic)]
    if a.varies(node.kwargs):
        raise Reached

    def span(*found: Span) -> Span:
        given = dict(zip(places, found, strict=True))
        return spans.elementwise(node, [given.get(place, x) for place, x in enumerate(node.args)])

    return combined(span, *(a[node.args[place]] for place in places))


@rule(aten.type_as)
def _type_as(a: Analysis, node: Node, x: Ref, _: Ref) -> Fact:
    return a[x].mapped(lambda span: spans.elementwise(node, [span, FINITE]))


def _rowwise(a: Analysis, node: Node, mixed: Any, span: Callable[[Span], Span] = finite_from) -> Fact:
    """An op that mixes its first operand along some axes. Its other operands are weights."""
    if a.varies((node.args[1:], node.kwargs)) or any(a[x].layouts for x in node.operands[1:]):
        raise Reached
    return a[node.args[0]].beside(mixed).mapped(span)


def _after_first(x: Ref, count: int = 1) -> range:
    return range(count - len(x.shape), 0)


@rule(aten.layer_norm, aten.native_layer_norm)
def _layer_norm(a: Analysis, node: Node, x: Ref, shape: list[Any], weight: Any, bias: Any, eps: float, *_: Any) -> Fact:
    return _rowwise(a, node, range(-len(shape), 0), finite_from if eps > 0 else lambda _: UNKNOWN)


@rule(aten.group_norm, aten.native_group_norm)
def _group_norm(a: Analysis, node: Node, x: Ref, *_: Any) -> list[Fact | None]:
    if any(a[each].layouts for each in node.operands[1:]):
        raise Reached
    return [a[x].beside(_after_first(x)).mapped(finite_from), None, None]


@rule(aten.batch_norm, aten._native_batch_norm_legit_no_training)
def _batch_norm(a: Analysis, node: Node, x: Ref, *args: Any) -> list[Fact | None]:
    uses_batch = node.op.overloadpacket is aten.batch_norm and args[4]
    return [_rowwise(a, node, _after_first(x, 0) if uses_batch else [axis_of(x, 1)]), None, None]


def _spatial_rule(count: int) -> Callable[..., Fact]:
    return lambda a, node, *_: _rowwise(a, node, range(-count, 0))


for _count, _names in enumerate(
    (
        "upsample_linear1d",
        "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _adaptive_avg_pool2d "
        "adaptive_max_pool2d",
        "upsample_trilinear3d _adaptive_avg_pool3d adaptive_max_pool3d",
    ),
    1,
):
    _common = "avg_pool#d max_pool#d max_pool#d_with_indices adaptive_avg_pool#d upsample_nearest#d "
    _common += "_upsample_nearest_exact#d reflection_pad#d replication_pad#d "
    rule(*families(_common.replace("#", str(_count)) + _names))(_spatial_rule(_count))


@rule(aten.unfold)
def _unfold(a: Analysis, node: Node, x: Ref, dim: int, *_: Any) -> Fact:
    return _rowwise(a, node, [axis_of(x, dim)], join).moved(lambda axis: axis - 1)


@rule(aten._fft_c2c, aten._fft_c2r, aten._fft_r2c)
def _fourier(a: Analysis, node: Node, x: Ref, dims: list[int], *_: Any) -> Fact:
    return _rowwise(a, node, [axis_of(x, dim) for dim in dims])


@rule(aten.view_as_real, aten.view_as_complex)
def _complex_view(a: Analysis, node: Node, x: Ref) -> Fact:
    return a[x].moved(lambda axis: axis + len(x.shape) - len(node.results[0].shape))


@rule(*op_sets.PER_TENSOR, *op_sets.PER_TOKEN)
def _quantization(a: Analysis, node: Node, *_: Any) -> Fact:
    return combined(finite_from, *(a[x] for x in node.operands))


@rule(*op_sets.PER_CHANNEL)
def _per_channel(a: Analysis, node: Node, *_: Any) -> Fact:
    return _rowwise(a, node, [])


@rule(quantized.choose_qparams_per_token)
def _per_token(a: Analysis, node: Node, *_: Any) -> Fact:
    return _rowwise(a, node, [-1])


@rule(aten.sort, aten.topk)
def _sort(a: Analysis, node: Node, x: Ref, *args: Any) -> list[Fact | None]:
    dim = node.kwargs.get("dim", -1) if not args else args[node.op.overloadpacket is aten.topk]
    values = _rowwise(a, node, [axis_of(x, dim)], join)
    return [values, values.mapped(lambda _: NONNEGATIVE)]


def _reduction(a: Analysis, node: Node, is_neutral: Any, span: Callable[[Span, Span], Span]) -> Fact:
    x, dims = node.args[0], node.args[1] if len(node.args) > 1 else None
    dims = [dims] if type(dims) is int else dims if isinstance(dims, list | tuple) and dims else range(len(x.shape))
    fact, axes = a[x], [axis_of(x, dim) for dim in dims]
    for axis in axes:
        fact = fact.reduced(axis, is_neutral, span)
    return joined(fact) if len(node.results[0].shape) == len(x.shape) else without_axes(fact, axes)


def _is_zero(_: Span, padding: Span) -> bool:
    return padding.value == 0


def _total(valid: Span, padding: Span) -> Span:
    return spans.summed(join(valid, padding))


@rule(aten.sum)
def _sum(a: Analysis, node: Node, *_: Any) -> Fact:
    return _reduction(a, node, _is_zero, _total)


@rule(aten.any)
def _any(a: Analysis, node: Node, *_: Any) -> Fact:
    return _reduction(a, node, _is_zero, lambda *parts: exactly(0) if join(*parts).value == 0 else EITHER)


@rule(aten.prod)
def _prod(a: Analysis, node: Node, *_: Any) -> Fact:
    return _reduction(a, node, lambda _, padding: padding.value == 1, finite_from)


@rule(aten.mean)
def _mean(a: Analysis, node: Node, *_: Any) -> Fact:
    return _reduction(a, node, lambda *_: False, lambda x, _: Span(x.low, x.high, x.may_be_nan))


@rule(aten.var, aten.var_mean)
def _variance(a: Analysis, node: Node, *_: Any) -> list[Fact | None]:
    mean = _reduction(a, node, lambda *_: False, finite_from)
    return [mean.mapped(lambda x: NONNEGATIVE if x.is_finite else x), mean]


@rule(aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin)
def _extreme(a: Analysis, node: Node, x: Ref, *args: Any) -> Fact | list[Fact | None]:
    if args and isinstance(args[0], Ref):
        return combined(finite_from, a[x], a[args[0]])
    name = node.op.overloadpacket.__name__

    def never_wins(valid: Span, padding: Span) -> bool:
        best, least = (padding.high, valid.low) if "max" in name else (-padding.low, -valid.high)
        if best > least and best <= -_MAXIMUM_MASK and not padding.may_be_nan:
            a.rely_on_soft_mask(x)
        return best <= max(least, -_MAXIMUM_MASK) and not padding.may_be_nan

    values = _reduction(a, node, never_wins, join)
    if name in ("amax", "amin"):
        return values
    # The first of equal values wins, and a position is the same only if the padding comes after it.
    is_shifted = len(values.layouts) < len(a[x].layouts) and (
        a.on_left or not args or args[0] is None or a[x].layouts[axis_of(x, args[0])] != PLAIN
    )
    places = None if is_shifted else values.mapped(lambda _: NONNEGATIVE)
    return [places] if name.startswith("arg") else [values, places]


@rule(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp)
def _running(a: Analysis, node: Node, x: Ref, dim: int) -> Fact:
    fact, axis, is_sum = a[x], axis_of(x, dim), node.op.overloadpacket is aten.cumsum
    total = spans.summed if is_sum else finite_from
    if axis not in fact.layouts:
        return fact.mapped(total)
    if fact.layouts[axis].blocks != 1 or (a.on_left and not (is_sum and fact[{axis}].value == 0)):
        raise Reached
    return fact.along(axis, fact.layouts[axis], lambda *parts: (total(join(*parts)), total(join(*parts))))


def _softmax(a: Analysis, scores: Fact, axis: Axis, masked: Ref | None, is_safe: bool) -> Fact:
    """A safe softmax gives zeros for a row that is masked whole, where a plain one gives NaN."""

    def hides(valid: Span, padding: Span) -> bool:
        gap = math.inf if padding.value == -math.inf else padding.lowered_by - valid.lowered_by
        return gap >= _SOFTMAX_MASK and not padding.may_be_nan

    def weights(valid: Span, padding: Span) -> tuple[Span, Span]:
        if (row := join(valid, padding)).may_be_nan or row.low == math.inf or not (is_safe or row.is_finite):
            return UNKNOWN, UNKNOWN
        return EITHER, exactly(0) if axis in scores.layouts and hides(valid, padding) else EITHER

    if axis not in scores.layouts:
        return scores.mapped(lambda row: weights(row, row)[0])
    scores.reduced(axis, hides, join)
    if masked is not None and scores[{axis}].value != -math.inf:
        a.rely_on_soft_mask(masked)
    return scores.along(axis, scores.layouts[axis], weights)


@rule(aten.softmax, aten._softmax, aten._safe_softmax, aten.log_softmax, aten._log_softmax)
def _softmax_op(a: Analysis, node: Node, x: Ref, dim: int, *_: Any) -> Fact:
    weights = _softmax(a, a[x], axis_of(x, dim), x, node.op.overloadpacket is aten._safe_softmax)
    if "log" not in node.op.name():
        return weights
    return weights.mapped(lambda span: UNKNOWN if span.value == 0 else finite_from(span))


def _product(left: Fact, right: Fact) -> Fact:
    """The fact about the product of two stacks of matrices."""
    left = left.moved(lambda axis: _SUMMED if axis == -1 else axis)
    right = right.moved(lambda axis: _SUMMED if axis == -2 else axis)
    return combined(spans.times, left, right).reduced(_SUMMED, _is_zero, _total)


def _transposed(fact: Fact) -> Fact:
    return fact.moved(lambda axis: {-1: -2, -2: -1}.get(axis, axis))


@rule(aten.mm, aten.bmm, aten.matmul, aten._int_mm)
def _matmul(a: Analysis, node: Node, x: Ref, y: Ref) -> Fact:
    product = _product(a[x], _transposed(a[y]) if len(y.shape) == 1 else a[y])
    return without_axes(product, [axis for axis, operand in ((-2, x), (-1, y)) if len(operand.shape) == 1])


@rule(aten.linear)
def _linear(a: Analysis, node: Node, x: Ref, weight: Ref, bias: Ref | None) -> Fact:
    product = without_axes(_product(a[x], _transposed(a[weight])), [-1] * (len(weight.shape) == 1))
    return product if bias is None else combined(finite_from, product, a[bias])


@rule(aten.addmm, aten.baddbmm)
def _addmm(a: Analysis, node: Node, bias: Ref, x: Ref, y: Ref) -> Fact:
    beta, alpha = (a[node.kwargs.get(name, 1)] for name in ("beta", "alpha"))
    product = combined(spans.times, _product(a[x], a[y]), alpha)
    return combined(spans.plus, product, combined(spans.times, a[bias], beta))


@rule(aten.scaled_dot_product_attention)
def _attention(a: Analysis, node: Node, q: Ref, k: Ref, v: Ref, mask: Ref | None, _: float, is_causal: bool) -> Fact:
    if a.varies((node.kwargs, q.shape[-1])):
        raise Reached
    scores = _product(a[q], _transposed(a[k])).mapped(finite_from)
    if mask is not None:
        lowered = a[mask]
        if mask.dtype == torch.bool:
            lowered = lowered.mapped(lambda span: exactly(-math.inf) if span.value == 0 else Span(high=0))
        scores = combined(spans.plus, scores, lowered)
    if is_causal and scores.layouts.keys() & {-1, -2}:
        if a.on_left or q.shape[-2] != k.shape[-2] or {scores.layouts[-1], scores.layouts[-2]} != {PLAIN}:
            raise Reached
        future = Fact.by_region({-1: PLAIN, -2: PLAIN}, lambda at: exactly(-math.inf) if at == {-1} else Span(high=0))
        scores = combined(spans.plus, scores, future)
    return _product(_softmax(a, scores, -1, mask, is_safe=True), a[v]).mapped(finite_from)


@rule(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
def _convolution(
    a: Analysis, node: Node, x: Ref, weight: Ref, bias: Any, stride: Any, padding: Any, *rest: Any
) -> Fact:
    count = len(weight.shape) - 2
    is_transposed = node.op.overloadpacket is aten.convolution and rest[1]
    fact = _rowwise(a, node, range(-count - 1, 0) if is_transposed else [-count - 1], join)
    for axis in [axis for axis in fact.layouts if axis >= -count]:
        step, reach = (each[axis] if len(each) == count else each[0] for each in (stride, padding))
        layout = fact.layouts[axis]
        # Where a window passes the end, the unpadded call has zeros.
        spoiled = layout.spoiled + reach if layout.spoiled or fact[{axis}].value != 0 else 0
        if isinstance(padding, str) or layout.blocks != 1 or (step != 1 and (spoiled or a.on_left)):
            raise Reached
        fact = fact.along(axis, Layout(spoiled=spoiled), lambda *parts: (join(*parts), join(*parts)))
    return fact.mapped(finite_from)


@rule(op_sets.while_loop.overloadpacket)
def _loop(a: Analysis, node: Node, first: list[Ref], captured: list[Ref]) -> list[Fact | None]:
    """The facts about a loop's results, by induction: those that hold before a step must hold after it."""
    body: Graph = node.kwargs["body"]
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    given = {inner: a.facts[x] for inner, x in zip(inputs[len(first) :], captured, strict=True) if x in a.facts}
    given |= {inner: a[x] for inner, x in zip(inputs[len(first) :], captured, strict=True) if x.data is not None}
    stacks = _stacks_of_scan(a, node) if first[0] in a.culprits else None
    for span in (FINITE, UNKNOWN):
        assumed = [a[x].mapped(lambda _, span=span: span) for x in first[1:]]  # type: ignore[misc]
        step = Analysis(body, a.label, a.on_left, given | dict(zip(inputs[1:], assumed, strict=False)))
        following = [step[y] for y in outputs[1:]]
        if step.soft_masks or any(old.layouts != new.layouts for old, new in zip(assumed, following, strict=True)):
            raise Reached
        if all(each.is_finite for fact in (*following, *map(a.__getitem__, first[1:])) for each in fact.spans.values()):
            break
    if stacks is None:
        return [step[outputs[0]], *assumed]
    # The steps that only the padded call takes may compute anything.
    late = [fact if span is UNKNOWN or _is_total(step) else _unknown_padding(fact) for fact in assumed]
    return [None, *(fact if place in stacks else None for place, fact in enumerate(late, 1))]


def _is_total(step: Analysis) -> bool:
    """Whether the ops of a step give finite values on any finite operands, and its operands are finite."""
    partial = families("div log log2 log10 log1p sqrt rsqrt reciprocal pow")
    given = (span for x in step.graph.inputs.values() if x in step.facts for span in step.facts[x].spans.values())
    return all(span.is_finite for span in given) and not any(n.op.overloadpacket in partial for n in step.graph.nodes)


def _unknown_padding(fact: Fact) -> Fact:
    return replace(fact.mapped(lambda _: UNKNOWN), spans={**dict.fromkeys(fact.spans, UNKNOWN), VALID: FINITE})


def _stacks_of_scan(a: Analysis, node: Node) -> list[int]:
    """The places of the results that get their next row in each step of a loop over a varying size."""
    (first, captured), body = node.args, node.kwargs["body"]
    inputs, outputs = list(body.inputs.values()), list(body.outputs.values())
    made, outer = body.producers(), dict(zip(inputs[len(first) :], captured, strict=True))

    def arguments(ref: Any, *ops: Any, producers: dict[Ref, Node] = made) -> tuple[Any, ...]:
        found = producers.get(ref) if isinstance(ref, Ref) else None
        return (
            found.args if found is not None and found.op.overloadpacket in ops and "alpha" not in found.kwargs else ()
        )

    match arguments(outputs[0], aten.lt), arguments(outputs[1], aten.add):
        case (following, limit), (counter, one) if following is outputs[1] and counter is inputs[1] and not a.on_left:
            if a[first[1]][VALID].value != 0 or a[one][VALID].value != 1:
                raise Reached
        case _:
            raise Reached
    length = arguments(outer.get(limit), aten.scalar_tensor, aten.full, producers=a.graph.producers())[-1:] or (limit,)
    stacks = []
    for place, (stack, result) in enumerate(zip(inputs, outputs, strict=False)):
        match arguments(result, aten.index_copy):
            case (written, 0, index, _) if written is stack and stack.shape[:1] == length:
                while index is not counter and (moved := arguments(index, aten.reshape, aten.flatten, aten.to)):
                    index = moved[0]
                stacks += [place] * (index is counter)
    return stacks
