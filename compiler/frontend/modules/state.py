"""A module as a function of its inputs alone: its state becomes inputs and outputs, and its other writes are undone."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from compiler.frontend.modules.dataflow import DataAsOps
from compiler.frontend.modules.memory import Memory, Place, place_name
from compiler.frontend.modules.writes import Writes, find_writes, not_a_tensor
from compiler.frontend.more_inputs import Wrapper, with_more_inputs
from compiler.frontend.signature import unique_names
from compiler.frontend.subject import Subject
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.torch_internals import TRACED_NUMBERS
from compiler.spec.manifest import Annotation


@dataclass(frozen=True)
class Carried:
    # More than one if modules share the tensor.
    places: tuple[Place, ...]
    input: str
    output: str


class Stateful(Wrapper):
    """Takes the state after the model's own inputs, and returns its new values. Without it, a call starts afresh."""

    def __init__(self, inner: torch.nn.Module, names: Sequence[str], writes: Writes) -> None:
        super().__init__(inner)
        stems = unique_names(place_name(places[0]) for places in writes.state)
        labels = (f"{kind}.{stem}" for stem in stems for kind in ("state", "next_state"))
        unique = unique_names(labels, [*names, *writes.output_names])
        self.own_inputs, self.writes = len(names), writes
        self.state = list(map(Carried, writes.state, unique[::2], unique[1::2]))
        start = Memory(inner)
        self.initial = tuple(start.at(carried.places[0]).detach().clone() for carried in self.state)

    def forward(self, *tensors: torch.Tensor) -> Outputs:
        start, given = Memory(self.inner), tensors[self.own_inputs :]
        values = {places: start.at(places[0]) for places in self.writes.in_place}
        values |= dict(zip(self.writes.state, given or self.initial, strict=True))
        copies = {places: value.detach().clone() for places, value in values.items()}
        replacements = {place: copy for places, copy in copies.items() for place in places}
        try:
            start.restore(replacements)
            with DataAsOps(replacements) if replacements else contextlib.nullcontext():
                outputs = self.inner.forward(*tensors[: self.own_inputs])
            if not (given or torch.compiler.is_exporting()):
                return outputs
            after = Memory(self.inner)
        finally:
            start.restore()
        # A number in a container may keep its value on the example. The trace shows that it comes from the data.
        for place, value in after.values.items():
            if isinstance(value, TRACED_NUMBERS) and free_unbacked_symbols(value) and not self.writes.covers(place):
                raise not_a_tensor([place])
        for carried in self.state:
            outputs[carried.output] = after.at(carried.places[0])
        return outputs


def with_carried_state(module: torch.nn.Module, names: Sequence[str], example: Inputs) -> Stateful:
    return Stateful(module, names, find_writes(module, example))


def _seeded_call(module: torch.nn.Module, inputs: Inputs) -> Outputs:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return module(*inputs)


def carrying(subject: Subject) -> Subject:
    """The subject with the state of its `Stateful` module as inputs. Samples and batches become successive calls."""
    module = subject.calibration_program.module
    assert isinstance(module, Stateful)
    if not module.state:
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
            state = tuple(outputs[carried.output] for carried in module.state)

    def restarting(calls: Sequence[Inputs]) -> list[Inputs]:
        made: list[Inputs] = []
        while len(made) < len(calls):
            made += successive(calls[len(made) :])
        return made

    def extended(program: Program) -> Program:
        return replace(
            program,
            input_names=[*program.input_names, *(carried.input for carried in module.state)],
            example=(*program.example, *module.initial),
            samples=cache(lambda: list(successive(program.samples() * 2))),
            annotations={carried.input: Annotation(carried_from=carried.output) for carried in module.state},
        )

    return with_more_inputs(subject, extended, lambda calibration_program, calls: restarting(calls))
