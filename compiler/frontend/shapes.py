"""The programs that `batch_size` and `sequence_length` ask for: one, one per bucket, or symbolic ones."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from compiler.data.jitter import non_finite_outputs
from compiler.frontend.extents import Extent
from compiler.graph.program import Inputs, Program
from compiler.spec.model_facts import BATCH as BATCH
from compiler.spec.model_facts import Buckets
from compiler.spec.readers import Sizes

SEQUENCE = "sequence"
MAX_DYNAMIC_SEQUENCE = 1024

# Export specializes sizes 0 and 1, and would take two axes of one size for the same.
_TRACED = {BATCH: 3, SEQUENCE: 11}
_MIDDLE = {BATCH: 2, SEQUENCE: 23}

Shape = Mapping[str, int]


@dataclass
class Family:
    """A model with the means to make its inputs in any shape."""

    module: torch.nn.Module
    input_names: list[str]
    # Input name -> axis -> BATCH or SEQUENCE.
    axes: dict[str, dict[int, str]]
    example: Callable[[Shape], Inputs]
    # The verification sample of a shape with the given index, or None if the model rejects it.
    # Text is padded at even indices, and fills the shape at odd ones.
    sample: Callable[[Shape, int], Inputs | None]
    # The largest value of each symbol, and the value that it has in calibration when it is dynamic.
    largest: Callable[[str], int]
    usual: Shape
    # What a shorter sequence is padded with, where that is not 0.
    padding: dict[str, int] = field(default_factory=dict)
    causal: bool = False
    # In place of `largest`, for the symbols whose values do not simply count from 1.
    extents: dict[str, Extent] = field(default_factory=dict)
    size_bound: int | None = None


def programs_of(family: Family, sizes: Mapping[str, Sizes]) -> tuple[list[Program], Program, Buckets | None]:
    """The programs to ship, the one for calibration, and how calls would be padded.

    `sizes` has the symbols that apply.
    """
    dynamic = [symbol for symbol, wanted in sizes.items() if wanted == "dynamic"]
    fixed = {symbol: sorted(set(wanted)) for symbol, wanted in sizes.items() if wanted != "dynamic"}
    shapes = [dict(zip(fixed, values, strict=True)) for values in itertools.product(*fixed.values())]
    programs = []
    for shape in shapes:
        name = "main" if len(shapes) == 1 else "main" + "".join(f"_{s[0]}{size}" for s, size in shape.items())
        program = _symbolic(family, name, shape, dynamic) if dynamic else _static(family, name, shape)
        programs.append(replace(program, with_symbols=partial(_with_symbols, family, shape, dynamic, fixed)))

    # The smallest batch wastes no rows, and the longest sequence meets every position.
    calibration_shape = {symbol: family.usual[symbol] for symbol in dynamic}
    calibration_shape |= {symbol: values[0 if symbol == BATCH else -1] for symbol, values in fixed.items()}
    calibration_program = (
        _static(family, "main", calibration_shape) if dynamic else programs[shapes.index(calibration_shape)]
    )
    axes = {name: {axis: s for axis, s in own.items() if s in sizes} for name, own in family.axes.items()}
    return programs, calibration_program, Buckets(axes, {}, family.padding) if dynamic or len(programs) > 1 else None


def _with_symbols(
    family: Family, shape: Shape, dynamic: list[str], buckets: Mapping[str, list[int]], freed: Collection[str]
) -> Program:
    """A bucket's program, with the `freed` sizes symbolic up to those of the largest bucket."""
    extents = {}
    for symbol in freed:
        least, largest = buckets[symbol][0], buckets[symbol][-1]
        extents[symbol] = replace(_from_one(symbol, largest), traced=min(max(least, _TRACED[symbol]), largest))
    fixed = {symbol: size for symbol, size in shape.items() if symbol not in freed}
    return _symbolic(replace(family, extents=family.extents | extents), "main", fixed, [*dynamic, *freed])


