"""How `predict` may pad a model's texts or clips, and which outputs have a value for each token or frame.

It pads and masks as the model's own library does in a batch, unless an input then gets other outputs than alone.
A model without a mask, such as FNet, or with a convolution over its tokens, such as ConvBERT, shows that here.
"""

import torch
from msgspec import structs

from compiler.common.clips import clip_features, unpadded_features
from compiler.data.media import synthetic_audio
from compiler.data.modalities import AudioSource
from compiler.frontend.checkpoints.feed import Feed, TaskModule
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.shapes import BATCH, SEQUENCE
from compiler.frontend.transformers_internals import frame_counts
from compiler.graph.program import Outputs
from compiler.spec.model_facts import ClipRules, TextRules

_SHORT_TEXT = 7  # tokens


def text_rules(rules: TextRules, module: TaskModule, feed: Feed, pad_id: int, length: int) -> TextRules:
    """`rules` with what a short text shows when it is padded to `length`."""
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


def clip_rules(module: TaskModule, feed: Feed, source: AudioSource) -> ClipRules | None:
    """How a short clip is padded, and its outputs cut.

    None where a short clip cannot be padded, or where the feature extractor does that itself.
    """
    mask = next((name for name in feed.names if name.endswith("mask")), None)
    if mask is None or source.preprocessor.padding_side != "right":
        return None
    wave = synthetic_audio(0, 2 * source.count // 3, source.rate)
    full = zip(feed.names, feed.numbered(0, {BATCH: 1}), strict=True)
    try:
        short = unpadded_features(source.preprocessor, wave, feed.names)
        padded = clip_features(source.preprocessor, wave, {name: x.shape[1:] for name, x in full})
        steps, capacity = short[mask].shape[-1], padded[mask].shape[-1]
        if steps == capacity:
            return None
        with torch.no_grad():
            alone, outputs = (module(*(torch.tensor(x[None]) for x in row.values())) for row in (short, padded))
        stride, offset = _frame_rule(frame_counts(module.model, torch.arange(capacity + 1)))
    except Exception:  # a model may reject a short clip with any exception
        return None
    frames = (steps + offset) // stride
    axes = _growing_axes(alone, outputs, (frames, (capacity + offset) // stride))
    return ClipRules(axes, stride, offset) if _agree(alone, outputs, axes, 0, frames) else None


def _frame_rule(counts: torch.Tensor) -> tuple[int, int]:
    """The stride and the offset of a chain of convolutions, from its number of frames for 0, 1, 2... steps."""
    before, last = (counts.diff().nonzero()[-2:, 0] + 1).tolist()
    return last - before, int(counts[last]) * (last - before) - last


def _is_trained_padded(module: TaskModule) -> bool:
    """SigLIP reads its text at the last position, and transformers pads every text for it."""
    return "siglip" in module.model.config.model_type


def _growing_axes(alone: Outputs, padded: Outputs, lengths: tuple[int, int]) -> dict[str, list[int]]:
    sizes = {name: zip(y.shape, padded[name].shape, strict=True) for name, y in alone.items()}
    axes = {name: [axis for axis, pair in enumerate(pairs) if pair == lengths] for name, pairs in sizes.items()}
    return {name: found for name, found in axes.items() if found}


def _agree(alone: Outputs, padded: Outputs, axes: dict[str, list[int]], start: int, count: int) -> bool:
    # The pooling is this project's, so a fault in it must fail the check of the answer, and not count against padding.
    judged = {name: y for name, y in padded.items() if name != "sentence_embedding"} or padded
    for name, y in judged.items():
        for axis in axes.get(name, ()):
            y = y.narrow(axis, start, count)
        if not nearly_equal(alone[name], y):
            return False
    return True
