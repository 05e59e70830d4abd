"""What the programs of every kind of model with a cache have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from compiler.generation.cache_format import CacheFormat
from compiler.generation.cache_layout import CacheLayout
from compiler.graph.program import Inputs, Outputs, Program
from compiler.spec.generation import PROMPT_LENGTH, ROTARY_POSITIONS, VALID_TOKENS
from compiler.spec.manifest import Annotation, Role

SAMPLE_STEPS = 3
Run = Callable[..., Outputs]


@dataclass(frozen=True)
class CacheOptions:
    batch: int
    # The tokens of one call of prefill, or of a text encoder.
    chunk: int
    is_chunk_given: bool
    # In tokens.
    capacity: int
    format: CacheFormat
    last_logits: bool
    integer_only: bool


def cached_program(
    name: str, role: Role, module: torch.nn.Module, inputs: Outputs, past: Inputs, layout: CacheLayout
) -> Program:
    """A program that takes `inputs` and then the cache."""
    caches = dict(zip(layout.names("past"), layout.names("present"), strict=True))
    carried = {name: name for name in inputs if name.startswith("cross.")} | caches
    ranges = {
        "position_ids": (0, layout.capacity - 1),
        ROTARY_POSITIONS: (0, layout.capacity - 1),
        VALID_TOKENS: (0, inputs["input_ids"].shape[1]),
        PROMPT_LENGTH: (1, layout.capacity),
    }
    annotations = {name: Annotation(carried_from=source) for name, source in carried.items()}
    annotations |= {name: Annotation(range=limits) for name, limits in ranges.items() if name in inputs}
    example = (*inputs.values(), *past)
    return Program(name, module, [*inputs, *caches], example, list, role=role, annotations=annotations)


def following(first: Program, decode: Program, steps: Callable[[Run, Inputs, Outputs], list[Inputs]]) -> Program:
    """`decode`, with the steps that follow the first sample of `first` as its samples."""

    @cache
    @torch.no_grad()
    def samples() -> list[Inputs]:
        return steps(decode.module, first.samples()[0], first.module(*first.samples()[0]))

    return replace(decode, samples=samples, steps=steps)


def present(outputs: Outputs) -> Inputs:
    """The cache among a call's outputs."""
    return tuple(tensor for name, tensor in outputs.items() if name.startswith("present."))
