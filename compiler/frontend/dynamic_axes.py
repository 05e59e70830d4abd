"""`dynamic_axes`: a symbol of the user's own on any axis of any input."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from compiler.data import jitter
from compiler.errors import InputError
from compiler.frontend.extents import Axes, Extent, accepted_sizes, longest_guess
from compiler.frontend.shapes import BATCH, SEQUENCE, Family, Shape
from compiler.graph.program import Inputs
from compiler.graph.size_guards import resized
from compiler.spec.readers import Sizes
from compiler.spec.variant import Shapes


def with_dynamic_axes(
    family: Family, sizes: Mapping[str, Sizes], asked: Shapes, declared: Mapping[str, range] | None = None
) -> tuple[Family, dict[str, Sizes]]:
    """The family and its sizes with those symbols. `declared` has the values of the symbols that state them."""
    if not asked.dynamic_axes:
        return family, dict(sizes)
    names, module = family.input_names, family.module
    base = {symbol: family.usual[symbol] if wanted == "dynamic" else max(wanted) for symbol, wanted in sizes.items()}
    tensors = dict(zip(names, family.example(base), strict=True))
    wanted = _checked(asked.dynamic_axes, tensors)
    # Where an axis is the family's batch or sequence, the family makes the inputs, and all that share it follow.
    renamed = _renamed(family, wanted, asked)
    axes = {name: {axis: renamed.get(s, s) for axis, s in own.items()} for name, own in family.axes.items()}
    extra = {name: {a: s for a, s in own.items() if a not in axes.get(name, {})} for name, own in wanted.items()}
    usual = {renamed.get(symbol, symbol): size for symbol, size in base.items()}
    longest = {label: family.largest(symbol) for symbol, label in renamed.items()}
    for name, own in extra.items():
        for axis, label in own.items():
            if label in sizes and label not in renamed.values():
                raise InputError(f"dynamic_axes: the symbol {label} is taken by another key. Choose another name.")
            if usual.setdefault(label, tensors[name].shape[axis]) != tensors[name].shape[axis]:
                raise InputError(
                    f"dynamic_axes: {label} is {usual[label]} on one axis, and {tensors[name].shape[axis]} on axis "
                    f"{axis} of {name}. Axes with one symbol need one size in the example."
                )
            longest.setdefault(label, longest_guess(tensors[name], axis))
            axes.setdefault(name, {})[axis] = label

    def own_shape(shape: Shape) -> Shape:
        return {symbol: shape[renamed.get(symbol, symbol)] for symbol in sizes}

    def example(shape: Shape) -> Inputs:
        return resized(names, family.example(own_shape(shape)), extra, shape)

    def sample(shape: Shape, index: int) -> Inputs | None:
        if not any(extra.values()):
            return family.sample(own_shape(shape), index)
        inputs = family.sample(own_shape(shape), index) or family.example(own_shape(shape))
        return jitter.accepted_variation(module, names, resized(names, inputs, extra, shape), index)

    def extent(label: str) -> Extent:
        def accepts(size: int) -> bool:
            return jitter.non_finite_outputs(module, example(usual | {label: size})) is not None

        valid = (declared or {}).get(label) or accepted_sizes(label, accepts, usual[label], longest[label])
        return Extent.around(valid, usual[label], longest[label])

    extents = family.extents | {label: extent(label) for label in longest}
    kept = {symbol: wanted for symbol, wanted in sizes.items() if symbol not in renamed}
    extended = replace(family, axes=axes, example=example, sample=sample, usual=usual, extents=extents)
    return extended, kept | dict.fromkeys(longest, "dynamic")


def _checked(wanted: Mapping[str, Mapping[int, str]], tensors: Mapping[str, torch.Tensor]) -> Axes:
    """The user's `dynamic_axes`, checked against the inputs, with negative axes counted from 0 instead."""
    axes: Axes = {}
    for name, symbols in wanted.items():
        if name not in tensors:
            raise InputError(f"dynamic_axes names {name!r}, but the model's inputs are: {', '.join(tensors)}")
        shape = tensors[name].shape
        for axis, label in symbols.items():
            if not -len(shape) <= int(axis) < len(shape) or shape[int(axis)] == 0:
                raise InputError(f"dynamic_axes names axis {axis} of {name}, whose shape is {list(shape)}")
            if axes.setdefault(name, {}).setdefault(int(axis) % len(shape), label) != label:
                raise InputError(f"dynamic_axes gives axis {axis} of {name} two symbols. Keep one.")
    return axes


def _renamed(family: Family, wanted: Axes, asked: Shapes) -> dict[str, str]:
    keys = {BATCH: ("batch_size", asked.batch_size), SEQUENCE: ("sequence_length", asked.sequence_length)}
    renamed: dict[str, str] = {}
    for name, symbols in wanted.items():
        for axis, label in symbols.items():
            if (symbol := family.axes.get(name, {}).get(axis)) is None:
                continue
            key, given = keys[symbol]
            if given not in (None, "dynamic"):
                raise InputError(f"dynamic_axes and {key} both set axis {axis} of {name}. Remove one of them.")
            if renamed.setdefault(symbol, label) != label:
                raise InputError(
                    f"dynamic_axes has the symbols {renamed[symbol]} and {label} for the {symbol} axis, "
                    "which this model's inputs share. Use one."
                )
    return renamed
