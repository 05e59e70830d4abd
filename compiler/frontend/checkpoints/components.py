"""`components`: a program for each tower of a dual encoder, such as CLIP's text and image towers."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from compiler.errors import InputError, UnsupportedError
from compiler.frontend import shapes
from compiler.frontend.checkpoints.feed import Feed, TaskModule, numbered_records
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.shapes import BATCH, SEQUENCE, Family
from compiler.graph.program import Outputs, Program
from compiler.spec.readers import Sizes
from compiler.spec.variant import Variant


def with_embeddings_only(variant: Variant) -> Variant:
    """The whole model, on which quantization is judged, then has just the layers that the towers have."""
    wanted = variant.shapes
    if not wanted.components:
        return variant
    if wanted.kv_cache is not None or wanted.outputs is not None:
        raise InputError("with components, each program gives its tower's embedding. Remove `kv_cache` and `outputs`.")
    if any(sizes != "dynamic" and len(sizes) > 1 for sizes in (wanted.batches, wanted.lengths)):
        raise InputError("with components, batch_size and sequence_length must each be one number, or dynamic")
    return variant.but(outputs=tuple(f"{name}_embeds" for name in wanted.components))


class _Tower(torch.nn.Module):
    """The whole model, with made-up inputs for the other towers. Nothing uses their ops, so capture drops them."""

    def __init__(self, whole: TaskModule, names: list[str], others: Outputs, output: str) -> None:
        super().__init__()
        self.model, self.fixed, self.training = whole.model, whole.fixed, False
        self.names, self.others, self.output = names, others, output

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        result = self.model(**dict(zip(self.names, tensors, strict=True)), **self.others, **self.fixed)
        return {self.output: result[self.output]}


def tower_programs(
    whole: TaskModule, feed: Feed, family: Family, sizes: Mapping[str, Sizes], variant: Variant, notes: list[str]
) -> list[Program]:
    programs = []
    for kind in variant.shapes.components or ():
        if kind not in feed.sources or len(feed.sources) < 2:
            raise InputError(f"components: {type(whole.model).__name__} has no {kind} tower beside another. Remove it.")
        own = feed.sources[kind].encode(numbered_records(0, 1), 8)
        names = [name for name in feed.names if name in own]
        rows = [dict(zip(feed.names, family.sample({BATCH: 1, SEQUENCE: 8}, n) or (), strict=True)) for n in (0, 1)]
        tower, twin = (
            _Tower(whole, names, {name: x for name, x in row.items() if name not in own}, f"{kind}_embeds")
            for row in rows
        )
        with torch.no_grad():
            if not nearly_equal(*(each(*(rows[0][name] for name in names))[each.output] for each in (tower, twin))):
                raise UnsupportedError(f"{tower.output} depends on the other inputs too. Remove `components`.")
        (program,) = shapes.programs_of(_of_tower(family, tower), _sizes_of(names, feed, sizes))[0]
        programs.append(replace(program, name=kind, role="component"))
    for name, parameter in whole.model.named_parameters(recurse=False):
        if name.startswith("logit_") and parameter.numel() == 1:
            notes.append(
                f"The embeddings are compared outside the programs. The model's {name} is {parameter.item():.7g}."
            )
    return programs


def _sizes_of(names: list[str], feed: Feed, sizes: Mapping[str, Sizes]) -> Mapping[str, Sizes]:
    return sizes if set(names) & set(feed.token_names) else {BATCH: sizes[BATCH]}


def _of_tower(family: Family, tower: _Tower) -> Family:
    def own(inputs: tuple[torch.Tensor, ...] | None) -> tuple[torch.Tensor, ...]:
        return tuple(x for name, x in zip(family.input_names, inputs or (), strict=True) if name in tower.names)

    return replace(
        family,
        module=tower,
        input_names=tower.names,
        axes={name: family.axes[name] for name in tower.names},
        example=lambda shape: own(family.example({SEQUENCE: 8, **shape})),
        sample=lambda shape, index: own(family.sample({SEQUENCE: 8, **shape}, index)),
    )
