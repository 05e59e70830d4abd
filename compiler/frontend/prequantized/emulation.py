"""Eager quantized tensors, which `torch.export` cannot trace, as float tensors whose values lie on a grid."""

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from compiler.errors import UnsupportedError
from compiler.frontend.prequantized.kernels import KERNELS, QParams
from compiler.frontend.prequantized.recurrent import RECURRENT_KERNELS
from compiler.graph.ir import leaves, map_leaves
from compiler.graph.torch_internals import Op, OpFamily, quantized

_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
# A function of quantized tensors gives its result on the first one's grid, but for these, which have their own:
# the scale, and the zero point above the type's lowest value.
_FIXED_QPARAMS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (2 / 256, 128)}


class Emulation(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.all_qparams = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        qparams = next((self.all_qparams[tensor] for tensor in tensors if tensor in self.all_qparams), None)
        if isinstance(func, OpFamily) and func in RECURRENT_KERNELS:
            return RECURRENT_KERNELS[func](*args, **kwargs)
        if isinstance(func, Op | OpFamily) and str(func).startswith("quantized."):
            if (kernel := KERNELS.get(str(func).split(".")[1])) is None:
                raise UnsupportedError(f"the eager quantized op {func} is not supported. Leave its module in float.")
            return self._with_qparams(*kernel(qparams, *args, **kwargs))
        if func is torch.quantize_per_tensor:
            return self._quantize(*args, **kwargs)
        if qparams is None:
            return func(*args, **kwargs)
        if name == "dequantize":
            return args[0].clone()
        if name == "int_repr":
            return quantized.quantize_per_tensor(args[0], *qparams.arguments())
        if name in ("q_scale", "q_zero_point"):
            return getattr(qparams, name.removeprefix("q_"))
        if func == torch.Tensor.is_quantized.__get__:  # type: ignore[attr-defined]
            return True
        if fixed := _FIXED_QPARAMS.get(name.removesuffix("_")):
            qparams = QParams(fixed[0], fixed[1] + torch.iinfo(qparams.dtype).min, qparams.dtype)
        result = func(*args, **kwargs)
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves(result)):
            return result
        snapped = map_leaves(lambda leaf: self._with_qparams(leaf, qparams), result)
        return type(result)(snapped) if isinstance(result, tuple) else snapped

    def _quantize(self, input: torch.Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in _STORAGE:
            raise UnsupportedError(f"tensors of {dtype} are not supported. Quantize to quint8 or qint8.")
        return self._with_qparams(input, QParams(scale, zero_point, _STORAGE[dtype]))

    def _with_qparams(self, x: Any, qparams: QParams | None) -> Any:
        if qparams is not None and isinstance(x, torch.Tensor) and x.is_floating_point():
            x = qparams.snap(x)
            self.all_qparams[x] = qparams
        return x
