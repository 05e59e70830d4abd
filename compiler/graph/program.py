"""A PyTorch function to capture, with its example and its samples."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from compiler.spec.manifest import Annotation, Role

Inputs = tuple[torch.Tensor, ...]
Outputs = dict[str, torch.Tensor]


@dataclass
class Program:
    """One function to convert.

    `module` is in eval mode, takes tensors by position, and returns a flat dict of tensors under their final
    names. It holds the user's model as its attribute `model`, which module paths and weight names leave out.
    """

    name: str
    module: torch.nn.Module
    input_names: list[str]
    example: Inputs
    # Inputs for verification, other than `example`. Lazy, because making them may run the model.
    samples: Callable[[], list[Inputs]]
    role: Role = field(default="forward", kw_only=True)
    # Input name -> axis -> symbol, and each symbol's least and greatest value, and perhaps its step.
    # `example` has distinct sizes >= 2 there.
    symbolic_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    bounds: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The largest value of a size that depends on the data.
    size_bound: int | None = None
    # What the manifest says of inputs that stand for the model's state or noise.
    annotations: dict[str, Annotation] = field(default_factory=dict)
    # In place of `samples`, for a decode program: successive steps, from the function that gives its expected outputs
    # and the first program's first call.
    steps: Callable[[Callable[..., Outputs], Inputs, Outputs], list[Inputs]] | None = None
    # For the program of a bucket: the same with these of its fixed sizes symbolic, on which padding is proved.
    with_symbols: "Callable[[Collection[str]], Program] | None" = None
