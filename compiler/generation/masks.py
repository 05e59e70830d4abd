"""A model's own attention masks, evaluated over the slots of a fixed-size cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import masking_utils

from compiler.generation.cache_kinds import OpenGroup, SlidingWindow, Tokens
from compiler.generation.cache_layout import CacheLayout
from compiler.generation.imports import in_place_of_imports

_MASK_BUILDERS = ("sdpa", "eager")


@contextmanager
def masks_by_position(model: Any, layout: CacheLayout, tokens: Tokens) -> Iterator[None]:
    """Has transformers evaluate each mask pattern, windows included, at the true positions of tokens and slots.

    By itself it takes both for consecutive, and for the same in every row.
    """
    registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    rings = {kind.slots: kind for kind in layout.kinds if isinstance(kind, SlidingWindow)}
    for name in _MASK_BUILDERS:
        registry[name] = partial(_mask, registry[name], tokens, rings)
    is_grouped = any(isinstance(kind, OpenGroup) for kind in layout.kinds)
    counts = {"create_compression_mask": partial(_counts_without_filler, tokens)} if is_grouped else {}
    try:
        with in_place_of_imports(model, counts):
            yield
    finally:
        for name in _MASK_BUILDERS:
            del registry[name]


def _counts_without_filler(tokens: Tokens, *args: Any, **keywords: Any) -> torch.Tensor:
    """transformers' mask for keys that stand for groups: a running count of the valid tokens."""
    counts = masking_utils.create_compression_mask(*args, **keywords)
    return counts if tokens.valid is None else counts.minimum(tokens.positions[:, :1] + tokens.valid[:, None])


def _mask(build: Callable, tokens: Tokens, rings: dict[int, SlidingWindow], **arguments: Any) -> Any:
    if not isinstance(arguments.get("q_offset"), torch.Tensor):  # not over the slots: cross-attention
        return build(**arguments)
    allowed, ring, rows = arguments["mask_function"], rings.get(arguments["kv_length"]), arguments["batch_size"]
    positions, held = tokens.positions, None if ring is None else ring.positions_held(tokens)

    def at_positions(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
        by_element = arguments.get("use_vmap")
        position = positions.expand(rows, -1)[batch, query] if by_element else positions[:, None, :, None]
        if held is None:
            return allowed(batch, head, position, slot)
        key = held.expand(rows, -1)[batch, slot] if by_element else held[:, None, None, :]
        return allowed(batch, head, position, key.clamp(min=0)) & (key >= 0)

    return build(**{**arguments, "q_offset": 0, "mask_function": at_positions, "allow_is_causal_skip": False})
