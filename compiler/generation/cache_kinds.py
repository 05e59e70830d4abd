"""The kinds of state that a layer keeps from one call to the next, each as tensors of a fixed size."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from compiler.generation.cache_format import FLOAT32, CacheFormat, Tensors


@dataclass(frozen=True)
class Tokens:
    """The tokens of one call."""

    # [batch, tokens]
    positions: torch.Tensor
    # [batch]: how many of each row's tokens come before its filler. None where no token is filler.
    valid: torch.Tensor | None = None


class CacheKind(ABC):
    """One state of one layer. Each of its tensors has the batch on axis 0, and is zeros before the first token."""

    # Whether a filler token would stay in the state. A prefill must then be told how many tokens are valid.
    needs_valid_count: ClassVar[bool] = False

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The last part of each tensor's name, as `key` is of `past.0.key`."""

    @abstractmethod
    def taken_from(self, layer: Any) -> Tensors:
        """The state that a layer of transformers' own cache holds."""

    @abstractmethod
    def advance(self, past: Tensors, tokens: Tokens, new: Sequence[torch.Tensor]) -> tuple[Tensors, Tensors]:
        """The state after these tokens, and what the layer computes with. `new` is what the layer gives its cache."""


@dataclass(frozen=True)
class Attention(CacheKind):
    """Keys and values as [batch, heads, slots, head size]. A token takes the slot that its position numbers."""

    slots: int
    format: CacheFormat = FLOAT32

    @property
    def parts(self) -> tuple[str, ...]:
        return self.format.parts

    def taken_from(self, layer: Any) -> Tensors:
        length, own = layer.get_seq_length(), (layer.keys, layer.values)
        zeros = tuple(x.new_zeros(*x.shape[:2], self.slots, x.shape[3]) for x in self.format.encode(*own))
        return self.advance(zeros, Tokens(torch.arange(length - layer.keys.shape[2], length)[None]), own)[0]

    def advance(self, past: Tensors, tokens: Tokens, new: Sequence[torch.Tensor]) -> tuple[Tensors, Tensors]:
        slots = self.slots_of(tokens.positions)
        present = tuple(_written(x, rows, slots) for x, rows in zip(past, self.format.encode(*new), strict=True))
        return present, self.format.decode(present)

    def slots_of(self, positions: torch.Tensor) -> torch.Tensor:
        return positions


@dataclass(frozen=True)
class SlidingWindow(Attention):
    """Attention whose slots are a ring, so that a token takes the place of one that has left the window.

    The ring holds the window of a call's first token and the call's other tokens. So filler, which follows the last
    valid token, only replaces what no later token sees.
    """

    def slots_of(self, positions: torch.Tensor) -> torch.Tensor:
        return positions % self.slots

    def positions_held(self, tokens: Tokens) -> torch.Tensor:
        """[batch, slots]: the position in each slot once the tokens are written. It is negative in an unused slot."""
        last = tokens.positions.amax(1, keepdim=True)
        return last - (last + self.slots - torch.arange(self.slots)) % self.slots


@dataclass(frozen=True)
class IndexKeys(CacheKind):
    """The small keys by which sparse attention picks the tokens to attend to, as [batch, 1, slots, size].

    Where one key stands for a group of tokens, the positions that it is given are those of the groups.
    """

    name: str
    slots: int

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.name,)

    def taken_from(self, layer: Any) -> Tensors:
        keys = layer.compressed_states[self.name][:, None, : self.slots]
        return (torch.nn.functional.pad(keys, (0, 0, 0, self.slots - keys.shape[2])),)

    def advance(self, past: Tensors, tokens: Tokens, new: Sequence[torch.Tensor]) -> tuple[Tensors, Tensors]:
        present = _written(past[0], new[0][:, None], tokens.positions)
        return (present,), (present[:, 0],)


@dataclass(frozen=True)
class OpenGroup(CacheKind):
    """The tokens that wait for the rest of their group, to be merged into one key, as [batch, tokens, size]."""

    name: str
    needs_valid_count = True

    @property
    def parts(self) -> tuple[str, ...]:
        return (f"{self.name}_tail",)

    def taken_from(self, layer: Any) -> Tensors:
        return (layer.compression_tails[self.name].clone(),)

    def advance(self, past: Tensors, tokens: Tokens, new: Sequence[torch.Tensor]) -> tuple[Tensors, Tensors]:
        """The model has left the filler out, by its mask."""
        return tuple(new), tuple(new)


@dataclass(frozen=True)
class Convolution(CacheKind):
    """The latest inputs of a causal convolution, as [batch, channels, kernel size]."""

    # Which of the layer's convolutions this is.
    index: int
    needs_valid_count = True

    @property
    def parts(self) -> tuple[str, ...]:
        return (f"conv{self.index or ''}",)

    def taken_from(self, layer: Any) -> Tensors:
        return (layer.conv_states[self.index].clone(),)

    def advance(self, past: Tensors, tokens: Tokens, new: Sequence[torch.Tensor]) -> tuple[Tensors, Tensors]:
        inputs, size = torch.cat([*past, *new], -1), past[0].shape[-1]
        if tokens.valid is None:
            return (inputs[..., -size:],), (inputs,)
        latest = tokens.valid[:, None, None] + torch.arange(size)
        return (inputs.gather(-1, latest.expand(past[0].shape)),), (inputs,)


class OneTokenOnly(Exception):
    """A recurrence gave only its state after the call's last token, so it cannot leave out filler."""


@dataclass(frozen=True)
class Recurrence(CacheKind):
    """A state that every token changes as a whole, as in Mamba and linear attention."""

    # Which of the layer's recurrences this is.
    index: int
    needs_valid_count = True

    @property
    def parts(self) -> tuple[str, ...]:
        return (f"recurrent{self.index or ''}",)

    def taken_from(self, layer: Any) -> Tensors:
        return (layer.recurrent_states[self.index].clone(),)

    def advance(self, past: Tensors, tokens: Tokens, new: Sequence[torch.Tensor]) -> tuple[Tensors, Tensors]:
        """Keeps the state after the last valid token. `new` is the state after each token."""
        if tokens.valid is None:
            return (new[-1],), (new[-1],)
        if len(new) != tokens.positions.shape[1]:
            raise OneTokenOnly
        (state,) = past
        valid = tokens.valid.reshape(-1, *[1] * (state.ndim - 1))
        for index, later in enumerate(new):
            state = torch.where(valid > index, later, state)
        return (state,), (state,)


def _written(past: torch.Tensor, new: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """`past` with the rows of `new` in these slots. Nothing else is touched, so a runtime can do it in place."""
    batch, heads, count, width = past.shape
    if len(slots) == 1:
        return past.index_copy(2, slots.flatten(), new)
    rows = slots[:, None] + count * torch.arange(batch * heads).reshape(batch, heads, 1)
    return past.reshape(-1, width).index_copy(0, rows.flatten(), new.reshape(-1, width)).reshape(past.shape)
