"""A subject whose programs take inputs that the model's own signature does not show."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from compiler.data.batches import Batch, Data
from compiler.frontend.subject import Subject
from compiler.graph.program import Inputs, Program


class Wrapper(torch.nn.Module):
    """Around a program's module, with the same paths to the weights."""

    inner: torch.nn.Module

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        for name, child in inner.named_children():
            self.add_module(name, child)
        vars(self)["inner"] = inner
        self.training = False


def with_more_inputs(
    subject: Subject, extend: Callable[[Program], Program], complete: Callable[[Program, list[Inputs]], list[Inputs]]
) -> Subject:
    """The subject with more inputs, which `extend` adds to each program.

    `complete` takes the new calibration program and calls of the old one, and adds the new inputs to each call.
    """

    def extended(program: Program) -> Program:
        own = program.with_symbols
        return replace(extend(program), with_symbols=own and (lambda symbols: extend(own(symbols))))

    programs = list(map(extended, subject.programs))
    same = (new for old, new in zip(subject.programs, programs, strict=True) if old is subject.calibration_program)
    calibration_program = next(same, None) or extend(subject.calibration_program)

    def completed(batches: Sequence[Batch]) -> list[Batch]:
        calls = complete(calibration_program, [batch.inputs for batch in batches])
        return [replace(batch, inputs=inputs) for batch, inputs in zip(batches, calls, strict=True)]

    def data() -> Data:
        own = subject.data()
        return replace(own, calibration=completed(own.calibration), evaluation=completed(own.evaluation))

    return replace(subject, programs=programs, calibration_program=calibration_program, data=cache(data))
