"""Feeding tokens to a bundle's cached programs, with the cache kept on the device between calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from compiler.common.agreement import FLOAT_FLOOR_DB
from compiler.common.pictures import TYPE_NAMES, Arrays, Pictures, Prompt, vision_program
from compiler.errors import InputError
from compiler.runtime.history import Columns, History, Snapshot, Turn
from compiler.runtime.programs import Programs
from compiler.runtime.session import Session
from compiler.spec.generation import (
    IMAGE_FEATURES,
    PROMPT_LENGTH,
    ROTARY_POSITIONS,
    TOKEN_TYPES,
    VALID_TOKENS,
    GenerationRules,
)
from compiler.spec.manifest import ProgramSpec


class Decoder:
    """One batch of sequences. Each method that feeds tokens gives the logits that follow them, [batch, vocabulary].

    With a `history`, a prompt goes on from what it has in common with the last turn, which `finish` leaves there.
    """

    def __init__(self, programs: Programs, rules: GenerationRules, history: History | None = None) -> None:
        self.programs, self.rules, self.session = programs, rules, Session(programs, on_device=True)
        (self.decode,) = programs.with_role("decode")
        # An integer softmax may leave a trace of masked slots, so there they must not hold another text.
        is_reusable = self.decode.inputs[0].shape[0] == 1 and not any(x.scale for x in self.decode.inputs)
        self.history = history if is_reusable and rules.decoder_prompt is None else None
        # The encoder's inputs that each step takes too, such as its mask.
        self.context: Arrays = {}
        self.prompts: list[Columns] = []
        # The first row's tokens that are in the cache. Empty while a call runs, and after one that went wrong.
        self.fed: Sequence[int] = ()
        self.snapshots: Sequence[Snapshot] = ()

    @property
    def _prefill(self) -> ProgramSpec:
        images = self.rules.images
        return self.programs.specs[images.prefill] if images else self.programs.with_role("prefill")[0]

    @property
    def _chunk(self) -> int:
        return int(self._prefill.inputs[0].shape[1])

    def _call(self, name: str, **given: Any) -> np.ndarray:
        """The first output: the logits."""
        return next(iter(self.session.call(name, given).values()))

    def step(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """Feeds each row's last token."""
        rows = [row[: self.rules.cache_length] for row in rows]  # one that has ended may be full
        if self.rules.refills_cache and any(len(row) - 1 == self.rules.rotary_limit for row in rows):
            self.session.reset()
            return self._feed([self._continued(each, row) for each, row in zip(self.prompts, rows, strict=True)], 0)
        return self._decode(rows)

    def _decode(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        positions = [[len(row) - 1] for row in rows][: int(self.decode.inputs[1].shape[0])]
        self.fed, given = (), {"input_ids": [[row[-1]] for row in rows], "position_ids": positions, **self.context}
        if self.rules.images and self.rules.images.has_rotary_axes:
            pairs = zip(self.prompts, rows, strict=True)
            given[ROTARY_POSITIONS] = np.stack([_rotary_after(prompt, len(row))[-1:] for prompt, row in pairs])
        logits = self._call(self.decode.name, **given)[:, 0]
        self.fed = () if np.isnan(logits[0, 0]) else list(rows[0])
        return logits

    def encode(self, inputs: Sequence[Arrays], opening: Sequence[int | None]) -> tuple[list[list[int]], np.ndarray]:
        """Runs the encoder, and feeds the decoder its opening tokens.

        Gives each row's opening, with the likeliest language in the place of None, and the last logits.
        """
        given = {name: np.stack([row[name] for row in inputs]) for name in inputs[0]}
        self.session.call(self.programs.with_role("encode")[0].name, given)
        self.context = {x.name: given[x.name] for x in self.decode.inputs[2:] if x.name in given}
        rows: list[list[int]] = [[] for _ in inputs]
        logits, languages = np.zeros(()), (self.rules.languages or {}).values()
        for token in opening:
            for index, row in enumerate(rows):
                row.append(max(languages, key=logits[index].__getitem__) if token is None else token)
            logits = self.step(rows)
        return rows, logits

    def prefill(self, prompts: Sequence[Prompt]) -> np.ndarray:
        if not self.rules.any_positions and len({len(prompt.ids) for prompt in prompts}) > 1:
            raise InputError(
                "this model needs the prompts of a batch to have equally many tokens. Pass them one at a time."
            )
        self.prompts = [self._columns(prompt) for prompt in prompts]
        turn = self.history.take() if self.history else None
        return self._feed(self.prompts, 0 if turn is None else self._resume(turn, self.prompts[0]))

    def finish(self) -> None:
        """Leaves the cache to the next turn. This decoder takes no more tokens."""
        if self.history and self.fed and not self._is_past_rotary_limit(len(self.fed)):
            if self._rounds_activations:
                columns, snapshots = self.prompts[0], self.snapshots
            else:
                columns = self._continued(self.prompts[0], self.fed)
                snapshots = [*self.snapshots, self._snapshot(len(self.fed))]
            self.history.keep(Turn(columns, self.session.held, snapshots))
        self.session.reset()

    def _is_past_rotary_limit(self, length: int) -> bool:
        return self.rules.rotary_limit is not None and length > self.rules.rotary_limit

    @property
    def _rounds_activations(self) -> bool:
        """Rounding magnifies the last bit, in which prefill and decode differ. So such programs go on only from what
        prefill computed in the very chunks that a fresh start would use."""
        return (self.decode.outputs[0].min_sqnr_db or 0) < FLOAT_FLOOR_DB

    @property
    def _overwritten(self) -> list[str]:
        """The states without a slot for each position: windows, convolutions and recurrences."""
        return [
            x.carried_from
            for x in self.decode.inputs
            if x.carried_from and not (x.shape[2:-1] == [self.rules.cache_length] and ".recurrent" not in x.name)
        ]

    def _snapshot(self, length: int) -> Snapshot:
        fetch = self.programs.runner.fetch
        return Snapshot(length, {name: np.array(fetch(self.session.held[name])) for name in self._overwritten})

    def _resume(self, turn: Turn, columns: Columns) -> int:
        """Takes over the turn's cache, and gives the position from which the prompt must be read."""
        length, overwritten = len(columns["input_ids"]), self._overwritten
        start = min(turn.shared_length(columns), length - 1, self.rules.cache_length - self._chunk)
        if self._is_past_rotary_limit(length):
            start = 0
        # Tokens that attend to each other are read together.
        is_possible = np.concatenate([[True], ~self._joint(columns)[:start]])
        if self._rounds_activations:
            is_possible &= np.isin(np.arange(start + 1), self._starts(columns, 0))
        if overwritten:
            is_possible &= np.isin(np.arange(start + 1), [0, *(each.length for each in turn.snapshots)])
        start = int(np.flatnonzero(is_possible)[-1])
        # What the turn left in later slots stays masked until it is overwritten.
        self.session.held = {name: buffer for name, buffer in turn.held.items() if name not in overwritten}
        self.snapshots = [each for each in turn.snapshots if each.length == start][:1]
        for snapshot in self.snapshots:
            self.session.held |= {name: self.programs.runner.place(x.copy()) for name, x in snapshot.states.items()}
        return start

    def _feed(self, rows: Sequence[Columns], start: int) -> np.ndarray:
        """Runs prefill on each row from this position on."""
        spec, chunk, self.fed = self._prefill, self._chunk, ()
        takes, gives_all = {x.name for x in spec.inputs}, spec.outputs[0].shape[1] == chunk
        lengths = np.array([len(row["input_ids"]) for row in rows])
        # Each row's calls begin at these bounds, and the last bound is its end. A short row waits, with no valid
        # token, so that all rows end in the last call.
        own = [[*self._starts(row, start), length] for row, length in zip(rows, lengths, strict=True)]
        bounds = np.array([[start] * (max(map(len, own)) - len(each)) + each for each in own])
        for begin, end in zip(bounds.T[:-1], bounds.T[1:], strict=True):
            if self.history and begin[0] > start and end[0] == lengths[0]:
                self.snapshots = [*self.snapshots, self._snapshot(int(begin[0]))]
            positions, valid = begin[:, None] + np.arange(chunk), end - begin
            if not gives_all and self.rules.any_positions and VALID_TOKENS not in takes:
                # The one token that gets logits goes last.
                positions = np.stack([np.roll(row, chunk - count) for row, count in zip(positions, valid, strict=True)])
            chunks = [self._at(row, at) for row, at in zip(rows, positions, strict=True)]
            given = {name: np.stack([each[name] for each in chunks]) for name in chunks[0]}
            given |= {name: x for name, x in ((VALID_TOKENS, valid), (PROMPT_LENGTH, lengths)) if name in takes}
            logits = self._call(spec.name, position_ids=positions, **given)
        if not (gives_all or self.rules.any_positions or VALID_TOKENS in takes):
            return self._decode([row["input_ids"].tolist() for row in rows])
        logits = logits[np.arange(len(rows)), valid - 1] if gives_all else logits[:, 0]
        self.fed = () if np.isnan(logits[0, 0]) else rows[0]["input_ids"].tolist()
        return logits

    def _at(self, columns: Columns, positions: np.ndarray) -> Columns:
        """Past its end, a prompt repeats its last token as filler, which no valid token attends to."""
        last, images = len(columns["input_ids"]) - 1, self.rules.images
        found = {name: column[np.minimum(positions, last)] for name, column in columns.items()}
        if images and images.causal_token_type is not None:
            found[TOKEN_TYPES][positions > last] = images.causal_token_type
        return found

    def _continued(self, prompt: Columns, ids: Sequence[int]) -> Columns:
        """The columns of a prompt and of the text that follows it. `ids` are the tokens of both."""
        length = len(prompt["input_ids"])
        text = self._at(prompt, np.arange(length, len(ids))) | {"input_ids": np.array(ids[length:], int)}
        if IMAGE_FEATURES in text:
            text[IMAGE_FEATURES][:] = 0
        if ROTARY_POSITIONS in text:
            text[ROTARY_POSITIONS] = _rotary_after(prompt, len(ids))
        return {name: np.concatenate([prompt[name], text[name]]) for name in prompt}

    def _columns(self, prompt: Prompt) -> Columns:
        if self.rules.images is None:
            if unknown := [name for name, x in prompt.media.items() if name not in TYPE_NAMES or x.any()]:
                raise InputError(f"this bundle takes only input_ids, not {', '.join(unknown)}")
            return {"input_ids": np.array(prompt.ids)}
        name = vision_program(self.rules.images, prompt.media)
        vision = self.programs.specs[name] if name else self.programs.with_role("vision")[0]
        shapes, width = {x.name: [*map(int, x.shape)] for x in vision.inputs}, int(vision.outputs[0].shape[1])
        return Pictures(self.rules.images, shapes, width, partial(self.session.call, vision.name)).columns(prompt)

    def _joint(self, columns: Columns) -> np.ndarray:
        """Which tokens also attend to those after them in their run."""
        images = self.rules.images
        if images is None or images.causal_token_type is None:
            return np.zeros(len(columns["input_ids"]), bool)
        return columns[TOKEN_TYPES] != images.causal_token_type

    def _starts(self, columns: Columns, first: int) -> list[int]:
        """Where each call of prefill begins. If the last would overhang the cache, the one before it ends early."""
        joint, chunk, starts = self._joint(columns), self._chunk, [first]
        while (start := starts[-1] + chunk) < len(joint):
            while start > starts[-1] and joint[start] and joint[start - 1]:
                start -= 1
            if start == starts[-1]:
                raise InputError(
                    f"more than {chunk} tokens of this prompt attend to each other, and one call of prefill must hold "
                    "them all. Convert with a larger sequence_length."
                )
            starts.append(min(start, self.rules.cache_length - chunk))
        return starts


def _rotary_after(prompt: Columns, length: int) -> np.ndarray:
    """The rotary positions of the text that follows a prompt, up to a total of `length` tokens."""
    own = prompt[ROTARY_POSITIONS]
    return np.repeat(own.max() + 1 + np.arange(length - len(own))[:, None], own.shape[1], 1)
