"""The random numbers that a model draws, as inputs of its program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from compiler.errors import UnsupportedError
from compiler.frontend.more_inputs import Wrapper, with_more_inputs
from compiler.frontend.prequantized.traceable import traceable
from compiler.frontend.signature import unique_names
from compiler.frontend.subject import Subject
from compiler.graph.passes.padding import NEEDS_BOUND
from compiler.graph.program import Inputs, Outputs, Program
from compiler.graph.torch_internals import aten, size_expression
from compiler.graph.tracing import trace, traced_sizes
from compiler.spec.manifest import Annotation

Tensor = torch.Tensor
Kind = Literal["normal", "uniform"]


def _as_drawn(noise: Tensor, *_: Any, **__: Any) -> Tensor:
    return noise


def _normal(noise: Tensor, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Tensor:
    return noise * std + mean


def _normal_in_place(noise: Tensor, x: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return x.copy_(noise * std + mean)


def _uniform_in_place(noise: Tensor, x: Tensor, *ends: float, **named: float) -> Tensor:
    low, high = (*ends, *(named.get("from", 0.0), named.get("to", 1.0))[len(ends) :])
    return x.copy_(noise * (high - low) + low)


# Each function, with the kind of standard noise that it needs, and its result from that noise and its arguments.
_DRAWS: dict[Any, tuple[Kind, Callable[..., Tensor]]] = {
    **dict.fromkeys((torch.randn, torch.randn_like, aten.randn, aten.randn_like), ("normal", _as_drawn)),
    **dict.fromkeys((torch.rand, torch.rand_like, aten.rand, aten.rand_like), ("uniform", _as_drawn)),
    **dict.fromkeys((torch.normal, aten.normal), ("normal", _normal)),
    **dict.fromkeys((Tensor.normal_, aten.normal_), ("normal", _normal_in_place)),
    **dict.fromkeys((Tensor.uniform_, aten.uniform_), ("uniform", _uniform_in_place)),
}


class Draws(torch.overrides.TorchFunctionMode):
    """Notes each draw, and puts the `given` noise in its place if there is any."""

    def __init__(self, given: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.given = given
        self.seen: list[tuple[Kind, torch.Size, torch.dtype]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind, result_from = _DRAWS.get(getattr(func, "overloadpacket", func), (None, _as_drawn))
        if kind is None or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        is_overwritten = self.given and result_from in (_normal_in_place, _uniform_in_place) and args[0].ndim
        drawn = args[0] if is_overwritten else func(*args, **kwargs)
        # One number is a coin, such as transformers throws for layer drop, and then ignores in eval mode.
        if drawn.ndim == 0:
            return drawn
        self.seen.append((kind, drawn.shape, drawn.dtype))
        if not self.given:
            return drawn
        if len(self.seen) > len(self.given):
            raise UnsupportedError("how often the model draws random numbers depends on its inputs. Pass them in.")
        noise = self.given[len(self.seen) - 1].clone()
        for axis, size in enumerate(drawn.shape):
            if not statically_known_true(size == noise.shape[axis]):
                noise = noise.index_select(axis, torch.arange(size).clamp(max=noise.shape[axis] - 1))
        return result_from(noise, *args, **kwargs)


class _Noisy(Wrapper):
    """Takes the noise after the model's own inputs."""

    def __init__(self, inner: torch.nn.Module, own_inputs: int, note: Callable[[Draws], None] | None = None) -> None:
        super().__init__(inner)
        self.own_inputs, self.note = own_inputs, note

    def forward(self, *tensors: Tensor) -> Outputs:
        with Draws(tensors[self.own_inputs :]) as draws:
            outputs = self.inner.forward(*tensors[: self.own_inputs])
        if self.note:
            self.note(draws)
        return outputs


def with_noise_inputs(subject: Subject) -> Subject:
    """The subject itself, if no output depends on what the model draws."""
    calibration_program, runs = subject.calibration_program, []
    for seed in (0, 1):
        with torch.no_grad(), torch.random.fork_rng(devices=[]), Draws() as draws:
            torch.manual_seed(seed)
            runs.append([y.nan_to_num() for y in calibration_program.module(*calibration_program.example).values()])
    if not draws.seen or all(map(torch.equal, *runs)):
        return subject
    return with_more_inputs(subject, _extended, _with_noise)


def _extended(program: Program) -> Program:
    found: list[Draws] = []
    module = _Noisy(program.module, len(program.input_names), found.append)
    exported = trace(traceable(replace(program, module=module))).exported
    labels = {size_expression(size): label for label, size in traced_sizes(exported, program)}
    names = unique_names((f"noise_{index}" for index in range(len(found[-1].seen))), program.input_names)
    example, axes, annotations = [], dict(program.symbolic_axes), dict(program.annotations)
    for name, (kind, shape, dtype) in zip(names, found[-1].seen, strict=True):
        sizes = list(map(size_expression, shape))
        annotations[name] = Annotation(noise=kind)
        example.append(torch.empty([_largest(size, labels, program) for size in sizes], dtype=dtype))
        if own := {axis: labels[size] for axis, size in enumerate(sizes) if size in labels}:
            axes[name] = own
    extended = replace(
        program,
        module=_Noisy(program.module, len(program.input_names)),
        input_names=[*program.input_names, *names],
        example=(*program.example, *example),
        symbolic_axes=axes,
        annotations=annotations,
    )
    samples = cache(lambda: _with_noise(extended, program.samples()))
    return replace(extended, example=_with_noise(extended, [program.example])[0], samples=samples)


def _largest(size: sympy.Basic, labels: dict[sympy.Basic, str], program: Program) -> int:
    """The largest value that a size of some noise can take. A smaller draw uses the start of its input."""
    if size.free_symbols - set(labels) and program.size_bound is None:
        raise UnsupportedError(f"the model draws noise, and {NEEDS_BOUND}.")
    values = {s: program.bounds[labels[s]][1] if s in labels else program.size_bound for s in size.free_symbols}
    return int(size.subs(values))


def _with_noise(program: Program, calls: Sequence[Inputs]) -> list[Inputs]:
    generator, made = torch.Generator().manual_seed(0), []
    for call in calls:
        inputs, sizes = list(call), dict[str, int]()
        for index, (name, like) in enumerate(zip(program.input_names, program.example, strict=True)):
            symbols = program.symbolic_axes.get(name, {})
            if index < len(call):
                sizes |= {label: call[index].shape[axis] for axis, label in symbols.items()}
            else:
                shape = [sizes[symbols[axis]] if axis in symbols else size for axis, size in enumerate(like.shape)]
                draw = torch.randn if program.annotations[name].noise == "normal" else torch.rand
                inputs.append(draw(shape, generator=generator).to(like.dtype))
        made.append(tuple(inputs))
    return made
