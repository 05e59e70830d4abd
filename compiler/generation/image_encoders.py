"""The half of a vision-language model that makes rows of features from pixels: its `get_image_features`.

There is one class for each way in which processors hand over a picture. `common/pictures.py` has the other side.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from compiler.common.pictures import PATCH_GRID, PICTURE_SIZES, PIXELS, TYPE_NAMES, in_squares, layout_sha256
from compiler.data.modalities import Tensors
from compiler.errors import UnsupportedError
from compiler.generation.imports import in_place_of_imports
from compiler.generation.known_layout import KnownLayout
from compiler.generation.patch_grid import PatchGrid
from compiler.generation.static_sizes import StaticSizes
from compiler.graph.program import Outputs
from compiler.graph.torch_internals import is_traced, tolist_seen_by_modes
from compiler.spec.generation import IMAGE_FEATURES, VALID_FEATURES, ImageRules, PictureBucket

_TEXT = ("input_ids", "attention_mask", *TYPE_NAMES)


class ImageEncoder(ABC):
    # Whether a call takes any picture up to a count of tokens, with filler after it.
    has_capacity = False

    def rules(self, token: int) -> ImageRules:
        return ImageRules(token, "")

    def for_prompt(self, prompt: Tensors) -> "ImageEncoder":
        """The encoder of the program that takes this prompt's picture."""
        return self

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
    if PATCH_GRID in prompt:
        return PatchEncoder(_side_of_a_token(model, prompt, PATCH_GRID))
    if PICTURE_SIZES in prompt and pixels.ndim == 4:
        return WholePictureEncoder(_side_of_a_token(model, prompt, PICTURE_SIZES))
    if PICTURE_SIZES in prompt and pixels.ndim == 5 and hasattr(_owner(model), "pack_image_features"):
        return StitchedTileEncoder(model.config.image_grid_pinpoints, pixels.shape[-1])
    if pixels.ndim == 3:
        return PaddedPatchEncoder()
    if pixels.ndim < 3:
        raise UnsupportedError(f"its processor gives patches without an {PATCH_GRID}")
    return TileEncoder()


