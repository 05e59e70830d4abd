"""Greedy generation with a bundle's cached programs."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.decoding import next_token
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Arrays, Prompts, are_token_ids

logger = logging.getLogger("compiler")


class Generator:
    def __init__(self, programs: Programs) -> None:
        facts = programs.spec.model
        if facts.generation is None:
            raise InputError("this bundle has no decode program. Convert the model with `kv_cache` to generate.")
        self.rules, self.program, self.prompts = facts.generation, programs.program, Prompts(programs.path, facts)
        self.first, self.decode = programs.spec.programs

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        return_ids: bool = False,
        language: str | None = None,
        sampling_rate: int | None = None,
    ) -> Any:
        """The new text, or the new token ids if `return_ids` is set or the prompt is token ids.

        A list of prompts gives a list. Without `max_new_tokens`, generation ends at the end token or a full cache.
        """
        if max_new_tokens is not None and (not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 0):
            raise InputError(f"max_new_tokens must be a whole number, 0 or more, not {max_new_tokens!r}")
        if language is not None and language not in (self.rules.languages or {}):
            known = ", ".join(self.rules.languages or {}) or "none"
            raise InputError(f"this model has no language {language!r}. Its languages are: {known}")

        several = _is_batch(prompt)
        items, batch = list(prompt) if several else [prompt], int(self.first.inputs[0].shape[0])
        results: list[Any] = []
        for start in range(0, len(items), batch):
            group, decoder = items[start : start + batch], _Decoder(self, max_new_tokens)
            rows = [group[row % len(group)] for row in range(batch)]
            if self.rules.decoder_prompt is None:
                decoder.prefill([self.prompts.token_ids(row) for row in rows])
            else:
                inputs = [self.prompts.encoder_row(row, self.first.inputs, sampling_rate) for row in rows]
                decoder.encode(inputs, self.rules.decoder_prompt, language)
            for item, seen, new in zip(group, decoder.prompts, decoder.continue_greedily(), strict=False):
                as_ids = return_ids or are_token_ids(item) or isinstance(item, Mapping)
                results.append(new if as_ids else self.prompts.text(new, after=seen))
        return results if several else results[0]


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return bool(prompt) and not isinstance(prompt[0], int | float | np.number)
    return getattr(prompt, "ndim", None) == 2 and are_token_ids(prompt[0])


class _Decoder:
    """The state between steps: the cache, and for each row its tokens and the logits that follow them."""

    def __init__(self, generator: Generator, max_new_tokens: int | None) -> None:
        self.generator, self.rules, self.max_new_tokens = generator, generator.rules, max_new_tokens
        specs = generator.decode.inputs
        self.carried = {s.name: np.zeros(list(map(int, s.shape)), s.dtype) for s in specs if s.name.startswith("past.")}
        self.prompts: list[list[int]] = []
        self.logits: dict[int, np.ndarray] = {}

    def _call(self, program: str, ids: Any, positions: Any) -> np.ndarray:
        positions = np.asarray(positions, np.int32)[: int(self.generator.decode.inputs[1].shape[0])]
        run = self.generator.program(program)
        outputs = run(input_ids=np.asarray(ids, np.int32), position_ids=positions, **self.carried)
        self.carried |= _as_past(outputs)
        return outputs["logits"]

    def _step(self, rows: Sequence[Sequence[int]]) -> None:
        """Feeds each row's last token."""
        positions = [[min(len(row), self.rules.cache_length) - 1] for row in rows]
        self.logits = dict(enumerate(self._call("decode", [[row[-1]] for row in rows], positions)[:, 0]))

    def _require_room(self, prompt_length: int) -> None:
        # The last token is returned without being fed back, so it needs no slot.
        if prompt_length + (self.max_new_tokens or 1) - 1 > self.rules.cache_length:
            wanted = f" and {self.max_new_tokens} new ones" if self.max_new_tokens else ""
            raise InputError(
                f"a prompt of {prompt_length} tokens{wanted} would run past the cache of {self.rules.cache_length}. "
                "Shorten the prompt, lower max_new_tokens, or convert with a larger kv_cache."
            )

    def prefill(self, prompts: list[list[int]]) -> None:
        chunk, slots = int(self.generator.first.inputs[0].shape[1]), self.rules.cache_length
        self.prompts, longest = prompts, max(map(len, prompts))
        self._require_room(longest)
        if not self.rules.any_positions and any(len(prompt) != longest for prompt in prompts):
            raise InputError(
                "this model needs the prompts of a batch to have equally many tokens. Pass them one at a time."
            )
        # No real token attends to the filler after a prompt, and later steps overwrite its slots.
        ids = np.array([prompt + prompt[-1:] * (slots - len(prompt)) for prompt in prompts])
        for start in range(0, longest, chunk):
            start = min(start, slots - chunk)  # a last chunk that would overhang repeats some tokens instead
            positions = np.tile(np.arange(start, start + chunk), (len(prompts), 1))
            logits = self._call("prefill", ids[:, start : start + chunk], positions)
            for row, prompt in enumerate(prompts):
                if start < len(prompt) <= start + chunk:
                    self.logits[row] = logits[row, len(prompt) - 1 - start]

    def encode(self, rows: Sequence[Arrays], opening: Sequence[int | None], language: str | None) -> None:
        self._require_room(len(opening))
        inputs = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        known = {**inputs, **self.generator.program("encode")(**inputs)}
        self.carried |= {spec.name: known[spec.name] for spec in self.generator.decode.inputs[2:] if spec.name in known}
        self.prompts, languages = [[] for _ in rows], self.rules.languages or {}
        for token in opening:
            if language is not None and (token is None or token in languages.values()):
                token = languages[language]
            for row, prompt in enumerate(self.prompts):
                prompt.append(max(languages.values(), key=self.logits[row].__getitem__) if token is None else token)
            self._step(self.prompts)

    def continue_greedily(self) -> list[list[int]]:
        rows = [list(prompt) for prompt in self.prompts]
        new: list[list[int]] = [[] for _ in rows]
        running = set(range(len(rows))) if self.max_new_tokens != 0 else set()
        while running:
            for index, row in enumerate(rows):
                if index not in running:
                    row.append(row[-1])  # keeps the rows in step; its logits are not read
                    continue
                row.append(next_token(self.logits[index], row, len(new[index]), self.rules))
                new[index].append(row[-1])
                if row[-1] in self.rules.end_token_ids or len(new[index]) == self.max_new_tokens:
                    running.remove(index)
                elif len(row) > self.rules.cache_length:
                    logger.warning("generation stopped before the end token: the cache of %d is full", len(row) - 1)
                    running.remove(index)
            if running:
                self._step(rows)
        return new


def _as_past(outputs: Mapping[str, np.ndarray]) -> Arrays:
    return {f"past.{name.partition('.')[2]}": y for name, y in outputs.items() if name.startswith("present.")}
