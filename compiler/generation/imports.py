"""Standing in for the helpers of transformers that a model's files have imported."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch


@contextmanager
def in_place_of_imports(model: torch.nn.Module, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Each file of the model calls these, by their names."""
    with ExitStack() as stack:
        for file in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name in functions.keys() & vars(file):
                stack.enter_context(mock.patch.object(file, name, functions[name]))
        yield
