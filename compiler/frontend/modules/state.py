"""What a module remembers between calls. A buffer becomes an input and an output, and anything else is refused."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from compiler.data import jitter
from compiler.errors import UnsupportedError
from compiler.frontend.closeness import nearly_equal
from compiler.frontend.more_inputs import Wrapper, with_more_inputs
from compiler.frontend.prequantized.traceable import traceable
from compiler.frontend.replica import eval_replica
from compiler.frontend.signature import unique_names
from compiler.frontend.subject import Subject
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.torch_internals import own_buffers, write_count
from compiler.graph.tracing import inputs_read, module_path
from compiler.spec.manifest import Annotation

Module = torch.nn.Module


@dataclass(frozen=True)
class Buffer:
    # More than one if modules share it.
    paths: tuple[str, ...]
    input: str
    output: str


class Stateful(Wrapper):
    """Takes the buffers after the model's own inputs, and returns their new values. Without them, it starts afresh."""

    def __init__(self, inner: Module, own_inputs: int, buffers: Sequence[Buffer]) -> None:
        super().__init__(inner)
        self.own_inputs, self.state = own_inputs, buffers
        self.initial = tuple(inner.get_buffer(buffer.paths[0]) for buffer in buffers)
        for buffer, value in zip(buffers, self.initial, strict=True):
            for owner, name in self._places(buffer):  # as plain attributes, which export does not watch
                del own_buffers(owner)[name]
                vars(owner)[name] = value

    def _places(self, buffer: Buffer) -> list[tuple[Module, str]]:
        return [(self.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in buffer.paths]

    def _set(self, values: Sequence[torch.Tensor]) -> None:
        for buffer, value in zip(self.state, values, strict=True):
            for owner, name in self._places(buffer):
                vars(owner)[name] = value

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        given = tensors[self.own_inputs :]
        self._set([value.clone() for value in given or self.initial])
        try:
            outputs = self.inner.forward(*tensors[: self.own_inputs])
            following = {buffer.output: getattr(*self._places(buffer)[0]) for buffer in self.state}
        finally:
            self._set(self.initial)
        return outputs | following if given else outputs


def with_carried_state(module: Module, names: Sequence[str], example: Inputs, size_bound: int | None) -> Module:
    """The module as a function of its inputs alone: itself, or a `Stateful`."""
    trial = eval_replica(module)
    buffers, attributes = _buffers(trial), _attributes(trial)
    try:
        first = _seeded_call(trial, example)
    except Exception:  # the trace says what is wrong
        return module
    if _attributes(trial) != attributes:
        _refuse_attributes(module, names, example, first)
    original, now = (dict(m.named_buffers(remove_duplicate=False)) for m in (module, trial))
    marks, shared = _buffers(trial), dict[int, list[str]]()
    for path, value in original.items():
        if marks.get(path) != buffers[path] or not torch.equal(value, now[path]):
            shared.setdefault(id(value), []).append(path)
    if not shared:
        return module
    stems = unique_names(module_path(paths[0]) for paths in shared.values())
    labels = unique_names((f"{kind}.{stem}" for stem in stems for kind in ("state", "next_state")), [*names, *first])
    changed = list(map(Buffer, map(tuple, shared.values()), labels[::2], labels[1::2]))
    stateful = Stateful(eval_replica(module), len(names), changed)
    inputs = [*names, *(buffer.input for buffer in changed)]
    program = Program("main", stateful, inputs, (*example, *stateful.initial), list, size_bound=size_bound)
    try:
        reads, copies = inputs_read(traceable(program))
    except UnsupportedError:  # as when it registers a table anew. Tracing the module itself refuses any state.
        return module
    state = _live([buffer for buffer in changed if copies.get(buffer.output) != buffer.input], reads, list(first))
    for buffer in state:
        before, after = original[buffer.paths[0]], now.get(buffer.paths[0])
        if after is None or (after.shape, after.dtype) != (before.shape, before.dtype):
            raise UnsupportedError(
                f"the model keeps state in {module_path(buffer.paths[0])}, whose shape or type changes in a call.\n"
                "Give the buffer its full size from the start, and write into it."
            )
    return Stateful(module, len(names), state) if state else module


def _live(buffers: Sequence[Buffer], reads: Mapping[str, set[str]], outputs: list[str]) -> list[Buffer]:
    """Those that some later call's outputs depend on. A counter that nothing reads is not."""
    live: list[Buffer] = []
    while True:
        read = set().union(*(reads[name] for name in (*outputs, *(buffer.output for buffer in live))))
        found = [buffer for buffer in buffers if buffer.input in read]
        if found == live:
            return live
        live = found


def _seeded_call(module: Module, inputs: Inputs) -> Outputs:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return {name: tensor.clone() for name, tensor in module(*inputs).items()}


def _buffers(module: Module) -> dict[str, Hashable]:
    return {path: _mark(buffer) for path, buffer in module.named_buffers(remove_duplicate=False)}


def _attributes(module: Module) -> dict[str, Hashable]:
    """With the buffers that are still None, which have no shape to give an input."""
    hidden = vars(Module())
    return {
        module_path(f"{path}.{name}"): _mark(value)
        for path, owner in module.named_modules()
        for name, value in [*vars(owner).items(), *((name, x is None) for name, x in own_buffers(owner).items())]
        if name not in hidden
    }


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for one object, which it keeps alive."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _mark(value: Any) -> Hashable:
    """Changes when the value is replaced or written to."""
    if isinstance(value, torch.Tensor):
        return _Same(value), write_count(value)
    if isinstance(value, list | tuple | deque | dict):
        return tuple(map(_mark, value.values() if isinstance(value, dict) else value))
    return repr(value) if isinstance(value, int | float | str) else _Same(value)


def _refuse_attributes(module: Module, names: Sequence[str], example: Inputs, first: Outputs) -> None:
    """An attribute may also be a log, or a table that is made once. It is state if an earlier call shows."""
    trial = eval_replica(module)
    fresh = _attributes(trial)
    if jitter.non_finite_outputs(trial, jitter.jittered(names, example, 0, keep_signs=True)) is None:
        _seeded_call(trial, example)
    for path, owner in trial.named_modules():
        own_buffers(owner).update({name: x.clone() for name, x in module.get_submodule(path).named_buffers("", False)})
    used = _attributes(trial)
    try:
        second = _seeded_call(trial, example)
        if all(y.shape == second[name].shape and nearly_equal(y, second[name]) for name, y in first.items()):
            return
    except (RuntimeError, IndexError, KeyError):  # what it remembers does not fit the next call
        pass
    changed = [[name for name, mark in _attributes(trial).items() if mark != old.get(name)] for old in (used, fresh)]
    raise UnsupportedError(
        f"the model keeps state between calls in the attribute {', '.join(changed[0] or changed[1])}.\n"
        "Make it a tensor of a fixed shape with register_buffer, or pass it in and return its new value."
    )


def carrying(subject: Subject) -> Subject:
    """With the state of a `Stateful` module as inputs. Samples and batches become successive calls."""
    module = subject.probe.module
    if not isinstance(module, Stateful):
        return subject

    def successive(calls: Sequence[Inputs]) -> Iterator[Inputs]:
        """Ends where the model can go no further, as when its cache is full."""
        state = module.initial
        for index, call in enumerate(calls):
            try:
                outputs = _seeded_call(module, (*call, *state))
            except (RuntimeError, IndexError):
                if index == 0:
                    raise
                return
            yield *call, *state
            state = tuple(outputs[buffer.output] for buffer in module.state)

    def restarting(calls: Sequence[Inputs]) -> list[Inputs]:
        made: list[Inputs] = []
        while len(made) < len(calls):
            made += successive(calls[len(made) :])
        return made

    def extended(program: Program) -> Program:
        return replace(
            program,
            input_names=[*program.input_names, *(buffer.input for buffer in module.state)],
            example=(*program.example, *module.initial),
            samples=cache(lambda: list(successive(program.samples() * 2))),
            annotations={buffer.input: Annotation(carried_from=buffer.output) for buffer in module.state},
        )

    return with_more_inputs(subject, extended, lambda probe, calls: restarting(calls))
