"""The builder that integer rules are written against. Each device has its own subclass."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from compiler.graph.ir import Graph, numel
from compiler.lowering.integer.profile import Profile
from compiler.lowering.matmul import with_shared_heads
from compiler.primitives.builder import Builder, accumulator_type, broadcast_shapes
from compiler.primitives.fixed_point import TABLE_FRACTION_BITS
from compiler.primitives.primitive import P, Primitive
from compiler.primitives.value import Value

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Precision:
    """What the plan asks of one op."""

    # How many bits its result is wanted in.
    bits: int = 32
    # Whether it multiplies its operands in 16 bits.
    is_wide: bool = True
    # Whether it works on a spectrum, whose quiet bins need more bits than that.
    is_spectral: bool = False
    # The largest score that calibration saw, if it is an attention.
    score_peak: float | None = None


class IntegerBuilder(Builder):
    precision = Precision()  # of the op being lowered

    def __init__(self, profile: Profile, extensions: Collection[str] | None, graph: Graph) -> None:
        super().__init__()
        self.profile, self.title, self.graph = profile, profile.name, graph
        self.has_int16 = extensions is None or "int16" in extensions
        # The range and the bits of each tensor that has been rounded for storage, by its key.
        self.rounded: dict[str, tuple[tuple[float, float], int]] = {}

    def takes_int16(self, kind: Primitive) -> bool:
        return self.has_int16 and kind not in self.profile.int8_only

    def widen(self, x: Value, zero: int = 0) -> Value:
        """`x` in int32, minus its zero point."""
        return self.requantize(x, torch.ones(1), 0, torch.int32, zero) if zero else self.cast(x, torch.int32)

    def shift_right(self, x: Value, bits: Value) -> Value:
        """Rounded whichever way the device does it."""
        return x >> bits

    def scaled_product(self, x: Value, y: Value, shift: int) -> Value:
        """`x * y / 2**shift`, rounded from a 64-bit product."""
        return self.elementwise(P.SCALED_MUL, [x, y], torch.int32, shift=shift) if shift else x * y

    def offset_matmul(self, x: Value, y: Value, zero_points: tuple[int, int]) -> Value:
        """`matmul` of int8 or int16 operands, each less its zero point."""
        if grouped := with_shared_heads(self, x, y):
            return self.reshape(self.offset_matmul(*grouped, zero_points), (*x.shape[:-1], y.shape[-1]))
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


class Overridable(Generic[Arguments, Result]):
    """Marks a step that several rules share, so that a device can name it in `Profile.rules` and do it its own way."""

    def __init__(self, common: Callable[Concatenate[IntegerBuilder, Arguments], Result]) -> None:
        functools.update_wrapper(self, common)
        self.common = common

    def __call__(self, b: IntegerBuilder, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        own: Any = b.profile.rules.get(self)
        result = own(b, *args, **kwargs) if own else None
        return self.common(b, *args, **kwargs) if result is None else result