def _side_of_a_token(model: Any, prompt: Tensors, sizes: str) -> int:
    """Of the square of patches or pixels that makes one token."""
    return round(float(prompt[sizes].prod() / (prompt["input_ids"] == model.config.image_token_id).sum()) ** 0.5)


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

    def rules(self, token: int) -> ImageRules:
        return ImageRules(token, "", tile_grids=self.tile_grids)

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

    has_capacity = True

    def __init__(self, merged: int) -> None:
        self.patches_merged = merged

    def rules(self, token: int) -> ImageRules:
        return ImageRules(token, "", patches_merged=self.patches_merged)

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        return {PIXELS: (1, *prompt[PIXELS].shape), PATCH_GRID: (1, 3)}

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        grid = PatchGrid(inputs[PATCH_GRID], inputs[PIXELS].shape[1], self.patches_merged)
        with grid.in_place_of_vision_utils(model), tolist_seen_by_modes(), StaticSizes(grid.capacity):
            features = _features(model, {PIXELS: inputs[PIXELS][0], PATCH_GRID: grid.with_filler})
        return {IMAGE_FEATURES: features, VALID_FEATURES: grid.count[None] // self.patches_merged**2}


class WholePictureEncoder(ImageEncoder):
    """A picture in its own size, as in Pixtral. The runtime cuts it into one square for each token.

    The model gets the squares side by side, as a picture of one line, but with the positions that they really have.
    """

    has_capacity = True

    def __init__(self, side: int) -> None:
        self.side = side

    def rules(self, token: int) -> ImageRules:
        return ImageRules(token, "", patches_merged=1, token_side=self.side)

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        squares = in_squares({name: prompt[name].numpy() for name in (PIXELS, PICTURE_SIZES)}, self.side)
        return {PIXELS: (1, *squares[PIXELS].shape), PATCH_GRID: (1, 3)}

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        squares, (_, lines, columns) = inputs[PIXELS][0], inputs[PATCH_GRID][0].unbind()
        line, count = squares.permute(1, 2, 0, 3).flatten(2)[None], lines * columns

        def mask(_: Any, patches: torch.Tensor) -> torch.Tensor:
            across = round((patches.shape[1] / len(squares)) ** 0.5)
            is_real = (torch.arange(len(squares) * across) // across < count).repeat(across)
            return torch.where(is_real, 0, torch.finfo(patches.dtype).min).expand(1, 1, len(is_real), -1)

        def placed(_: Any, args: Any) -> Any:
            across = round((len(args[1]) / len(squares)) ** 0.5)
            square, corner = args[1][:, 1] // across, args[1] % across
            return args[0], torch.stack([square // columns, square % columns], 1) * across + corner

        with ExitStack() as stack:
            stack.enter_context(in_place_of_imports(model, {"generate_block_attention_mask": mask}))
            for module in model.get_encoder("image").modules():
                if hasattr(module, "inv_freq"):
                    stack.enter_context(module.register_forward_pre_hook(placed))
            features = _features_at_one_layout(model, {PIXELS: line}, {PICTURE_SIZES: [list(line.shape[2:])]})
        return {IMAGE_FEATURES: features, VALID_FEATURES: count[None]}


class BucketEncoder(ImageEncoder):
    """One picture as the processor gives it, for an encoder whose Python code follows the picture's size.

    `prompts` has one for each size. The arrays that are not floats describe the layout, and are built in.
    """

    def __init__(self, model: Any, prompts: dict[tuple[int, int], Tensors], own: Tensors | None = None) -> None:
        self.model, self.prompts = model, prompts
        self.arrays = read_by_encoder(model, own or next(iter(prompts.values())))
        self.layout = {name: x.tolist() for name, x in self.arrays.items() if not x.is_floating_point()}

    def rules(self, token: int) -> ImageRules:
        buckets: dict[str, PictureBucket] = {}
        for size, prompt in self.prompts.items():
            arrays = {name: x.numpy() for name, x in read_by_encoder(self.model, prompt).items()}
            name = "vision" + f"_{size[0]}x{size[1]}" * bool(buckets)
            buckets.setdefault(digest := layout_sha256(arrays), PictureBucket(name, size, list(arrays), digest))
        merged = _side_of_a_token(self.model, prompt, PATCH_GRID) if PATCH_GRID in prompt else None
        return ImageRules(token, "", patches_merged=merged, buckets=list(buckets.values()))

    def for_prompt(self, prompt: Tensors) -> "BucketEncoder":
        return BucketEncoder(self.model, self.prompts, prompt)

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        return {name: tuple(x.shape) for name, x in self.arrays.items() if name not in self.layout}

    def __call__(self, model: Any, inputs: Tensors) -> Outputs:
        return {IMAGE_FEATURES: _features_at_one_layout(model, inputs, self.layout)}


class PaddedPatchEncoder(ImageEncoder):
    """A whole picture as patches that the processor itself pads to a fixed count, as in Gemma 4."""

    def shapes(self, prompt: Tensors) -> dict[str, tuple[int, ...]]:
        return {name: (1, *x.shape[1:]) for name, x in prompt.items() if name not in _TEXT and x.ndim > 1}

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


def read_by_encoder(model: Any, arrays: Tensors) -> Tensors:
    parameters = inspect.signature(_owner(model).get_image_features).parameters
    return {name: x for name, x in arrays.items() if name in parameters and name not in _TEXT}


def _features_at_one_layout(model: Any, inputs: Tensors, layout: dict[str, Any]) -> torch.Tensor:
    with KnownLayout() if any(map(is_traced, inputs.values())) else nullcontext():
        return _features(model, inputs | {name: torch.tensor(values) for name, values in layout.items()})


def _features(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Features that are added to later layers, which transformers calls deepstack, follow in each row."""
    result = plain_features(model, inputs)
    levels = [embedded(result), *(getattr(result, "deepstack_features", None) or ())]
    return torch.cat([as_rows(level) for level in levels], 1)


def embedded(result: Any) -> Any:
    """What takes the place of the image tokens."""
    return result.last_hidden_state if result.pooler_output is None else result.pooler_output


def as_rows(features: Any) -> torch.Tensor:
    parts = features if isinstance(features, list | tuple) else [features]
    if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
        raise UnsupportedError("its get_image_features gives no tensor")
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
