"""Running an image encoder whose sizes follow the picture on tensors of one fixed size."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compiler.errors import UnsupportedError


@dataclass(frozen=True)
class _Lengths:
    """What `tolist` gives. It is good only for `split`, so no number of one picture can be frozen into the program."""

    tensor: torch.Tensor


class StaticSizes(TorchFunctionMode):
    """Keeps every row that the model would drop or split off, with the filler last.

    `rows` is the count of patches, filler included. Afterwards, `valid` says how many rows a mask kept, if one did.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.valid: torch.Tensor | None = None
        self._segments: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.tolist:
            return _Lengths(args[0])
        if func in (torch.split, torch.Tensor.split) and isinstance(args[1], _Lengths):
            self._segments = self._part_of_each_row(args[1].tensor)
            return (args[0],)
        if func is torch.nn.functional.scaled_dot_product_attention and self._segments is not None:
            # The model has split its patches into pictures or windows, to attend within each.
            if kwargs.get("attn_mask") is not None:
                raise UnsupportedError("its image encoder both splits and masks its attention")
            segments, self._segments = self._segments, None
            return func(*args, **kwargs | {"attn_mask": segments[:, None] == segments})
        if func is torch.repeat_interleave and isinstance(args[1], torch.Tensor):
            return args[0][self._part_of_each_row(args[1])]
        if func is torch.arange and len(args) == 1 and isinstance(args[0], torch.Tensor):
            return func(self.rows, **kwargs)
        if func is torch.arange and any(map(torch.is_tensor, args)):
            raise UnsupportedError("its image encoder counts out the patches of each picture")
        if func is torch.Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool:
            is_kept, self.valid = args[1].flatten(), args[1].sum()
            return args[0].flatten(0, args[1].ndim - 1)[(~is_kept).int().argsort(stable=True)]
        return func(*args, **kwargs)

    def _part_of_each_row(self, lengths: torch.Tensor) -> torch.Tensor:
        return (torch.arange(self.rows)[:, None] >= lengths.cumsum(0)).sum(1)
