"""The number format in which attention's keys and values are cached."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from compiler.graph.torch_internals import quantized

_INT8 = (-128, 127, torch.int8)

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class CacheFormat:
    """The number format in which a cache stores keys and values.

    In int8, each token of each head has a scale of its own.
    """

    dtype: torch.dtype = torch.float32

    @property
    def parts(self) -> tuple[str, ...]:
        return ("key", "value", "key_scale", "value_scale") if self.dtype == torch.int8 else ("key", "value")

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> Tensors:
        """The tensors that are stored, one for each of `parts`."""
        if self.dtype != torch.int8:
            return keys.to(self.dtype), values.to(self.dtype)
        parameters = [quantized.choose_qparams_per_token(x, torch.int8) for x in (keys, values)]
        integers = [
            quantized.quantize_per_token(x, *own, *_INT8) for x, own in zip((keys, values), parameters, strict=True)
        ]
        return *integers, *(scales.float() for scales, _ in parameters)

    def decode(self, stored: Tensors) -> Tensors:
        """The keys and the values, in float32."""
        if self.dtype != torch.int8:
            return tuple(x.float() for x in stored)
        return tuple(x.float() * scales for x, scales in zip(stored[:2], stored[2:], strict=True))


FLOAT32 = CacheFormat()


class RoundingCache(cache_utils.DynamicCache):
    """transformers' own cache, which loses what a format loses."""

    def __init__(self, config: Any, format: CacheFormat) -> None:
        super().__init__(config=config)
        self.format = format

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = self.format.decode(self.format.encode(key_states, value_states))
        return super().update(keys, values, *args, **kwargs)
