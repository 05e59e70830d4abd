"""Matrix products and convolutions on LiteRT's kernels, with their scales and biases folded in.

An int8 product takes one of two kernels. If its sums are quantized next, that is the kernel from int8 to int8. If they
are wanted as floats, it is the one that quantizes a float input itself, by the input's range. Two more input channels,
whose weights are zero, hold the ends of int8's range. So that kernel finds a scale of 1, and sums the very integers
that the program does.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.devices.litert.builder import LitertBuilder
from compiler.devices.litert.builtin import PRODUCTS, Builtin, builtin_of, zero_point_of
from compiler.devices.litert.flatbuffer import VALID_PADDING
from compiler.devices.litert.int4_blocks import Int4Blocks
from compiler.graph.ir import Shape, numel
from compiler.primitives.builder import Pads
from compiler.primitives.dag import constant_data
from compiler.primitives.layout import is_pending
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Value
from compiler.targets.tosa import windows

_FULLY_CONNECTED = Builtin("FULLY_CONNECTED", (("keepNumDims", True), ("asymmetricQuantizeInputs", True)))
# What XNNPACK takes as the ratio of a sum's scale to its result's.
_LEAST_RATIO, _MOST_RATIO = 2.0**-32, 255.0


@dataclass(frozen=True)
class Product:
    """`op` of `x - op.input_zero_point` and of `weight` [outputs, *kernel, inputs], plus `bias` [outputs]."""

    op: Builtin
    x: Value
    weight: Value
    bias: Value
    shape: Shape
    pads: Pads = ()


class ProductBuilder(LitertBuilder):
    def __init__(self) -> None:
        super().__init__()
        # The int32 sums that a kernel could give as floats or as int8.
        self.sums: dict[Value, Product] = {}
        self.int4_blocks: dict[Value, Int4Blocks] = {}

    @handles(P.MATMUL)
    def _matmul(self, value: Value, a: Value, b: Value) -> Value | None:
        if a.dtype == torch.int32 or a.rank > self.max_rank(value):
            return super()._matmul(value, a, b)
        if a.is_float and a.dtype != torch.float32:
            return self.matmul(self.cast(a, torch.float32), self.cast(b, torch.float32))
        if b.rank != 2 or not b.fixed:
            return None
        weight, op = self.transpose(b, (1, 0)), replace(_FULLY_CONNECTED, input_zero_point=zero_point_of(a))
        if a.is_float and is_read_at_loading(weight):
            return self._kernel(Product(op, a, weight, self.full(b.shape[1:], 0, a.dtype), value.shape), a.dtype)
        if a.dtype == torch.int8 and constant_data(weight) is not None:
            bias = self.weight_sums(weight, [1]) * op.input_zero_point
            self.sums[value] = Product(op, a, weight, bias, value.shape)
        return None

    @handles(P.CONV)
    def _conv(self, value: Value, x: Value, weight: Value, bias: Value, **geometry: Any) -> Value:
        if x.is_float and x.dtype != torch.float32:
            x, weight = self.cast(x, torch.float32), self.cast(weight, torch.float32)
        if x.rank == 3:
            x, weight, geometry = windows.as_2d(self, x, weight, geometry)
            return self.reshape(self.conv(x, weight, bias, **geometry), value.shape)
        if x.dtype == torch.int32 or (x.rank == 5 and geometry["groups"] > 1):
            return windows.conv(self, x, weight, bias, **geometry)
        op, bias = _convolution(x, weight, **geometry), self.broadcast(bias, weight.shape[:1])
        product = Product(op, x, weight, bias, value.shape, geometry["pads"])
        if x.is_float:
            return self._kernel(product, x.dtype)
        image, kernel, offsets = (self.cast(each, torch.float32) for each in (x, weight, bias))
        floats = self.conv(image - geometry.pop("zero_point"), kernel, offsets, **geometry)
        sums = self.cast(floats, torch.int32)
        if x.rank == 4 and weight.fixed and constant_data(weight) is not None and bias.fixed:
            self.sums[sums] = product
        return sums

    @handles(P.DENSE_CONV)
    def _dense_conv(self, value: Value, x: Value, weight: Value, bias: Value, **geometry: Any) -> Value:
        return self.conv(x, weight, bias, **geometry)

    @handles(P.ADD, P.SUB)
    def _add(self, value: Value, a: Value, b: Value) -> Value | None:
        if not _is_per_channel(b, a):
            return None
        line = self.broadcast(self.reshape(b, b.shape[-1:]), a.shape[-1:])
        if product := self._sums_of(a):
            self.sums[value] = replace(product, bias=self.binary(value.kind, product.bias, line))
        elif a.is_float and (op := builtin_of(a, *PRODUCTS)) and value.kind == P.ADD:
            x, weight, bias, *scales = a.operands
            if (data := constant_data(bias)) is not None and not data.any():
                return self.builtin(op, [x, weight, line, *scales], a.shape, a.dtype)
        return None

    @handles(P.MUL)
    def _mul(self, value: Value, a: Value, b: Value) -> Value | None:
        """A weight's scales go into its kernel, also from behind the scales of the tokens."""
        factors = constant_data(b) if a.is_float and _is_per_channel(b, a) else None
        if factors is None or not (factors > 0).all():
            return None
        if a.kind == P.MUL and _has_unit_scales(a.source) and a.source.shape == a.shape:
            return a.source * b * a.operands[1]
        if not _has_unit_scales(a):
            return None
        (x, weight, bias, scales), line = a.operands, self.reshape(b, b.shape[-1:])
        return self.builtin(a.attributes["composite"], [x, weight, bias * line, scales * line], a.shape, a.dtype)

    @handles(P.CAST)
    def _cast(self, value: Value, x: Value) -> Value | None:
        product = self._sums_of(x) if value.dtype == torch.float32 else None
        if product is None or product.weight.shape[-1] != product.x.shape[-1]:  # a grouped one stays in float
            return super()._cast(value, x)
        zero = product.op.input_zero_point
        steps, ends = self._steps(product.x, zero), self.literal(torch.tensor([-128.0 - zero, 127.0 - zero]))
        framed = self.concat([steps, self.broadcast(ends, (*steps.shape[:-1], 2))], -1)
        weight = self.literal(torch.nn.functional.pad(constant_data(product.weight), (0, 2)))  # type: ignore[arg-type]
        exact = replace(product, x=framed, weight=weight, bias=self.cast(product.bias, torch.float32))
        return self.reshape(self._kernel(exact, torch.float32, torch.ones(())), value.shape)

    def requantize(
        self, x: Value, scales: torch.Tensor, zero_point: int, dtype: torch.dtype, input_zero_point: int = 0
    ) -> Value:
        if is_pending(x) and scales.numel() == 1:
            inner = self.requantize(x.source, scales, zero_point, dtype, input_zero_point)
            return self.transpose(inner, x.attributes["order"])
        product = self._sums_of(x)
        if product is None or scales.max() > _MOST_RATIO:
            return super().requantize(x, scales, zero_point, dtype, input_zero_point)
        bias = product.bias * self.const((scales >= _LEAST_RATIO).int())  # under that ratio, every sum rounds to zero
        product = replace(product, op=replace(product.op, zero_point=zero_point), bias=bias)
        return self.reshape(self._kernel(product, torch.int8, scales.float().clamp(min=_LEAST_RATIO)), x.shape)

    def _sums_of(self, x: Value) -> Product | None:
        return self.sums.get(x.source if x.kind == P.RESHAPE and x.shape[-1:] == x.source.shape[-1:] else x)

    def _steps(self, x: Value, zero: int) -> Value:
        """Floats that round to the int8 `x` less `zero`, for the kernel that does the rounding."""
        if x.kind in (P.RESHAPE, P.TRANSPOSE):
            return self.node(x.kind, [self._steps(x.source, zero)], x.shape, torch.float32, **x.attributes)
        if (op := builtin_of(x, "QUANTIZE")) and op.zero_point == zero:
            return self.clamp(x.source, -128 - zero, 127 - zero)
        return self.cast(x, torch.float32) - zero

    def _kernel(self, product: Product, dtype: torch.dtype, scales: torch.Tensor | None = None) -> Value:
        op, x, weight = product.op, product.x, product.weight
        if product.pads:
            x = self.pad(x, [(0, 0), *product.pads, (0, 0)], 0 if x.is_float else op.input_zero_point)
        if op.name == "DEPTHWISE_CONV_2D":
            weight = self.transpose(weight, (3, 1, 2, 0))
        elif op.name == "CONV_3D":
            weight = self.move_axis(weight, 0, -1)
        weight = self._reshaped_as_stored(weight.source, weight.shape) if weight.kind == P.RESHAPE else weight
        stored = [] if scales is None else [self.literal(scales.expand(product.shape[-1]).contiguous())]
        return self.builtin(op, [x, weight, product.bias, *stored], product.shape, dtype)

    def _reshaped_as_stored(self, x: Value, shape: Shape) -> Value:
        """A kernel packs a widened weight ahead only if no reshape follows the widening."""
        is_widened = x.fixed and x.kind in (P.MUL, P.CAST) and x.source.shape == x.shape
        if not is_widened or x.shape[:1] != shape[:1] or any(numel(each.shape[1:]) > 1 for each in x.operands[1:]):
            return self.reshape(x, shape)
        scales = (self.along(each, 0, len(shape)) for each in x.operands[1:])
        return self.node(x.kind, [self._reshaped_as_stored(x.source, shape), *scales], shape, x.dtype)


