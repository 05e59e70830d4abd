"""How `predict` may pad a model's texts, and which of its outputs have a value for each token."""

import torch
from msgspec import structs

from compiler.frontend.checkpoints.feed import Feed, TaskModule
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.shapes import BATCH, SEQUENCE
from compiler.graph.program import Outputs
from compiler.spec.model_facts import TextRules

_SHORT_TEXT = 7  # tokens


def with_padding(rules: TextRules, module: TaskModule, feed: Feed, pad_id: int, length: int) -> TextRules:
    """`predict` pads and masks as the model's own library does, unless a text then gets other outputs than alone.

    A model without a mask, such as FNet, or with a convolution over its tokens, such as ConvBERT, shows that here.
    """
    short = min(_SHORT_TEXT, length - 1) or 1
    length = max(length, short + 1)
    text = feed.numbered(0, {BATCH: 1, SEQUENCE: short})

    def padded(name: str, x: torch.Tensor, widths: tuple[int, int]) -> torch.Tensor:
        filler = pad_id if name == "input_ids" else 0
        return torch.nn.functional.pad(x, widths, value=filler) if name in feed.token_names else x

    try:
        with torch.no_grad():
            alone = module(*text)
            for side, widths in (("right", (0, length - short)), ("left", (length - short, 0))):
                outputs = module(*(padded(name, x, widths) for name, x in zip(feed.names, text, strict=True)))
                axes = _growing_axes(alone, outputs, (short, length))
                rules = structs.replace(rules, sequence_axes=axes)
                if _is_trained_padded(module) or _agree(alone, outputs, axes, widths[0], short):
                    return structs.replace(rules, padding_side=side)
    except Exception:  # a model may reject a short text with any exception
        return rules
    return rules


def _is_trained_padded(module: TaskModule) -> bool:
    """SigLIP reads its text at the last position, and transformers pads every text for it."""
    return "siglip" in module.model.config.model_type


def _growing_axes(alone: Outputs, padded: Outputs, lengths: tuple[int, int]) -> dict[str, list[int]]:
    sizes = {name: zip(y.shape, padded[name].shape, strict=True) for name, y in alone.items()}
    axes = {name: [axis for axis, pair in enumerate(pairs) if pair == lengths] for name, pairs in sizes.items()}
    return {name: found for name, found in axes.items() if found}


def _agree(alone: Outputs, padded: Outputs, axes: dict[str, list[int]], start: int, count: int) -> bool:
    for name, y in padded.items():
        for axis in axes.get(name, ()):
            y = y.narrow(axis, start, count)
        if y.shape != alone[name].shape or not nearly_equal(alone[name], y):
            return False
    return True
