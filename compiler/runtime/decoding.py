"""Choosing the next token as transformers does, under the checkpoint's generation config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from compiler.errors import InputError
from compiler.spec.generation import GenerationRules


@dataclass
class Row:
    """One sequence that is being generated."""

    # All that the decoder has seen: its prompt, then the new tokens.
    tokens: list[int]
    # The caller's own tokens, which for an encoder-decoder are not the decoder's.
    source: Sequence[int] = ()
    # The most new tokens that there may be.
    limit: int | None = None
    new_count: int = 0

    @property
    def new(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.new_count :]


class Sampler:
    """Greedy without a temperature. One `seed` gives the same text each time."""

    def __init__(
        self,
        rules: GenerationRules,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        require_count("top_k", top_k)
        require_count("seed", seed)
        if temperature is not None and not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number, 0 or more, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self.temperature, self.min_p, self.random = temperature, rules.min_p, np.random.default_rng(seed)
        self.top_k, self.top_p = rules.top_k if top_k is None else top_k, top_p or rules.top_p

    def choose(self, scores: np.ndarray) -> int:
        if not self.temperature:
            return int(scores.argmax())
        return int(self.random.choice(len(scores), p=self.probabilities(scores)))

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        weights = np.exp((scores.astype(np.float64) - scores.max()) / self.temperature)
        if self.top_k and self.top_k < len(scores):
            weights[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        if self.top_p is not None and self.top_p < 1:
            order = np.flatnonzero(weights)
            order = order[np.argsort(-weights[order], kind="stable")]
            likelier = np.cumsum(weights[order]) - weights[order]
            weights[order[1:][likelier[1:] >= self.top_p * weights.sum()]] = 0
        if self.min_p:
            weights[weights < self.min_p] = 0  # the likeliest has weight 1
        return weights / weights.sum()


def require_count(name: str, value: object) -> None:
    if value is not None and (not isinstance(value, Integral) or int(value) < 0):
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r}")


def next_scores(logits: np.ndarray, row: Row, rules: GenerationRules) -> np.ndarray:
    """The logits after the checkpoint's penalties and bans, which apply in transformers' order."""
    scores, tokens, ends = logits.astype(np.float32), row.tokens, rules.end_token_ids

    def ban(banned: Sequence[int]) -> None:
        scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf

    def penalize(seen: Sequence[int], penalty: float) -> None:
        at = [token for token in set(seen) if token < len(scores)]
        scores[at] = np.where(scores[at] < 0, scores[at] * penalty, scores[at] / penalty)

    def force(forced: Sequence[int]) -> None:
        scores[:] = -np.inf
        scores[list(forced)] = 0

    def is_next(word: Sequence[int]) -> bool:
        return len(word) - 1 <= len(tokens) and tokens[len(tokens) - len(word) + 1 :] == word[:-1]

    for word, bias in rules.sequence_bias or ():
        scores[word[-1]] += bias if is_next(word) else 0
    if rules.encoder_repetition_penalty:
        penalize(row.source, 1 / rules.encoder_repetition_penalty)
    if rules.repetition_penalty:
        penalize(tokens, rules.repetition_penalty)
    for text, size in ((tokens, rules.no_repeat_ngram_size), (list(row.source), rules.encoder_no_repeat_ngram_size)):
        if size and len(tokens) >= size - 1:
            tail = tokens[len(tokens) - size + 1 :]
            ban([text[end] for end in range(size - 1, len(text)) if text[end - size + 1 : end] == tail])
    ban([word[-1] for word in rules.bad_words_ids or () if is_next(word)])
    shortest = rules.min_length or 0
    if row.new_count < rules.min_new_tokens if rules.min_new_tokens is not None else len(tokens) < shortest:
        ban(ends)
    forces_first = rules.forced_bos_token_id is not None and len(tokens) - row.new_count == 1
    if forces_first and rules.forced_bos_token_id is not None and row.new_count == 0:
        force([rules.forced_bos_token_id])
    if rules.forced_eos_token_id and row.new_count + 1 == row.limit:
        force(rules.forced_eos_token_id)
    if rules.exponential_decay_length_penalty:
        start, factor = rules.exponential_decay_length_penalty
        if row.new_count > start:
            possible = [token for token in ends if np.isfinite(scores[token])]
            scores[possible] += np.abs(scores[possible]) * (factor ** (row.new_count - start) - 1)
    ban(rules.suppress_tokens)
    if row.new_count == int(forces_first):
        ban(rules.begin_suppress_tokens or ())
    return scores


def decoder_prompt(rules: GenerationRules, language: str | None, task: str | None) -> list[int | None]:
    """An encoder-decoder's first tokens. Whisper's depend on the language and the task; None is to be detected."""
    stored, languages, tasks = rules.decoder_prompt or [], rules.languages or {}, rules.tasks or {}
    if task is not None and task not in tasks:
        raise InputError(f"this model has no task {task!r}. Its tasks are: {', '.join(tasks) or 'none'}")
    if language is None and task is None:
        return stored
    token = None
    if (language := rules.language if language is None else language) is not None:
        name = str(language).lower().strip("<|>")
        if (token := languages.get((rules.language_names or {}).get(name, name))) is None:
            known = ", ".join(languages) or "none"
            raise InputError(f"this model has no language {language!r}. Its languages are: {known}")
    if not tasks:
        return [stored[0], token, *stored[2:]]
    last = [] if rules.no_timestamps_token_id is None else [rules.no_timestamps_token_id]
    return [stored[0], token, tasks[task or rules.task or "transcribe"], *last]
