"""Float products with int4 weights in groups, on XNNPACK's blockwise kernel and as exact as in float32.

That kernel has three limits. It rounds each row of its input to int8, so a row goes in as three, each of which holds
what those before it left. It has no zero points, so their term is a small product of its own. And it rounds its scales
to bfloat16, so finer ones are the difference of two runs.
"""

from dataclasses import dataclass

import torch

from compiler.devices.litert.builder import LitertBuilder
from compiler.devices.litert.builtin import Builtin
from compiler.graph.ir import numel
from compiler.graph.weights import loaded
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

_KERNEL = Builtin("FULLY_CONNECTED", (("asymmetricQuantizeInputs", True),), is_blockwise=True)
_GROUP_MULTIPLE, _FEWEST_OUTPUTS, _LARGEST_SCALE = 32, 4, 6e4
_PARTS = 3


@dataclass(frozen=True)
class Int4Blocks:
    """The weight `(codes - zeros) * scales`, as the kernel reads it.

    `codes` is [outputs, groups, bytes, 1], with neighbours in a byte. The others are [outputs, groups, 1, 1].
    """

    codes: Value
    scales: Value
    zeros: Value | None

    @classmethod
    def of(
        cls, b: LitertBuilder, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
    ) -> "Int4Blocks | None":
        """None if the kernel does not take such a weight. `codes` is a matrix, with one to a byte."""
        codes, scales = loaded(codes), loaded(scales).float().reshape(len(codes), -1, 1, 1)
        fits = codes.shape[1] % (_GROUP_MULTIPLE * scales.shape[1]) == 0 and len(codes) >= _FEWEST_OUTPUTS
        if not (fits and torch.equal(scales.half().to(scales), scales) and scales.abs().max() < _LARGEST_SCALE):
            return None
        zeros = torch.zeros(scales.shape) if zeros is None else loaded(zeros).reshape(scales.shape)
        if not torch.equal(zeros.to(torch.int8).to(zeros), zeros):
            return None
        # The kernel's scales are positive. To invert a number's bits is to negate it and take 1 away.
        signs = -(scales < 0).to(torch.int8)
        low, high = (codes.reshape(*scales.shape[:2], -1, 2) ^ signs).split(1, -1)
        zeros = zeros.to(torch.int8) ^ signs
        stored = b.literal((low & 15) | (high << 4)), b.literal(scales.abs().half())
        return cls(*stored, b.literal(zeros) if zeros.any() else None)

    def real(self, b: LitertBuilder) -> Value:
        """For any other user than a product, such as a tied embedding, from the same stored bytes."""
        levels = (b.cast(self.codes, torch.int32) << b.const(torch.tensor([28, 24], dtype=torch.int32))) >> 28
        levels = levels if self.zeros is None else levels - b.cast(self.zeros, torch.int32)
        return b.cast(levels, torch.float32) * b.cast(self.scales, torch.float32)

    def are_int8(self) -> bool:
        """Whether every value is sure to be a whole number that an int8 holds."""
        scales, zeros = self.scales.data, torch.zeros(()) if self.zeros is None else self.zeros.data
        assert scales is not None and zeros is not None
        return torch.equal(scales.round(), scales) and bool((((zeros + 0.5).abs() + 7.5) * scales).max() <= 127)

    def product(self, b: LitertBuilder, x: Value) -> Value:
        """`x` times the weight's transpose, as [rows, outputs]."""
        (outputs, groups, *_), rows = self.codes.shape, numel(x.shape[:-1])
        x = b.reshape(x, (rows, x.shape[-1]))
        parts, steps = _int8_parts(b, x)
        first, *others = (
            b.builtin(_KERNEL, [parts, self.codes, scales], (_PARTS * rows, outputs), x.dtype)
            for scales in self._in_bfloat16(b)
        )
        sums = b.reshape((first - others[0] if others else first) * steps, (_PARTS, rows, outputs))
        total = b.reshape(b.reduce("sum", sums, [0]), (rows, outputs))
        if self.zeros is None:
            return total
        offsets = b.cast(self.zeros, torch.float32) * b.cast(self.scales, torch.float32)
        by_group = b.reduce("sum", b.reshape(x, (rows, groups, x.shape[1] // groups)), [2])
        op, operands = Builtin("BATCH_MATMUL", (("adjY", True),)), [(by_group, rows), (offsets, outputs)]
        return total - b.builtin(op, [b.reshape(y, (count, groups)) for y, count in operands], total.shape, x.dtype)

    def _in_bfloat16(self, b: LitertBuilder) -> list[Value]:
        """The scales, or two sets of which they are the difference. Each is a positive float16 and a bfloat16."""
        scales = self.scales.data
        assert scales is not None
        if torch.equal(scales.bfloat16().half(), scales) and scales.all():
            return [self.scales]
        above = ((scales.view(torch.int16) | 7) + 1).view(torch.float16)
        return [b.literal(above), b.literal(above - scales)]


def _int8_parts(b: LitertBuilder, x: Value) -> tuple[Value, Value]:
    """Whole numbers, [parts * rows, columns], and a step for each row. The parts, times their steps, add up to `x`.

    A row's ends are exactly 255 apart, so the kernel finds a scale of 1 and rounds nothing.
    """
    levels, steps = [], []
    for _ in range(_PARTS):
        low, high = b.minimum(b.reduce("min", x, [1]), 0), b.maximum(b.reduce("max", x, [1]), 0)
        steps.append((high - low) * (1 / 255))
        divisor = b.maximum(steps[-1], torch.finfo(x.dtype).tiny)
        levels.append(b.unary(P.ROUND, (x - low) / divisor) + b.unary(P.ROUND, low / divisor))
        x = x - levels[-1] * steps[-1]
    return b.concat(levels, 0), b.concat(steps, 0)
