"""Linear layers, convolutions, attention and embeddings: int8 operands, summed in int32.

An operand that needs 16 bits is split into two bytes, each with a product of its own, which needs no extension.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.formats.int8 import scale_and_zero_point
from compiler.formats.matrices import QuantizedMatrix
from compiler.graph.ir import numel
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.convolution import per_axis
from compiler.lowering.indexing import take
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.fixed import Fixed, Tensor, add, as_fixed, fixed, multiply, rescaled, times, unmasked
from compiler.lowering.integer.norms import by_rows, weights_and_norm, with_mask
from compiler.lowering.integer.shapes import moved
from compiler.lowering.integer.weights import as_int8
from compiler.lowering.matmul import share_heads
from compiler.lowering.plan import Layer
from compiler.lowering.qdq_fusion import spread_out
from compiler.lowering.registry import integer_rule
from compiler.primitives.primitive import P
from compiler.primitives.value import Value
from compiler.spec.recipes import INT16_STATIC

WIDENED = INT16_STATIC
_MAX_BIAS = 2**29
# What rounding to 16 bits leaves of a spectrum goes through the product too, in this many steps.
_REST_STEPS = 2**14


@dataclass(frozen=True)
class Planned:
    """A layer's weight argument, with what the plan says of the layer."""

    weight: QuantizedMatrix
    layer: Layer
    name: str


def int8_qparams(x: Fixed) -> tuple[float, int]:
    if x.observed is None:
        raise Refusal("the model does not quantize its input, so that needs `calibration`")
    return scale_and_zero_point(min(x.observed[0], 0), max(x.observed[1], 0))


def bytes_of(b: IntegerBuilder, x: Fixed, is_wide: bool, takes_int16: bool = False) -> list[Fixed]:
    """int8 tensors whose sum is `x`, or one of int16 for an op that takes that."""
    if unmasked(x).is_int8:
        return [x]
    if is_wide:
        scale = float(x.scale) if x.is_stored else x.reach(real.HEADROOM[torch.int16]) / 32767
        parts = _words(b, x, real.number(scale), scale, takes_int16)
        if not b.precision.is_spectral or x.values.fixed or x.is_stored:
            return parts
        rest = real.add(b, x, real.times(b, fixed(real.rescaled(b, x, scale, 0, torch.int16), scale), -1))
        return parts + _words(b, rest, real.number(scale / _REST_STEPS), scale / _REST_STEPS, takes_int16)
    scale, zero = int8_qparams(x)
    return [fixed(rescaled(b, x, scale, zero, torch.int8), scale, zero=zero)]


def _words(b: IntegerBuilder, x: Fixed, steps: Tensor, scale: float, takes_int16: bool) -> list[Fixed]:
    words = real.rescaled(b, x, steps, 0, torch.int16)
    if takes_int16:
        return [fixed(words, scale)]
    words = b.widen(words)
    high, low = (b.requantize(v, torch.ones(1), zero, torch.int8) for v, zero in ((words >> 8, 0), (words & 255, -128)))
    return [fixed(high, scale * 256), fixed(low, scale, zero=-128)]


def layer_input(b: IntegerBuilder, x: Any, weight: Any, trailing: int) -> list[Fixed]:
    """Smoothing costs nothing here: it is a scale for each channel in the `rescale` that makes the input."""
    x = unmasked(as_fixed(b, x))
    if not isinstance(weight, Planned):
        return bytes_of(b, x, b.precision.is_wide, b.takes_int16(P.CONV))
    layer, smoothing = weight.layer, weight.weight.smoothing
    is_wide = layer.activations == WIDENED
    if smoothing is None and (x.is_int8 or (is_wide and x.is_stored)):
        return bytes_of(b, x, is_wide, b.takes_int16(P.CONV))
    steps = real.number(layer.scale) * (1 if smoothing is None else smoothing.double().reshape(-1, *[1] * trailing))
    dtype = torch.int16 if is_wide else torch.int8
    if x.narrowing and x.narrowing(steps, layer.zero_point, dtype) is None:
        x = real.stored(b, x, 16)  # so that what lies between is not moved in 32 bits
    if is_wide:
        return _words(b, x, steps, layer.scale, b.takes_int16(P.CONV))
    return [fixed(real.rescaled(b, x, steps, layer.zero_point, dtype), layer.scale, zero=layer.zero_point)]


