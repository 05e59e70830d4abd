"""TOSA's builder, with the integer primitives that only this recipe uses."""

from collections.abc import Collection
from typing import Any

import torch

from compiler.graph.ir import numel
from compiler.primitives.builder import accumulator_type, broadcast_shapes, uniform
from compiler.primitives.fixed_point import TABLE_FRACTION_BITS
from compiler.primitives.primitive import P, Primitive, handles
from compiler.primitives.tosa.builder import TosaBuilder
from compiler.primitives.value import Value
from compiler.spec.devices import Device


class IntegerBuilder(TosaBuilder):
    title = "integer-only TOSA"
    device: Device | None = None

    def __init__(self, extensions: Collection[str] | None) -> None:
        super().__init__()
        self.has_int16 = extensions is None or "int16" in extensions
        # Whether the op being lowered takes its operands in 16 bits.
        self.is_wide = False
        # Whether it works on a spectrum, whose quiet bins need more bits than that.
        self.is_spectral = False
        # How many bits the op's result is wanted in, and the largest score that calibration saw in an attention.
        self.bits = 32
        self.score_peak: float | None = None
        # The range and the bits of each tensor that has been rounded for storage, by its key.
        self.rounded: dict[str, tuple[tuple[float, float], int]] = {}

    def multiplies_int16(self, kind: Primitive) -> bool:
        return self.device is not None and self.has_int16 and kind not in self.device.int8_only

    def widen(self, x: Value, zero: int = 0) -> Value:
        """In int32, less its zero point."""
        return self.requantize(x, torch.ones(1), 0, torch.int32, zero) if zero else self.cast(x, torch.int32)

    def shift_right(self, x: Value, bits: Value) -> Value:
        """Rounded whichever way the device does it."""
        return x >> bits

    @handles(P.CONV)
    def _conv(self, value: Value, x: Value, weight: Value, bias: Value, **geometry: Any) -> Value:
        x, geometry = self.without_padding(x, geometry)
        return super()._conv(value, x, weight, bias, **geometry)

    def without_padding(self, x: Value, geometry: Any) -> tuple[Value, Any]:
        """Move a `pad` with zeros into the convolution that follows it."""
        if x.kind != P.PAD or uniform(x.operands[1]) != geometry["zero_point"]:
            return x, geometry
        batch, *spatial, channels = x.attributes["pads"]
        if any(batch + channels):
            return x, geometry
        pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(spatial, geometry["pads"], strict=True))
        return x.source, geometry | {"pads": pads}

    def scaled_product(self, x: Value, y: Value, shift: int) -> Value:
        """`x * y / 2**shift`, rounded from a 64-bit product."""
        return self.elementwise(P.SCALED_MUL, [x, y], torch.int32, shift=shift) if shift else x * y

    def offset_matmul(self, x: Value, y: Value, zero_points: tuple[int, int]) -> Value:
        """`matmul` of int8 or int16 operands, each less its zero point."""
        batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (self.reshape(self.broadcast(v, batch + v.shape[-2:]), (numel(batch), *v.shape[-2:])) for v in (x, y))
        product = self.node(
            P.OFFSET_MATMUL, [x, y], (*x.shape[:2], y.shape[2]), accumulator_type(x.dtype), zero_points=zero_points
        )
        return self.reshape(product, batch + product.shape[1:])

    def interpolate(self, x: Value, entries: torch.Tensor) -> Value:
        """The int16 `table`, or the very same result from two gathers where the device lacks it."""
        if self.has_int16:
            return self.lookup(x, entries)
        if order := self.shared_transpose([x]):
            return self.transpose(self.interpolate(x.source, entries), order)
        x, entries = self.cast(x, torch.int32), entries.int()
        index = (x + 32768) >> TABLE_FRACTION_BITS
        base, slope = (self.take(self.literal(t), index, 0) for t in (entries << TABLE_FRACTION_BITS, entries.diff()))
        return base + slope * (x & (2**TABLE_FRACTION_BITS - 1))
