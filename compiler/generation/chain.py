"""What the programs of every kind of model with a cache have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from compiler.errors import InputError, UnsupportedError
from compiler.generation.kv_cache import CacheFormat
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.manifest import Annotation, Role

STEPS = 3  # of generation, in the samples
Run = Callable[..., Outputs]


@dataclass(frozen=True)
class Sizes:
    batch: int
    # The tokens of one call of prefill, or of a text encoder.
    chunk: int
    slots: int
    format: CacheFormat
    last_logits: bool


def cached_program(
    name: str, role: Role, module: torch.nn.Module, inputs: Outputs, past: Inputs, format: CacheFormat
) -> Program:
    caches = dict(zip(format.names("past", len(past)), format.names("present", len(past)), strict=True))
    carried = {name: name for name in inputs if name.startswith("cross.")} | caches
    annotations = {name: Annotation(carried_from=source) for name, source in carried.items()}
    annotations["position_ids"] = Annotation(range=(0, past[0].shape[2] - 1))
    example = (*inputs.values(), *past)
    return Program(name, module, [*inputs, *caches], example, list, role=role, annotations=annotations)


def following(first: Program, decode: Program, steps: Callable[[Run, Inputs, Outputs], list[Inputs]]) -> Program:
    """`decode`, with the steps that follow the first sample of `first` as its samples."""

    @cache
    @torch.no_grad()
    def samples() -> list[Inputs]:
        return steps(decode.module, first.samples()[0], first.module(*first.samples()[0]))

    return replace(decode, samples=samples, steps=steps)


def require_last_slot(step: Callable[[int], Outputs], length: int) -> None:
    step(0)
    try:
        step(length - 1)
    except (IndexError, RuntimeError) as error:
        raise InputError(f"kv_cache {length} is more than the positions that this model has. Lower it.") from error


def disagreement(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__} gives other logits with a fixed-size cache than without one, "
        "because it works out positions or windows from the cache's size. Remove kv_cache."
    )
