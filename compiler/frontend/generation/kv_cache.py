"""A fixed-size attention cache that is an input and an output, behind transformers' cache interface."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import cache_utils, masking_utils

from compiler.errors import UnsupportedError

_MASK_BUILDERS = ("sdpa", "eager")


class Slots:
    """Where the new tokens go: the token at a position takes the cache slot of that number."""

    def __init__(self, positions: torch.Tensor, length: int) -> None:
        self.positions, self.length = positions, length
        batch, count = positions.shape
        hits = positions[:, None, :] == torch.arange(length)[None, :, None]  # [batch, slot, token]
        self.written = hits.any(-1)[:, None, :, None]
        self.source = (hits * torch.arange(count)).sum(-1) + count * torch.arange(batch)[:, None]

    def write(self, past: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """A select rather than a scatter: it cannot go out of bounds, and a runtime copies the cache anyway."""
        batch, heads, count, width = new.shape
        if count > 1:
            rows = new.transpose(1, 2).reshape(batch * count, heads * width).index_select(0, self.source.flatten())
            new = rows.reshape(batch, self.length, heads, width).transpose(1, 2)
        return torch.where(self.written, new, past)


class SlotLayer(cache_utils.CacheLayerMixin):
    """Keeps every slot even for a sliding window, which the mask alone then applies."""

    is_compileable = True  # or transformers drops the mask when there is one query
    is_sliding = False

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, slots: Slots) -> None:
        super().__init__()
        self.keys, self.values, self.slots, self.is_initialized = keys, values, slots, True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The tensors are given from the start."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.keys is not None and self.values is not None
        self.keys, self.values = self.slots.write(self.keys, key_states), self.slots.write(self.values, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.slots.length, 0

    def get_seq_length(self) -> Any:
        """The first new position. Models without `position_ids` count on from it."""
        return self.slots.positions[0, 0]

    def get_max_length(self) -> int:
        return self.slots.length


def slot_cache(past: Sequence[torch.Tensor], positions: torch.Tensor) -> cache_utils.Cache:
    """`past` alternates keys and values, each [batch, heads, slots, width]."""
    slots = Slots(positions, past[0].shape[2])
    return cache_utils.Cache(layers=[SlotLayer(*pair, slots) for pair in zip(past[::2], past[1::2], strict=True)])


def with_cross_attention(cache: cache_utils.Cache, cross: Sequence[torch.Tensor]) -> cache_utils.Cache:
    """An encoder-decoder's cache, with the keys and values of the encoder's output already in it."""
    layers = []
    for keys, values in zip(cross[::2], cross[1::2], strict=True):
        layer = cache_utils.DynamicLayer()
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        layers.append(layer)
    return cache_utils.EncoderDecoderCache(cache, cache_utils.Cache(layers=list(layers)))


def argument(model: torch.nn.Module, cache: cache_utils.Cache) -> dict[str, object]:
    """The keywords that give `cache` to a model. Checkpoints with their own code use the older name."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def cache_of(result: Any) -> Any:
    """The cache in a model's output."""
    return next((value for value in result.values() if isinstance(value, cache_utils.Cache)), None)


def cached_tensors(cache: Any) -> list[torch.Tensor]:
    """Keys and values by layer, alternating."""
    plain = (SlotLayer, cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    others = {type(layer).__name__ for layer in getattr(cache, "layers", [cache]) if type(layer) not in plain}
    if others:
        kept = "no cache" if cache is None else ", ".join(sorted(others))
        raise UnsupportedError(
            f"kv_cache needs plain attention keys and values, but this model keeps {kept}. Remove it."
        )
    return [tensor for layer in cache.layers if layer.is_initialized for tensor in (layer.keys, layer.values)]


@contextmanager
def masks_by_position(positions: torch.Tensor) -> Iterator[None]:
    """Has transformers evaluate each model's own mask pattern, windows included, at the tokens' true positions.

    By itself it takes the tokens for consecutive, and for the same in every row.
    """
    registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    for name in _MASK_BUILDERS:
        registry[name] = partial(_mask_at, registry[name], positions)
    try:
        yield
    finally:
        for name in _MASK_BUILDERS:
            del registry[name]


def _mask_at(build: Callable, positions: torch.Tensor, **arguments: Any) -> Any:
    if not isinstance(arguments.get("q_offset"), torch.Tensor):  # not over the slots: cross-attention
        return build(**arguments)
    allowed = arguments["mask_function"]

    def at_positions(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
        position = positions[batch, query] if arguments.get("use_vmap") else positions[:, None, :, None]
        return allowed(batch, head, position, slot)

    return build(**{**arguments, "q_offset": 0, "mask_function": at_positions, "allow_is_causal_skip": False})
