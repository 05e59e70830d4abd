"""Which states a model's layers keep, and those states behind transformers' cache interface."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from transformers import cache_utils

from compiler.errors import UnsupportedError
from compiler.generation.cache_format import CacheFormat, Tensors
from compiler.generation.cache_kinds import (
    Attention,
    CacheKind,
    Convolution,
    IndexKeys,
    OpenGroup,
    Recurrence,
    SlidingWindow,
    Tokens,
)
from compiler.generation.own_state import OwnState, own_tensors
from compiler.graph.program import Outputs

_KNOWN_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicCompressedLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


@dataclass(frozen=True)
class CacheLayout:
    """The kinds of state in each layer. A layer has none if it keeps nothing, or reads another layer's keys."""

    layers: tuple[tuple[CacheKind, ...], ...]
    # In tokens.
    capacity: int
    # With it, the last of `layers` stands for the model's own tensors, each a recurrence.
    own: OwnState | None = None

    @classmethod
    def of(cls, cache: Any, capacity: int, chunk: int | None, own: OwnState | None = None) -> "CacheLayout":
        """The layout that matches transformers' own cache after a call.

        `chunk` is the most tokens in one call. Without it, a sliding window gets a slot for every position.
        """
        _require_known(cache, own)
        layers = [tuple(_kinds_in(layer, capacity, chunk)) for layer in layers_of(cache)]
        layers += [tuple(map(Recurrence, range(len(own.initial))))] if own else []
        return cls(tuple(layers), capacity, own)

    @property
    def cache_layer_count(self) -> int:
        """How many of `layers` are those of transformers' cache."""
        return len(self.layers) - (self.own is not None)

    def stored_as(self, format: CacheFormat) -> "CacheLayout":
        """This layout with attention's keys and values in `format`. The other states are small, and stay in float32."""

        def stored(kind: CacheKind) -> CacheKind:
            return replace(kind, format=format) if isinstance(kind, Attention) else kind

        return replace(self, layers=tuple(tuple(map(stored, kinds)) for kinds in self.layers))

    @property
    def kinds(self) -> list[CacheKind]:
        return [kind for kinds in self.layers for kind in kinds]

    @property
    def needs_valid_count(self) -> bool:
        return any(kind.needs_valid_count for kind in self.kinds)

    def names(self, prefix: str) -> list[str]:
        layers = enumerate(self.layers)
        return [f"{prefix}.{index}.{part}" for index, kinds in layers for kind in kinds for part in kind.parts]

    def taken_from(self, cache: Any) -> Tensors:
        """What transformers' own cache holds, in the order of `names`."""
        pairs = zip(self.layers[: self.cache_layer_count], layers_of(cache), strict=True)
        found = [x for kinds, layer in pairs for kind in kinds for x in kind.taken_from(layer)]
        return (*found, *(x.clone() for x in own_tensors(cache)))

    def zeros(self, like: Any, batch: int) -> Tensors:
        """The state before the first token. `like` is transformers' own cache, which gives the shapes."""
        return tuple(x.new_zeros(batch, *x.shape[1:]) for x in self.taken_from(like))


def layers_of(cache: Any) -> list[Any]:
    return getattr(cache, "layers", [])


