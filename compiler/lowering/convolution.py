"""Convolutions and their transposes, in one to three dimensions."""

from collections.abc import Sequence
from typing import Any

from compiler.graph.torch_internals import aten
from compiler.lowering.matmul import in_16_bits_if_exact
from compiler.lowering.quantized_values import integer_convolution, moved, with_bias
from compiler.lowering.registry import rule
from compiler.lowering.shapes import dilate
from compiler.primitives.builder import Builder, Pads
from compiler.primitives.value import Value


def per_axis(numbers: int | Sequence[int], rank: int) -> list[int]:
    """One number for each spatial axis, where PyTorch also takes one for all."""
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * rank if len(numbers) == 1 else numbers


def _convolve(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: list[int],
    pads: Pads,
    dilations: list[int],
    groups: int,
) -> Value:
    x = moved(b, x, lambda v: b.move_axis(b.with_rank(v, weight.rank), 1, -1))
    weight = moved(b, weight, lambda v: b.move_axis(v, 1, -1))
    result = integer_convolution(b, x, weight, strides, pads, dilations, groups)
    if result is not None:
        result = with_bias(b, result, bias)
    else:
        x, weight = in_16_bits_if_exact(b, x, weight)
        result = b.conv(x, weight, bias, strides, pads, dilations, groups)
    return moved(b, result, lambda v: b.move_axis(v, -1, 1))


@rule(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def conv(
    b: Builder, x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Value:
    strides, paddings, dilations = (per_axis(numbers, weight.rank - 2) for numbers in (stride, padding, dilation))
    return _convolve(b, x, weight, bias, strides, [(amount, amount) for amount in paddings], dilations, groups)


@rule(aten.convolution.default)
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    if not transposed:
        return conv(b, x, weight, bias, stride, padding, dilation, groups)
    # A transposed convolution is a plain one, with the kernel reversed, over an input spread out by the stride.
    inputs, each, *kernel = weight.shape
    strides, paddings, dilations, extras = (
        per_axis(n, len(kernel)) for n in (stride, padding, dilation, output_padding)
    )
    weight = b.move_axis(b.reshape(weight, (groups, inputs // groups, each, *kernel)), 2, 1)
    weight, pads = b.reshape(weight, (groups * each, inputs // groups, *kernel)), []
    for axis, size in enumerate(kernel):
        x, weight = dilate(b, x, axis + 2, strides[axis]), b.reverse(weight, axis + 2)
        reach = dilations[axis] * (size - 1) - paddings[axis]
        pads.append((reach, reach + extras[axis]))
    if any(amount < 0 for pair in pads for amount in pair):
        x, pads = b.pad(x, [(0, 0), (0, 0), *pads]), [(0, 0)] * len(kernel)
    return _convolve(b, x, weight, bias, [1] * len(kernel), pads, dilations, groups)
