"""Giving a language model the features of pictures, with shapes that do not depend on where its image tokens are."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from compiler.common.pictures import TYPE_NAMES


def token_types_keyword(model: Any) -> str | None:
    """The name of the argument that tells the model which tokens are text, if it has one."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in TYPE_NAMES if name in parameters), None)


@contextmanager
def image_embeddings(model: Any, is_image: torch.Tensor, features: torch.Tensor) -> Iterator[None]:
    """Has the model embed its image tokens as `features`, which has a row for every token.

    A row that is wider than an embedding goes on with what is added to the output of each of the first layers.
    """
    embedding, is_image = model.get_input_embeddings(), is_image[..., None]
    first, *deeper = features.split(embedding.weight.shape[1], -1)
    with ExitStack() as stack:
        stack.enter_context(embedding.register_forward_hook(lambda _, __, rows: torch.where(is_image, first, rows)))
        for layer, added in zip(model.get_decoder().layers, deeper, strict=False) if deeper else ():
            hook = layer.register_forward_hook(lambda _, __, rows, added=added: rows + added * is_image)
            stack.enter_context(hook)
        yield
