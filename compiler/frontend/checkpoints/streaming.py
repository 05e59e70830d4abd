"""A transformers model whose weights stay in the checkpoint's files, in the form that they have there."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from compiler.errors import UnsupportedError
from compiler.frontend.prequantized import checkpoints as prequantized
from compiler.frontend.transformers_internals import empty_model, reading_tensors_with
from compiler.graph.weights import is_worth_streaming, mapped_weights
from compiler.hub.json_files import safetensors_header
from compiler.hub.quantization_config import read_quantization_config
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant


@dataclass
class Loaded:
    model: Any
    missing: set[str]  # weights that the checkpoint lacks, or has in another shape
    unused: set[str]  # tensors that the model has no place for
    warnings: list[str]


def load_model(model_class: Any, folder: Path, config: Any, variant: Variant) -> Loaded:
    """A model that computes in float32."""
    quantization, trusted = read_quantization_config(folder), variant.source.trust_remote_code
    if quantization is not None and RECIPES[variant.recipe.name].quantizes:
        raise UnsupportedError(
            f"the checkpoint is already quantized, with {quantization.method}. Convert it with `quantize: none`, "
            f"which keeps its own numbers, or give its float original to {variant.recipe.name}."
        )
    stored: dict[str, torch.Tensor] = {}

    def read(names: list[str]) -> dict[str, torch.Tensor] | None:
        files = list(map(Path, names))
        headers = [safetensors_header(file) for file in files if file.suffix == ".safetensors"]
        stored.update(_mapped(files))
        if quantization is None:
            prequantized.refuse_unannounced(stored)
            return dict(stored) or None
        metadata = {key: value for _, entries in headers for key, value in entries.items()}
        return prequantized.with_stand_ins(stored, quantization, metadata, transposed)

    layers = empty_model(model_class, config, trusted).named_modules() if quantization else ()
    # By their last two parts, since a checkpoint's names may have another start than the model's.
    transposed = {".".join(path.split(".")[-2:]) for path, layer in layers if isinstance(layer, Conv1D)}
    with reading_tensors_with(read):
        model, report = model_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            weights_only=True,
            local_files_only=True,
            trust_remote_code=trusted,
        )
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    unused = set(report["unexpected_keys"])
    warnings = prequantized.install_weights(model, quantization, stored, unused) if quantization else []
    return Loaded(model, missing, unused, warnings)


def _mapped(files: list[Path]) -> dict[str, torch.Tensor]:
    """The files' weights, mapped. Empty for PyTorch's format of before 1.6, which cannot be mapped."""
    if any(file.suffix == ".bin" and not zipfile.is_zipfile(file) for file in files):
        return {}
    weights = {name: weight for file in files for name, weight in mapped_weights(file).items()}
    return {name: x if is_worth_streaming(x.shape) else x.load().clone() for name, x in weights.items()}
