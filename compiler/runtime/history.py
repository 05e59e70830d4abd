"""What the last `generate` left in the cache, so that a prompt that begins the same way is not read again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.runtime.runners import Buffer

# What a prefill takes for each token of one sequence, by the input's name.
Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Snapshot:
    """The states that later tokens overwrite, as they were after `length` tokens."""

    length: int
    states: dict[str, np.ndarray]


@dataclass(frozen=True)
class Turn:
    """What a finished `generate` leaves for the next one. `held` is the cache after the tokens of `columns`."""

    columns: Columns
    held: dict[str, Buffer]
    snapshots: Sequence[Snapshot]

    def shared_length(self, columns: Columns) -> int:
        """How many tokens a prompt has in common with this turn. Their pictures must be the same too."""
        count = min(len(self.columns["input_ids"]), len(columns["input_ids"]))
        differs = np.zeros(count, bool)
        for name, column in columns.items():
            differs |= (column[:count] != self.columns[name][:count]).reshape(count, -1).any(1)
        return int(np.argmax(differs)) if differs.any() else count


class History:
    """Holds one turn. Whoever takes it owns it, so calls that overlap never share a cache."""

    def __init__(self) -> None:
        self._turns: list[Turn] = []

    def take(self) -> Turn | None:
        try:
            return self._turns.pop()
        except IndexError:
            return None

    def keep(self, turn: Turn) -> None:
        self._turns[:] = [turn]
