"""A checkpoint's `quantization_config` as schemes. What cannot be read is refused before any weight is fetched."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from compiler.errors import InputError, UnsupportedError
from compiler.hub.json_files import JsonObject, converted, read_object
from compiler.spec.recipes import MXFP4, Dtype, Granularity, Scheme

_INTEGERS = {4: Dtype.INT4, 8: Dtype.INT8}
_FLOATS = {4: Dtype.FP4, 8: Dtype.FP8}
_FP8_NAMES = {"fp8": Dtype.FP8, "e4m3": Dtype.FP8, "e4m3fn": Dtype.FP8, "e5m2": Dtype.FP8_E5M2}
_STRATEGIES = {
    "tensor": Granularity.TENSOR,
    "channel": Granularity.CHANNEL,
    "token": Granularity.CHANNEL,
    "group": Granularity.GROUP,
    "tensor_group": Granularity.GROUP,
    "block": Granularity.BLOCK,
}
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
    "mxfp4-pack-quantized", "nvfp4-pack-quantized",
)  # fmt: skip
_TORCHAO_CONFIGS = (
    "Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Int8StaticActivationInt8WeightConfig",
    "IntxWeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig",
    "Float8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig",
    "FqnToConfig", "ModuleFqnToConfig", "Float8MMConfig",
)  # fmt: skip


@dataclass(frozen=True)
class LayerSchemes:
    weights: Scheme
    activations: Scheme | None = None


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    # A regular expression for the start of a layer's name, and its schemes or None for float. The first match counts.
    layers: list[tuple[str, LayerSchemes | None]] = field(default_factory=list)
    zeros_less_one: bool = False  # as GPTQ's first version stores them
    scales_divide: bool = False  # a real value is the stored one over its scale
    warnings: tuple[str, ...] = ()

    def schemes_of(self, layer: str) -> LayerSchemes | None:
        return next((schemes for pattern, schemes in self.layers if re.match(pattern, layer)), None)


class _Unsupported(Exception):
    """A checkpoint's scheme that cannot be read. Its text completes the sentence "... is quantized with"."""


def read_quantization_config(folder: Path, label: str = "the checkpoint") -> QuantizationConfig | None:
    """How the checkpoint is quantized, or None for a float one."""
    settings = next(_stated(folder), None)
    if settings is None:
        return None
    method = _method(settings)
    try:
        if method.lower() not in PARSERS:
            raise _Unsupported(method)
        config = PARSERS[method.lower()](settings)
        for pattern, _ in config.layers if config else ():
            re.compile(pattern)
    except re.error as error:
        raise InputError(f"the quantization_config of {label} has the bad pattern {error.pattern!r}") from None
    except _Unsupported as variant:
        raise UnsupportedError(
            f"{label} is quantized with {variant}, which is not supported; "
            "convert the float checkpoint that it was made from, with `quantize: int4-weight` or `int8-weight`"
        ) from None
    return config


def _method(settings: JsonObject) -> str:
    """Some writers leave `quant_method` out, and are known by their other settings."""
    stated = str(settings.get("quant_method") or "")
    if "modelopt" in f"{stated} {settings.get('producer')} {settings.get('quant_library')}".lower():
        return "NVIDIA ModelOpt"
    if stated:
        return stated
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "NVIDIA ModelOpt" if "quant_algo" in settings else "an unnamed format"


def _stated(folder: Path) -> Iterator[JsonObject]:
    config = read_object(folder / "config.json")
    # MLX has a key of its own, and may leave the `quantization_config` of the checkpoint that it started from.
    if isinstance(own := config.get("quantization"), dict) and {"bits", "group_size"} <= own.keys():
        yield {"quant_method": "Apple's MLX"}
    for section in (config, *config.values()):
        for key in ("quantization_config", "compression_config"):
            if isinstance(section, dict) and section.get(key):
                yield converted(section[key], dict, f"the checkpoint's {key}")
    # Where writers put it before transformers had a place for it.
    for name, method in {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}.items():
        if settings := read_object(folder / name):
            yield {"quant_method": method, **settings}


def _grouped_integers(title: str, bits: int, group: int, symmetric: bool) -> LayerSchemes:
    if bits not in _INTEGERS:
        raise _Unsupported(f"{title} at {bits} bits")
    if group <= 0:
        return LayerSchemes(Scheme(_INTEGERS[bits], Granularity.CHANNEL, symmetric=symmetric))
    return LayerSchemes(Scheme(_INTEGERS[bits], Granularity.GROUP, group, symmetric))


