"""One stream of calls to a bundle's programs. Every way to call a program comes through `Session.call`."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.runtime.arguments import checked_arguments
from compiler.runtime.programs import Programs
from compiler.runtime.runners import Buffer, OpenProgram
from compiler.runtime.samples import load_array
from compiler.runtime.weights import numpy_type
from compiler.spec.manifest import Input, Output, ProgramSpec

Arrays = dict[str, np.ndarray]


class Session:
    """Tests a call's inputs and `check` outputs, and holds what is carried to later calls or handed to other programs.

    With `on_device`, those tensors stay in the runner's buffers and out of the results, as suits a large cache.
    The runner may then overwrite them, so a call that fails resets the session. Otherwise it changes nothing.
    """

    def __init__(self, programs: Programs, *, on_device: bool = False, seed: int | None = None) -> None:
        self.programs, self.on_device = programs, on_device
        # By the name of the output that gave each.
        self.held: dict[str, Buffer] = {}
        self._inputs_from = {x.carried_from: x for each in programs.spec.programs for x in each.inputs}
        self._initial: Arrays = {}
        self._random = np.random.default_rng(seed)
        self._turn = threading.RLock()

    def reset(self, seed: int | None = None) -> None:
        """The next call starts from the initial state. With a seed, it also draws the same noise each time."""
        with self._turn:
            self.held, self._random = {}, np.random.default_rng(seed)

    def fork(self) -> "Session":
        """A session that goes on from the same state by itself. What was handed over is shared: no call writes it."""
        twin, runner = Session(self.programs, on_device=self.on_device), self.programs.runner
        for name, buffer in self.held.items():
            is_overwritten = self.on_device and not self._inputs_from[name].handed_by
            twin.held[name] = runner.place(np.array(runner.fetch(buffer))) if is_overwritten else buffer
        return twin

    def call(self, name: str, given: Mapping[str, Any]) -> Arrays:
        """One program's outputs by name. Quantized inputs take floats too, and quantized outputs give them."""
        program = self.programs.runtime(name)
        # Threads may call a program without state side by side.
        with self._turn if any(x.is_optional for x in program.spec.inputs) else nullcontext():
            buffers = self._arguments(program, given)
            try:
                return self._completed(program, program.on_device(buffers))
            except BaseException:
                if self.on_device:
                    self.held = {}
                raise

    def call_after_host(self, host: ProgramSpec, main: ProgramSpec, given: Mapping[str, Any]) -> Arrays:
        """Each program takes the inputs that it names, and `main` also what `host` hands it."""
        first, second = ({x.name for x in program.inputs} for program in (host, main))
        with self._turn:
            self.call(host.name, {name: x for name, x in given.items() if name in first})
            return self.call(main.name, {name: x for name, x in given.items() if name in second or name not in first})

    def _arguments(self, program: OpenProgram, given: Mapping[str, Any]) -> list[Buffer]:
        specs = program.spec.inputs
        buffers = {
            x.name: self.held[x.carried_from]
            for x in specs
            if self.on_device and x.carried_from in self.held and x.name not in given
        }
        fresh = [x for x in specs if x.name not in buffers]
        arrays = checked_arguments(program.spec.but(inputs=fresh), given, self._supplied)
        buffers |= {x.name: program.place(array, x) for x, array in zip(fresh, arrays, strict=True)}
        return [buffers[x.name] for x in specs]

    def _supplied(self, spec: Input, shape: list[int]) -> np.ndarray:
        """State, noise or another program's output, which the caller left out."""
        if spec.noise:
            draw = self._random.standard_normal if spec.noise == "normal" else self._random.random
            return draw(shape, np.float32)
        if spec.carried_from in self.held:
            if list((state := self.held[spec.carried_from]).shape) != shape:
                raise InputError(
                    f"the last call left {spec.name} with shape {list(state.shape)}, and this one needs {shape}. "
                    "Call `reset()` first, or pass it."
                )
            return state
        if spec.handed_by:
            raise InputError(
                f"{spec.name} is the output {spec.carried_from} of the program {spec.handed_by}, which has not run for "
                f"this call. Call {spec.handed_by} first, or pass it."
            )
        if spec.initial is None:
            return np.zeros(shape, numpy_type(spec.dtype))
        if spec.initial not in self._initial:
            with self.programs.reading([spec.initial]):
                initial = load_array(self.programs.path / spec.initial, spec)
            self._initial[spec.initial] = initial
        return self._initial[spec.initial]

    def _completed(self, program: OpenProgram, results: list[Buffer]) -> Arrays:
        """Raises if the call was invalid, and otherwise keeps what later calls take."""
        spec = program.spec
        named = {y.name: buffer for y, buffer in zip(spec.outputs, results, strict=True)}
        kept = {name: buffer for name, buffer in named.items() if name in self._inputs_from}
        wanted = [y for y in spec.outputs if y.check or not (self.on_device and y.name in kept)]
        raw = {y.name: program.fetch(named[y.name], y) for y in wanted}
        outputs = {y.name: real_numbers(y, _unpadded(y, raw)) for y in wanted if not y.check}
        if broken := next((y.check for y in wanted if y.check and not raw[y.name].all()), None):
            raise InputError(broken)
        self.held |= kept if self.on_device else {name: np.array(raw[name]) for name in kept}
        # What a host computed belongs to one call's inputs, while an encoder's output serves every step after it.
        for x in (x for x in spec.inputs if x.handed_by and self.programs.specs[x.handed_by].role == "host"):
            self.held.pop(str(x.carried_from), None)
        return outputs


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
