"""The types that PyTorch's tensors have in a program, and that arithmetic on them is done in."""

from typing import Any

import torch

from compiler.graph.passes.folding import without_repeats
from compiler.graph.refusals import Refusal
from compiler.primitives.builder import Builder
from compiler.primitives.value import Value

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
_HELD = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.float16, torch.bfloat16, torch.float32)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INT32 = torch.iinfo(torch.int32)


def stored_type(dtype: torch.dtype) -> torch.dtype:
    dtype = _NARROWED.get(dtype, dtype)
    if dtype not in (*_HELD, *_FLOAT8):
        raise Refusal(f"programs have no {str(dtype).removeprefix('torch.')} tensors")
    return dtype


def working_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.bool else torch.float32 if dtype.is_floating_point else torch.int32


def narrow(data: torch.Tensor) -> torch.Tensor:
    """The tensor in its stored type. Values that this would change by more than rounding are refused."""
    dtype = stored_type(data.dtype)
    if dtype == data.dtype:
        return data
    compact = without_repeats(data)
    narrowed = compact.to(dtype)
    lost = narrowed.isinf() & compact.isfinite() if dtype.is_floating_point else narrowed != compact
    if lost.any():
        raise Refusal(f"the number {compact[lost][0].item()} does not fit in 32 bits")
    return narrowed.expand(data.shape)


def result_type(b: Builder) -> torch.dtype:
    """The type to compute the current op's result in."""
    return working_type(b.out.dtype)


def promoted(b: Builder, *operands: Any) -> list[Value]:
    """Tensors and numbers in the type of the current op's result."""
    if b.out.dtype in (torch.uint8, torch.int8, torch.int16):  # a wider operand wraps first
        operands = tuple(b.cast(b.value(operand, torch.int32), b.out.dtype) for operand in operands)
    return [b.value(operand, result_type(b)) for operand in operands]


def common_type(*operands: Any) -> torch.dtype:
    """PyTorch's promotion, for ops whose result does not show it."""

    def kind(x: Any) -> torch.dtype:
        if isinstance(x, Value):
            return working_type(x.dtype)
        if isinstance(x, bool):
            return torch.bool
        return torch.int32 if isinstance(x, int) or getattr(x, "is_integer", None) is True else torch.float32

    return max(map(kind, operands), key=(torch.bool, torch.int32, torch.float32).index)
