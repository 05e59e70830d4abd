"""StableHLO without the ops that its conversion to linalg leaves behind."""

import torch

from compiler.graph.ir import is_static
from compiler.graph.refusals import Refusal
from compiler.primitives.primitive import P, handles
from compiler.primitives.sorting import ComparingBuilder
from compiler.primitives.value import Value
from compiler.targets.stablehlo.builder import StablehloBuilder


class LinalgBuilder(ComparingBuilder, StablehloBuilder):
    """Scatters and sorts are done by comparing, as for TOSA."""

    title = "linalg"

    def legalize(self, value: Value) -> Value | None:
        if not is_static(value.shape):
            raise Refusal("linalg programs have no symbolic sizes")
        return super().legalize(value)

    @handles(P.CAST)
    def _cast(self, value: Value, x: Value) -> Value | None:
        if x.dtype != torch.uint8:
            return None
        return self.cast(self.node(P.CAST_SIGNED, [x], x.shape, torch.int32) & 255, value.dtype)
