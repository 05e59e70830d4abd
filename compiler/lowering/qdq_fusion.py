"""The ops between two quantized layers, computed in integers: sums, joins, pools and activation functions."""

import math
from typing import Any

import torch

from compiler.graph.ir import is_static, numel
from compiler.graph.torch_internals import aten
from compiler.lowering import curves, pooling, quantized_values
from compiler.lowering.convolution import per_axis
from compiler.lowering.quantized_values import defer, per_tensor_int8, requantized, with_numbers
from compiler.lowering.reductions import axes_of
from compiler.lowering.registry import RULES, fusion
from compiler.lowering.shapes import dilate
from compiler.primitives.builder import Builder
from compiler.primitives.value import Value

# Ops whose results hold only elements of their first operand, so that they can work on its integers.
SELECTIONS = (aten.slice, aten.select, aten.expand, aten.repeat, aten.flip, aten.dropout, aten.unfold, aten.diagonal)
SELECTIONS += (aten.split, aten.split_with_sizes, aten.chunk, aten.index_select, aten.gather, aten.index)  # type: ignore[assignment]
SELECTIONS += tuple(getattr(aten, f"{kind}_pad{n}d") for kind in ("reflection", "replication") for n in (1, 2, 3))
# Each with its number of spatial axes.
MAX_POOLS = {aten.max_pool1d: 1, aten.max_pool2d: 2, aten.max_pool3d: 3}
AVERAGE_POOLS = {aten.avg_pool1d: 1, aten.avg_pool2d: 2, aten.avg_pool3d: 3}
ADAPTIVE_AVERAGE_POOLS = [aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d]
ADAPTIVE_AVERAGE_POOLS += [aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d]
# The finer operand of a sum is rounded to this many bits below the coarser one's step.
_SUM_BITS = 20
_MAX_AVERAGED = 2**22


def looked_up(b: Builder, source: Value, curve: curves.Curve, scale: float, zero: int) -> Value:
    values, source_scale, source_zero = per_tensor_int8(b, source)  # type: ignore[misc]
    real = curve((torch.arange(-128.0, 128.0) - source_zero) * source_scale)
    return b.lookup(values, ((real * (1 / scale)).round() + zero).nan_to_num().clamp(-128, 127).to(torch.int8))


def _centered(b: Builder, values: Value, zero: int) -> Value:
    return b.cast(values, torch.int32) - zero


@fusion(*SELECTIONS, *MAX_POOLS)
def _selection(b: Builder, x: Value, *args: Any, **kwargs: Any) -> Any:
    if (known := per_tensor_int8(b, x)) is None:
        return None
    results = RULES[b.op].lower(b, known[0], *args, **kwargs)
    pairs = zip([results] if isinstance(results, Value) else results, b.results, strict=True)
    return [with_numbers(b, b.reshape(values, ref.shape), *known[1:]) for values, ref in pairs]


@fusion(aten.constant_pad_nd)
def _pad(b: Builder, x: Value, amounts: list[int], fill: Any) -> Any:
    known = per_tensor_int8(b, x)
    return None if known is None or fill != 0 else _selection(b, x, amounts, known[2])


