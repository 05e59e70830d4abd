"""From the arrays of a processor to the calls of `vision`, and from their results to what prefill takes."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.spec.generation import IMAGE_FEATURES, ROTARY_POSITIONS, TOKEN_TYPES, VALID_FEATURES, ImageRules

# As transformers' processors name them.
PIXELS, PATCH_GRID, PICTURE_SIZES = "pixel_values", "image_grid_thw", "image_sizes"
TYPE_NAMES = (TOKEN_TYPES, "mm_token_type_ids")

Arrays = dict[str, np.ndarray]


@dataclass
class Prompt:
    """The prompt of a decoder-only model.

    `media` is the rest of what a processor gives: pixels, their masks and token types.
    """

    ids: list[int]
    media: Arrays = field(default_factory=dict)


def combined_processor(folder: Path, **options: Any) -> Any:
    """The processor of text and pictures, which resizes with Pillow, so that pixels are the same on every machine."""
    import transformers

    # `backend` would also apply to a processor's part for video, which has no such backend.
    processor = transformers.AutoProcessor.from_pretrained(folder, **options)
    if getattr(processor, "image_processor", None) is not None:
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **options)
    return processor


def picture_arrays(media: Arrays) -> Arrays:
    return {name: x for name, x in media.items() if name not in TYPE_NAMES}


def layout_sha256(arrays: Arrays) -> str:
    """What `PictureBucket` describes."""
    parts = [(name, x.shape, x.dtype.kind == "f" or x.astype(int).tolist()) for name, x in sorted(arrays.items())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def vision_program(rules: ImageRules, media: Arrays) -> str | None:
    """The name of the bucket's program for a prompt's picture. None where the choice does not matter."""
    if rules.buckets is None or not (arrays := picture_arrays(media)):
        return None
    for bucket in rules.buckets:
        if bucket.layout_sha256 == layout_sha256({name: x for name, x in arrays.items() if name in bucket.arrays}):
            return bucket.program
    sizes = ", ".join(str(list(bucket.size)) for bucket in rules.buckets)
    raise InputError(
        f"this bundle takes one picture in a prompt, of a [height, width] in its picture_sizes: {sizes}. "
        "Resize the picture, or convert with its size in picture_sizes."
    )


@dataclass(frozen=True)
class Pictures:
    """Turns a prompt's pictures into features.

    `run` is the program `vision`, `shapes` are those of its inputs, and `width` is that of a row of its features.
    """

    rules: ImageRules
    shapes: Mapping[str, Sequence[int]]
    width: int
    run: Callable[[Arrays], Arrays]

    def columns(self, prompt: Prompt) -> Arrays:
        """What prefill takes for each token. The features of a text token are zeros."""
        ids, media, rules = np.array(prompt.ids), prompt.media, self.rules
        if others := [name for name, x in media.items() if x.dtype.kind == "f" and name not in self.shapes]:
            raise InputError(f"this bundle takes text and pictures, not {', '.join(others)}")
        is_image, has_pictures = ids == rules.token_id, bool(picture_arrays(media))
        rows = self._features(media) if has_pictures else np.zeros((0, self.width))
        if is_image.sum() != len(rows):
            raise InputError(
                f"the prompt has {is_image.sum()} image tokens, but its pictures fill {len(rows)}. "
                "Give each image as a part of a message, and leave the image token out of the text."
            )
        columns = {"input_ids": ids, IMAGE_FEATURES: np.zeros((len(ids), self.width), np.float32)}
        columns[IMAGE_FEATURES][is_image] = rows
        if rules.causal_token_type is not None:
            types = next((media[name] for name in TYPE_NAMES if name in media), None)
            if types is None and is_image.any():
                raise InputError("this model's prompt needs token_type_ids with its images, as its processor gives")
            columns[TOKEN_TYPES] = np.full_like(ids, rules.causal_token_type) if types is None else types.reshape(-1)
        if rules.has_rotary_axes:
            columns[ROTARY_POSITIONS] = rotary_positions(prompt, rules)
        return columns

    def calls(self, media: Arrays) -> list[Arrays]:
        """The inputs of each call of `vision`: one for each tile, or for each picture that comes as patches."""
        if self.rules.buckets is not None:
            return [{name: media[name] for name in self.shapes}]
        if self.rules.patches_merged is not None:
            side = self.rules.token_side
            return self._patch_calls(media if side is None else in_squares(media, side), self.rules.patches_merged)
        tiles: Arrays = {}
        for name, shape in self.shapes.items():
            array, sizes = media.get(name), [size for size in shape if size != 1][-2:]
            if (
                array is None
                or [n for n in array.shape if n != 1][-len(sizes) :] != sizes
                or array.size % np.prod(shape)
            ):
                raise InputError(f"the prompt must give {name} as tiles of the shape {list(shape)}")
            tiles[name] = array.reshape(-1, *shape)
        if self.rules.tile_grids is not None:  # each picture is padded with tiles, up to the count of the largest
            counts = [1 + rows * columns for rows, columns in self._grids(media)]
            tiles[PIXELS] = tiles[PIXELS][(np.arange(len(tiles[PIXELS]) // len(counts)) < np.c_[counts]).ravel()]
        return [dict(zip(tiles, arrays, strict=True)) for arrays in zip(*tiles.values(), strict=True)]

    def _patch_calls(self, media: Arrays, merged: int) -> list[Arrays]:
        _, capacity, *patch = self.shapes[PIXELS]
        patches, grids = media.get(PIXELS), media.get(PATCH_GRID, np.zeros(0))
        if patches is None or grids.shape[1:] != (3,) or patches.shape != (grids.prod(1).sum(), *patch):
            raise InputError(f"the prompt must give {PIXELS} as patches of the shape {patch}, with their {PATCH_GRID}")
        if (grids[:, 0] != 1).any() or (grids[:, 1:] % merged).any() or (grids < 1).any():
            raise InputError(f"each row of {PATCH_GRID} must be 1 and two multiples of {merged}: a picture, not a film")
        if (most := grids.prod(1).max()) > capacity:
            raise InputError(
                f"a picture has {most // merged**2} tokens, and this bundle takes {capacity // merged**2}. "
                "Make the picture smaller, or convert with a larger image_tokens."
            )
        return [
            {PIXELS: np.pad(own, [(0, capacity - len(own))] + [(0, 0)] * len(patch))[None], PATCH_GRID: grid[None]}
            for own, grid in zip(np.split(patches, grids.prod(1).cumsum()[:-1]), grids, strict=True)
        ]

    def _features(self, media: Arrays) -> np.ndarray:
        results = [self.run(inputs) for inputs in self.calls(media)]
        parts = [x[IMAGE_FEATURES][: x[VALID_FEATURES].item() if VALID_FEATURES in x else None] for x in results]
        if self.rules.tile_grids is not None:
            tiles = iter(parts)
            parts = [
                _stitched([next(tiles) for _ in range(1 + grid[0] * grid[1])], grid, *size)
                for grid, size in zip(self._grids(media), media[PICTURE_SIZES].tolist(), strict=True)
            ]
        return np.concatenate(parts)

    def _grids(self, media: Arrays) -> list[tuple[int, int]]:
        if PICTURE_SIZES not in media:
            raise InputError(f"the prompt must give {PICTURE_SIZES}, as the model's processor does")
        side, grids = self.shapes[PIXELS][-1], self.rules.tile_grids or []
        return [best_grid(grids, side, *size) for size in media[PICTURE_SIZES].tolist()]


def in_squares(media: Arrays, side: int) -> Arrays:
    """Whole pictures, which a processor has padded to one size, as a list of squares with their grids."""
    pictures, sizes = media.get(PIXELS, np.zeros(0)), media.get(PICTURE_SIZES, np.zeros(0))
    is_whole = pictures.ndim == 4 and sizes.shape == (len(pictures), 2) and (sizes <= pictures.shape[2:]).all()
    if not is_whole or (sizes % side).any():
        raise InputError(f"the prompt must give {PIXELS} with their {PICTURE_SIZES}, which are multiples of {side}")
    squares = [
        x[:, :height, :width].reshape(len(x), -1, side, width // side, side).transpose(1, 3, 0, 2, 4)
        for x, (height, width) in zip(pictures, sizes.tolist(), strict=True)
    ]
    grids = np.array([[1, *each.shape[:2]] for each in squares])
    return {PIXELS: np.concatenate([each.reshape(-1, *each.shape[2:]) for each in squares]), PATCH_GRID: grids}


def best_grid(grids: Sequence[tuple[int, int]], side: int, height: int, width: int) -> tuple[int, int]:
    """The grid of tiles that keeps the most of a picture's pixels, and of those the smallest."""

    def merit(grid: tuple[int, int]) -> tuple[int, int]:
        scale = min(grid[0] * side / height, grid[1] * side / width)
        return min(int(height * scale) * int(width * scale), height * width), -grid[0] * grid[1]

    return max(grids, key=merit)


