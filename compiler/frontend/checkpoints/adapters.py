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
# What a variant of LoRA saves only to go on training.
_TRAINING_PART = re.compile(r".*\.lora_(velora_embed|monteclora_sampler)\b.*")
_TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPED = ".base_layer"
_CLASSIFIER = re.compile(r"(classifier|score|classification_head)(\.out_proj)?\.weight")
_LAYERS = (torch.nn.Linear, torch.nn.Embedding, Conv1D, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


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
        needed = {name: x for name, x in stored.items() if not _TRAINING_PART.fullmatch(name)}
        return cls(folder, config, {name.removeprefix("base_model.model."): x.float() for name, x in needed.items()})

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
        """Gives the names of the weights that it replaced whole, and of its tensors for parts that the model lacks."""
        pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
        whole, tokens = {}, {}
        for name, tensor in self.tensors.items():
            if found := _LORA_PART.fullmatch(name):
                pairs[found[1]][found[2]] = tensor
            elif name.endswith(_TRAINED_TOKENS):
                tokens[name.removesuffix(_TRAINED_TOKENS)] = tensor
            else:
                whole[name.replace(".token_adapter.", ".").replace(f"{_WRAPPED}.", ".")] = tensor
        layout = _Layout(model, [*whole, *(f"{path.replace(_WRAPPED, '')}.weight" for path in (*pairs, *tokens))])

        replaced, unplaced = set(), []
        for name, tensor in whole.items():
            path, _, attribute = name.rpartition(".")
            if (place := layout.place(path, attribute)) and hasattr(layout.modules[place[0]], place[1]):
                # peft trains a copy of each module to save, and loads anything else into the tensor itself.
                is_copy = any(f".{saved}." in f".{name}" for saved in self.config.modules_to_save or ())
                _replace(model, layout.modules[place[0]], place[1], tensor, name, stays_tied=not is_copy)
                replaced.add(".".join(place).lstrip("."))
            else:
                unplaced.append(name)
        places = {path: layout.place(path.replace(_WRAPPED, ""), "weight") for path in (*pairs, *tokens)}
        modules = {path: layout.modules[place[0]] for path, place in places.items() if place}
        self._set_tokens(model, [(modules[path], path, rows) for path, rows in tokens.items() if path in modules])
        unplaced += [path + _TRAINED_TOKENS for path in tokens if path not in modules]
        for path, parts in pairs.items():
            for part in {"A", "B", *["magnitude_vector"] * self.config.use_dora} - parts.keys():
                raise InputError(f"the adapter lacks the tensor {path}.lora_{part}. Copy or download it again.")
            if path not in modules:
                unplaced.append(f"{path}.lora_A")
            elif parameter := self._targeted_parameter(modules[path], path):
                self._merge_into_parameter(modules[path], parameter, path.replace(_WRAPPED, ""), parts)
            else:
                self._merge_into_layer(modules[path], path, parts)
        for name in filter(layout.has_block_of, unplaced):
            raise UnsupportedError(
                f"the adapter changes {name}, which that layer of {type(model).__name__} does not have. Check `base`. "
                "If transformers has laid the model out anew since, load and save the adapter again with peft."
            )
        return replaced, unplaced

    def _set_tokens(self, model: Any, trained: list[tuple[Any, str, Tensor]]) -> None:
        """A layer that is tied to a trained embedding gets its rows too, unless it has trained rows of its own."""
        own = [module for module, _, _ in trained]
        for module, path, rows, old in [(*each, getattr(each[0], "weight", None)) for each in trained]:
            indices = torch.tensor(self.config.trained_tokens(path), dtype=torch.long)
            if old is None or rows.shape != (len(indices), old.shape[1]) or indices.max() >= len(old):
                raise InputError(
                    f"the adapter's trainable_token_indices do not fit {path} of its base. "
                    "Give the float checkpoint that it was trained on, with the same vocabulary, as `base`."
                )
            new = torch.nn.Parameter(deferred(aten.index_put.default, old.detach(), [indices], rows))
            is_embedding = module is model.get_input_embeddings()
            tied = [each for each in model.modules() if is_embedding and getattr(each, "weight", None) is old]
            for each in (module, *(each for each in tied if each not in own)):
                each.weight = new

    def _targeted_parameter(self, module: Any, path: str) -> str | None:
        """peft wraps a module once for each of its `target_parameters`, with the first one innermost."""
        bare, depth = path.replace(_WRAPPED, ""), path.count(_WRAPPED)
        own = [name for name, _ in module.named_parameters(recurse=False)]
        targeted = [name for name in own if self.config.adapts_parameter(f"{bare}.{name}")]
        if depth < len(targeted):
            return targeted[-1 - depth]
        if depth or not isinstance(module, _LAYERS):
            raise UnsupportedError(
                f"the adapter changes {bare}, and LoRA on this {type(module).__name__} is not supported. "
                "If its weights are quantized, give the float model as `base`."
            )
        return None

    def _merge_into_parameter(self, module: Any, name: str, path: str, parts: dict[str, Tensor]) -> None:
        """A matrix, or a stack of experts' matrices, which each have factors of their own."""
        weight, full_name = getattr(module, name).detach(), f"{path}.{name}"
        stack, rank = weight if weight.ndim == 3 else weight[None], self.config.rank(full_name)
        is_transposed = weight.ndim == 3 and getattr(module, "is_transposed", False)
        experts, outputs, inputs = (stack.transpose(1, 2) if is_transposed else stack).shape
        if (parts["A"].shape, parts["B"].shape) != ((experts * rank, inputs), (outputs, experts * rank)):
            raise InputError(
                f"the adapter's factors for {full_name}, {list(parts['B'].shape)} and {list(parts['A'].shape)}, do not "
                f"fit its base's {list(weight.shape)} at rank {rank}. Give the checkpoint that it was trained on as "
                "`base`."
            )
        down = parts["A"].reshape(experts, rank, inputs)
        up = parts["B"].reshape(outputs, rank, experts).permute(2, 0, 1)
        factors = (down.transpose(1, 2), up.transpose(1, 2)) if is_transposed else (up, down)
        merged = deferred(aten.baddbmm.default, stack, *factors, alpha=self.config.scaling(full_name))
        setattr(module, name, torch.nn.Parameter(merged.reshape(weight.shape)))

    def _merge_into_layer(self, module: Any, path: str, parts: dict[str, Tensor]) -> None:
        is_transposed = isinstance(module, Conv1D | torch.nn.Embedding)
        packed = getattr(module, HOLDER, None)
        shape, down, up = (packed or module.weight).shape, parts["A"].flatten(1), parts["B"].flatten(1)
        if blocks := self.config.use_bdlora:  # a factor may be stored as the blocks on its diagonal, one under another
            if up.shape[1] < len(down):
                up = torch.block_diag(*loaded(up).chunk(blocks.nblocks))
            elif down.shape[1] < shape[0 if is_transposed else 1]:
                down = torch.block_diag(*loaded(down).chunk(blocks.nblocks))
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
        takes_part = self.config.initialization in ("pissa", "olora") and isinstance(module, torch.nn.Linear | Conv1D)
        if packed is not None and (self.config.use_dora or takes_part):
            setting = "use_dora" if self.config.use_dora else self.config.initialization
            raise UnsupportedError(f"{setting} on a quantized base is not supported. Give the float model as `base`.")
        if packed is not None:
            setattr(module, HOLDER, AdaptedWeight(packed, left * scaling, right))
            return
        base = module.weight.detach().flatten(1)
        if takes_part:
            base = self._residual(base.t(), path).t() if is_transposed else self._residual(base, path)
        merged: Tensor = deferred(aten.addmm.default, base, left, right, alpha=scaling)
        if self.config.use_dora:  # each output channel has its own length
            lengths = merged.norm(dim=0 if is_transposed else 1, keepdim=True)
            merged = deferred(
                aten.mul.Tensor, merged, loaded(parts["magnitude_vector"]).reshape(lengths.shape) / lengths
            )
        # A new parameter, so that a weight that was tied to this one stays as it is.
        module.weight = torch.nn.Parameter(merged.reshape(shape))

    def _residual(self, weight: Tensor, path: str) -> Tensor:
        """An [out, in] matrix without the part that PiSSA or OLoRA moved into the adapter before training."""
        rank = self.config.rank(path)
        if self.config.initialization == "pissa":
            left, singular_values, right = torch.linalg.svd(loaded(weight), full_matrices=False)
            left = left * singular_values
        else:
            left, right = torch.linalg.qr(loaded(weight))
            left = left * self.config.scaling(path)
        return deferred(aten.addmm.default, weight, left[:, :rank], right[:rank], alpha=-1)


class _Layout:
    """Finds an adapter's tensors in a model, which may have another head, or newer names, than it was trained with."""

    def __init__(self, model: Any, names: list[str]) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._prefix, self._renamed = f"{model.base_model_prefix}.", present_names(model, names)

    def place(self, path: str, attribute: str) -> tuple[str, str] | None:
        """The path of the module in the model, and the attribute's name there."""
        name = f"{path}.{attribute}".lstrip(".")
        places = [full.rpartition(".")[::2] for each in (name, self._renamed[name]) for full in self._spellings(each)]
        found = [(path, attribute) for path, attribute in places if path in self.modules]
        return next((each for each in found if hasattr(self.modules[each[0]], each[1])), found[0] if found else None)

    def has_block_of(self, name: str) -> bool:
        """Whether the model has the numbered layer that a tensor belongs to. Only other tensors can be done without."""
        block = re.match(r".*?\.\d+(?=\.)", name)
        return block is not None and any(path in self.modules for path in self._spellings(block[0]))

    def _spellings(self, name: str) -> tuple[str, ...]:
        return name, self._prefix + name, name.removeprefix(self._prefix)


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
