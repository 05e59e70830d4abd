"""How a transformers model takes its cache, and where it returns it."""

import inspect
from typing import Any

import torch
from transformers import cache_utils

_NAMES = ("cache", "state")


def cache_keyword(model: torch.nn.Module) -> str:
    """Checkpoints with their own code use the older name."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _NAMES if name in parameters), "past_key_values")


def cache_arguments(model: torch.nn.Module, cache: Any) -> dict[str, object]:
    """The keywords that give `cache` to a model."""
    return {cache_keyword(model): cache, "use_cache": True}


def cache_of(result: Any) -> Any:
    """The cache in a model's output."""
    return next((x for name, x in result.items() if isinstance(x, cache_utils.Cache) or name in _NAMES), None)