def _static(family: Family, name: str, shape: Shape) -> Program:
    samples = cache(partial(_samples, family, {0: shape, 1: shape}))
    return Program(
        name, family.module, family.input_names, family.example(shape), samples, size_bound=family.size_bound
    )


def _symbolic(family: Family, name: str, fixed: Shape, dynamic: list[str]) -> Program:
    extents = {symbol: family.extents.get(symbol) or _from_one(symbol, family.largest(symbol)) for symbol in dynamic}
    traced: dict[str, int] = {}
    for symbol, extent in extents.items():
        free = (n for n in (*range(extent.traced, extent.sizes.stop, extent.sizes.step), *extent.sizes[::-1]) if n > 1)
        traced[symbol] = next((size for size in free if size not in traced.values()), extent.traced)
    small = {symbol: extent.near(1 if symbol == BATCH else 4) for symbol, extent in extents.items()}
    shapes = {
        0: {symbol: extent.usual for symbol, extent in extents.items()},
        1: {symbol: extent.sizes[0] for symbol, extent in extents.items()},
    }
    for place, (symbol, extent) in enumerate(extents.items()):
        # One axis at its largest at a time: all at once would make samples of gigabytes.
        shapes[{BATCH: 2, SEQUENCE: 3}.get(symbol, 5 + place)] = small | {symbol: extent.longest}
    if set(dynamic) - {BATCH, SEQUENCE}:  # strides leave remainders only on some sizes
        shapes[4] = {symbol: e.near(e.usual + 1 + 2 * place) for place, (symbol, e) in enumerate(extents.items())}
    axes = {
        input_name: kept
        for input_name, symbols in family.axes.items()
        if (kept := {axis: symbol for axis, symbol in symbols.items() if symbol in dynamic})
    }

    def samples() -> list[Inputs]:
        made = _samples(family, {index: {**fixed, **shape} for index, shape in shapes.items()})
        if len(made) > 1 and non_finite_outputs(family.module, made[1]) is None:
            del made[1]  # one token is no text for a head that looks for the end token
        if SEQUENCE in dynamic and "attention_mask" in family.input_names and not family.causal:
            # Its outputs hold at any shorter length too, which is how a specialized bundle gets its samples.
            padded = _mostly_padding(family, made[-1])
            made += [padded] if non_finite_outputs(family.module, padded) == 0 else []
        return made

    return Program(
        name,
        family.module,
        family.input_names,
        family.example({**fixed, **traced}),
        cache(samples),
        symbolic_axes=axes,
        bounds={symbol: (extent.sizes[0], extent.sizes[-1], extent.sizes.step) for symbol, extent in extents.items()},
        size_bound=family.size_bound,
    )


def _from_one(symbol: str, largest: int) -> Extent:
    return Extent(range(1, largest + 1), min(_TRACED[symbol], largest), min(_MIDDLE[symbol], largest), largest)


def _mostly_padding(family: Family, inputs: Inputs) -> Inputs:
    """The inputs with only their first and last token, which for most tokenizers is a well-formed empty text."""
    padded = tuple(tensor.clone() for tensor in inputs)
    for name, tensor in zip(family.input_names, padded, strict=True):
        if family.axes.get(name, {}).get(1) == SEQUENCE and tensor.shape[1] > 2:
            tensor[:, 1] = tensor[:, -1]
            tensor[:, 2:] = family.padding.get(name, 0)
            if name == "attention_mask":
                tensor[:, :2] = 1
    return padded


def _samples(family: Family, shapes: Mapping[int, Shape]) -> list[Inputs]:
    made = [(family.sample(shape, index), shape) for index, shape in shapes.items()]
    # Sizes that the model takes one by one may not go together.
    runs = [
        (x, shape) for x, shape in made if x or non_finite_outputs(family.module, family.example(shape)) is not None
    ]
    return [family.example(shape) if sample is None else sample for sample, shape in runs or made]