def _convolved(
    b: IntegerBuilder, inputs: list[Fixed], weight: Any, bias: Any, convolve: Callable[..., Value], trailing: int
) -> Fixed:
    """A layer's integer products, with its bias.

    `convolve(x, weight, bias, zero_point)` is one integer product, with `trailing` axes after its channels.
    """
    kernels = [weight.weight] if isinstance(weight, Planned) else as_int8(weight)
    offset = bias.double() if isinstance(bias, Tensor) else torch.zeros((), dtype=torch.float64)
    if isinstance(weight, Planned) and weight.layer.correction is not None:
        offset = offset + weight.layer.correction
    terms = []
    for x in inputs:
        for kernel in kernels:
            assert kernel.scales is not None
            values, scales = kernel.values, kernel.scales.double() * x.scale
            # Where the bias dwarfs the weights, as in a dead channel, they can do with fewer bits.
            coarsening = (offset.abs() / scales / _MAX_BIAS).ceil().clamp(min=1)
            if coarsening.max() > 1:
                values = (values / coarsening.reshape(-1, *[1] * (values.dim() - 1)).float()).round().to(torch.int8)
                scales = scales * coarsening
            steps = (offset / scales).round()
            limit = values.flatten(1).short().abs_().sum(1) * x.limit + steps.abs()
            _require_room(float(limit.max()), x)
            sums = convolve(x.values, b.const(values, getattr(weight, "name", "")), b.const(steps.int()), x.zero)
            channels = (-1, *[1] * trailing)
            terms.append(real.from_sums(b, sums, scales.reshape(channels), limit.reshape(channels)))
            offset = offset - steps * scales
    if isinstance(bias, Fixed):
        terms.append(moved(b, bias, lambda v: b.reshape(v, (*v.shape, *[1] * trailing))))
    return real.summed(b, terms)


def _require_room(limit: float, x: Fixed) -> None:
    if limit >= (2**47 if x.values.dtype == torch.int16 else 2**31):
        raise Refusal(f"its sums could reach {limit:.3g}, which would overflow the int32 accumulator; split the layer")


@integer_rule(aten.linear)
def linear(b: IntegerBuilder, x: Any, weight: Any, bias: Any) -> Fixed:
    """A linear layer as a 1x1 convolution, which has a bias and a zero point, and whose weights an NPU compresses."""
    if not isinstance(weight, Planned) and (not isinstance(weight, Tensor) or weight.dim() != 2):
        product = matmul(b, x, moved(b, as_fixed(b, weight), lambda v: b.move_axis(v, 0, -1)))
        return product if bias is None else add(b, product, bias)

    def convolve(values: Value, kernel: Value, steps: Value, zero: int) -> Value:
        image = b.reshape(values, (1, 1, numel(values.shape[:-1]), values.shape[-1]))
        kernel = b.reshape(kernel, (kernel.shape[0], 1, 1, kernel.shape[1]))
        return b.reshape(b.conv(image, kernel, steps, (1, 1), [(0, 0)] * 2, (1, 1), 1, zero), b.out.shape)

    return _convolved(b, layer_input(b, x, weight, 0), weight, bias, convolve, 0)


@integer_rule(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
def convolution(
    b: IntegerBuilder, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Fixed:
    if isinstance(weight, Fixed):
        raise Refusal("its kernel is not a constant")
    transposed, extra, groups = rest if len(rest) == 3 else (False, 0, *rest)
    rank = (weight.weight.values if isinstance(weight, Planned) else weight).dim() - 2
    inputs, strides = layer_input(b, x, weight, rank), per_axis(stride, rank)
    pads = [(amount, amount) for amount in per_axis(padding, rank)]
    if transposed:
        geometry = weight.shape[2:], stride, padding, dilation, extra
        inputs = [replace(v, values=spread_out(b, b.with_rank(v.values, rank + 2), v.zero, *geometry)) for v in inputs]
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, rank + 2)))
        strides, pads = [1] * rank, [(0, 0)] * rank

    def convolve(values: Value, kernel: Value, steps: Value, zero: int) -> Value:
        image, kernel = b.move_axis(b.with_rank(values, rank + 2), 1, -1), b.move_axis(kernel, 1, -1)
        sums = b.conv(image, kernel, steps, strides, pads, per_axis(dilation, rank), groups, zero)
        return b.reshape(b.move_axis(sums, -1, 1), b.out.shape)

    return _convolved(b, inputs, weight, bias, convolve, rank)


