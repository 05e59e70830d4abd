"""Prompts with a picture in them, as a processor gives them, and their tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from compiler.data import media
from compiler.data.modalities import Tensors
from compiler.data.records import Record
from compiler.errors import UnsupportedError
from compiler.runtime.media import read_image
from compiler.spec.generation import TOKEN_TYPES

_QUESTIONS = ("What is this?", "Describe the picture.", "Tell me what you see.")
# Heights and widths, which differ enough for a processor that cuts tiles to cut them differently.
PICTURE_SIZES = ((120, 400), (300, 240))


@dataclass
class PicturePrompts:
    """A question about a record's picture, as the checkpoint's processor gives it."""

    preprocessor: Any

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        (record,), processor = records, self.preprocessor
        size = PICTURE_SIZES[record.seed % len(PICTURE_SIZES)]
        picture = read_image(record.media()) if record.file else media.synthetic_image(record.seed, size)
        question = _QUESTIONS[record.seed % len(_QUESTIONS)]
        if not processor.chat_template:
            return dict(processor(text=[processor.image_token + question], images=[[picture]], return_tensors="pt"))
        content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template([{"role": "user", "content": content}], **options))


@dataclass
class NoisePrompts:
    """Stands in for a missing processor."""

    shape: tuple[int, ...]
    ids: list[int]
    types: list[int]
    preprocessor: None = None

    def encode(self, records: Sequence[Record], length: int) -> Tensors:
        pixels = np.random.default_rng(records[0].seed).standard_normal(self.shape, np.float32)
        ids, types = torch.tensor([self.ids]), torch.tensor([self.types])
        return {"input_ids": ids, "pixel_values": torch.from_numpy(pixels), TOKEN_TYPES: types}


def tiles_of(prompt: Tensors) -> list[Tensors]:
    """The pixels, and each mask of the pixels, one tile at a time. The axes that count tiles stay, with size 1."""
    pixels = prompt["pixel_values"]
    if pixels.ndim < 4:
        raise UnsupportedError("its processor gives patches, and no tiles of one size")
    counted = pixels.shape[:-3]
    tensors = {
        name: x.reshape(-1, *[1] * len(counted), *x.shape[len(counted) :])
        for name, x in prompt.items()
        if isinstance(x, torch.Tensor) and x.ndim > 2 and x.shape[-2:] == pixels.shape[-2:]
    }
    return [{name: x[index] for name, x in tensors.items()} for index in range(counted.numel())]
