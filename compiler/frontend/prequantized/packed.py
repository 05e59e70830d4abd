"""The packed weights of `torch.ao`'s eager modules. Every private name of theirs that is relied on is here."""

from functools import partial
from typing import Any

import torch

from compiler.graph.torch_internals import quantized

_OWNERS = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
_GEOMETRY = ("stride", "padding", "dilation", "groups", "output_padding")


class Unpacked(torch.nn.Module):
    """What a packed object holds, as tensors that `torch.export` can see."""

    weight: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, geometry: dict[str, list[int] | int]) -> None:
        super().__init__()
        self.geometry, self.axis, self.qparams = geometry, None, None
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.register_buffer("weight", weight.int_repr().contiguous() if weight.is_quantized else weight)
        if weight.is_quantized and weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            self.qparams = weight.q_scale(), weight.q_zero_point()
        elif weight.is_quantized:
            self.axis = weight.q_per_channel_axis()
            self.register_buffer("scales", weight.q_per_channel_scales().float())
            self.register_buffer("zero_points", weight.q_per_channel_zero_points())

    def real_weight(self) -> torch.Tensor:
        if self.weight.is_floating_point():
            return self.weight.float()
        storage = torch.iinfo(self.weight.dtype).min, torch.iinfo(self.weight.dtype).max, self.weight.dtype
        if self.qparams is not None:
            return quantized.dequantize_per_tensor(self.weight, *self.qparams, *storage)
        return quantized.dequantize_per_channel(self.weight, self.scales, self.zero_points, self.axis, *storage)


class UnpackedCell(torch.nn.Module):
    """One direction of one layer of a recurrent module."""

    def __init__(self, packed: Any) -> None:
        super().__init__()
        kind, _, _, flags, (of_input, of_hidden) = packed.__getstate__()[0]
        dtype = torch.float16 if kind == "quantized_fp16" else torch.qint8
        self.of_input, self.of_hidden = _unpacked(of_input, dtype), _unpacked(of_hidden, dtype)
        self.reduce_range = any(flags)


def is_eager_quantized(module: torch.nn.Module) -> bool:
    from_library = any(kind.__module__.startswith(_OWNERS) for kind in type(module).__mro__)
    return from_library or any(isinstance(value, torch.ScriptObject) for value in vars(module).values())


def unpack_in_place(module: torch.nn.Module) -> bool:
    """Leave the module with nothing that `torch.export` chokes on. False if its packing is of an unknown kind."""
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.ScriptObject):
            if (unpacked := _unpacked(value, getattr(module, "dtype", None))) is None:
                return False
            del vars(module)[name]
            module.add_module(name, unpacked)
    for name, buffer in list(module.named_buffers(recurse=False)):
        if name in ("scale", "zero_point") and buffer.numel() == 1:  # `forward` reads these as numbers
            delattr(module, name)
            setattr(module, name, buffer.item())
    # Its own version would try to unpack again.
    vars(module)["_save_to_state_dict"] = partial(torch.nn.Module._save_to_state_dict, module)
    return True


def without_packing(path: str) -> str:
    """A module's or a weight's path as the float model had it."""
    return ".".join(part for part in path.split(".") if not part.startswith("_packed_"))


def _unpacked(packed: Any, dtype: torch.dtype | None) -> Any:
    kind = packed._type().name()
    if kind == "CellParamsBase":
        return UnpackedCell(packed)
    if kind == "LinearPackedParamsBase" and dtype == torch.float16:
        weight, bias = torch.ops.quantized.linear_unpack_fp16(packed)
        return Unpacked(weight.half(), bias, {})
    if kind == "LinearPackedParamsBase":
        weight, bias = torch.ops.quantized.linear_unpack(packed)
        return Unpacked(weight, bias, {})
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        weight, bias = packed.unpack()
        return Unpacked(weight, bias, {name: getattr(packed, name)() for name in _GEOMETRY})
    if kind == "EmbeddingPackedParamsBase" and dtype == torch.quint8:
        return Unpacked(torch.ops.quantized.embedding_bag_unpack(packed), None, {})
    return None
