"""Loading a checkpoint that was published quantized.

transformers renames, ties and stacks tensors as it loads them. So it is given a float stand-in for each quantized
weight, which computes nothing. Wherever a stand-in ends up in the model, the quantized weight then takes its place.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler.errors import InputError, UnsupportedError
from compiler.frontend.prequantized import torchao_tensors
from compiler.frontend.prequantized.layouts import LAYOUTS, StoredLayer
from compiler.frontend.prequantized.weights import QuantizedWeight, install
from compiler.graph.trees import leaves, map_leaves
from compiler.graph.weights import Computed, Weight, is_lazy, loaded
from compiler.hub.quantization_config import QuantizationConfig

Tensor = torch.Tensor

_QUANTIZER_PART = re.compile(r".*[._](scales?|scale_inv|zero_point|qweight|qzeros|qdata|packed|g_idx|absmax|SCB)")
# For the kernels that hold a KV cache in FP8. transformers leaves these unread too.
_CACHE_SCALE = re.compile(r".*\.((k|v|kv|q|prob)_scale|[kv]_proj\.output_scale)")


@dataclass(frozen=True, eq=False)
class _StandIn:
    """The source of a `Weight` that stands for a quantized one."""

    id: str
    weight: QuantizedWeight

    def read(self) -> Tensor:
        return loaded(self.weight.dequantized()).contiguous()


def with_stand_ins(
    stored: Mapping[str, Tensor], config: QuantizationConfig, metadata: Mapping[str, str], transposed: Collection[str]
) -> dict[str, Tensor]:
    """The tensors as the float checkpoint has them. `transposed` names the layers that hold [input, output] weights."""
    tensors, found = dict(stored), False
    for name, weight, is_transposed in _quantized_weights(tensors, config, metadata):
        stand_in = Weight.of(_StandIn(name, weight), torch.float32, weight.shape)
        is_transposed |= any(f".{name}".endswith(f".{layer}.weight") for layer in transposed)
        tensors[name], found = stand_in.transpose(-1, -2) if is_transposed else stand_in, True
    _refuse_quantized(tensors, f"its quantization_config ({config.method}) does not account for")
    if not found:
        first = next((name for name, tensor in tensors.items() if tensor.dim() == 2 and "embed" not in name), "none")
        raise InputError(
            f"the quantization_config says {config.method}, but no tensor is in that format: {first}, for one, is a "
            "plain matrix. If the weights were dequantized, delete quantization_config from config.json."
        )
    return tensors


def _quantized_weights(
    tensors: dict[str, Tensor], config: QuantizationConfig, metadata: Mapping[str, str]
) -> Iterator[tuple[str, QuantizedWeight, bool]]:
    if config.method == "torchao":
        for found in filter(None, [re.fullmatch(r"(.*\.)_(\w+)_qdata", name) for name in tensors]):
            name, layer = found[1] + found[2], StoredLayer(found[0].removesuffix("qdata"), tensors, config)
            yield name, torchao_tensors.from_file(layer, name, metadata), False
        return
    layout = LAYOUTS[config.method]
    layout.rename(tensors)
    markers = {match[1]: name for name in tensors if (match := re.fullmatch(layout.marker, name))}
    for prefix, marker in markers.items():
        layer = StoredLayer(prefix, tensors, config)
        if (schemes := config.schemes_of(prefix.removesuffix("."))) is None:
            raise layer.disagreement(marker.removeprefix(prefix), "belongs to a layer that is said to be in float")
        yield prefix + layout.weight, layout.read(layer, schemes), layout.transposed


def refuse_unannounced(tensors: Mapping[str, Tensor]) -> None:
    """Raises if a checkpoint without a quantization_config has quantized tensors.

    Float8 weights that have no scales are only small floats.
    """
    scaled = {name.rpartition(".")[0] for name in tensors if _QUANTIZER_PART.fullmatch(name)}
    suspects = {
        name: x for name, x in tensors.items() if not x.is_floating_point() or name.rpartition(".")[0] in scaled
    }
    _refuse_quantized(suspects, "is quantized, but no quantization_config says how")


def _refuse_quantized(tensors: Mapping[str, Tensor], reason: str) -> None:
    """Raises for a quantized weight, which transformers would cast to float without its scale, or fill at random."""
    for name, tensor in tensors.items():
        is_narrow = name.endswith(".weight") and tensor.dim() > 1 and tensor.dtype.itemsize == 1
        if is_narrow or name.endswith((".qweight", ".weight_packed", "_qdata")):
            raise InputError(
                f"the checkpoint has the {str(tensor.dtype).removeprefix('torch.')} tensor {name}, which {reason}. "
                "Restore config.json and the weights as they were published."
            )


def install_weights(
    model: torch.nn.Module, config: QuantizationConfig, tensors: Mapping[str, Tensor], unused: Collection[str]
) -> list[str]:
    """Replaces the stand-ins, and gives warnings. `unused` are the checkpoint's tensors that the model did not take."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in sorted(filter(_QUANTIZER_PART.fullmatch, unused)):
        path, _, part = name.rpartition(".")
        path = path if path in modules else path.removeprefix(f"{model.base_model_prefix}.")
        is_for_cache = config.method == "fp8" and _CACHE_SCALE.fullmatch(name)
        if is_for_cache or path not in modules:  # or a part that the task leaves out
            continue
        if not (config.method == "awq" and part == "scales" and name in tensors and tensors[name].dim() == 1):
            raise UnsupportedError(
                f"the checkpoint has the tensor {name}, which is no part of a format that is supported. "
                "Convert the float checkpoint that it was made from."
            )
        model.set_submodule(path, _ScaledActivation(modules[path], tensors[name]))
    in_float = []
    for path, module in modules.items():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parts := list(dict.fromkeys(_stand_ins(parameter))):
                is_whole = parameter.is_contiguous() and parameter.shape == parts[0].weight.shape
                is_plain = is_whole and _source(parameter) is parts[0]
                takes_input = install(module, name, parts[0].weight if is_plain else _Assembled(parameter, parts))
                if any(part.weight.input_factors is not None for part in parts) and not (is_plain and takes_input):
                    raise UnsupportedError(f"{path} scales its input, which is only supported in a plain nn.Linear")
                if any(part.weight.input_quantizer for part in parts) and not (is_plain and takes_input):
                    in_float.append(f"{path}.{name}")
    if not in_float:
        return list(config.warnings)
    return [
        *config.warnings,
        f"The checkpoint quantizes the inputs of {in_float[0]} and {len(in_float) - 1} more such weights, but they are "
        "not in plain linear layers, so those inputs stay float32.",
    ]


