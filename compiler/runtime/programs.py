"""A bundle's programs, as functions of their inputs by name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.files import sha256
from compiler.runtime.arguments import checked_arguments
from compiler.runtime.runners import Buffer, OpenProgram, open_program
from compiler.runtime.samples import load_array
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import Input, Manifest, Output, ProgramSpec


class Programs:
    """Each program is opened on its target's runtime when it is first asked for."""

    def __init__(self, path: Path, spec: Manifest) -> None:
        self.path, self.spec = path, spec
        self.specs = {program.name: program for program in spec.programs}
        self._runtimes: dict[str, OpenProgram] = {}
        self._weights: dict[str, Buffer] = {}
        self._intact: set[str] = set()
        self._state_names = {x.carried_from for program in spec.programs for x in program.inputs}
        self._state: dict[str, np.ndarray] = {}
        self._random = np.random.default_rng()

    def require_intact(self, *names: str) -> None:
        """A damaged program or weight would run, and give wrong values. Each file is read for this once."""
        for name in (name for name in names if name not in self._intact):
            if not (self.path / name).is_file() or sha256(self.path / name) != self.spec.files.get(name):
                raise InputError(
                    f"{self.path / name} is damaged: it does not have the hash that the manifest gives. "
                    "Copy the bundle again, or convert the model again."
                )
            self._intact.add(name)

    def runtime(self, name: str) -> OpenProgram:
        if name not in self.specs:
            raise InputError(f"this bundle has no program {name!r}, only {', '.join(self.specs)}")
        if name not in self._runtimes:
            self.require_intact(*self.specs[name].needed_files)
            self._runtimes[name] = open_program(self.path, self.spec, self.specs[name], placed=self._weights)
        return self._runtimes[name]

    def program(self, name: str) -> Callable[..., dict[str, np.ndarray]]:
        """One program, as a function of its inputs by name. Quantized inputs take floats too, and outputs give them."""
        runtime, spec = self.runtime(name), self.specs[name]

        def call(**inputs: Any) -> dict[str, np.ndarray]:
            arguments = checked_arguments(spec, inputs, self._supplied)
            raw = {output.name: y for output, y in zip(spec.outputs, runtime(arguments), strict=True)}
            results = _results(spec, raw)
            self._state |= {key: np.array(y) for key, y in raw.items() if key in self._state_names}
            return results

        return call

    def reset(self, seed: int | None = None) -> None:
        """The next call starts from the initial state. With a seed, it also draws the same noise each time."""
        self._state, self._random = {}, np.random.default_rng(seed)

    def _supplied(self, spec: Input, shape: list[int]) -> np.ndarray:
        """State or noise that the caller left out."""
        if spec.noise:
            draw = self._random.standard_normal if spec.noise == "normal" else self._random.random
            return draw(shape, np.float32)
        if spec.carried_from in self._state:
            if list((state := self._state[spec.carried_from]).shape) != shape:
                raise InputError(
                    f"the last call left {spec.name} with shape {list(state.shape)}, and this one needs {shape}. "
                    "Call `reset()` first, or pass it."
                )
            return state
        return load_array(self.path / spec.initial, spec) if spec.initial else np.zeros(shape, numpy_type(spec.dtype))


def _results(program: ProgramSpec, raw: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without padding, and without the outputs that only say whether the call was valid."""
    results = {spec.name: real_numbers(spec, _unpadded(spec, raw)) for spec in program.outputs if not spec.check}
    if broken := next((spec.check for spec in program.outputs if spec.check and not raw[spec.name].all()), None):
        raise InputError(broken)
    return results


def _unpadded(spec: Output, raw: Mapping[str, np.ndarray]) -> np.ndarray:
    array = raw[spec.name]
    if spec.length is None:
        return array
    length, bound = int(raw[spec.length].item()), array.shape[spec.length_axis]
    if not 0 <= length <= bound:
        raise InputError(
            f"on these inputs {spec.name} has a size of {length}, and the program holds at most {bound}. "
            "Convert with a larger `size_bound`."
        )
    return array[(slice(None),) * spec.length_axis + (slice(length),)]


def real_numbers(spec: Output, array: np.ndarray) -> np.ndarray:
    return (array.astype(np.float32) - (spec.zero_point or 0)) * np.float32(spec.scale) if spec.scale else array
