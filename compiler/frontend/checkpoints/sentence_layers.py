"""The layers that a sentence-transformers checkpoint puts after its model, as its own files describe them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from compiler.errors import InputError, UnsupportedError
from compiler.hub.json_files import JsonObject, read_object

Tensor = torch.Tensor

# In the order in which sentence-transformers joins them.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_SENTENCES = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"the sentence-transformers {what} is not supported. "
        "Leave `sentence_embedding` or `scores` out of `outputs`, or build the model in a `factory`."
    )


def check_settings(settings: JsonObject, where: str, *known: str, usual: Mapping[str, Any] | None = None) -> None:
    """Each setting must be `known`, have its `usual` value, or be off."""
    for key, value in settings.items():
        if key not in known and value and value != (usual or {}).get(key):
            raise refusal(f"setting {key} of {where}")


def activation(path: str, where: str) -> torch.nn.Module:
    """The class that a config names by its import path. Importing that would run the checkpoint's choice of code."""
    package, _, name = path.rpartition(".")
    if not package.startswith("torch.nn") or not hasattr(torch.nn, name):
        raise UnsupportedError(f"{where} uses the activation {path}, which is not one of torch.nn's")
    return getattr(torch.nn, name)()


class Pooling(torch.nn.Module):
    def __init__(self, settings: JsonObject, where: str) -> None:
        super().__init__()
        sizes = ("embedding_dimension", "word_embedding_dimension")
        check_settings(settings, where, "pooling_mode", "include_prompt", *sizes, *_MODES)
        named = settings.get("pooling_mode") or [mode for key, mode in _MODES.items() if settings.get(key)] or "mean"
        self.modes = [named] if isinstance(named, str) else named
        if not set(self.modes) <= set(_MODES.values()):
            raise UnsupportedError(f"the checkpoint's pooling mode is {named}; known are: {', '.join(_MODES.values())}")
        self.includes_prompt = settings.get("include_prompt", True)
        self.skipped_tokens = 0  # those of a prompt that is not included
        self.pads_left = False

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        valid = mask.to(tokens.dtype)[..., None]
        pooled = valid * (valid.cumsum(1) > self.skipped_tokens) if self.skipped_tokens else valid
        return torch.cat([self._pool(mode, tokens, valid, pooled) for mode in self.modes], -1)

    def _pool(self, mode: str, tokens: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        if mode == "cls" and not (self.pads_left or self.skipped_tokens):
            return tokens[:, 0]
        if mode == "max":
            return tokens.masked_fill(weights == 0, torch.finfo(tokens.dtype).min).amax(1)
        if mode == "cls":
            weights = weights * (weights.cumsum(1) == 1)
        elif mode == "weightedmean":
            weights = weights * valid.cumsum(1)
        elif mode == "lasttoken":
            weights = weights * torch.arange(1, tokens.shape[1] + 1, dtype=tokens.dtype)[:, None]
            weights = (weights == weights.amax(1, keepdim=True)).to(tokens.dtype)
        count = weights.sum(1).clamp(min=1)
        return (tokens * weights).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class Dense(torch.nn.Module):
    def __init__(self, settings: JsonObject, where: str) -> None:
        super().__init__()
        known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
        check_settings(settings, where, *known, usual=_ON_SENTENCES)
        sizes = settings["in_features"], settings["out_features"]
        self.linear = torch.nn.Linear(*sizes, settings.get("bias", True))
        self.activation_function = activation(settings.get("activation_function", "torch.nn.Tanh"), where)
        self.residual: torch.nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, bias=False)

    def forward(self, embedding: Tensor) -> Tensor:
        result = self.activation_function(self.linear(embedding))
        return result if self.residual is None else result + self.residual(embedding)


class LayerNorm(torch.nn.Module):
    def __init__(self, settings: JsonObject, where: str) -> None:
        super().__init__()
        check_settings(settings, where, "dimension")
        self.norm = torch.nn.LayerNorm(settings["dimension"])

    def forward(self, embedding: Tensor) -> Tensor:
        return self.norm(embedding)


class Normalize(torch.nn.Module):
    def __init__(self, settings: JsonObject, where: str) -> None:
        super().__init__()
        check_settings(settings, where, usual=_ON_SENTENCES)

    def forward(self, embedding: Tensor) -> Tensor:
        return torch.nn.functional.normalize(embedding, dim=-1)


class SentenceEmbedding(torch.nn.Module):
    def __init__(self, steps: list[tuple[str, Path]], width: int | None) -> None:
        """`steps` are the kind and the folder of each module after the model. The result is cut to `width`."""
        super().__init__()
        (first, folder), *later = (step for step in steps if step[0] != "Dropout")
        if first != "Pooling":
            raise refusal(f"layer {first} before the pooling")
        self.pooling = Pooling(read_object(folder / "config.json"), folder.name)
        self.layers = torch.nn.Sequential(*(_layer(*step) for step in later))
        self.width = width
        self.eval()

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        embedding = self.layers(self.pooling(tokens, mask))
        return embedding[:, : self.width] if self.width else embedding


def _layer(kind: str, folder: Path) -> torch.nn.Module:
    kinds = {"Dense": Dense, "LayerNorm": LayerNorm, "Normalize": Normalize}
    if kind not in kinds:
        raise refusal(f"layer {kind}")
    layer = kinds[kind](read_object(folder / "config.json"), folder.name)
    if (folder / "model.safetensors").is_file():
        layer.load_state_dict(load_file(folder / "model.safetensors"))
    elif (folder / "pytorch_model.bin").is_file():
        layer.load_state_dict(torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True))
    elif layer.state_dict():
        raise InputError(f"the checkpoint's {folder.name} folder holds no weights")
    return layer
