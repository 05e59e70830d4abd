"""What each of PyTorch's eager quantized kernels computes, in float ops between a dequantize and a quantize."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from compiler.frontend.prequantized.packed import Unpacked
from compiler.graph.torch_internals import quantized

Tensor = torch.Tensor
# The smallest scale that PyTorch's dynamic kernels choose.
_SMALLEST_SCALE = 6.1e-5


@dataclass(frozen=True)
class QParams:
    """The values that a quantized tensor can take. The scale and zero point are numbers, or tensors of one."""

    scale: Any
    zero_point: Any
    dtype: torch.dtype

    def arguments(self) -> tuple[Any, ...]:
        return self.scale, self.zero_point, torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max, self.dtype

    def snap(self, x: Tensor) -> Tensor:
        return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *self.arguments()), *self.arguments())


# Takes the first operand's grid, if it has one, and the kernel's arguments. Gives the real result and its grid.
Kernel = Callable[..., tuple[Tensor, QParams | None]]


def _linear(x: Tensor, packed: Unpacked) -> Tensor:
    return F.linear(x, packed.real_weight(), packed.bias)


def _convolution(rank: int, transposed: bool) -> Callable[[Tensor, Unpacked], Tensor]:
    def convolve(x: Tensor, packed: Unpacked) -> Tensor:
        weight = packed.real_weight()
        geometry = {name: v if isinstance(v, int) else v[-rank:] for name, v in packed.geometry.items()}
        if not transposed:
            del geometry["output_padding"]
        function = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
        return function(x, weight.squeeze(2) if rank == 1 else weight, packed.bias, **geometry)

    return convolve


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _then(first: Callable[..., Tensor], second: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: second(first(*args, **kwargs))


def _static(function: Callable[..., Tensor], position: int) -> Kernel:
    """A kernel whose output scale and zero point are at `position`, or given by name."""

    def kernel(qparams: QParams, *args: Any, **kwargs: Any) -> tuple[Tensor, QParams]:
        named = [kwargs.pop(key) for end in ("scale", "zero_point") for key in list(kwargs) if key.endswith(end)]
        scale, zero_point = [*args[position:], *named][:2]
        rest = args[position + 2 - len(named) :]
        return function(*args[:position], *rest, **kwargs), QParams(scale, zero_point, qparams.dtype)

    return kernel


def _with_same_qparams(function: Callable[..., Tensor]) -> Kernel:
    return lambda qparams, *args: (function(*args), qparams)


def _dynamic(function: Callable[[Tensor, Unpacked], Tensor]) -> Kernel:
    """One scale and zero point for the whole input, from its extremes."""

    def kernel(qparams: None, x: Tensor, packed: Unpacked, reduce_range: bool = False) -> tuple[Tensor, None]:
        steps = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
        low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
        scale = ((high - low) / steps).clamp(min=torch.finfo(torch.float32).tiny)
        zero_point = (-low / scale).round().clamp(0, steps).int() - 128
        return function(QParams(scale.clamp(min=_SMALLEST_SCALE), zero_point, torch.int8).snap(x), packed), None

    return kernel


def _add_scalar(qparams: QParams, x: Tensor, number: float) -> tuple[Tensor, QParams]:
    """Adds a number as PyTorch's quantized kernel does: by moving the zero point, and stretching the scale if
    needed.
    """
    low, high = torch.iinfo(qparams.dtype).min, torch.iinfo(qparams.dtype).max
    steps = round(number / qparams.scale)
    zero_point = qparams.zero_point - steps
    stretch = (max(high, zero_point) - min(low, zero_point)) / (high - low)
    return x + steps * qparams.scale, QParams(qparams.scale * stretch, min(max(zero_point, low), high), qparams.dtype)


def _mul_scalar(qparams: QParams, x: Tensor, number: float) -> tuple[Tensor, QParams]:
    if number == 0:
        return x * 0, replace(qparams, scale=1.0, zero_point=0)
    mirrored = torch.iinfo(qparams.dtype).min + torch.iinfo(qparams.dtype).max - qparams.zero_point
    return x * number, QParams(
        qparams.scale * abs(number), qparams.zero_point if number > 0 else mirrored, qparams.dtype
    )


def _binary(function: Callable[..., Tensor], with_number: Kernel, after: Callable[[Tensor], Tensor]) -> Kernel:
    def kernel(qparams: QParams, x: Any, y: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, QParams | None]:
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            return _static(_then(function, after), 2)(qparams, x, y, *args, **kwargs)
        result, result_qparams = with_number(qparams, *((x, y) if isinstance(x, Tensor) else (y, x)))
        return after(result), result_qparams

    return kernel


def _embedding(qparams: None, packed: Unpacked, indices: Tensor, pruned_weights: bool = False) -> tuple[Tensor, None]:
    return F.embedding(indices, packed.real_weight()), None


# By their names under `torch.ops.quantized`.
KERNELS: dict[str, Kernel] = {
    "linear_leaky_relu": _static(lambda x, packed, slope: F.leaky_relu(_linear(x, packed), slope), 2),
    "linear_tanh": _static(_then(_linear, torch.tanh), 2),
    "embedding_byte": _embedding,
    "matmul": _static(torch.matmul, 2),
    "add_scalar": _add_scalar,
    "mul_scalar": _mul_scalar,
    "relu6": _with_same_qparams(lambda x, inplace=False: x.clamp(0, 6)),
    "hardswish": _static(F.hardswish, 1),
    "sigmoid": _static(torch.sigmoid, 1),
    "elu": _static(F.elu, 1),
    "leaky_relu": _static(lambda x, slope, inplace: F.leaky_relu(x, slope), 3),
    "softmax": _static(torch.softmax, 2),
    "layer_norm": _static(F.layer_norm, 5),
    "group_norm": _static(F.group_norm, 5),
    "instance_norm": _static(lambda x, weight, bias, eps: F.instance_norm(x, weight=weight, bias=bias, eps=eps), 4),
}
_ENDINGS: dict[str, Callable[[Tensor], Tensor]] = {"": lambda x: x, "_relu": torch.relu}
for _ending, _after in _ENDINGS.items():
    KERNELS[f"linear{_ending}"] = _static(_then(_linear, _after), 2)
    KERNELS[f"linear{_ending}_dynamic"] = _dynamic(_then(_linear, _after))
    KERNELS[f"linear{_ending}_dynamic_fp16"] = _with_same_qparams(_then(_linear, _after))
    KERNELS[f"add{_ending}"] = _binary(torch.add, _add_scalar, _after)
    KERNELS[f"mul{_ending}"] = _binary(torch.mul, _mul_scalar, _after)
    KERNELS[f"cat{_ending}"] = _static(_then(torch.cat, _after), 2)
    for _rank in (1, 2, 3):
        KERNELS[f"conv{_rank}d{_ending}"] = _static(_then(_convolution(_rank, transposed=False), _after), 2)
        KERNELS[f"batch_norm{_rank}d{_ending}"] = _static(_then(_batch_norm, _after), 6)
for _rank in (1, 2, 3):
    KERNELS[f"conv_transpose{_rank}d"] = _static(_convolution(_rank, transposed=True), 2)
