"""Feeding tokens to a bundle's cached programs, with the cache kept on the device between calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.programs import Programs
from compiler.runtime.prompts import Arrays, Prompt
from compiler.runtime.session import Session
from compiler.spec.generation import GenerationRules, ImageRules


class Decoder:
    """One batch of sequences. Each method that feeds tokens gives the logits that follow them, [batch, vocabulary]."""

    def __init__(self, programs: Programs, rules: GenerationRules) -> None:
        self.programs, self.rules, self.session = programs, rules, Session(programs, on_device=True)
        (self.decode,) = programs.with_role("decode")
        # The encoder's inputs that each step takes too, such as its mask.
        self.context: Arrays = {}

    def _call(self, name: str, **given: Any) -> np.ndarray:
        """The first output: the logits, or an image's features."""
        return next(iter(self.session.call(name, given).values()))

    def step(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """Feeds each row's last token."""
        positions = [[min(len(row), self.rules.cache_length) - 1] for row in rows][
            : int(self.decode.inputs[1].shape[0])
        ]
        ids = [[row[-1]] for row in rows]
        return self._call(self.decode.name, input_ids=ids, position_ids=positions, **self.context)[:, 0]

    def encode(self, inputs: Sequence[Arrays], opening: Sequence[int | None]) -> tuple[list[list[int]], np.ndarray]:
        """Also gives each row's opening, with the likeliest language in the place of None."""
        given = {name: np.stack([row[name] for row in inputs]) for name in inputs[0]}
        self.session.call(self.programs.with_role("encode")[0].name, given)
        self.context = {x.name: given[x.name] for x in self.decode.inputs[2:] if x.name in given}
        rows: list[list[int]] = [[] for _ in inputs]
        logits, languages = np.zeros(()), (self.rules.languages or {}).values()
        for token in opening:
            for index, row in enumerate(rows):
                row.append(max(languages, key=logits[index].__getitem__) if token is None else token)
            logits = self.step(rows)
        return rows, logits

    def prefill(self, prompts: Sequence[Prompt]) -> np.ndarray:
        images, slots, lengths = self.rules.images, self.rules.cache_length, [len(prompt.ids) for prompt in prompts]
        if not self.rules.any_positions and len(set(lengths)) > 1:
            raise InputError(
                "this model needs the prompts of a batch to have equally many tokens. Pass them one at a time."
            )
        name = images.prefill if images else self.programs.with_role("prefill")[0].name
        spec = self.programs.specs[name]
        chunk, gives_all = int(spec.inputs[0].shape[1]), spec.outputs[0].shape[1] == spec.inputs[0].shape[1]
        columns = [self._columns(prompt) for prompt in prompts]
        starts = [self._starts(each, length, chunk) for each, length in zip(columns, lengths, strict=True)]
        # No real token attends to the filler after a prompt, and later steps overwrite its slots.
        filled = [{key: _filled(x, slots) for key, x in each.items()} for each in columns]
        for each, length in zip(filled, lengths, strict=True):
            if images and images.causal_token_type is not None:
                each["token_type_ids"][length:] = images.causal_token_type
        for call in range(max(map(len, starts))):
            # A row that is done repeats its last chunk.
            positions = np.array([row[min(call, len(row) - 1)] for row in starts])[:, None] + np.arange(chunk)
            lasts = np.minimum(np.array(lengths) - 1 - positions[:, 0], chunk - 1)
            if not gives_all and self.rules.any_positions:  # the one token that gets logits goes last
                positions = np.stack([np.roll(row, chunk - 1 - at) for row, at in zip(positions, lasts, strict=True)])
            given = {key: np.stack([x[key][at] for x, at in zip(filled, positions, strict=True)]) for key in filled[0]}
            logits = self._call(name, position_ids=positions, **given)
        if gives_all:
            return logits[np.arange(len(prompts)), lasts]
        return logits[:, 0] if self.rules.any_positions else self.step([prompt.ids for prompt in prompts])

    def _columns(self, prompt: Prompt) -> Arrays:
        """What prefill takes for each token."""
        ids, images = np.array(prompt.ids), self.rules.images
        if images is None:
            if unknown := [name for name, x in prompt.media.items() if name != "token_type_ids" or x.any()]:
                raise InputError(f"this bundle takes only input_ids, not {', '.join(unknown)}")
            return {"input_ids": ids}
        columns = {"input_ids": ids, "image_features": self._image_features(prompt, images)}
        if images.causal_token_type is not None:
            if "token_type_ids" not in prompt.media and images.token_id in prompt.ids:
                raise InputError("this model's prompt needs token_type_ids with its images, as its processor gives")
            types = prompt.media.get("token_type_ids", np.full_like(ids, images.causal_token_type))
            columns["token_type_ids"] = types.reshape(ids.shape)
        return columns

    def _image_features(self, prompt: Prompt, images: ImageRules) -> np.ndarray:
        """A row for each token: zeros, but for the image tokens."""
        (vision,) = self.programs.with_role("vision")
        tiles: Arrays = {}
        for spec in vision.inputs if prompt.media.keys() - {"token_type_ids"} else ():
            shape, array = [*map(int, spec.shape)], prompt.media.get(spec.name)
            if array is None or [*array.shape[-2:]] != shape[-2:] or array.size % np.prod(shape):
                raise InputError(f"the prompt must give {spec.name} as tiles of the shape {shape}")
            tiles[spec.name] = array.reshape(-1, *shape)
        is_image, (each, width) = np.array(prompt.ids) == images.token_id, map(int, vision.outputs[0].shape)
        count = len(next(iter(tiles.values()), ()))
        if is_image.sum() != count * each:
            raise InputError(
                f"the prompt has {is_image.sum()} image tokens, but its {count} tiles fill {count * each}. "
                "Give each image as a part of a message, and leave the image token out of the text."
            )
        features = np.zeros((len(is_image), width), np.float32)
        for tile, rows in enumerate(np.flatnonzero(is_image).reshape(count, each)):
            features[rows] = self._call(vision.name, **{name: array[tile] for name, array in tiles.items()})
        return features

    def _starts(self, columns: Arrays, length: int, chunk: int) -> list[int]:
        """Where each call of prefill begins. One that would overhang the cache repeats some tokens instead."""
        images = self.rules.images
        joint = np.zeros(length, bool)
        if images and images.causal_token_type is not None:
            joint = columns["token_type_ids"] != images.causal_token_type
        starts = [0]
        while (start := starts[-1] + chunk) < length:
            while start > starts[-1] and joint[start] and joint[start - 1]:
                start -= 1
            if start == starts[-1]:
                raise InputError(
                    f"more than {chunk} tokens of this prompt attend to each other, and one call of prefill must hold "
                    "them all. Convert with a larger sequence_length."
                )
            starts.append(min(start, self.rules.cache_length - chunk))
        return starts


def _filled(column: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([column, np.repeat(column[-1:], length - len(column), 0)])
