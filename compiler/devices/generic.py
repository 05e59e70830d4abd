"""The device of an integer-only recipe without `npu`: any that has TOSA's integer profile."""

from typing import Any

from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.profile import Profile
from compiler.primitives.builder import uniform
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Value
from compiler.targets.tosa.builder import TosaBuilder


def profile(name: str) -> Profile:
    return Profile()


class GenericBuilder(IntegerBuilder, TosaBuilder):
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
