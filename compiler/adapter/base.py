"""What every model of the adapter has in common: a config, no weights, and tensors that come from NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from compiler.errors import InputError
from compiler.runtime.arguments import to_array
from compiler.runtime.programs import Programs
from compiler.runtime.session import Arrays

# Keywords of a call that are no inputs.
_FLAGS = ("return_dict", "use_cache", "output_attentions", "output_hidden_states", "interpolate_pos_encoding")
_NO_INPUTS = {
    "inputs_embeds": "Give input_ids.",
    "labels": "Compute the loss from the logits.",
    "encoder_outputs": "Give the encoder's inputs.",
}


class BundleModel(PreTrainedModel):
    """A bundle as a model. transformers takes it for a float32 model on the CPU, whatever its recipe and runtime."""

    def __init__(self, config: PreTrainedConfig, programs: Programs) -> None:
        super().__init__(config)
        self.programs = programs
        self.eval()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise InputError(f"this model's weights are in its bundle. Copy the folder {self.programs.path} instead.")


def input_arrays(given: Mapping[str, Any]) -> Arrays:
    for name, remedy in _NO_INPUTS.items():
        if given.get(name) is not None:
            raise InputError(f"a bundle's programs do not take {name}. {remedy}")
    return {name: to_array(name, x) for name, x in given.items() if x is not None and name not in _FLAGS}


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A program's output as a tensor in PyTorch's usual types: float32 and int64, where the program's are narrower."""
    wide = np.float32 if "float" in array.dtype.name else np.int64 if array.dtype == np.int32 else array.dtype
    return torch.from_numpy(np.array(array, wide))


def require_outputs(flags: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    for kind in ("attentions", "hidden_states"):
        if flags.get(f"output_{kind}") and not any(name.endswith(kind) for name in outputs):
            raise InputError(f"the programs give no {kind}. A single program can: name them in the entry's `outputs`.")
