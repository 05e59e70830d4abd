"""One call of the model, on whichever of a bundle's programs serve it."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.buckets import round_size, run_bucketed
from compiler.runtime.session import Arrays, Session
from compiler.spec.manifest import Input, ProgramSpec, Size
from compiler.spec.tasks import INPUT_MEDIA

TOKEN_IDS = ("decoder_input_ids", "input_ids")
# Of one call with a symbolic batch size. Larger calls are no faster on a CPU, and take more memory.
_MOST_ROWS, _MOST_TOKENS = 32, 512


def run_forward(session: Session, inputs: Mapping[str, Any]) -> Arrays:
    programs = session.programs
    forward = programs.with_role("forward")
    if hosts := programs.with_role("host"):
        return session.call_after_host(hosts[0], forward[0], inputs)
    if forward and programs.spec.model.buckets is not None:
        return run_bucketed(session, programs.spec.model.buckets, inputs)
    if len(programs.specs) == 1:
        return session.call(programs.spec.programs[0].name, inputs)
    remedy = "`generate`, or `program(name)`" if programs.with_role("decode") else "`program(name)`"
    raise InputError(f"this bundle has the programs {', '.join(programs.specs)}. Use {remedy}.")


class Calls:
    """Calls of `programs`, which differ only in their numbers of rows and of tokens."""

    def __init__(self, session: Session, programs: Sequence[ProgramSpec]) -> None:
        self.session, self.first = session, programs[0]
        hosts = session.programs.with_role("host")  # which take some of the model's own inputs
        self.inputs = {x.name: x for each in (*hosts, self.first) for x in each.inputs if not x.is_optional}
        specs = [x for each in (*hosts, *programs) for x in each.inputs]
        self.batches = self._values([x.shape[0] for x in specs if x.name in INPUT_MEDIA])
        self.lengths = self._values([x.shape[1] for x in specs if x.name in TOKEN_IDS])

    @property
    def medium(self) -> str:
        return _medium_of(self.inputs)

    def _values(self, sizes: list[Size]) -> Sequence[int]:
        if not sizes or isinstance(sizes[0], int):
            return sorted(set(map(int, sizes)))
        bounds = self.first.symbols[sizes[0]]
        return range(bounds.min, bounds.max + 1, bounds.step)

    def length_for(self, count: int) -> int:
        return self.lengths[bisect.bisect_left(self.lengths, count)]

    def most_rows(self, length: int = 1) -> int:
        if isinstance(self.batches, range):
            # One number of rows for each length that is run, so that few shapes are compiled.
            rows = max(_MOST_TOKENS // round_size(self.session.programs.spec.model.buckets, "sequence", length), 1)
            return min(self.batches[-1], _MOST_ROWS, 1 << (rows.bit_length() - 1))
        return self.batches[-1]

    def run(self, rows: Sequence[Arrays]) -> list[Arrays]:
        """Each row's outputs. The batch is filled with copies of the last row, as rows of zeros need not be valid."""
        count = self.batches[bisect.bisect_left(self.batches, len(rows))]
        filled = [*rows, *[rows[-1]] * (count - len(rows))]
        stacked = {name: np.stack([row[name] for row in filled]) for name in self.inputs}
        if self.first.role == "component":
            outputs = self.session.call(self.first.name, stacked)
        else:
            outputs = run_forward(self.session, stacked)
        shared = [name for name, y in outputs.items() if y.shape[:1] != (count,)]
        if shared and count > 1:
            raise InputError(f"the output {shared[0]} has no row for each input. Leave it out of `outputs`.")
        return [{name: y if name in shared else y[row] for name, y in outputs.items()} for row in range(len(rows))]


def _medium_of(specs: Mapping[str, Input]) -> str:
    media = {INPUT_MEDIA[name] for name in specs if name in INPUT_MEDIA}
    if "decoder_input_ids" in specs:
        remedy = "Convert it without sequence_length, and use `generate`"
    elif len(media) != 1:
        remedy = "Convert it with `components`" if media else "It has no preprocessing"
    else:
        return media.pop()
    raise InputError(f"predict cannot make this program's inputs, {', '.join(specs)}. {remedy}, or use `run`.")
