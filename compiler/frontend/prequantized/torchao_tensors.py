"""torchao's tensor subclasses, in memory or as its safetensors files hold them. torchao itself is never imported."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

import torch

from compiler.errors import UnsupportedError
from compiler.formats.fp8 import FLOAT8_TYPES
from compiler.formats.int8 import INT8_RANGE
from compiler.frontend.prequantized.layouts import StoredLayer
from compiler.frontend.prequantized.weights import FormattedWeight, InputQuantizer, QuantizedWeight, integer_weight
from compiler.hub.json_files import JsonObject
from compiler.spec.recipes import Dtype, Granularity, Scheme

Tensor = torch.Tensor

_GRANULARITIES = {"PerRow": Granularity.CHANNEL, "PerTensor": Granularity.TENSOR}
_FOUR_BITS = ("int1", "int2", "int3", "int4")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_PART_TYPES = {
    "qdata": (torch.int8, *FLOAT8_TYPES.values()),
    "zero_point": (torch.int8, torch.int32),
    "act_quant_zero_point": (torch.int8, torch.int32),
}


def is_torchao_tensor(tensor: Tensor) -> bool:
    return any(kind.__module__.partition(".")[0] == "torchao" for kind in type(tensor).__mro__)


def from_memory(tensor: Any, name: str) -> QuantizedWeight:
    def attributes(*lists: str) -> JsonObject:
        return {key: getattr(tensor, key) for names in lists for key in getattr(tensor, names, ())}

    parts = attributes("tensor_data_names", "optional_tensor_data_names")
    settings = attributes("tensor_attribute_names", "optional_tensor_attribute_names")
    given = {key: part.detach() for key, part in parts.items() if part is not None}
    return _weight(name, type(tensor).__name__, given, _plain(settings))


def from_file(layer: StoredLayer, name: str, metadata: Mapping[str, str]) -> QuantizedWeight:
    """Reads one of torchao's weights from a checkpoint.

    `name` is the weight's own, under which the file's metadata describes it.
    """
    try:
        described = json.loads(metadata[name])
        kind, part_names, settings = described["_type"], described["_tensor_data_names"], _plain(described["_data"])
    except (KeyError, ValueError, TypeError):
        raise layer.disagreement("qdata", "is not described in its file's metadata") from None
    if kind not in _KINDS:
        raise _refusal(name, kind)
    parts = {part: layer.take(part, _PART_TYPES.get(part, _FLOATS)) for part in part_names}
    block, shape = settings.get("block_size"), parts["qdata"].shape
    if block and len(block) == len(shape):
        counts = [-(-whole // size) for whole, size in zip(shape, block, strict=True)]
        for part in parts.keys() & {"scale", "zero_point"}:
            if parts[part].numel() != torch.Size(counts).numel():
                raise layer.disagreement(part, f"has the shape {list(parts[part].shape)} where {counts} is expected")
    return _weight(name, kind, parts, settings)


def _plain(value: Any) -> Any:
    """A setting, live or as JSON, in one form: a class's fields with its name under "_type", or a member's name."""
    if dataclasses.is_dataclass(value):
        return _plain({"_type": type(value).__name__, "_data": vars(value)})
    if isinstance(value, dict) and "_data" in value:
        fields = _plain(value["_data"])
        return {**fields, "_type": value["_type"]} if isinstance(fields, dict) else fields
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value.name if isinstance(value, enum.Enum) else value


def _weight(name: str, kind: str, parts: Mapping[str, Tensor], settings: JsonObject) -> QuantizedWeight:
    if kind not in _KINDS:
        raise _refusal(name, kind)
    weight = _KINDS[kind](name, parts, settings)
    weight.input_factors = parts["act_pre_scale"].float() if "act_pre_scale" in parts else None
    return weight


def _refusal(name: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is quantized with torchao's {what}, which is not supported. Use a config for int8 or float8, or "
        "for int4 IntxWeightOnlyConfig or Int8DynamicActivationIntxWeightConfig with their default packing."
    )


def _integers(name: str, dtype: Dtype, parts: Mapping[str, Tensor], block: list[int]) -> QuantizedWeight:
    values, zero_points = parts["qdata"], parts.get("zero_point")
    if values.dtype != torch.int8 or (zero_points is not None and zero_points.is_floating_point()):
        raise _refusal(name, "fractional zero points")
    if parts["scale"].numel() > 1 and any(size != 1 for size in block[:-1]):
        raise _refusal(name, f"blocks of {list(block)}")
    return integer_weight(Scheme(dtype, Granularity.GROUP, block[-1]), values, parts["scale"], zero_points)


def _granularity(name: str, inputs: JsonObject) -> Granularity:
    stated = inputs["granularity"]
    if not isinstance(stated, dict) or stated["_type"] not in _GRANULARITIES or stated.get("dim", -1) != -1:
        raise _refusal(name, f"activations by {stated['_type'] if isinstance(stated, dict) else stated}")
    return _GRANULARITIES[stated["_type"]]


def _int8(name: str, parts: Mapping[str, Tensor], settings: JsonObject) -> QuantizedWeight:
    weight = _integers(name, Dtype.INT8, parts, settings["block_size"])
    if not (inputs := settings.get("act_quant_kwargs")):
        return weight
    if inputs["mapping_type"] not in ("SYMMETRIC", "ASYMMETRIC"):
        raise _refusal(name, f"{inputs['mapping_type']} activations")
    is_symmetric, scale = inputs["mapping_type"] == "SYMMETRIC", parts.get("act_quant_scale")
    limits = (-64, 63) if inputs.get("reduce_range") else INT8_RANGE
    if scale is None:
        scheme = Scheme(Dtype.INT8, _granularity(name, inputs), symmetric=is_symmetric, dynamic=True)
        weight.input_quantizer = InputQuantizer(scheme, limits=limits, smallest_scale=torch.finfo(torch.float32).eps)
    elif scale.numel() == 1:
        zero_point = int(parts["act_quant_zero_point"].item()) if "act_quant_zero_point" in parts else 0
        scheme = Scheme(Dtype.INT8, Granularity.TENSOR, symmetric=is_symmetric)
        weight.input_quantizer = InputQuantizer(scheme, scale.item(), zero_point, limits)
    else:
        raise _refusal(name, "static activation scales for each row")
    return weight


def _intx(name: str, parts: Mapping[str, Tensor], settings: JsonObject) -> QuantizedWeight:
    dtype = Dtype.INT4 if settings["target_dtype"] in _FOUR_BITS else Dtype.INT8
    weight = _integers(name, dtype, parts, settings["block_size"])
    if (inputs := settings.get("activation_quantization")) is not None:
        if inputs.upper() != "INT8_ASYM_PER_TOKEN":
            raise _refusal(name, f"{inputs} activations")
        weight.input_quantizer = InputQuantizer(Scheme(Dtype.INT8, Granularity.CHANNEL, symmetric=False, dynamic=True))
    return weight


def _float8(name: str, parts: Mapping[str, Tensor], settings: JsonObject) -> QuantizedWeight:
    values, scales = parts["qdata"], parts["scale"]
    scales = scales.reshape([1] * values.dim()) if scales.numel() == 1 else scales
    if values.dtype not in FLOAT8_TYPES.values() or values.dim() != scales.dim() or values.dim() < 2:
        raise _refusal(name, f"{_plain(values.dtype)} of shape {list(values.shape)}, scaled by {list(scales.shape)}")
    rows, columns = (whole // count for whole, count in zip(values.shape[-2:], scales.shape[-2:], strict=True))
    scheme = Scheme(Dtype.FP8, Granularity.BLOCK, columns, block_rows=rows)
    weight = FormattedWeight(scheme, values.shape, values, scales)
    if inputs := settings.get("act_quant_kwargs"):
        dtype = next((key for key, float8 in FLOAT8_TYPES.items() if _plain(float8) == inputs["float8_dtype"]), None)
        if dtype is None:
            raise _refusal(name, f"{inputs['float8_dtype']} activations")
        largest, low, high = torch.finfo(FLOAT8_TYPES[dtype]).max, inputs["hp_value_lb"], inputs["hp_value_ub"]
        weight.input_quantizer = InputQuantizer(
            Scheme(dtype, _granularity(name, inputs), dynamic=True),
            smallest_scale=low / largest if low else InputQuantizer.smallest_scale,
            largest_scale=high / largest if high else None,
        )
    return weight


_KINDS = {"Int8Tensor": _int8, "IntxUnpackedToInt8Tensor": _intx, "Float8Tensor": _float8}
