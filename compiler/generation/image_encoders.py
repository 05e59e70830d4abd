"""The half of a vision-language model that makes rows of features from pixels: its `get_image_features`.

There is one class for each way in which processors hand over a picture. `common/pictures.py` has the other side.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from compiler.common.pictures import PATCH_GRID, PICTURE_SIZES, PIXELS, TYPE_NAMES
from compiler.data.modalities import Tensors
from compiler.errors import UnsupportedError
from compiler.generation.patch_grid import PatchGrid
from compiler.generation.static_sizes import StaticSizes
from compiler.graph.program import Outputs
from compiler.graph.torch_internals import tolist_seen_by_modes
from compiler.spec.generation import IMAGE_FEATURES, VALID_FEATURES


class ImageEncoder(ABC):
    # Fields of `ImageRules`.
    patches_merged: int | None = None
    tile_grids: list[tuple[int, int]] | None = None

    @abstractmethod
    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        """The inputs of one call, at the smallest sizes that take this prompt's picture."""

    @abstractmethod
    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        """image_features [rows, width], and valid_features if only the first rows stand for the picture."""

    def tile_tokens(self, rows: int) -> int | None:
        """The image tokens for one call that gives so many rows, or None if a call takes a whole picture."""
        return None


def encoder_for(model: Any, prompt: Tensors) -> ImageEncoder:
    """The kind of image encoder that suits what the processor gave for a prompt with one picture."""
    pixels = prompt[PIXELS]
    if PATCH_GRID in prompt and pixels.ndim == 2:
        tokens = int((prompt["input_ids"] == model.config.image_token_id).sum())
        return PatchEncoder(round((len(pixels) / tokens) ** 0.5))
    if PICTURE_SIZES in prompt and pixels.ndim == 5 and hasattr(_owner(model), "pack_image_features"):
        return StitchedTileEncoder(model.config.image_grid_pinpoints, pixels.shape[-1])
    if pixels.ndim == 3:
        return PaddedPatchEncoder()
    if pixels.ndim < 3:
        raise UnsupportedError(f"its processor gives patches without an {PATCH_GRID}")
    return TileEncoder()


class TileEncoder(ImageEncoder):
    """Tiles of one size, each of which fills the same number of tokens."""

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        """The shapes of one tile's pixels and of each mask of them. The axes that count tiles stay, with size 1."""
        pixels = prompt[PIXELS]
        return {
            name: (*[1] * (pixels.ndim - 3), *x.shape[pixels.ndim - 3 :])
            for name, x in prompt.items()
            if x.ndim > 2 and x.shape[-2:] == pixels.shape[-2:]
        }

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        with _NoPaddingTile():
            return {IMAGE_FEATURES: _features(model, inputs)}

    def tile_tokens(self, rows: int) -> int:
        return rows


class StitchedTileEncoder(ImageEncoder):
    """Tiles whose features are put together by the picture's shape, as in LLaVA-NeXT. The runtime does that."""

    def __init__(self, resolutions: Sequence[Sequence[int]], side: int) -> None:
        self.side, self.tile_grids = side, [(height // side, width // side) for height, width in resolutions]

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        return {PIXELS: (1, 1, *prompt[PIXELS].shape[2:])}

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        """The tile's features, and then the one that ends a line."""

        def unstitched(tiles: Sequence[torch.Tensor], *_: Any, image_newline: torch.Tensor, **__: Any) -> Any:
            return [tiles[0][0], image_newline[None]], None

        with (
            mock.patch.object(_owner(model), "pack_image_features", unstitched),
            mock.patch.object(torch, "split", lambda tiles, *_, **__: (tiles,)),  # by picture, and here is one tile
        ):
            return {IMAGE_FEATURES: _features(_owner(model), {**inputs, PICTURE_SIZES: [[self.side] * 2]})}

    def tile_tokens(self, rows: int) -> int:
        return rows - 1


class PatchEncoder(ImageEncoder):
    """A whole picture as a list of patches with its grid, as in Qwen-VL. Filler brings the list to a fixed length."""

    patches_merged: int

    def __init__(self, merged: int) -> None:
        self.patches_merged = merged

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        return {PIXELS: (1, *prompt[PIXELS].shape), PATCH_GRID: (1, 3)}

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        grid = PatchGrid(inputs[PATCH_GRID], inputs[PIXELS].shape[1], self.patches_merged)
        with grid.in_place_of_vision_utils(model), tolist_seen_by_modes(), StaticSizes(grid.capacity):
            features = _features(model, {PIXELS: inputs[PIXELS][0], PATCH_GRID: grid.with_filler})
        return {IMAGE_FEATURES: features, VALID_FEATURES: grid.count[None] // self.patches_merged**2}


class PaddedPatchEncoder(ImageEncoder):
    """A whole picture as patches that the processor itself pads to a fixed count, as in Gemma 4."""

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        text = ("input_ids", "attention_mask", *TYPE_NAMES)
        return {name: (1, *x.shape[1:]) for name, x in prompt.items() if name not in text and x.ndim > 1}

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        with tolist_seen_by_modes(), StaticSizes(inputs[PIXELS].shape[1]) as mode:
            features = _features(model, inputs)
        return {IMAGE_FEATURES: features} | ({} if mode.valid is None else {VALID_FEATURES: mode.valid[None]})


class _NoPaddingTile(TorchFunctionMode):
    """Models drop the tiles that only pad a batch, which no program of fixed shapes can do. The one tile stays."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool and args[1].shape == (1,):
            return args[0]
        return func(*args, **(kwargs or {}))


def _owner(model: Any) -> Any:
    return model.base_model if hasattr(model.base_model, "get_image_features") else model


def plain_features(model: Any, inputs: dict[str, Any]) -> Any:
    return _owner(model).get_image_features(**inputs, return_dict=True)


def _features(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Features that are added to later layers, which transformers calls deepstack, follow in each row."""
    result = plain_features(model, inputs)
    levels = [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
    return torch.cat([as_rows(level) for level in levels], 1)


def as_rows(features: Any) -> torch.Tensor:
    parts = features if isinstance(features, list | tuple) else [features]
    if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
        raise UnsupportedError("its get_image_features gives no tensor")
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
