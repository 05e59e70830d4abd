"""Padding a call to the sizes of a bucket, or to round sizes of a symbolic program, where that is proved harmless."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.arguments import to_array
from compiler.runtime.session import Arrays, Session
from compiler.spec.manifest import ProgramSpec
from compiler.spec.model_facts import BATCH, Buckets

Sizes = dict[str, int]

# Shorter sequences take no less time.
_SHORTEST_ROUND_SEQUENCE = 16
_FINER_FROM = 256


def run_bucketed(session: Session, facts: Buckets, inputs: Mapping[str, Any]) -> Arrays:
    """Pads the inputs to the smallest program that fits, and cuts the padding off its outputs."""
    programs = session.programs.spec.programs
    arrays = {name: to_array(name, value) for name, value in inputs.items()}
    try:
        sizes = _given_sizes(programs[0], facts, arrays)
    except InputError:
        if len(programs) > 1:
            raise
        return session.call(programs[0].name, arrays)  # which names the fault by the program's own symbols
    program = _smallest_fit(programs, facts, sizes)
    needed = sizes | _bucket_of(program, facts)
    rounded = needed | {
        symbol: round_size(facts, symbol, sizes[symbol]) for symbol in program.symbols if symbol in sizes
    }
    if rounded != needed:
        with contextlib.suppress(InputError):  # rounding only saves compilations, so it must not cost an answer
            return _padded_call(session, program, facts, arrays, sizes, rounded)
    return _padded_call(session, program, facts, arrays, sizes, needed)


def round_size(facts: Buckets | None, symbol: str, size: int) -> int:
    """The size at which a symbolic program runs: if it may be padded, the next of 1, 2, 3, 4, 6, 8, 12 and so on.

    From 256, where padding costs most, each doubling has four steps.
    """
    if facts is None or symbol not in facts.padded or size not in (valid := facts.padded_sizes(symbol)):
        return size
    step = max((1 << (size - 1).bit_length()) // (4 if size <= _FINER_FROM else 8), 1)
    wanted = max(math.ceil(size / step) * step, 1 if symbol == BATCH else _SHORTEST_ROUND_SEQUENCE)
    return valid[min(math.ceil((wanted - valid.start) / valid.step), len(valid) - 1)]


def _smallest_fit(programs: list[ProgramSpec], facts: Buckets, sizes: Sizes) -> ProgramSpec:
    def fits(symbol: str, size: int) -> bool:
        if sizes[symbol] < size and symbol in facts.padded:
            return sizes[symbol] in facts.padded_sizes(symbol) and size in facts.padded_sizes(symbol)
        return sizes[symbol] == size

    buckets = [(program, _bucket_of(program, facts)) for program in programs]
    fitting = [(program, bucket) for program, bucket in buckets if all(fits(*pair) for pair in bucket.items())]
    if not fitting:
        exact = "".join(f"This model's {symbol} cannot be padded: {why}. " for symbol, why in facts.exact.items())
        raise InputError(
            f"no program fits {_described(sizes)}. The bundle has: {'; '.join(_described(b) for _, b in buckets)}. "
            f"{exact}Give one of those sizes, or convert with another `sequence_length` or `batch_size`."
        )
    return min(fitting, key=lambda pair: math.prod(pair[1].values()))[0]


def _padded_call(
    session: Session, program: ProgramSpec, facts: Buckets, arrays: Arrays, sizes: Sizes, padded_sizes: Sizes
) -> Arrays:
    added = {symbol: padded_sizes[symbol] - size for symbol, size in sizes.items() if padded_sizes[symbol] > size}
    if not added:
        return session.call(program.name, arrays)
    padded, held = dict(arrays), dict(session.held)
    for name in arrays:
        for axis, symbol in facts.axes.get(name, {}).items():
            if symbol in added:
                padded[name] = _padded(facts, name, padded[name], axis, added[symbol])
    outputs = session.call(program.name, padded)
    for name in outputs:
        for axis, symbol in facts.axes.get(name, {}).items():
            valid = slice(added.get(symbol), None) if facts.padded.get(symbol) == "left" else slice(sizes[symbol])
            outputs[name] = outputs[name][(slice(None),) * axis + (valid,)] if symbol in added else outputs[name]
    # The proof leaves out overflows, and a NaN in the padding passes through any mask.
    if added.keys() - {BATCH} and (spoiled := [name for name, y in outputs.items() if (y != y).any()]):
        session.held = held
        raise InputError(
            f"{spoiled[0]} holds NaN, which may come from padding the call to {_described(padded_sizes)}. "
            "Check the inputs, or give exactly those sizes."
        )
    return outputs


def _padded(facts: Buckets, name: str, array: np.ndarray, axis: int, count: int) -> np.ndarray:
    symbol, fill = facts.axes[name][axis], facts.padding.get(name, 0)
    on_left = facts.padded[symbol] == "left"
    widths = [((count, 0) if on_left else (0, count)) if each == axis else (0, 0) for each in range(array.ndim)]
    if symbol == BATCH:  # repeated rows are valid inputs, which rows of zeros need not be
        return np.pad(array, widths, mode="edge")
    if name in facts.masks and (array.take(-on_left, axis) == fill).any():
        raise InputError(
            f"{name} hides the {'last' if on_left else 'first'} position of a row. This model then attends to "
            f"padding, so its {symbol} must have exactly the size of a bucket. Pad on the {facts.padded[symbol]}."
        )
    return np.pad(array, widths, constant_values=fill)


def _given_sizes(program: ProgramSpec, facts: Buckets, arrays: Arrays) -> Sizes:
    specs = [spec for spec in program.inputs if spec.name in arrays or not spec.is_optional]
    names = [spec.name for spec in specs]
    if set(arrays) != set(names):
        raise InputError(f"the bundle takes {', '.join(names)}, but was given {', '.join(arrays) or 'nothing'}")
    seen: dict[str, Sizes] = {}
    for spec in specs:
        name, shape = spec.name, arrays[spec.name].shape
        if len(shape) != len(spec.shape) or any(shape[axis] == 0 for axis in facts.axes.get(name, {})):
            raise InputError(f"{name} has shape {list(shape)}, but needs {len(spec.shape)} axes, none of them empty")
        for axis, symbol in facts.axes.get(name, {}).items():
            seen.setdefault(symbol, {})[f"axis {axis} of {name} is"] = shape[axis]
    for symbol, by_input in seen.items():
        if len(set(by_input.values())) > 1:
            raise InputError(f"the inputs disagree on the {symbol} size: {_described(by_input)}")
    return {symbol: next(iter(by_input.values())) for symbol, by_input in seen.items()}


def _bucket_of(program: ProgramSpec, facts: Buckets) -> Sizes:
    """The program's fixed sizes, by symbol."""
    return {
        symbol: size
        for spec in program.inputs
        for axis, symbol in facts.axes.get(spec.name, {}).items()
        if isinstance(size := spec.shape[axis], int)
    }


def _described(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
