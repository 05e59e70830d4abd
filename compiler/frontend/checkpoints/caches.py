"""How a transformers model takes its cache, and where it returns it."""

import inspect
from typing import Any

import torch
from transformers import cache_utils


def cache_arguments(model: torch.nn.Module, cache: cache_utils.Cache) -> dict[str, object]:
    """The keywords that give `cache` to a model. Checkpoints with their own code use the older name."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def cache_of(result: Any) -> Any:
    """The cache in a model's output."""
    return next((value for value in result.values() if isinstance(value, cache_utils.Cache)), None)
