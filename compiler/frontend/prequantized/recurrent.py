"""PyTorch's dynamically quantized recurrent layers, as their cells around its dynamic linear kernel."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from compiler.frontend.prequantized.kernels import KERNELS
from compiler.frontend.prequantized.packed import Unpacked, UnpackedCell
from compiler.graph.recurrent import CELLS, Cell, Direction, recur

Tensor = torch.Tensor


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, layer: Unpacked, reduce_range: bool) -> Tensor:
    """The weight is an argument, because a loop's body takes its tensors so."""
    packed = SimpleNamespace(real_weight=lambda: weight, bias=bias)
    if layer.weight.is_floating_point():
        return KERNELS["linear_dynamic_fp16"](None, x, packed)[0]
    return KERNELS["linear_dynamic"](None, x, packed, reduce_range)[0]


def _tensors(layer: Unpacked) -> list[Tensor]:
    return [layer.real_weight(), *([] if layer.bias is None else [layer.bias])]


def _direction(of_input: Unpacked, of_hidden: Unpacked, reduce_range: bool) -> Direction:
    return Direction(
        lambda x: _linear(x, *_tensors(of_input), layer=of_input, reduce_range=reduce_range),
        partial(_linear, layer=of_hidden, reduce_range=reduce_range),
        _tensors(of_hidden),
    )


def _layer(cell: Cell, x: Tensor, *rest: Any, **_: Any) -> Any:
    """A packed sequence has its `batch_sizes` first, in place of `batch_first` last."""
    steps = None if isinstance(rest[0], Tensor | tuple | list) else rest[0]
    state, parameters, _, _, _, _, both_ways = rest[:7] if steps is None else rest[1:]
    cells: list[UnpackedCell] = parameters
    batch_first = steps is None and rest[7]
    layers = [_direction(each.of_input, each.of_hidden, each.reduce_range) for each in cells]
    y, *last = recur(cell, layers, x.transpose(0, 1) if batch_first else x, steps, state, both_ways)
    return y.transpose(0, 1) if batch_first else y, *last


def _one_step(cell: Cell, x: Tensor, state: Any, of_input: Unpacked, of_hidden: Unpacked, *biases: Any) -> Any:
    layer, before = _direction(of_input, of_hidden, True), [state] if isinstance(state, Tensor) else state
    after = cell(layer.from_input(x), layer.from_hidden(before[0], *layer.weights), before)
    return after[0] if isinstance(state, Tensor) else tuple(after)


RECURRENT_KERNELS = {
    torch.ops.aten.quantized_lstm: partial(_layer, CELLS["lstm"]),
    torch.ops.aten.quantized_gru: partial(_layer, CELLS["gru"]),
    **{
        getattr(torch.ops.quantized, f"quantized_{name}_cell_dynamic"): partial(_one_step, cell)
        for name, cell in CELLS.items()
    },
}
