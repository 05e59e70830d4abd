"""State that a model keeps outside the layers of transformers' cache, as RWKV and xLSTM do."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from compiler.frontend.checkpoints.caches import cache_keyword, cache_of
from compiler.graph.trees import leaves, map_leaves


@dataclass(frozen=True, eq=False)
class OwnState:
    """`like` is what the model gives after one token, and `initial` its tensors before that token."""

    like: Any
    initial: Sequence[torch.Tensor]

    def holding(self, tensors: Sequence[torch.Tensor], layers: list[Any], is_first: torch.Tensor) -> Any:
        """What the model takes as its cache. `is_first` tells which rows of the batch are at position 0."""
        pairs = zip(self.initial, tensors, strict=True)
        own = (torch.where(is_first.reshape(-1, *[1] * (x.ndim - 1)), first, x) for first, x in pairs)
        state = _mapped(lambda x: next(own) if _is_state(x) else x.clone(), self.like)
        if hasattr(state, "layers"):
            state.layers = layers
        return state


def own_tensors(state: Any) -> list[torch.Tensor]:
    """Those with an axis for the batch. A counter of tokens has none."""
    return list(filter(_is_state, leaves(_contents(state))))


def first_call(model: Any, ids: torch.Tensor) -> tuple[Any, OwnState | None]:
    """The model's cache after these tokens, and the part of it that is the model's own, if it has any."""
    keyword, made = cache_keyword(model), list[Any]()

    def note(_: Any, args: Any, keywords: dict[str, Any]) -> None:
        if not made and keywords.get(keyword) is not None:
            made.append([x.clone() for x in own_tensors(keywords[keyword])])

    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        cache = cache_of(model(input_ids=ids, use_cache=True))
    cache = getattr(cache, "self_attention_cache", cache)  # BERT and its kin are ready for an encoder
    if not (tensors := own_tensors(cache)):
        return cache, None
    is_seen = made and [x.shape for x in made[0]] == [x.shape for x in tensors]
    return cache, OwnState(cache, made[0] if is_seen else [torch.zeros_like(x) for x in tensors])


def _is_state(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 1


def _contents(state: Any) -> Any:
    return vars(state) if hasattr(state, "__dict__") else state


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], state: Any) -> Any:
    contents = map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, _contents(state))
    if not hasattr(state, "__dict__"):
        return contents
    vars(twin := copy.copy(state)).update(contents)
    return twin
