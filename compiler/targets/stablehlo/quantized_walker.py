"""Quantize and dequantize ops kept as they are, for StableHLO's quantized types."""

from typing import Any

import torch

from compiler.graph.ir import Node, map_refs
from compiler.graph.op_sets import DEQUANTIZE, PER_CHANNEL, PER_GROUP, QUANTIZE
from compiler.graph.refusals import Refusal
from compiler.lowering.quantized import UNSIGNED_OFFSET, is_fractional, signed, unsigned
from compiler.lowering.walker import Walker
from compiler.primitives.dag import constant_data
from compiler.primitives.value import Value
from compiler.targets.stablehlo.quantized_types import QuantizedType, TypedBuilder

_REMEDY = "so it has no quantized type. Turn `stablehlo.quantized_types` off, or use int8-weight or int8-static"


class TypedWalker(Walker):
    b: TypedBuilder

    def apply(self, node: Node) -> Any:
        family = node.op.overloadpacket
        if family not in QUANTIZE | DEQUANTIZE:
            return super().apply(node)
        if family in PER_GROUP:
            raise Refusal(f"it has a scale for each group of weights, {_REMEDY}")
        b = self.b
        x, scale, zero, *rest = map_refs(self.value, node.args)
        axis = x.axis(rest.pop(0)) if family in PER_CHANNEL else None
        low, high, dtype = rest[:3]
        scales, zeros = _numbers(scale), _numbers(0 if zero is None else zero)
        if is_fractional(zero):
            raise Refusal(f"its zero points are not integers, {_REMEDY}")
        if dtype == torch.int32:  # a bias, which the float op takes as a float
            return super().apply(node)
        offset = UNSIGNED_OFFSET if dtype == torch.uint8 else 0
        zeros = tuple(int(zero) - offset for zero in zeros) * (len(scales) // len(zeros))
        storage = torch.int8 if offset else dtype
        kind = QuantizedType(storage, low - offset, high - offset, scales, zeros, axis if len(scales) > 1 else None)
        if family in DEQUANTIZE:
            return b.dequantize(signed(b, x) if offset else x, kind)
        result = b.quantize(b.cast(x, torch.float32), kind)
        return unsigned(b, result) if offset else result


def _numbers(part: Any) -> tuple[Any, ...]:
    data = constant_data(part) if isinstance(part, Value) else torch.tensor(part)
    if data is None:
        raise Refusal(f"its scale is found at run time, {_REMEDY}")
    return tuple(data.flatten().tolist())