def scaled_integers(weight: Value) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The int8 constant and the scales, along one axis at most, of which a float weight is the product."""
    if weight.kind != P.MUL or weight.source.kind != P.CAST or weight.source.source.dtype != torch.int8:
        return None
    values, scales = constant_data(weight.source.source), constant_data(weight.operands[1])
    if values is None or scales is None or values.shape != weight.shape:
        return None
    return (values, scales) if scales.numel() == max(scales.shape, default=1) and bool((scales > 0).all()) else None


def is_read_at_loading(weight: Value) -> bool:
    """Whether XNNPACK can pack this weight ahead. It leaves a FULLY_CONNECTED of any other to a slow kernel."""
    stored = weight.source if weight.kind == P.CAST and weight.source.dtype == torch.float16 else weight
    return constant_data(stored) is not None or scaled_integers(weight) is not None


def _is_per_channel(vector: Value, x: Value) -> bool:
    is_line = x.rank > 0 and numel(vector.shape[:-1]) == 1 and vector.shape[-1] in (1, x.shape[-1])
    return is_line and vector.fixed and constant_data(vector) is not None


def _has_unit_scales(x: Value) -> bool:
    scales = constant_data(x.operands[3]) if builtin_of(x, *PRODUCTS) and len(x.operands) == 4 else None
    return scales is not None and bool((scales == 1).all())


def _convolution(
    x: Value, weight: Value, strides: Shape, dilations: Shape, groups: int, zero_point: int, pads: Pads
) -> Builtin:
    options: dict[str, Any] = {"padding": VALID_PADDING}
    for axis, stride, dilation in zip("DHW"[-len(strides) :], strides, dilations, strict=True):
        options |= {f"stride{axis}": stride, f"dilation{axis}Factor": dilation}
    name = f"CONV_{len(strides)}D"
    if name == "CONV_2D" and groups == x.shape[-1] > 1:
        name, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", weight.shape[0] // groups
    return Builtin(name, tuple(options.items()), zero_point)