class _ScaledActivation(torch.nn.Module):
    """AWQ scales a weight's input channels. Where no earlier weight can undo that, the activation function does."""

    scales: Tensor

    def __init__(self, activation: torch.nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation, self.training = activation, False
        self.register_buffer("scales", scales.float())

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) / self.scales


def _source(tensor: object) -> object:
    return tensor.memory.source if isinstance(tensor, Weight) and is_lazy(tensor) else None


def _stand_ins(tensor: object) -> Iterator[_StandIn]:
    source = _source(tensor)
    if isinstance(source, _StandIn):
        yield source
    elif isinstance(source, Computed):
        for operand in leaves(source.args):
            yield from _stand_ins(operand)


class _Assembled(QuantizedWeight):
    """A parameter that loading put together from quantized weights, as it stacks experts. It repeats those steps."""

    def __init__(self, parameter: Tensor, parts: list[_StandIn]) -> None:
        super().__init__(parameter.shape)
        self._packed_parts = torch.nn.ModuleList(part.weight for part in parts)
        self.replay = _replay(parameter, parts)

    def as_stored(self) -> Tensor:
        return self.replay(self._packed_parts)


def _replay(value: Any, parts: list[_StandIn]) -> Callable[[Any], Any]:
    """A function from the parts' quantized weights to the value."""
    source = _source(value)
    if next(_stand_ins(value), None) is None:
        return lambda weights: value
    layout = value.shape, value.stride(), value.storage_offset()
    if isinstance(source, _StandIn):
        index = parts.index(source)
        return lambda weights: _view(weights[index].dequantized(), *layout)
    assert isinstance(source, Computed)
    operands = map_leaves(lambda operand: _replay(operand, parts), source.args)
    return lambda weights: _view(source.op(*map_leaves(lambda make: make(weights), operands), **source.kwargs), *layout)


def _view(whole: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided` of the row-major values, by a reshape, slices and a transpose, which need no table of indices."""
    axes = sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis])
    steps = [whole.numel(), *(strides[axis] for axis in axes), 1]
    box = whole.reshape([outer // inner for outer, inner in itertools.pairwise(steps)])
    for place, size in enumerate([*(shape[axis] for axis in axes), 1]):
        if size != box.shape[place]:
            box = box.narrow(place, offset // steps[place + 1] % box.shape[place], size)
    return box.squeeze(-1).permute([axes.index(axis) for axis in sorted(axes)]).reshape(shape)
