"""A vision-language model's two halves, parted through the interface that all of them have in transformers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compiler.errors import UnsupportedError


class _OneRealTile(TorchFunctionMode):
    """Answers the questions that a model asks of its pixels as they are answered for one tile that is no padding.

    Models drop the tiles that only pad a batch, and count the rest, which no program of fixed shapes can do. Without
    `counts`, the answers are taken from the tensors, and noted.
    """

    def __init__(self, counts: Sequence[Any] | None) -> None:
        super().__init__()
        self.known = None if counts is None else iter(counts)
        self.counts: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.tolist:
            self.counts.append(func(*args) if self.known is None else next(self.known))
            return self.counts[-1]
        if func is torch.Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool and args[1].shape == (1,):
            return args[0]
        return func(*args, **(kwargs or {}))


class TileEncoder:
    """From one tile's tensors to the rows that stand for it in a prompt, [tokens, hidden size]."""

    def __init__(self, model: Any, tile: dict[str, torch.Tensor]) -> None:
        self.names, self._counts = list(tile), None
        with torch.no_grad():
            features, self._counts = self._run(model, tuple(tile.values()))
        self.shape = features.shape

    def __call__(self, model: Any, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._run(model, tensors)[0]

    def _run(self, model: Any, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        with _OneRealTile(self._counts) as mode:
            owner = model if hasattr(model, "get_image_features") else model.base_model
            result = owner.get_image_features(**dict(zip(self.names, tensors, strict=True)), return_dict=True)
        parts = result.pooler_output if isinstance(result.pooler_output, list | tuple) else [result.pooler_output]
        if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
            raise UnsupportedError("its get_image_features gives no tensor")
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]), mode.counts


@contextmanager
def image_embeddings(model: Any, is_image: torch.Tensor, features: torch.Tensor) -> Iterator[None]:
    """Has the model embed its image tokens as `features`, which has a row for every token."""
    embedding = model.get_input_embeddings()
    hook = embedding.register_forward_hook(lambda _, __, rows: torch.where(is_image[..., None], features, rows))
    try:
        yield
    finally:
        hook.remove()
