"""Recurrent layers over packed sequences or a symbolic length, which `torch.export` cannot trace by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from compiler.errors import UnsupportedError
from compiler.graph.torch_internals import replacing_kernel

Tensor = torch.Tensor
# From the gates that the input gives, those that the hidden state gives, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def lstm_cell(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    enters, stays, new, leaves = (from_input + from_hidden).chunk(4, -1)
    memory = stays.sigmoid() * state[1] + enters.sigmoid() * new.tanh()
    return [leaves.sigmoid() * memory.tanh(), memory]


def gru_cell(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (x_reset, x_stays, x_new), (h_reset, h_stays, h_new) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [(state[0] - new) * (x_stays + h_stays).sigmoid() + new]


CELLS: dict[str, Cell] = {
    "lstm": lstm_cell,
    "gru": gru_cell,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}


@dataclass
class Direction:
    """One layer in one direction. A loop's body has no closure, so `from_hidden` is handed its `weights`."""

    from_input: Callable[[Tensor], Tensor]
    from_hidden: Callable[..., Tensor]
    weights: Sequence[Tensor] = ()
    projection: Tensor | None = None


class _Steps:
    """Stands for a packed sequence's `batch_sizes`, whose own length would depend on the data."""

    device = torch.device("cpu")

    def __init__(self, lengths: Tensor, steps: Any) -> None:
        self.lengths, self.is_real = lengths, torch.arange(steps)[:, None] < lengths

    def __getitem__(self, step: Any) -> Any:
        return self.lengths.shape[0] if isinstance(step, int) and step == 0 else self.is_real.sum(1)[step]

    def size(self, axis: int) -> Any:
        longest = self.lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= self.is_real.shape[0])
        return longest

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(f"a packed sequence's batch_sizes.{name} cannot be captured. Use its lengths instead.")

    def unpack(self, data: Tensor, fill: float) -> Tensor:
        padded = data.new_full((*self.is_real.shape, *data.shape[1:]), fill)
        return padded.index_put((self.is_real,), data)


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, _Steps]:
    padded = padded.transpose(0, 1) if batch_first else padded
    steps = _Steps(lengths, padded.shape[0])
    return padded[steps.is_real], steps


def _unpack(original: Any, data: Tensor, steps: Any, batch_first: bool, fill: float, length: Any) -> Any:
    if not isinstance(steps, _Steps):
        return original(data, steps, batch_first, fill, length)
    padded = steps.unpack(data, fill)
    padded = F.pad(padded, [0, 0] * (padded.dim() - 1) + [0, length - padded.shape[0]], value=fill)
    return padded.transpose(0, 1) if batch_first else padded, steps.lengths


def _one_way(cell: Cell, layer: Direction, x: Tensor, real: Tensor | None, state: list[Tensor], back: bool) -> Any:
    sequences = [layer.from_input(x), *([] if real is None else [real[..., None]])]
    sequences = [sequence.flip(0) for sequence in sequences] if back else sequences
    weights = [*layer.weights, *([] if layer.projection is None else [layer.projection])]

    def step(*tensors: Tensor) -> list[Tensor]:
        before, (gates, *is_real) = tensors[: len(state)], tensors[len(state) : len(state) + len(sequences)]
        own = list(tensors[len(state) + len(sequences) :])
        after = cell(gates, layer.from_hidden(before[0], *own[: len(layer.weights)]), before)
        if layer.projection is not None:
            after[0] = F.linear(after[0], own[-1])
        if is_real:
            after = [torch.where(is_real[0], new, old) for new, old in zip(after, before, strict=True)]
        return [*after, after[0].clone()]

    if isinstance(x.shape[0], int):
        last, rows = state, []
        for index in range(x.shape[0]):
            *last, row = step(*last, *(sequence[index] for sequence in sequences), *weights)
            rows.append(row)
        y = torch.stack(rows)
    else:
        *last, y = torch.ops.higher_order.scan(step, [part.clone() for part in state], sequences, tuple(weights))
    return y.flip(0) if back else y, last


def recur(cell: Cell, layers: Sequence[Direction], x: Tensor, steps: Any, state: Any, both_ways: bool) -> Any:
    """The output and the last state. `x` is [steps, batch, features], or a packed sequence's data."""
    x, real = (x, None) if steps is None else (steps.unpack(x, 0), steps.is_real)
    state, ways, lasts = [state] if isinstance(state, Tensor) else state, 1 + both_ways, list[Any]()
    for first in range(0, len(layers), ways):
        results = [
            _one_way(cell, layers[index], x, real, [part[index] for part in state], index > first)
            for index in range(first, first + ways)
        ]
        x, lasts = torch.cat([y for y, _ in results], -1), lasts + [last for _, last in results]
    return x if real is None else x[real], *map(torch.stack, zip(*lasts, strict=True))


def _layer(cell: Cell, original: Any, x: Tensor, *rest: Any) -> Any:
    """Takes the arguments of `torch.lstm` and its kin, which have `batch_sizes` in place of `batch_first`."""
    is_packed = isinstance(rest[0], _Steps)
    state, parameters, has_biases, count, dropout, training, both_ways = rest[1:] if is_packed else rest[:7]
    batch_first = not is_packed and rest[-1]
    if not is_packed and (isinstance(rest[3], list) or isinstance(x.shape[batch_first], int) or (dropout and training)):
        return original(x, *rest)
    each, layers = len(parameters) // (count * (1 + both_ways)), []
    for first in range(0, len(parameters), each):
        of_input, of_hidden, *others = parameters[first : first + each]
        biases = [others.pop(0), others.pop(0)] if has_biases else []
        from_input = functools.partial(F.linear, weight=of_input, bias=biases[0] if biases else None)
        layers.append(Direction(from_input, F.linear, [of_hidden, *biases[1:]], *others))
    x = x.transpose(0, 1) if batch_first else x
    y, *last = recur(cell, layers, x, rest[0] if is_packed else None, state, both_ways)
    return y.transpose(0, 1) if batch_first else y, *last


@contextlib.contextmanager
def traceable_recurrence() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing_kernel("_pack_padded_sequence", lambda original, *args: _pack(*args)))
        stack.enter_context(replacing_kernel("_pad_packed_sequence", _unpack))
        for name, cell in CELLS.items():
            stack.enter_context(replacing_kernel(name, functools.partial(_layer, cell)))
        yield
