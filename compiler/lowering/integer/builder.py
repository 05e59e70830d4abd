"""TOSA's builder, with the integer primitives that only this recipe uses."""

from collections.abc import Collection

import torch

from compiler.graph.ir import numel
from compiler.primitives.builder import broadcast_shapes
from compiler.primitives.fixed_point import TABLE_FRACTION_BITS
from compiler.primitives.primitive import P
from compiler.primitives.tosa.builder import TosaBuilder
from compiler.primitives.value import Value


class IntegerBuilder(TosaBuilder):
    title = "integer-only TOSA"

    def __init__(self, extensions: Collection[str] | None) -> None:
        super().__init__()
        self.has_int16 = extensions is None or "int16" in extensions
        # Whether the op being lowered takes its operands in 16 bits.
        self.is_wide = False

    def scaled_product(self, x: Value, y: Value, shift: int) -> Value:
        """`x * y / 2**shift`, rounded from a 64-bit product."""
        return self.elementwise(P.SCALED_MUL, [x, y], torch.int32, shift=shift) if shift else x * y

    def offset_matmul(self, x: Value, y: Value, zero_points: tuple[int, int]) -> Value:
        """`matmul` of int8 operands, each less its zero point."""
        batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
        x, y = (self.reshape(self.broadcast(v, batch + v.shape[-2:]), (numel(batch), *v.shape[-2:])) for v in (x, y))
        product = self.node(P.OFFSET_MATMUL, [x, y], (*x.shape[:2], y.shape[2]), torch.int32, zero_points=zero_points)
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
