"""The token that texts are padded with, which must not change which token a decoder's head scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compiler.data.modalities import first_id, setting
from compiler.frontend.checkpoints.checkpoint import Checkpoint

_NO_TOKEN = -1


def choose_pad_token(checkpoint: Checkpoint) -> int:
    """A tokenizer without a pad token is given one. The model's config is left as it is."""
    tokenizer, config = checkpoint.preprocessors.tokenizer, checkpoint.model.config
    if tokenizer is None:
        vocabulary = setting(config, "vocab_size") or 1
        stated = (first_id(setting(config, name)) for name in ("pad_token_id", "eos_token_id"))
        return next((token for token in stated if token is not None and 0 <= token < vocabulary), 0)
    if tokenizer.pad_token is None:
        # An ordinary token comes last, because as a pad token it would be left out of decoded text.
        special = tokenizer.eos_token or next(iter(tokenizer.all_special_tokens), None)
        tokenizer.pad_token = special or tokenizer.convert_ids_to_tokens(0)
        role = "its end token" if tokenizer.eos_token else "the token"
        checkpoint.notes.append(f"The tokenizer has no pad token, so it pads with {role} {tokenizer.pad_token}.")
    return tokenizer.pad_token_id


def scores_padding(checkpoint: Checkpoint, pad_id: int) -> bool:
    """Whether the model would score a padded text at its padding.

    A decoder's classifier scores the last token that is not its config's pad token, or the very last if there is none.
    """
    model = checkpoint.model
    if checkpoint.task != "text-classification" or _own_pad_token(model) == pad_id:
        return False
    return _head(model) is not None


def with_last_valid_token_scored(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model's outputs, with the logits that it gives for each row alone and without its padding."""
    ids, own_pad = inputs["input_ids"], _own_pad_token(model)
    with _recording(_head(model)) as scores, _taking_batches(model):
        result = model(**inputs)
    if not scores or scores[-1].ndim == 2:  # the head came after a pooling, as an encoder's does
        return result
    valid = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    valid = valid if own_pad is None else valid & (ids != own_pad)
    last = (torch.arange(ids.shape[1]) * valid).argmax(-1)
    return {**result, "logits": scores[-1][torch.arange(ids.shape[0]), last]}


def _own_pad_token(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def _head(model: Any) -> torch.nn.Module | None:
    return getattr(model, "score", None) or getattr(model, "classifier", None)


@contextmanager
def _recording(head: Any) -> Iterator[list[torch.Tensor]]:
    results: list[torch.Tensor] = []
    with head.register_forward_hook(lambda _module, _inputs, result: results.append(result)):
        yield results


@contextmanager
def _taking_batches(model: Any) -> Iterator[None]:
    """Lets a classifier without a pad token take several rows, by lending it one that no text holds."""
    config, own_pad = model.config.get_text_config(), _own_pad_token(model)
    config.pad_token_id = _NO_TOKEN if own_pad is None else own_pad
    try:
        yield
    finally:
        config.pad_token_id = own_pad
