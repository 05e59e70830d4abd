"""Running a bundle that has a program for each of several shapes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.arguments import to_array
from compiler.runtime.session import Session
from compiler.spec.manifest import ProgramSpec
from compiler.spec.model_facts import Buckets


def run_bucketed(session: Session, facts: Buckets, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Pads the inputs to the smallest program that fits, and cuts the padding off its outputs."""
    programs, axes = session.programs.spec.programs, facts.axes
    arrays = {name: to_array(name, value) for name, value in inputs.items()}
    sizes = _given_sizes(programs[0], axes, arrays)

    def fits(bucket: Mapping[str, int]) -> bool:
        return all(
            sizes[symbol] == size or (sizes[symbol] < size and symbol in facts.padded)
            for symbol, size in bucket.items()
        )

    buckets = {program.name: _bucket_of(program, axes) for program in programs}
    fitting = [name for name, bucket in buckets.items() if fits(bucket)]
    if not fitting:
        exact = [symbol for symbol in sizes if symbol not in facts.padded]
        raise InputError(
            f"no program fits {_described(sizes)}. The bundle has: {'; '.join(map(_described, buckets.values()))}. "
            + (f"This model's {' and '.join(exact)} cannot be padded without changing its outputs. " if exact else "")
            + "Split the input, or convert with another bucket."
        )
    chosen = min(fitting, key=lambda name: math.prod(buckets[name].values()))

    def real_part(symbol: str, padded_size: int) -> slice:
        on_left = facts.padded.get(symbol) == "left"
        return slice(padded_size - sizes[symbol], None) if on_left else slice(0, sizes[symbol])

    for name in arrays:
        for axis, symbol in axes.get(name, {}).items():
            size = buckets[chosen].get(symbol, sizes[symbol])
            start = real_part(symbol, size).start
            widths = [(0, 0)] * arrays[name].ndim
            widths[axis] = (start, size - sizes[symbol] - start)
            if symbol == "batch":  # repeated rows are valid inputs, which rows of zeros need not be
                arrays[name] = np.pad(arrays[name], widths, mode="edge")
            elif size > sizes[symbol]:
                arrays[name] = np.pad(arrays[name], widths, constant_values=facts.padding.get(name, 0))

    outputs = session.call(chosen, arrays)
    for name, output in outputs.items():
        index = [slice(None)] * output.ndim
        for axis, symbol in axes.get(name, {}).items():
            index[axis] = real_part(symbol, output.shape[axis])
        outputs[name] = output[tuple(index)] if index else output
    return outputs


def _given_sizes(
    program: ProgramSpec, axes: Mapping[str, Mapping[int, str]], arrays: Mapping[str, np.ndarray]
) -> dict[str, int]:
    specs = [spec for spec in program.inputs if spec.name in arrays or not spec.is_optional]
    names = [spec.name for spec in specs]
    if set(arrays) != set(names):
        raise InputError(f"the bundle takes {', '.join(names)}, but was given {', '.join(arrays) or 'nothing'}")
    seen: dict[str, dict[str, int]] = {}
    for spec in specs:
        name, shape = spec.name, arrays[spec.name].shape
        if len(shape) != len(spec.shape) or 0 in shape:
            raise InputError(f"{name} has shape {list(shape)}, but needs {len(spec.shape)} axes, none of them empty")
        for axis, symbol in axes.get(name, {}).items():
            seen.setdefault(symbol, {})[name] = shape[axis]
    for symbol, by_input in seen.items():
        if len(set(by_input.values())) > 1:
            raise InputError(f"the inputs disagree on the {symbol} size: {_described(by_input)}")
    return {symbol: next(iter(by_input.values())) for symbol, by_input in seen.items()}


def _bucket_of(program: ProgramSpec, axes: Mapping[str, Mapping[int, str]]) -> dict[str, int]:
    """The program's fixed sizes, by symbol."""
    return {
        symbol: size
        for spec in program.inputs
        for axis, symbol in axes.get(spec.name, {}).items()
        if isinstance(size := spec.shape[axis], int)
    }


def _described(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
