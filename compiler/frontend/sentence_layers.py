"""The layers that a sentence-transformers checkpoint puts after its model, as its own files describe them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from compiler.errors import InputError, UnsupportedError
from compiler.frontend.hub.checkpoint_files import read_json

# In the order in which sentence-transformers joins them.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class SentenceEmbedding(torch.nn.Module):
    def __init__(self, modes: list[str], layers: list[torch.nn.Module]) -> None:
        super().__init__()
        self.modes = modes
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask.to(tokens.dtype)[..., None]
        return self.layers(torch.cat([_pool(mode, tokens, weights) for mode in self.modes], -1))


class Normalize(torch.nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(embedding, dim=-1)


def _pool(mode: str, tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(weights == 0, torch.finfo(tokens.dtype).min).amax(1)
    if mode in ("weightedmean", "lasttoken"):
        weights = weights * torch.arange(1, tokens.shape[1] + 1, dtype=tokens.dtype)[:, None]
    if mode == "lasttoken":
        weights = (weights == weights.amax(1, keepdim=True)).to(tokens.dtype)
    count = weights.sum(1).clamp(min=1)
    return (tokens * weights).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def has_pooling(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _steps(folder))


def load_pooling(folder: Path) -> SentenceEmbedding:
    modes: list[str] = []
    layers: list[torch.nn.Module] = []
    for kind, path in _steps(folder):
        if kind == "Pooling":
            modes = _pooling_modes(read_json(path / "config.json"))
        elif kind == "Normalize":
            layers.append(Normalize())
        elif kind == "Dense":
            layers.append(_dense(path))
        elif kind not in ("Transformer", "Dropout"):
            raise UnsupportedError(
                f"the sentence-transformers layer {kind} is not supported. "
                "Leave `sentence_embedding` out of `outputs`, or build the model in a `factory`."
            )
    return SentenceEmbedding(modes, layers).eval()


def _steps(folder: Path) -> list[tuple[str, Path]]:
    if not (folder / "modules.json").is_file():
        return []
    steps = []
    for step in read_json(folder / "modules.json", list):
        path = Path(step.get("path", ""))
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"modules.json names {path}, which is outside the checkpoint's folder")
        steps.append((step["type"].rpartition(".")[2], folder / path))
    return steps


def _pooling_modes(config: Any) -> list[str]:
    named = config.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named or [mode for key, mode in _MODES.items() if config.get(key)]
    if not modes or not set(modes) <= set(_MODES.values()):
        raise UnsupportedError(f"the checkpoint's pooling mode is {modes}; known are: {', '.join(_MODES.values())}")
    return modes


def _dense(folder: Path) -> torch.nn.Module:
    config = read_json(folder / "config.json")
    if (folder / "model.safetensors").is_file():
        weights = load_file(folder / "model.safetensors")
    elif (folder / "pytorch_model.bin").is_file():
        weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    else:
        raise InputError(f"the checkpoint's {folder.name} folder holds no weights")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    # The config names a class by its import path. Importing whatever it says would run the checkpoint's choice of code.
    package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or not hasattr(torch.nn, name):
        raise UnsupportedError(f"{folder.name} uses the activation {package}.{name}, which is not one of torch.nn's")
    return torch.nn.Sequential(linear, getattr(torch.nn, name)())
