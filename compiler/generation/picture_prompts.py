"""Prompts with a picture in them, as a processor gives them."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from compiler.common.media import read_image
from compiler.common.pictures import PATCH_GRID, PICTURE_SIZES, PIXELS, best_grid
from compiler.data import media
from compiler.data.modalities import Tensors
from compiler.data.records import Record
from compiler.frontend.closeness import nearly_equal
from compiler.generation.image_embeddings import token_types_keyword
from compiler.generation.image_encoders import as_rows, embedded, plain_features, read_by_encoder

_QUESTIONS = ("What is this?", "Describe the picture.", "Tell me what you see.")
# Heights and widths, which differ enough for a processor that cuts tiles to cut them differently.
TRIAL_SIZES = ((120, 400), (300, 240))


def _picture_of(record: Record, size: tuple[int, int] | None) -> Any:
    if not record.file:
        return media.synthetic_image(record.seed, size or TRIAL_SIZES[record.seed % len(TRIAL_SIZES)])
    picture = read_image(record.media())
    return picture if size is None else picture.resize(size[::-1])


@dataclass
class PicturePrompts:
    """A question about a record's picture, as the checkpoint's processor gives it."""

    preprocessor: Any

    def encode(self, records: Sequence[Record], length: int, size: tuple[int, int] | None = None) -> Tensors:
        """The processor's tensors for a prompt with one picture. With a `size`, the picture is resized first."""
        (record,), processor = records, self.preprocessor
        picture, question = _picture_of(record, size), _QUESTIONS[record.seed % len(_QUESTIONS)]
        if not processor.chat_template:
            given = processor(text=[processor.image_token + question], images=[[picture]], return_tensors="pt")
        else:
            content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
            options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            given = processor.apply_chat_template([{"role": "user", "content": content}], **options)
        return {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}


@dataclass
class NoisePrompts:
    """Stands in for a missing processor: with its part for pictures, or else with what the config says of them."""

    model: Any
    images: Any = None
    preprocessor: None = None

    @torch.no_grad()
    def encode(self, records: Sequence[Record], length: int, size: tuple[int, int] | None = None) -> Tensors:
        seed, token = records[0].seed, self.model.config.image_token_id
        if self.images is None:
            shape, more = self._picture(*size or TRIAL_SIZES[seed % len(TRIAL_SIZES)])
            picture = {PIXELS: torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32)), **more}
        else:
            given = self.images(images=[_picture_of(records[0], size)], return_tensors="pt")
            picture = read_by_encoder(self.model, {name: x for name, x in given.items() if torch.is_tensor(x)})
        try:
            features = plain_features(self.model, picture)
        except ValueError:  # it has an axis for the pictures of each prompt
            picture[PIXELS] = picture[PIXELS][None]
            features = plain_features(self.model, picture)
        word = 5 + (token == 5)
        ids = torch.tensor([[word, *[token] * len(as_rows(embedded(features))), word]])
        if (keyword := token_types_keyword(self.model)) is None:
            return {"input_ids": ids, **picture}
        return {"input_ids": ids, **picture, keyword: (ids == token).long() * self._marks_pictures}

    @cached_property
    def _marks_pictures(self) -> bool:
        """Whether a picture's tokens have the type 1, and not the whole prompt the type 0, which attends to itself."""
        ids = torch.tensor([[7, 8], [7, 9]])
        types = {str(token_types_keyword(self.model)): torch.zeros_like(ids)}
        return nearly_equal(*self.model(input_ids=ids, **types, use_cache=False).logits[:, 0])

    def _picture(self, height: int, width: int) -> tuple[tuple[int, ...], Tensors]:
        """The shape of the pixels, and the other tensors."""
        config = self.model.config.vision_config
        channels = getattr(config, "num_channels", None) or getattr(config, "in_channels", 3)
        if PATCH_GRID in inspect.signature(self.model.forward).parameters:
            merged = getattr(config, "spatial_merge_size", 2)
            grid = torch.tensor([[1, height // 56 * merged, width // 56 * merged]])
            values = channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
            return (int(grid.prod()), values), {PATCH_GRID: grid}
        sides = (config.image_size,) * 2 if isinstance(config.image_size, int) else config.image_size
        if resolutions := getattr(self.model.config, "image_grid_pinpoints", None):
            grids = [(each[0] // sides[0], each[1] // sides[0]) for each in resolutions]
            rows, columns = best_grid(grids, sides[0], height, width)
            return (1, 1 + rows * columns, channels, *sides), {PICTURE_SIZES: torch.tensor([[height, width]])}
        return (1, channels, *sides), {}
