"""The tensors of each kind of published checkpoint as quantized weights. Unpacking is lazy."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from msgspec import Struct

from compiler.errors import InputError
from compiler.formats.base import nibble_table
from compiler.formats.fp4 import powers_of_two
from compiler.formats.fp8 import FLOAT8_TYPES
from compiler.frontend.prequantized.weights import (
    CodebookWeight,
    FormattedWeight,
    InputQuantizer,
    QuantizedWeight,
    integer_weight,
)
from compiler.graph.torch_internals import aten
from compiler.graph.weights import deferred, loaded
from compiler.hub.json_files import converted
from compiler.hub.quantization_config import LayerSchemes, QuantizationConfig
from compiler.spec.recipes import Dtype, Granularity, Scheme

Tensor = torch.Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_FLOAT8 = tuple(FLOAT8_TYPES.values())
_WORDS = (torch.int32,)
_BYTES = (torch.uint8,)
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)
_ANY_MATRIX = (None, None)
_BITS: dict[str, int] = {Dtype.INT4: 4, Dtype.INT8: 8}


@dataclass
class StoredLayer:
    """The tensors whose names start with `prefix`. Each is taken out of the checkpoint as it is read."""

    prefix: str
    tensors: dict[str, Tensor]
    config: QuantizationConfig

    def has(self, part: str) -> bool:
        return self.prefix + part in self.tensors

    def take(self, part: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | None] | None = None) -> Tensor:
        """Removes one tensor from the layer, and checks its type and shape.

        None stands for any size, or any shape. A lone number may have any rank, and a column may be a vector.
        """
        if not self.has(part):
            raise self.disagreement(part, "is missing")
        tensor = self.tensors.pop(self.prefix + part)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise self.disagreement(part, f"is {str(tensor.dtype).removeprefix('torch.')} where {wanted} is expected")
        if shape is None:
            return tensor
        if tensor.numel() == 1 and all(size == 1 for size in shape):
            return tensor.reshape([1] * len(shape))
        if list(shape) == [*tensor.shape, 1]:
            return tensor[..., None]
        if tensor.dim() != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.disagreement(part, f"has the shape {list(tensor.shape)} where [{wanted}] is expected")
        return tensor

    def disagreement(self, part: str, problem: str) -> InputError:
        return InputError(
            f"the tensor {self.prefix}{part} {problem}, so the checkpoint disagrees with its quantization_config "
            f"({self.config.method}). Restore the files as they were published."
        )


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of a matrix of int32 words, low bits first, less half their range to make them signed."""
    values = words.contiguous().view(torch.uint8)
    if bits == 8:
        return torch.bitwise_xor(values, 128).view(torch.int8)
    nibbles = torch.stack([torch.bitwise_and(values, 15), torch.bitwise_right_shift(values, 4)], -1)
    return nibbles.flatten(-2).view(torch.int8) - 8


