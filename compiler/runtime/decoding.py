"""Choosing the next token as transformers' greedy search does, under the checkpoint's generation config."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def next_token(logits: np.ndarray, tokens: Sequence[int], new_count: int, rules: Mapping[str, Any]) -> int:
    """`tokens` is everything that the decoder has seen, of which the last `new_count` were generated."""
    if len(tokens) == 1 and "forced_bos_token_id" in rules:
        return int(rules["forced_bos_token_id"])
    scores = logits.astype(np.float32)
    if (penalty := rules.get("repetition_penalty", 1)) != 1:
        seen = np.unique(tokens)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)

    banned = list(rules.get("suppress_tokens", ()))
    if new_count == 0:
        banned += rules.get("begin_suppress_tokens", ())
    if len(tokens) < rules.get("min_length", 0) or new_count < rules.get("min_new_tokens", 0):
        banned += rules["end_token_ids"]
    if size := rules.get("no_repeat_ngram_size", 0):
        tail = tokens[len(tokens) - size + 1 :]
        banned += [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end - size + 1 : end] == tail]
    scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf
    return int(scores.argmax())
