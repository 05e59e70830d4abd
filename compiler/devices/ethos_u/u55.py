"""The builder for an Ethos-U55 or U65, with stand-ins for the ops that they lack."""

import torch

from compiler.devices.ethos_u.builder import EthosBuilder
from compiler.graph.ir import numel
from compiler.primitives.builder import uniform
from compiler.primitives.dag import constant_data
from compiler.primitives.fixed_point import TABLE_FRACTION_BITS
from compiler.primitives.layout import replaced
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Value

# Beyond this many slices, a lookup at constant indices is left a `gather`.
_MAX_SLICES = 1024


class U55Builder(EthosBuilder):
    wraps_integers = True  # it has no op to wrap them with

    def halves_for_extreme(self, x: Value, axis: int) -> bool:
        return x.dtype == torch.int32 or super().halves_for_extreme(x, axis)

    def interpolate(self, x: Value, entries: torch.Tensor) -> Value:
        """Every second entry, and the slope to the next, from two int8 tables each."""
        one, knots = torch.ones(1), entries[::2].int()
        index = self.requantize(self.widen(x) - 128, one / 256, 0, torch.int8)
        offset = self.widen(x) - self.requantize(index, one * 256, 0, torch.int32)

        def looked_up(words: torch.Tensor) -> Value:
            high, low = (self.lookup(index, part.to(torch.int8)) for part in (words >> 8, (words & 255) - 128))
            return self.requantize(high, one * 256, 0, torch.int32) + self.widen(low, -128)

        slope = looked_up(knots.diff().clamp(-32768, 32767))
        return looked_up(knots[:-1]) * 2**TABLE_FRACTION_BITS + self.scaled_product(slope, offset, 1)

    @handles(P.SHR)
    def _shr(self, value: Value, x: Value, bits: Value) -> Value | None:
        count = uniform(bits)
        return self.shift_right(x - (1 << count - 1), bits) if count else None

    @handles(P.AND)
    def _and(self, value: Value, x: Value, mask: Value) -> Value | None:
        bits = uniform(mask) if x.dtype == torch.int32 else None
        if bits and bits < 0 and (-bits).bit_count() == 1:
            return (x >> (-bits).bit_length() - 1) * -bits
        return x - (x & ~bits) if bits and bits > 0 and (bits + 1).bit_count() == 1 else None

    @handles(P.CAST)
    def _cast(self, value: Value, x: Value) -> Value | None:
        if x.dtype != torch.int32 or value.dtype not in (torch.int8, torch.int16):
            return super()._cast(value, x)
        spare = 32 - 8 * value.dtype.itemsize  # a cast wraps, where `rescale` would saturate
        return self.requantize(
            self.shift_right(x << spare, self.full([1] * x.rank, spare, x.dtype)), torch.ones(1), 0, value.dtype
        )

    @handles(P.TAKE)
    def _take(self, value: Value, x: Value, indices: Value, axis: int) -> Value:
        """At constant indices, as resizing and reflection have, a lookup is a few slices."""
        data = None if x.fixed else constant_data(indices)
        if data is None:
            return super()._take(value, x, indices, axis)
        places, length = data.flatten(), x.shape[axis]
        copies = len(places) // length
        if torch.equal(places, torch.arange(length, dtype=places.dtype).repeat_interleave(copies)):
            rows = self.reshape(x, (numel(x.shape[: axis + 1]), 1, numel(x.shape[axis + 1 :])))
            return self.reshape(self.broadcast(rows, replaced(rows.shape, 1, copies)), value.shape)
        runs = places.tensor_split((places.diff() != 1).nonzero().flatten() + 1)
        if len(runs) > _MAX_SLICES:
            return super()._take(value, x, indices, axis)
        return self.reshape(
            self.concat([self.slice(x, axis, int(run[0]), len(run)) for run in runs], axis), value.shape
        )
