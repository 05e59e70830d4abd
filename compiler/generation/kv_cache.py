"""A fixed-size attention cache that is an input and an output, behind transformers' cache interface."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import cache_utils, masking_utils

from compiler.errors import UnsupportedError
from compiler.graph.torch_internals import quantized

_MASK_BUILDERS = ("sdpa", "eager")
_INT8 = (-128, 127, torch.int8)

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class CacheFormat:
    """How one layer's keys and values are stored. In int8, each token of each head has a scale of its own."""

    dtype: torch.dtype = torch.float32

    @property
    def parts(self) -> tuple[str, ...]:
        return ("key", "value", "key_scale", "value_scale") if self.dtype == torch.int8 else ("key", "value")

    def names(self, prefix: str, count: int) -> list[str]:
        layers = range(count // len(self.parts))
        return [f"{prefix}.{layer}.{part}" for layer in layers for part in self.parts]

    def stored(self, keys: torch.Tensor, values: torch.Tensor) -> Tensors:
        if self.dtype != torch.int8:
            return keys.to(self.dtype), values.to(self.dtype)
        grids = [quantized.choose_qparams_per_token(x, torch.int8) for x in (keys, values)]
        integers = [
            quantized.quantize_per_token(x, *grid, *_INT8) for x, grid in zip((keys, values), grids, strict=True)
        ]
        return *integers, *(scales.float() for scales, _ in grids)

    def real(self, stored: Tensors) -> Tensors:
        if self.dtype != torch.int8:
            return tuple(x.float() for x in stored)
        return tuple(x.float() * scales for x, scales in zip(stored[:2], stored[2:], strict=True))

    def empty(self, like: Sequence[torch.Tensor], batch: int, length: int) -> Tensors:
        """Zeros, for a model whose own keys and values by layer are `like`."""
        parts = (part for pair in zip(like[::2], like[1::2], strict=True) for part in self.stored(*pair))
        return tuple(x.new_zeros(batch, x.shape[1], length, x.shape[3]) for x in parts)


FLOAT32 = CacheFormat()


def written(past: torch.Tensor, new: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The token at a position takes the slot of that number. Nothing else is touched, so this can run in place."""
    batch, heads, slots, width = past.shape
    if len(positions) == 1:
        return past.index_copy(2, positions.flatten(), new)
    rows = positions[:, None] + slots * torch.arange(batch * heads).reshape(batch, heads, 1)
    return past.reshape(-1, width).index_copy(0, rows.flatten(), new.reshape(-1, width)).reshape(past.shape)


class SlotLayer(cache_utils.CacheLayerMixin):
    """Keeps every slot even for a sliding window, which the mask alone then applies."""

    is_compileable = True  # or transformers drops the mask when there is one query
    is_sliding = False

    def __init__(self, stored: Tensors, positions: torch.Tensor, format: CacheFormat) -> None:
        super().__init__()
        self.stored, self.positions, self.format, self.is_initialized = stored, positions, format, True
        self.keys, self.values = format.real(stored)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The tensors are given from the start."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        parts = zip(self.stored, self.format.stored(key_states, value_states), strict=True)
        self.stored = tuple(written(past, new, self.positions) for past, new in parts)
        self.keys, self.values = self.format.real(self.stored)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.stored[0].shape[2], 0

    def get_seq_length(self) -> Any:
        """The first new position. Models without `position_ids` count on from it."""
        return self.positions[0, 0]

    def get_max_length(self) -> int:
        return self.stored[0].shape[2]


class RoundingLayer(cache_utils.DynamicLayer):
    """An ordinary cache that loses what a format loses."""

    def __init__(self, format: CacheFormat) -> None:
        super().__init__()
        self.format = format

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(*self.format.real(self.format.stored(key_states, value_states)), *args, **kwargs)


def slot_cache(past: Tensors, positions: torch.Tensor, format: CacheFormat) -> Any:
    """`past` has the format's parts for each layer in turn, each [batch, heads, slots, width]."""
    count = len(format.parts)
    layers = (past[start : start + count] for start in range(0, len(past), count))
    return cache_utils.Cache(layers=[SlotLayer(stored, positions, format) for stored in layers])


def rounding_cache(layers: int, format: CacheFormat, has_encoder: bool) -> cache_utils.Cache:
    cache = cache_utils.Cache(layers=[RoundingLayer(format) for _ in range(layers)])
    return cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache()) if has_encoder else cache


def with_cross_attention(cache: cache_utils.Cache, cross: Sequence[torch.Tensor]) -> cache_utils.Cache:
    """An encoder-decoder's cache, with the keys and values of the encoder's output already in it."""
    layers = []
    for keys, values in zip(cross[::2], cross[1::2], strict=True):
        layer = cache_utils.DynamicLayer()
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        layers.append(layer)
    return cache_utils.EncoderDecoderCache(cache, cache_utils.Cache(layers=list(layers)))


def cached_tensors(cache: Any) -> list[torch.Tensor]:
    """Keys and values by layer, alternating."""
    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    others = {type(layer).__name__ for layer in getattr(cache, "layers", [cache]) if type(layer) not in plain}
    if others:
        kept = "no cache" if cache is None else ", ".join(sorted(others))
        raise UnsupportedError(
            f"kv_cache needs plain attention keys and values, but this model keeps {kept}. Remove it."
        )
    return [tensor for layer in cache.layers if layer.is_initialized for tensor in (layer.keys, layer.values)]


class CountingOn(TorchFunctionMode):
    """For decoders that number their one new token with `arange(cache_length, cache_length + 1)`.

    Here that length is a tensor, so the size of the range could not be known while tracing.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.arange and len(args) == 2 and all(isinstance(end, torch.Tensor) for end in args):
            return func(1, **(kwargs or {})) + args[0]
        return func(*args, **(kwargs or {}))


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
