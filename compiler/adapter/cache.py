"""What transformers passes from one step of generation to the next."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from compiler.common.pictures import Prompt
from compiler.runtime.decoder import Decoder
from compiler.runtime.decoding import cache_full
from compiler.runtime.session import Arrays


@dataclass
class CachedRow:
    """One row of a batch, without its padding. Each has its own cache, so any batch and any beams fit a program."""

    decoder: Decoder
    tokens: list[int]

    def encode(self, inputs: Arrays) -> None:
        self.decoder.encode([inputs] * self._copies, [])

    def prefill(self, prompt: Prompt) -> np.ndarray:
        self._add(prompt.ids)
        return self.decoder.prefill([prompt] * self._copies)[0]

    def step(self, token: int) -> np.ndarray:
        self._add([token])
        return self.decoder.step([self.tokens] * self._copies)[0]

    def fork(self) -> "CachedRow":
        decoder = copy.copy(self.decoder)
        decoder.session = self.decoder.session.fork()
        return CachedRow(decoder, list(self.tokens))

    @property
    def _copies(self) -> int:
        return int(self.decoder.decode.inputs[0].shape[0])

    def _add(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) > self.decoder.rules.cache_length:
            raise cache_full(self.decoder.rules)
        self.tokens += tokens


class BundleCache:
    """The cache that transformers' `generate` passes from step to step.

    It has only those methods of transformers' `Cache` that it can honour.
    """

    is_compileable = False

    def __init__(self) -> None:
        self.rows: list[CachedRow] = []
        self.columns = 0  # with the padding

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Any) -> None:
        """A row is copied only where several beams go on from it."""
        order = beam_idx.tolist()
        self.rows = [self.rows[row].fork() if row in order[:at] else self.rows[row] for at, row in enumerate(order)]

    def __deepcopy__(self, memo: Any) -> Self:
        twin = copy.copy(self)
        twin.rows = [row.fork() for row in self.rows]
        return twin
