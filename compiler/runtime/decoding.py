"""Choosing the next token as transformers' greedy search does, under the checkpoint's generation config."""

from collections.abc import Sequence

import numpy as np

from compiler.spec.generation import GenerationRules


def next_token(logits: np.ndarray, tokens: Sequence[int], new_count: int, rules: GenerationRules) -> int:
    """`tokens` is everything that the decoder has seen, of which the last `new_count` were generated."""
    if len(tokens) == 1 and rules.forced_bos_token_id is not None:
        return rules.forced_bos_token_id
    scores = logits.astype(np.float32)
    if penalty := rules.repetition_penalty:
        seen = np.unique(tokens)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)

    banned = list(rules.suppress_tokens)
    if new_count == 0:
        banned += rules.begin_suppress_tokens or ()
    if len(tokens) < (rules.min_length or 0) or new_count < (rules.min_new_tokens or 0):
        banned += rules.end_token_ids
    if size := rules.no_repeat_ngram_size:
        tail = tokens[len(tokens) - size + 1 :]
        banned += [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end - size + 1 : end] == tail]
    scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf
    return int(scores.argmax())