@integer_rule(aten.mm, aten.bmm, aten.matmul)
def matmul(b: IntegerBuilder, x: Any, y: Any) -> Fixed:
    x, y = as_fixed(b, x), as_fixed(b, y)
    if y.values.rank == 1:
        y = moved(b, y, lambda v: b.along(v, 0, 2))
    if x.values.shape[-1] == 1 and x.values.rank > 1:  # an outer product, as rotary angles are, needs every bit
        return multiply(b, x, y)
    terms, takes_int16 = [], b.precision.is_wide and b.takes_int16(P.MATMUL)
    operands = [bytes_of(b, v, b.precision.is_wide, takes_int16) for v in (x, y)]
    for left, right in itertools.product(*operands):
        if left.values.dtype != right.values.dtype:
            left, right = (real.in_16_bits(b, v) for v in (left, right))
        limit = left.limit * right.limit * x.values.shape[-1]
        _require_room(float(limit), left)
        sums = b.offset_matmul(
            b.with_rank(left.values, max(left.values.rank, 2)), right.values, (left.zero, right.zero)
        )
        terms.append(real.from_sums(b, sums, left.scale * right.scale, limit))
    return real.summed(b, terms)


@integer_rule(aten.addmm, aten.baddbmm)
def addmm(b: IntegerBuilder, bias: Any, x: Any, y: Any, beta: float = 1, alpha: float = 1) -> Fixed:
    return add(b, times(b, matmul(b, x, y), alpha), multiply(b, bias, beta))


@integer_rule(aten.scaled_dot_product_attention)
def attention(
    b: IntegerBuilder,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Fixed:
    query, key, value = (as_fixed(b, x) for x in (query, key, value))
    if enable_gqa:
        key, value = (moved(b, x, lambda v: share_heads(b, v, query.values.shape[-3])) for x in (key, value))
    if query.values.rank == 4 and b.out.shape[0] == 1:  # TOSA's products have three axes, and a reshape may cost a copy
        query, key, value = (moved(b, x, lambda v: b.reshape(v, v.shape[-3:])) for x in (query, key, value))
        mask = _without_batch(b, mask)
    scores = matmul(b, query, moved(b, key, lambda v: b.move_axis(v, -1, -2)))
    scores = times(b, scores, query.values.shape[-1] ** -0.5 if scale is None else scale)
    if (peak := b.precision.score_peak) is not None:
        scores = replace(scores, observed=(-peak, peak), bits=max(b.profile.storage_bits, 16))
    if is_causal:
        mask = b.const(torch.ones(scores.values.shape[-2:], dtype=torch.bool).tril())
    if isinstance(mask, Value):
        scores = replace(scores, masked=~mask)
    elif mask is not None:
        scores = with_mask(b, scores, mask)
    # Dividing by the sum afterwards lets every row's weights use the whole of int8.
    weights, norm = weights_and_norm(b, scores, -1, b.precision.is_wide, keeps_masked=isinstance(mask, Value))
    mixed = matmul(b, weights, value)
    # Rounding can double a small weight, so their mean of the values is within a few times the largest.
    return by_rows(b, mixed, norm, bound=4 * mixed.bound / value.values.shape[-2])


def _without_batch(b: IntegerBuilder, mask: Any) -> Any:
    if isinstance(mask, Fixed):
        return moved(b, mask, functools.partial(_without_batch, b))
    if isinstance(mask, Value):
        return b.reshape(mask, mask.shape[-3:])
    return None if mask is None else mask.reshape(mask.shape[-3:])


@integer_rule(aten.embedding)
def embedding(b: IntegerBuilder, weight: Any, indices: Value, *_: Any) -> Fixed:
    if isinstance(weight, Fixed):
        return moved(b, weight, lambda v: take(b, v, indices, 0))
    terms = []
    for table in [weight.weight] if isinstance(weight, Planned) else as_int8(weight):
        assert table.scales is not None
        step = float(table.scales.max()) / 2**20
        multipliers = b.const((table.scales.double() / step).round().int()[:, None])
        rows = take(b, b.const(table.values, getattr(weight, "name", "")), indices, 0)
        values = b.cast(rows, torch.int32) * take(b, multipliers, indices, 0)
        terms.append(fixed(values, step if table.smoothing is None else step / table.smoothing.double(), 2**27))
    return real.summed(b, terms)
