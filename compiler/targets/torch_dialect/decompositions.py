"""Ops that the Torch dialect lacks, or that its consumers get wrong, written with others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiler.graph.torch_internals import Op, aten, quantized, registered_decompositions

DECOMPOSITIONS: dict[Op, Callable[..., Any]] = registered_decompositions([aten.native_batch_norm])


def _decomposes(*ops: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


# The dialect has the quantized ops whose scales are constants. These are the others.
@_decomposes(quantized.quantize_per_tensor.tensor, quantized.quantize_per_token.default)
def _quantize(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return ((x.float() * scale.float().reciprocal()).round() + zero.float()).clamp(low, high).to(dtype).reshape(x.shape)


@_decomposes(quantized.dequantize_per_tensor.tensor, quantized.dequantize_per_token.default)
def _dequantize(x: Tensor, scale: Tensor, zero: Tensor, *_: Any, **__: Any) -> Tensor:
    return ((x.float() - zero.float()) * scale.float()).reshape(x.shape)


@_decomposes(quantized.choose_qparams_per_token.default)
def _token_scales(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / torch.iinfo(dtype).max
    return scales, torch.zeros_like(scales)


@_decomposes(quantized.choose_qparams.tensor)
def _tensor_scale(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((most - least) / (high - low)).clamp(min=eps)
    return scale, (low - (least / scale).round()).clamp(low, high).int()


@_decomposes(quantized.choose_qparams_symmetric.tensor)
def _symmetric_scale(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax() / ((high - low) / 2)).clamp(min=eps)
    return scale, torch.full_like(scale, 128 if dtype == torch.uint8 else 0, dtype=torch.int32)


@_decomposes(aten.take.default)
def _take(x: Tensor, indices: Tensor) -> Tensor:
    return x.reshape(-1)[indices]