@fusion(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def _nearest(b: Builder, x: Value, *args: Any) -> Any:
    if (known := per_tensor_int8(b, x)) is None:
        return None
    return with_numbers(b, b.cast(RULES[b.op].lower(b, b.cast(known[0], torch.int32), *args), torch.int8), *known[1:])


@fusion(aten.relu, aten.clamp, aten.hardtanh)
def _clamp(b: Builder, x: Value, low: Any = 0, high: Any = None) -> Value | None:
    """Rounding keeps order, so clamping can come after it."""
    is_known = x in b.integers or x in b.deferred
    if not is_known or not all(bound is None or isinstance(bound, int | float) for bound in (low, high)):
        return None
    if (known := per_tensor_int8(b, x)) is not None and low == 0 and high is None:
        return with_numbers(b, b.clamp(known[0], known[2]), *known[1:])

    def quantize(scale: float, zero: int) -> Value | None:
        values = requantized(b, x, scale, zero)
        bounds = (
            None if n is None else round(min(max(n / scale, -128 - zero), 127 - zero)) + zero for n in (low, high)
        )
        return None if values is None else b.clamp(values, *bounds)

    return defer(b, b.clamp(x, low, high), quantize)


@fusion(aten.add, aten.sub)
def _add(b: Builder, x: Any, y: Any, alpha: Any = 1) -> Value | None:
    left, right = per_tensor_int8(b, x), per_tensor_int8(b, y)
    if left is None or right is None or alpha != 1:
        return None
    step = max(left[1], right[1]) / 2**_SUM_BITS
    first, second = (_centered(b, values, zero) * round(scale / step) for values, scale, zero in (left, right))
    return with_numbers(b, first - second if b.op.overloadpacket is aten.sub else first + second, step)


@fusion(aten.mul)
def _multiply(b: Builder, x: Any, y: Any) -> Value | None:
    left, right = per_tensor_int8(b, x), per_tensor_int8(b, y)
    if left is None or right is None:
        return None
    return with_numbers(b, _centered(b, left[0], left[2]) * _centered(b, right[0], right[2]), left[1] * right[1])


@fusion(aten.cat)
def _cat(b: Builder, parts: list[Value], dim: int) -> Value | None:
    parts = [part for part in parts if 0 not in part.shape]
    if any(part.dtype != torch.float32 for part in parts):
        return None

    def quantize(scale: float, zero: int) -> Value | None:
        aligned = [values for part in parts if (values := requantized(b, part, scale, zero)) is not None]
        return b.concat(aligned, dim) if len(aligned) == len(parts) else None

    all_qparams = {known[1:] if (known := per_tensor_int8(b, part)) else None for part in parts}
    if len(all_qparams) == 1 and (qparams := all_qparams.pop()) and (values := quantize(*qparams)) is not None:
        return with_numbers(b, values, *qparams)
    return defer(b, b.concat(parts, dim), quantize)


@fusion(aten.mean)
def _mean(b: Builder, x: Value, dims: Any = None, *_: Any, **__: Any) -> Value | None:
    known, axes = per_tensor_int8(b, x), axes_of(x, dims)
    count = numel(x.shape[axis] for axis in axes)
    if known is None or not isinstance(count, int) or not 0 < count <= _MAX_AVERAGED:
        return None
    total = b.reduce("sum", _centered(b, known[0], known[2]), axes)
    return with_numbers(b, b.reshape(total, b.out.shape), known[1] / count)


@fusion(*ADAPTIVE_AVERAGE_POOLS)
def _adaptive_average(b: Builder, x: Value, sizes: list[int]) -> Value | None:
    rank = len(sizes)
    if set(b.out.shape[-rank:]) == {1}:
        return _mean(b, x, list(range(-rank, 0)))
    pairs = list(zip(x.shape[-rank:], b.out.shape[-rank:], strict=True))
    if not is_static(x.shape[-rank:]) or any(size % count for size, count in pairs):
        return None
    return _window_average(b, x, rank, [size // count for size, count in pairs], [], 0, True)


@fusion(*AVERAGE_POOLS)
def _average(b: Builder, x: Value, kernel: Any, stride: Any, padding: Any, _: bool, *divisor: Any) -> Value | None:
    return _window_average(b, x, AVERAGE_POOLS[b.op.overloadpacket], kernel, stride, padding, *divisor)


def _window_average(b: Builder, x: Value, rank: int, kernel: Any, stride: Any, padding: Any, *divisor: Any) -> Any:
    if (known := per_tensor_int8(b, x)) is None or not is_static(x.shape[-rank:]):
        return None
    windows = pooling.Windows.of(b, known[0], rank, kernel, stride, padding)
    total, divisors = window_sums(b, windows, known[2]), window_divisors(windows, *divisor)
    common = math.lcm(*divisors.unique().tolist())
    if common > _MAX_AVERAGED:
        return None
    total = b.move_axis(total * b.const((common // divisors).int()[..., None]), -1, 1)
    return with_numbers(b, b.reshape(total, b.out.shape), known[1] / common)


def window_sums(b: Builder, windows: pooling.Windows, zero: int) -> Value:
    x, channels = windows.x, windows.x.shape[-1]
    if x.dtype == torch.int8 and x.rank <= 4:
        ones = b.literal(torch.ones(channels, *windows.kernel, 1, dtype=torch.int8))
        return b.conv(x, ones, None, windows.strides, windows.pads, windows.dilations, channels, zero)
    return sum(windows.taps(b, _centered(b, x, zero), 0))  # type: ignore[return-value]


def window_divisors(windows: pooling.Windows, count_include_pad: bool, divisor: int | None = None) -> torch.Tensor:
    counts = torch.ones((), dtype=torch.int64)
    axes = zip(windows.x.shape[1:-1], windows.counts, windows.kernel, windows.strides, windows.padding, strict=True)
    for size, count, kernel, stride, padding in axes:
        starts, margin = torch.arange(count) * stride - padding, padding if count_include_pad else 0
        counts = counts[..., None] * ((starts + kernel).clamp(max=size + margin) - starts.clamp(min=-margin))
    return torch.full_like(counts, divisor) if divisor else counts


def spread_out(
    b: Builder, x: Value, zero: int, kernel: Any, stride: Any, padding: Any, dilation: Any, extra: Any
) -> Value:
    """The padded input on which a plain convolution, with its kernel reversed, does a transposed one's work."""
    pads, spread = [(0, 0), (0, 0)], _centered(b, x, zero)
    axes = zip(kernel, *(per_axis(n, len(kernel)) for n in (stride, padding, dilation, extra)), strict=True)
    for axis, (size, step, cut, gap, more) in enumerate(axes, start=2):
        spread = dilate(b, spread, axis, step)
        pads.append((gap * (size - 1) - cut, gap * (size - 1) - cut + more))
    return b.pad(b.cast(spread + zero, x.dtype), pads, zero)


@fusion(aten.convolution)
def _transposed_convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = geometry
    if not transposed or groups != 1 or x.rank != weight.rank or (known := per_tensor_int8(b, x)) is None:
        return None
    rank = x.rank - 2

    def as_plain(part: Value) -> Value:
        for axis in range(2, part.rank):
            part = b.reverse(part, axis)
        return b.move_axis(part, 0, -1)

    image = b.move_axis(spread_out(b, known[0], known[2], weight.shape[2:], stride, padding, dilation, extra), 1, -1)
    plain = [1] * rank, [(0, 0)] * rank, per_axis(dilation, rank), 1
    kernel = quantized_values.moved(b, weight, as_plain)
    result = quantized_values.integer_convolution(b, with_numbers(b, image, *known[1:]), kernel, *plain)
    if result is None:
        return None
    return quantized_values.moved(b, quantized_values.with_bias(b, result, bias), lambda v: b.move_axis(v, -1, 1))
