"""A transformers model whose weights stay in the checkpoint's files, in the dtype that they have there."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from compiler.frontend.hub import checkpoint_files
from compiler.frontend.transformers_internals import reading_tensors_with
from compiler.graph.weights import is_worth_streaming, mapped_weights


def open_tensors(folder: Path) -> dict[str, torch.Tensor] | None:
    """A checkpoint's tensors as weights. None for PyTorch's format of before 1.6, which cannot be mapped."""
    return _mapped(checkpoint_files.weight_files(folder))


def load_model(
    model_class: Any, folder: Path, config: Any, tensors: Mapping[str, torch.Tensor] | None = None, **options: Any
) -> tuple[Any, Any]:
    """`from_pretrained` in float32, with its loading info. `tensors` take the place of the checkpoint's own."""
    with reading_tensors_with(lambda files: _mapped(map(Path, files)) if tensors is None else dict(tensors)):
        options = {"output_loading_info": True, "weights_only": True, **options}
        return model_class.from_pretrained(folder, config=config, dtype=torch.float32, **options)


def _mapped(files: Iterable[Path]) -> dict[str, torch.Tensor] | None:
    files = list(files)
    if any(file.suffix == ".bin" and not zipfile.is_zipfile(file) for file in files):
        return None
    weights = {name: weight for file in files for name, weight in mapped_weights(file).items()}
    return {name: x if is_worth_streaming(x.shape) else x.load().clone() for name, x in weights.items()}
