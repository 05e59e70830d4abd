"""Merging a LoRA adapter into its base, as peft computes it. peft itself is never imported."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers.pytorch_utils import Conv1D

from compiler.errors import InputError, UnsupportedError
from compiler.frontend.prequantized.weights import HOLDER, AdaptedWeight
from compiler.frontend.transformers_internals import present_names
from compiler.graph.torch_internals import aten
from compiler.graph.weights import deferred, loaded, mapped_weights
from compiler.hub.adapter_config import ADAPTER_WEIGHTS, AdapterConfig, read_adapter_config
from compiler.hub.json_files import read_object, safetensors_header

Tensor = torch.Tensor

_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_LORA_PART = re.compile(r"(.*)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
_CLASSIFIER = re.compile(r"(classifier|score|classification_head)(\.out_proj)?\.weight")
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


@dataclass
class Adapter:
    folder: Path
    config: AdapterConfig
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if (config := read_adapter_config(folder)) is None:
            return None
        safe, pickled = (folder / name for name in ADAPTER_WEIGHTS)
        if safe.is_file():
            safetensors_header(safe)
        stored = mapped_weights(safe) if safe.is_file() else torch.load(pickled, map_location="cpu", weights_only=True)
        return cls(folder, config, {name.removeprefix("base_model.model."): x.float() for name, x in stored.items()})

    @property
    def task(self) -> str | None:
        return _TASKS.get(self.config.task_type or "")

    @property
    def architecture(self) -> str | None:
        return (self.config.auto_mapping or {}).get("base_model_class")

    @property
    def size(self) -> int:
        """How many changes it makes: one for each layer that it adapts, and for each tensor that it replaces."""
        return len({found[1] if (found := _LORA_PART.fullmatch(name)) else name for name in self.tensors})

    def head_settings(self, config: Any) -> dict[str, object]:
        """The classes of the head that the adapter brings, which its base's config does not know."""
        count = next((len(x) for name, x in self.tensors.items() if _CLASSIFIER.fullmatch(name)), None)
        own = read_object(self.folder / "config.json")
        if count and len(own.get("id2label") or ()) == count:
            return {key: own[key] for key in ("id2label", "problem_type") if key in own}
        return {} if count in (None, config.num_labels) else {"num_labels": count}

    def merge_into(self, model: Any) -> tuple[set[str], list[str]]:
        """Gives the names of the weights that it replaced whole, and of its tensors that have no place in the model."""
        modules = dict(model.named_modules(remove_duplicate=False))
        pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
        whole = {}
        for name, tensor in self.tensors.items():
            if found := _LORA_PART.fullmatch(name):
                pairs[found[1]][found[2]] = tensor
            else:
                whole[name.replace(".base_layer.", ".")] = tensor
        renamed = present_names(model, [*whole, *(f"{path}.weight" for path in pairs)])

        def place(name: str) -> tuple[str, str] | None:
            # The adapter may have been trained with a head or without one.
            prefix = f"{model.base_model_prefix}."
            for spelling in (name, renamed[name]):
                for full in (spelling, prefix + spelling, spelling.removeprefix(prefix)):
                    path, _, attribute = full.rpartition(".")
                    if path in modules and hasattr(modules[path], attribute):
                        return path, attribute
            return None

        replaced, unplaced = set(), []
        for name, tensor in whole.items():
            if (target := place(name)) is None:
                unplaced.append(name)
            else:
                # peft trains a copy of each module to save, and loads anything else into the tensor itself.
                is_copy = any(f".{saved}." in f".{name}" for saved in self.config.modules_to_save or ())
                _replace(model, modules[target[0]], target[1], tensor, name, stays_tied=not is_copy)
                replaced.add(".".join(target).lstrip("."))
        for path, parts in pairs.items():
            if (target := place(f"{path}.weight")) is None:
                unplaced.append(f"{path}.lora_A")
            else:
                self._merge(modules[target[0]], path, parts)
        return replaced, unplaced

    def _merge(self, module: Any, path: str, parts: dict[str, Tensor]) -> None:
        for part in {"A", "B", *["magnitude_vector"] * self.config.use_dora} - parts.keys():
            raise InputError(f"the adapter lacks the tensor {path}.lora_{part}. Copy or download it again.")
        is_transposed = isinstance(module, Conv1D | torch.nn.Embedding)
        if not (is_transposed or isinstance(module, (torch.nn.Linear, *_CONVOLUTIONS))):
            raise UnsupportedError(
                f"the adapter changes {path}, and LoRA on a {type(module).__name__} is not supported"
            )
        packed = getattr(module, HOLDER, None)
        shape, down, up = (packed or module.weight).shape, parts["A"].flatten(1), parts["B"].flatten(1)
        if not len(down) == up.shape[1] == self.config.rank(path):
            raise InputError(
                f"the tensor {path}.lora_A has rank {len(down)}, but its config says {self.config.rank(path)}. "
                "Restore the adapter's files as they were saved."
            )
        left, right = (down.t(), up.t()) if is_transposed else (up, down)
        if (len(left), right.shape[1]) != (shape[0], torch.Size(shape[1:]).numel()):
            raise InputError(
                f"the adapter changes {path} by a matrix of {[len(left), right.shape[1]]}, but its base's weight is "
                f"{list(shape)}. Give the checkpoint that it was trained on as `base`."
            )
        scaling = self.config.scaling(path)
        if "B.bias" in parts:
            bias = loaded(parts["B.bias"]) * scaling + (0 if module.bias is None else loaded(module.bias))
            module.bias = torch.nn.Parameter(bias.detach())
        if packed is not None and self.config.use_dora:
            raise UnsupportedError("use_dora on a quantized base is not supported. Give the float model as `base`.")
        if packed is not None:
            setattr(module, HOLDER, AdaptedWeight(packed, left * scaling, right))
            return
        merged: Tensor = deferred(aten.addmm.default, module.weight.detach().flatten(1), left, right, alpha=scaling)
        if self.config.use_dora:  # each output channel has its own length
            lengths = merged.norm(dim=0 if is_transposed else 1, keepdim=True)
            merged = deferred(
                aten.mul.Tensor, merged, loaded(parts["magnitude_vector"]).reshape(lengths.shape) / lengths
            )
        # A new parameter, so that a weight that was tied to this one stays as it is.
        module.weight = torch.nn.Parameter(merged.reshape(shape))


def _replace(model: Any, module: Any, attribute: str, tensor: Tensor, name: str, stays_tied: bool) -> None:
    """Trained heads, biases and embeddings are saved whole. Only the vocabulary may have changed its size."""
    if attribute == "weight" and hasattr(module, HOLDER):
        raise UnsupportedError(f"the adapter replaces {name}, which is quantized. Give the float model as `base`.")
    old = getattr(module, attribute)
    if old is not None and old.shape != tensor.shape:
        vocabulary = (model.get_input_embeddings(), model.get_output_embeddings())
        if module not in vocabulary or old.shape[1:] != tensor.shape[1:]:
            raise InputError(
                f"the adapter's tensor {name} has the shape {list(tensor.shape)}, and its base's {list(old.shape)}. "
                "Give the checkpoint that it was trained on as `base`."
            )
        model.config.get_text_config().vocab_size = len(tensor)
    if attribute in dict(module.named_buffers(recurse=False)):
        setattr(module, attribute, tensor.to(old.dtype))
        return
    setattr(module, attribute, torch.nn.Parameter(tensor))
    for other in model.modules() if stays_tied else ():
        if old is not None and dict(other.named_parameters(recurse=False)).get(attribute) is old:
            setattr(other, attribute, getattr(module, attribute))