def _groups(scheme: Scheme, columns: int) -> int:
    return -(-columns // (scheme.group or columns))


def _gptq(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    scheme, bits = schemes.weights, _BITS[schemes.weights.dtype]
    values = _fields(layer.take("qweight", _WORDS, _ANY_MATRIX).t(), bits)
    rows, columns = values.shape
    groups = _groups(scheme, columns)
    scales = layer.take("scales", _FLOATS, (groups, rows)).t()
    zeros = layer.take("qzeros", _WORDS, (groups, -(-rows * bits // 32)))
    if layer.config.zeros_less_one:  # added to the whole word, so that a carry undoes the borrow of a zero that was 0
        zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
    return _integers(layer, "g_idx", scheme, values, scales, _fields(zeros, bits)[:, :rows].t())


def _integers(
    layer: StoredLayer, index: str, scheme: Scheme, values: Tensor, scales: Tensor, zeros: Tensor | None
) -> QuantizedWeight:
    """A layer's weight from its integers, scales and zero points.

    With activation order, the tensor `index` gives each column's group. Sorting by it makes the groups runs.
    """
    columns, order = values.shape[1], None
    if layer.has(index):
        group_of = loaded(layer.take(index, (torch.int32, torch.int64), (columns,))).long()
        in_order = torch.arange(columns) // (scheme.group or columns)
        group_of = in_order if (group_of == -1).all() else group_of  # compressed-tensors' mark for no order
        if not torch.equal(group_of.sort().values, in_order):
            raise layer.disagreement(index, f"does not make groups of {scheme.group or columns}")
        if not torch.equal(group_of, in_order):
            order = group_of.argsort(stable=True)
            values = deferred(aten.index_select.default, values, 1, order)
    weight = integer_weight(scheme, values, scales, zeros)
    weight.column_order = order
    return weight


def _awq(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    def unpacked(words: Tensor) -> Tensor:
        # A word holds the even output channels of its eight, and then the odd ones.
        return _fields(words, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).t()

    values = unpacked(layer.take("qweight", _WORDS, _ANY_MATRIX))
    rows, groups = values.shape[0], _groups(schemes.weights, values.shape[1])
    scales = layer.take("scales", _FLOATS, (groups, rows)).t()
    return integer_weight(schemes.weights, values, scales, unpacked(layer.take("qzeros", _WORDS, (groups, rows // 8))))


def _scale_shape(scheme: Scheme, shape: Sequence[int]) -> list[int]:
    rows, columns = shape[-2:]
    block_rows = rows if scheme.granularity is Granularity.TENSOR else scheme.block_rows
    return [*shape[:-2], -(-rows // block_rows), _groups(scheme, columns)]


def _compressed_tensors(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    if schemes.weights.dtype == Dtype.FP4:
        weight = _compressed_fp4(layer, schemes.weights)
    elif schemes.weights.dtype == Dtype.FP8:
        weight = _float8(layer, schemes, "weight", "weight_scale")
    else:
        weight = _compressed_integers(layer, schemes)
    if (inputs := schemes.activations) is not None and inputs.dynamic:
        weight.input_quantizer = InputQuantizer(inputs)
    elif inputs is not None:
        scale = layer.take("input_scale", _FLOATS, (1,)).item()
        zero_point = 0 if inputs.symmetric else layer.take("input_zero_point", (torch.int8, torch.int32), (1,)).item()
        weight.input_quantizer = InputQuantizer(inputs, scale, int(zero_point))
    for unused in ("weight_zero_point", "input_zero_point"):  # older writers store them for symmetric schemes too
        if layer.has(unused) and loaded(layer.tensors.pop(layer.prefix + unused)).float().any():
            raise layer.disagreement(unused, "is not zero")
    return weight


def _compressed_integers(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    scheme, bits, is_packed = schemes.weights, _BITS[schemes.weights.dtype], layer.has("weight_packed")
    if is_packed:
        rows, columns = layer.take("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        values = _fields(layer.take("weight_packed", _WORDS, (rows, -(-columns * bits // 32))), bits)[:, :columns]
    else:
        values = layer.take("weight", (torch.int8,), _ANY_MATRIX)
        if bits == 4 and not -8 <= values.min() <= values.max() < 8:
            raise layer.disagreement("weight", "has values that need more than 4 bits")
    rows, groups = _scale_shape(scheme, values.shape)
    scales, zeros = layer.take("weight_scale", _FLOATS, (rows, groups)), None
    if not scheme.symmetric and is_packed and scheme.granularity is not Granularity.TENSOR:
        words = layer.take("weight_zero_point", _WORDS, (-(-rows * bits // 32), groups))
        zeros = _fields(words.t(), bits)[:, :rows].t()
    elif not scheme.symmetric:
        zeros = layer.take("weight_zero_point", (torch.int8,), (rows, groups))
    return _integers(layer, "weight_g_idx", scheme, values, scales, zeros)


def _compressed_fp4(layer: StoredLayer, scheme: Scheme) -> QuantizedWeight:
    codes = layer.take("weight_packed", _BYTES, _ANY_MATRIX)
    shape = codes.shape[0], 2 * codes.shape[1]
    scale_shape = _scale_shape(scheme, shape)
    if not layer.has("weight_global_scale"):
        return FormattedWeight(scheme, shape, codes, layer.take("weight_scale", _BYTES, scale_shape))
    divisor = loaded(layer.take("weight_global_scale", _FLOATS, (1, 1))).float()
    scales = layer.take("weight_scale", _FLOAT8, scale_shape)
    nested = FormattedWeight(Scheme(Dtype.FP8, Granularity.TENSOR), scale_shape, scales, 1 / divisor)
    return FormattedWeight(scheme, shape, codes, nested)


def _float8(layer: StoredLayer, schemes: LayerSchemes, part: str, scale_part: str) -> QuantizedWeight:
    values = layer.take(part, _FLOAT8)
    if values.dim() < 2:
        raise layer.disagreement(part, "is not a matrix")
    scales = layer.take(scale_part, (*_FLOATS, *_EXPONENTS), _scale_shape(schemes.weights, values.shape))
    if scales.dtype in _EXPONENTS:
        scales = powers_of_two(loaded(scales).view(torch.uint8))
    if layer.config.scales_divide:
        if not (scales := loaded(scales).float()).all():
            raise layer.disagreement(scale_part, "holds a zero to divide by")
        scales = 1 / scales
    return FormattedWeight(schemes.weights, values.shape, values, scales)


def _fp8(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    """The prefix is the weight's whole name, since experts' weights are not called "weight"."""
    owner = layer.prefix.removesuffix("weight") if layer.prefix.endswith(".weight") else f"{layer.prefix}_"
    for unused in ("input_scale", "activation_scale", "qscale_act"):  # the config's warning says so
        layer.tensors.pop(owner + unused, None)
    return _float8(layer, schemes, "", "_scale" if layer.has("_scale") else "_scale_inv")


def _rename_fp8_scales(tensors: dict[str, Tensor]) -> None:
    """A norm may have a `scale` of its own, so that name counts only beside a float8 weight."""
    for name in [name for name in tensors if name.endswith((".scale", ".qscale_weight"))]:
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight in tensors and tensors[weight].dtype in _FLOAT8 and f"{weight}_scale_inv" not in tensors:
            tensors[f"{weight}_scale_inv"] = tensors.pop(name)


def _mxfp4(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    codes = layer.take("_blocks", _BYTES, (None, None, None, 16))
    scales = layer.take("_scales", _BYTES, codes.shape[:-1])
    return FormattedWeight(schemes.weights, (*codes.shape[:2], 32 * codes.shape[2]), codes, scales)


class _QuantState(Struct):
    shape: list[int]
    blocksize: int
    nested_blocksize: int | None = None
    nested_offset: float = 0.0


def _bitsandbytes(layer: StoredLayer, schemes: LayerSchemes) -> QuantizedWeight:
    part = f"weight.quant_state.bitsandbytes__{schemes.weights.dtype}"
    try:
        stated = json.loads(bytes(layer.take(part, _BYTES, (None,)).tolist()))
    except ValueError:
        raise layer.disagreement(part, "is not JSON") from None
    state = converted(stated, _QuantState, f"the tensor {layer.prefix}{part}")
    count = math.prod(state.shape)
    blocks = -(-count // state.blocksize)
    if layer.has("weight"):  # its bytes may be stored as any type
        layer.tensors[f"{layer.prefix}weight"] = layer.tensors[f"{layer.prefix}weight"].flatten().view(torch.uint8)
    codes = layer.take("weight", _BYTES, (-(-count // 2),))
    table = nibble_table(loaded(layer.take("weight.quant_map", _FLOATS, (16,))), high_first=True)
    scales: Tensor | QuantizedWeight = layer.take(
        "weight.absmax", _BYTES if state.nested_blocksize else _FLOATS, (blocks,)
    )
    if state.nested_blocksize and isinstance(scales, Tensor):
        nested_table = layer.take("weight.nested_quant_map", _FLOATS, (256,))[:, None]
        nested_scales = layer.take("weight.nested_absmax", _FLOATS, (-(-blocks // state.nested_blocksize),))
        scales = CodebookWeight(
            (blocks,), scales, nested_table, state.nested_blocksize, nested_scales, state.nested_offset
        )
    return CodebookWeight(state.shape, codes, table, state.blocksize // 2, scales)


@dataclass(frozen=True)
class Layout:
    """How one `quant_method` names and arranges the tensors of a layer."""

    read: Callable[[StoredLayer, LayerSchemes], QuantizedWeight]
    # Matches the name of a tensor that shows a layer to be quantized. Its first group is the layer's prefix.
    marker: str
    # Completes the prefix to the name that the float checkpoint has for the weight.
    weight: str = "weight"
    # The model holds the weight with its last two axes swapped.
    transposed: bool = False
    # Gives tensors their usual names, where writers differ.
    rename: Callable[[dict[str, Tensor]], None] = lambda tensors: None


# By `quant_method`.
LAYOUTS = {
    "gptq": Layout(_gptq, r"(.*\.)(qweight|qzeros)"),
    "awq": Layout(_awq, r"(.*\.)(qweight|qzeros)"),
    "compressed-tensors": Layout(_compressed_tensors, r"(.*\.)weight_(packed|scale)"),
    "fp8": Layout(_fp8, r"(.*(?=_scale_inv)|.*\.weight)_scale(_inv)?", weight="", rename=_rename_fp8_scales),
    "mxfp4": Layout(_mxfp4, r"(.*)_blocks", weight="", transposed=True),
    "bitsandbytes": Layout(_bitsandbytes, r"(.*\.)weight\.(absmax|quant_map)"),
}