def _stitched(tiles: Sequence[np.ndarray], grid: tuple[int, int], height: int, width: int) -> np.ndarray:
    """An overview, and then the grid's features line by line, without the margins around the picture.

    Each tile has a square of features, and then the one that ends a line.
    """
    (overview, *others), line_end = (tile[:-1] for tile in tiles), tiles[0][-1]
    side = round(len(overview) ** 0.5)
    lines, columns = grid[0] * side, grid[1] * side
    plane = np.reshape(others, (*grid, side, side, -1)).swapaxes(1, 2).reshape(lines, columns, -1)
    if width / height > columns / lines:
        margin = (lines - int(round(height * (columns / width), 7))) // 2
        plane = plane[margin : lines - margin]
    else:
        margin = (columns - int(round(width * (lines / height), 7))) // 2
        plane = plane[:, margin : columns - margin]
    ends = np.broadcast_to(line_end, (len(plane), 1, len(line_end)))
    return np.concatenate([overview, np.concatenate([plane, ends], 1).reshape(-1, len(line_end))])


def rotary_positions(prompt: Prompt, rules: ImageRules) -> np.ndarray:
    """[tokens, 3]: time, line and column. Text counts on in all three, from the greatest position before it."""
    is_image = np.array(prompt.ids) == rules.token_id
    grids = iter(prompt.media.get(PATCH_GRID, np.zeros((0, 3), int))[:, 1:] // (rules.patches_merged or 1))
    positions, index, start = np.zeros((len(is_image), 3), int), 0, 0
    while index < len(is_image):
        lines, columns = next(grids) if is_image[index] else (1, 1)
        if is_image[index] and not is_image[index : index + lines * columns].all():
            raise InputError("the image tokens of each picture must follow each other, as the processor gives them")
        positions[index : index + lines * columns] = start + np.indices((1, lines, columns)).reshape(3, -1).T
        index, start = index + lines * columns, start + max(lines, columns)
    return positions