def _refuse_set(title: str, settings: JsonObject, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise _Unsupported(f"{title} and its setting {key}")


class _Gptq(Struct):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    dynamic: dict[str, JsonObject | None] | None = None  # "+:pattern" changes these settings, and "-:pattern" is float


def _gptq(settings: JsonObject) -> QuantizationConfig:
    def schemes(changes: JsonObject | None) -> LayerSchemes:
        layer = converted(settings | (changes or {}), _Gptq, "the quantization_config")
        return _grouped_integers("GPTQ", layer.bits, layer.group_size, layer.sym)

    gptq = converted(settings, _Gptq, "the quantization_config")
    layout = (gptq.checkpoint_format or gptq.format or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"GPTQ in the {layout} format")
    _refuse_set("GPTQ", settings, "is_marlin_format", "rotation", "adapter")
    exceptions = [
        (re.sub(r"^[+-]:", "", pattern), None if pattern.startswith("-:") else schemes(changes))
        for pattern, changes in (gptq.dynamic or {}).items()
    ]
    return QuantizationConfig("gptq", [*exceptions, ("", schemes(None))], zeros_less_one=layout == "gptq")


class _Awq(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None


def _awq(settings: JsonObject) -> QuantizationConfig:
    awq = converted(settings, _Awq, "the quantization_config")
    if (layout := (awq.version or awq.format or "gemm").lower()) != "gemm":
        raise _Unsupported(f"AWQ in the {layout} format")
    if settings.get("backend") == "llm-awq":
        raise _Unsupported("AWQ in the llm-awq format")
    if awq.bits != 4:
        raise _Unsupported(f"AWQ at {awq.bits} bits")
    return QuantizationConfig("awq", [("", _grouped_integers("AWQ", 4, awq.group_size, not awq.zero_point))])


class _Arguments(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    dynamic: bool | str = False


class _Group(Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: JsonObject | None = None


def _compressed_scheme(arguments: _Arguments, role: str) -> Scheme:
    dtype = {"int": _INTEGERS, "float": _FLOATS}.get(arguments.type, {}).get(arguments.num_bits)
    group = arguments.block_structure[1] if arguments.block_structure else arguments.group_size
    strategy = arguments.strategy or ("tensor" if group is None else "group" if group > 0 else "channel")
    granularity = _STRATEGIES.get(strategy)
    is_grouped = granularity in (Granularity.GROUP, Granularity.BLOCK)
    is_integer = dtype in _INTEGERS.values()
    if role == "weights":
        fits = granularity is Granularity.GROUP if dtype is Dtype.FP4 else not (is_integer and strategy == "block")
    else:
        has_scales = arguments.dynamic is True or granularity is Granularity.TENSOR
        fits = arguments.num_bits == 8 and has_scales and strategy != "block"
    if not (dtype and granularity and fits and (is_integer or arguments.symmetric)):
        raise _Unsupported(f"compressed-tensors with {arguments.type}{arguments.num_bits} {role} by {strategy}")
    if is_grouped and (group or 0) <= 0:
        raise InputError(f"the quantization_config gives no size for each {strategy} of {role}; repair it")
    rows = arguments.block_structure[0] if arguments.block_structure and strategy == "block" else 1
    return Scheme(
        dtype, granularity, group if is_grouped else None, arguments.symmetric, arguments.dynamic is True, rows
    )


def _compressed_tensors(settings: JsonObject) -> QuantizationConfig | None:
    title, config = "compressed-tensors", converted(settings, _CompressedTensors, "the quantization_config")
    _refuse_set(title, settings, "kv_cache_scheme", "transform_config", "moe_sparsity_config")
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"{title} in the {sparsity} format")
    by_target: dict[str, LayerSchemes] = {}
    for group in config.config_groups.values():
        if (layout := group.format or config.format) not in _COMPRESSED_FORMATS:
            raise _Unsupported(f"{title} in the {layout} format")
        if group.weights is None or group.output_activations:
            raise _Unsupported(f"{title} with {'output_activations' if group.weights else 'activations alone'}")
        schemes = LayerSchemes(_compressed_scheme(group.weights, "weights"))
        if group.input_activations:
            schemes = replace(schemes, activations=_compressed_scheme(group.input_activations, "activations"))
        by_target |= dict.fromkeys(group.targets, schemes)

    def pattern(target: str) -> str:
        return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"

    # A name goes before a pattern, and a pattern before a class such as Linear, which the tensors do not tell.
    classes = [target for target in by_target if target.isidentifier() and target[0].isupper()]
    if len({by_target[target] for target in classes}) > 1:
        raise _Unsupported(f"{title} with different schemes for the classes {' and '.join(classes)}")
    named = sorted(by_target.keys() - classes, key=lambda target: (target.startswith("re:"), target))
    layers: list[tuple[str, LayerSchemes | None]] = [(pattern(target), None) for target in config.ignore or ()]
    layers += [("" if target in classes else pattern(target), by_target[target]) for target in named + classes]
    if len(distinct := set(by_target.values())) == 1:  # targets may name the layers as another transformers did
        layers.append(("", distinct.pop()))
    return QuantizationConfig(title, layers) if by_target else None  # only pruned, and stored densely


class _Fp8(Struct):
    weight_block_size: tuple[int, int] | None = None
    fmt: str | None = None
    # GPTQModel's settings.
    format: str | None = None
    weight_scale_method: str | None = None
    weight_scale_semantics: str | None = None


def _fp8(settings: JsonObject) -> QuantizationConfig:
    fp8 = converted(settings, _Fp8, "the quantization_config")
    _refuse_set("FP8", settings, "dynamic", "rotation", "adapter")
    if settings.get("expert_dtype", "fp8") != "fp8":
        raise _Unsupported(f"FP8 with experts in {settings['expert_dtype']}")
    name = (fp8.fmt or fp8.format or "e4m3").lower()
    if (dtype := _FP8_NAMES.get(name.removeprefix("float8_"))) is None:
        raise _Unsupported(f"FP8 in the {name} format")
    # GPTQModel has given `weight_scale_inv` both meanings, so its checkpoints must say which.
    semantics = (fp8.weight_scale_semantics or ("unstated" if fp8.weight_scale_method else "multiplier")).lower()
    if semantics not in ("inverse", "multiplier"):
        raise _Unsupported(f"FP8 whose weight_scale_semantics is {semantics}")
    scheme = Scheme(dtype, Granularity.CHANNEL if fp8.weight_scale_method == "row" else Granularity.TENSOR)
    if fp8.weight_block_size:
        rows, columns = fp8.weight_block_size
        if min(rows, columns) <= 0:
            raise InputError(f"the quantization_config has the weight_block_size {[rows, columns]}; repair it")
        scheme = Scheme(dtype, Granularity.BLOCK, columns, block_rows=rows)
    warning = (
        "The weights are FP8, and the activations stay float32, as in transformers on a CPU. "
        "FP8 kernels also round the activations, and perhaps the KV cache, so their results differ slightly."
    )
    return QuantizationConfig(
        "fp8", [("", LayerSchemes(scheme))], scales_divide=semantics == "inverse", warnings=(warning,)
    )


def _mxfp4(settings: JsonObject) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", [("", LayerSchemes(MXFP4))])


def _bitsandbytes(settings: JsonObject) -> QuantizationConfig:
    if settings.get("load_in_8bit"):
        raise _Unsupported("bitsandbytes at 8 bits (LLM.int8)")
    kind = settings.get("bnb_4bit_quant_type", "fp4")
    if kind not in ("nf4", "fp4"):
        raise _Unsupported(f"bitsandbytes as {kind}")
    return QuantizationConfig("bitsandbytes", [("", LayerSchemes(Scheme(Dtype(kind), Granularity.GROUP)))])


def _torchao(settings: JsonObject) -> QuantizationConfig:
    """Each tensor describes itself, so the config only has to name kinds that can be read."""

    def check(value: Any) -> None:
        if isinstance(value, dict):
            kind = str(value.get("_type", ""))
            if kind.endswith("Config") and kind not in _TORCHAO_CONFIGS:
                raise _Unsupported(f"torchao's {kind}")
            if kind.endswith("PackingFormat") and value.get("_data") not in ("UNPACKED_TO_INT8", "PLAIN"):
                raise _Unsupported(f"torchao in the {value.get('_data')} format")
            for item in value.values():
                check(item)

    if not isinstance(settings.get("quant_type"), dict):
        raise _Unsupported(f"torchao's {settings.get('quant_type')}")
    check(settings["quant_type"])
    return QuantizationConfig("torchao")


# By `quant_method`.
PARSERS: dict[str, Callable[[JsonObject], QuantizationConfig | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "torchao": _torchao,
}
