"""Where the patches of a picture lie, computed in the program from the picture's grid.

transformers works these tables out in Python, in `vision_utils`, for all the encoders that take a picture as patches.
Here the patches have a fixed count, and those beyond the picture form a second picture, whose features are dropped.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from compiler.generation.imports import in_place_of_imports


@dataclass(frozen=True)
class PatchGrid:
    """Patches come in squares of `merged` by `merged`, each of which becomes one token."""

    # [1, 3]: 1, and the picture's height and width in patches.
    grid: torch.Tensor
    capacity: int
    merged: int

    @property
    def count(self) -> torch.Tensor:
        return self.grid[0, 1] * self.grid[0, 2]

    @property
    def with_filler(self) -> torch.Tensor:
        """[2, 3]: the picture's grid, and that of the filler, which is one line of tokens."""
        width = (self.capacity - self.count) // self.merged
        return torch.cat([self.grid, torch.cat([torch.tensor([1, self.merged]), width[None]])[None]])

    def in_place_of_vision_utils(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        tables: dict[str, Callable[..., Any]] = {
            "get_vision_position_ids": self._positions,
            "get_vision_cu_seqlens": lambda *_, **__: self._bounds(),
            "get_vision_attention_seqlens": lambda *_, **__: (self._bounds(), None),
            "get_vision_window_index": self._windows,
        }
        return in_place_of_imports(model, tables)

    def _bounds(self) -> torch.Tensor:
        return torch.cat([torch.tensor([0]), self.count[None], torch.tensor([self.capacity])])

    def _positions(self, _: Any, spatial_merge_size: int, include_temporal: bool = False, **__: Any) -> torch.Tensor:
        """Each patch's line and column."""
        side, index = spatial_merge_size, torch.arange(self.capacity)
        square, squares_in_line = index // side**2, (self.grid[0, 2] // side).clamp(min=1)
        line = square // squares_in_line * side + index // side % side
        column = square % squares_in_line * side + index % side
        axes = torch.stack([*[0 * index] * include_temporal, line, column], 1)
        return axes * (index < self.count)[:, None]

    def _windows(
        self, _: Any, spatial_merge_size: int, window_size: int, patch_size: int, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens in the order of their windows, and the bounds of the windows in patches."""
        side, each = window_size // spatial_merge_size // patch_size, spatial_merge_size**2
        token, width = torch.arange(self.capacity // each), (self.grid[0, 2] // spatial_merge_size).clamp(min=1)
        window = token // width // side * ((width + side - 1) // side) + token % width // side
        window = torch.where(token * each < self.count, window, len(token))
        return window.argsort(stable=True), (window < torch.arange(len(token) + 2)[:, None]).sum(1) * each
