"""Choosing the next token as transformers does, under the checkpoint's generation config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.new_count += 1

    @property
    def new(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.new_count :]


class Sampler:
    """Takes the likeliest token unless the rules have `do_sample`. One `seed` gives the same text each time."""

    def __init__(self, rules: GenerationRules, seed: int | None = None) -> None:
        self.rules, self.random = rules, np.random.default_rng(seed)

    def choose(self, scores: np.ndarray) -> int:
        if np.isnan(scores[best := int(scores.argmax())]):
            raise InputError("the model's logits are NaN on this prompt. Convert with a recipe of a wider type.")
        if not self.rules.do_sample or self.rules.temperature == 0:
            return best
        return int(self.random.choice(len(scores), p=self.probabilities(scores)))

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """The probabilities to sample from, after the temperature and each cut-off, in transformers' order."""
        rules = self.rules
        weights = np.exp((scores.astype(np.float64) - scores.max()) / (rules.temperature or 1))
        if rules.top_k and rules.top_k < len(scores):
            weights[scores < np.partition(scores, -rules.top_k)[-rules.top_k]] = 0
        if rules.top_p is not None and rules.top_p < 1:
            _keep_share(weights, rules.top_p, -weights)
        if rules.min_p:
            weights[weights < rules.min_p] = 0  # the likeliest has weight 1
        if rules.typical_p is not None and rules.typical_p < 1:
            with np.errstate(divide="ignore"):
                _keep_share(weights, rules.typical_p, np.abs(np.log(weights / weights.sum()) + _entropy(weights)))
        if rules.epsilon_cutoff:
            _drop_below(weights, rules.epsilon_cutoff)
        if eta := rules.eta_cutoff:
            _drop_below(weights, min(eta, math.sqrt(eta) * math.exp(-_entropy(weights))))
        return weights / weights.sum()


def _keep_share(weights: np.ndarray, share: float, rank: np.ndarray) -> None:
    """Keeps the tokens of the lowest rank that together have this share of the weight."""
    order = np.flatnonzero(weights)
    order = order[np.argsort(rank[order], kind="stable")]
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[1:][before[1:] >= share * weights.sum()]] = 0


def _drop_below(weights: np.ndarray, probability: float) -> None:
    weights[weights < min(probability * weights.sum(), weights.max())] = 0


def _entropy(weights: np.ndarray) -> float:
    probabilities = weights[weights > 0] / weights.sum()
    return -float(probabilities @ np.log(probabilities))


def cache_full(rules: GenerationRules) -> InputError:
    return InputError(
        f"the text would run past the cache of {rules.cache_length} tokens. "
        "Shorten the prompt, lower max_new_tokens, or convert with a larger kv_cache."
    )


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
    ban([word[-1] for word in rules.bad_words_ids or () if is_next(word) and (word[1:] or word[0] not in ends)])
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