def groups_in(layer: Any, name: str, tokens: int) -> int:
    """The most keys of this name that so many tokens give. A tail holds one group's tokens, or with overlap two's."""
    tail = layer.compression_tails.get(name)
    return tokens if tail is None else -(-tokens // max(tail.shape[1] // 2, 1))


def _require_known(cache: Any, own: OwnState | None) -> None:
    if own is None and type(cache) is not cache_utils.DynamicCache:
        kept = "no cache" if cache is None else f"a {type(cache).__name__}"
    else:
        kept = ", ".join(sorted({type(x).__name__ for x in layers_of(cache) if type(x) not in _KNOWN_LAYERS}))
    if kept:
        raise UnsupportedError(
            f"kv_cache holds the state of attention, convolutions and recurrences, but this model keeps {kept}. "
            "Give `sequence_length` without `kv_cache`, for one forward pass."
        )


def _kinds_in(layer: Any, capacity: int, chunk: int | None) -> Iterator[CacheKind]:
    if getattr(layer, "keys", None) is not None:
        ring = layer.sliding_window + chunk - 1 if layer.is_sliding and chunk else capacity
        yield SlidingWindow(ring) if ring < capacity else Attention(capacity)
    yield from (IndexKeys(name, groups_in(layer, name, capacity)) for name in getattr(layer, "compressed_states", ()))
    yield from map(OpenGroup, getattr(layer, "compression_tails", ()))
    if isinstance(layer, cache_utils.LinearAttentionLayer):
        yield from (Convolution(index) for index, x in layer.conv_states.items() if x is not None)
        yield from (Recurrence(index) for index, x in layer.recurrent_states.items() if x is not None)


class FixedCache(cache_utils.Cache):
    """The cache for one call. The model takes `given`. Afterwards, `present` gives the new state."""

    def __init__(self, layout: CacheLayout, past: Sequence[torch.Tensor], tokens: Tokens) -> None:
        remaining = iter(past)
        self.layout, self.tokens = layout, tokens
        self.states = [{kind: tuple(islice(remaining, len(kind.parts))) for kind in kinds} for kinds in layout.layers]
        super().__init__(layers=[_layer_of(states, tokens) for states in self.states[: layout.cache_layer_count]])
        for layer in self.layers:
            vars(layer)["max_compression_len"] = layout.capacity
        self.given: Any = self
        if layout.own:
            own = [x for (x,) in self.states[-1].values()]
            self.given = layout.own.holding(own, self.layers, tokens.positions[:, 0] == 0)

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        return next(iter(self.states[layer_idx].get(OpenGroup(name), ())), None)

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: Any = None,
        query_length: int = 0,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: Any = None,
    ) -> torch.Tensor:
        held, places = self.states[layer_idx], self.tokens.positions
        kind = next(kind for kind in held if isinstance(kind, IndexKeys) and kind.name == name)
        if tail is not None:
            held[OpenGroup(name)] = OpenGroup(name).advance(held[OpenGroup(name)], self.tokens, [tail])[0]
            places = (places[:, :1] // group_size + torch.arange(states.shape[1])).clamp(max=kind.slots - 1)
        held[kind], (seen,) = kind.advance(held[kind], Tokens(places), [states])
        return seen

    def present(self) -> Outputs:
        if self.layout.own:
            pairs = zip(self.states[-1].items(), own_tensors(self.given), strict=True)
            self.states[-1] = {kind: kind.advance(past, self.tokens, [new])[0] for (kind, past), new in pairs}
        tensors = [x for states in self.states for parts in states.values() for x in parts]
        return dict(zip(self.layout.names("present"), tensors, strict=True))


class _Layer:
    is_compileable = True  # or transformers drops the mask when there is one query

    def __init__(self, states: dict[CacheKind, Tensors], tokens: Tokens) -> None:
        self.states, self.tokens = states, tokens

    def advance(self, kind: CacheKind, new: Sequence[torch.Tensor]) -> Tensors:
        self.states[kind], seen = kind.advance(self.states[kind], self.tokens, new)
        return seen

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The tensors are given from the start."""

    def get_seq_length(self) -> Any:
        """The first new position. Models without `position_ids` count on from it."""
        return self.tokens.positions[0, 0]


class _AttentionLayer(_Layer, cache_utils.CacheLayerMixin):
    def __init__(self, states: dict[CacheKind, Tensors], tokens: Tokens) -> None:
        super().__init__(states, tokens)
        self.kind = next(kind for kind in states if isinstance(kind, Attention))
        self.is_initialized, self.is_sliding = True, isinstance(self.kind, SlidingWindow)
        self.keys, self.values = self.kind.format.decode(states[self.kind])

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.keys, self.values = self.advance(self.kind, (key_states, value_states))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.kind.slots, 0

    def get_max_length(self) -> int:
        return self.kind.slots


class _RecurrentLayer(_Layer, cache_utils.LinearAttentionCacheLayerMixin):
    """Asks the model for its state after every token, as transformers does when tokens may be taken back."""

    def __init__(self, states: dict[CacheKind, Tensors], tokens: Tokens) -> None:
        super().__init__(states, tokens)
        indices = range(1 + max(kind.index for kind in states if isinstance(kind, Convolution | Recurrence)))
        self.has_previous_state = dict.fromkeys(indices, True)
        self.conv_states = {index: states.get(Convolution(index), [None])[0] for index in indices}
        # Copies, since some models update them in place.
        self.recurrent_states = dict.fromkeys(indices) | {
            kind.index: parts[0].clone() for kind, parts in states.items() if isinstance(kind, Recurrence)
        }
        self.record_past, self.recurrent_states_to_keep = True, tokens.positions.shape[1]

    def update_conv_state(self, conv_states: torch.Tensor, state_idx: int = 0, **kwargs: Any) -> torch.Tensor:
        return self.advance(Convolution(state_idx), [conv_states])[0]

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **kwargs: Any) -> torch.Tensor:
        history = [recurrent_states] if isinstance(recurrent_states, torch.Tensor) else recurrent_states
        return self.advance(Recurrence(state_idx), history)[0]


class _HybridLayer(_AttentionLayer, _RecurrentLayer):
    pass


def _layer_of(states: dict[CacheKind, Tensors], tokens: Tokens) -> Any:
    """A stand-in for a layer of transformers' cache, of the class by which transformers tells its kind."""
    if not states:
        return cache_utils.DummyLayer()
    recurs = [isinstance(kind, Convolution | Recurrence) for kind in states]
    return (_RecurrentLayer if all(recurs) else _HybridLayer if any(recurs) else _AttentionLayer)(states, tokens)
