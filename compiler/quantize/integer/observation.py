"""What an integer-only program must know of every tensor, from running the float graph on calibration data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from compiler import progress
from compiler.data.batches import Batch
from compiler.graph.interpreter import call, run
from compiler.graph.ir import Graph, Node, Ref
from compiler.graph.torch_internals import aten
from compiler.lowering.integer.canonical import first_of_each, tensor_keys
from compiler.quantize.gradients import valid_rows

# Slices this many times below an output's peak keep less than 35 dB in int16. Far below that, they are only dead.
_SMALL, _DEAD = 500, 1e8
_LEAST_SHARE_OF_SLICES = 1 / 16
# The precision of a probability is absolute: its small values are only classes that calibration did not meet.
_PROBABILITIES = (aten.softmax, aten._softmax, aten._safe_softmax, aten.sigmoid)


@dataclass
class Observed:
    # The lowest and highest finite value of each float tensor, without padding where its shape shows that.
    ranges: dict[Ref, tuple[float, float]] = field(default_factory=dict)
    # The largest score in each attention, by its result.
    score_peaks: dict[Ref, float] = field(default_factory=dict)
    # The largest magnitude at each index of one axis of an output, by the output's name and the axis.
    slice_peaks: dict[tuple[str, int], torch.Tensor] = field(default_factory=dict)

    def uneven_outputs(self) -> tuple[str, ...]:
        """The outputs with slices of very different size, such as boxes beside scores."""
        names = []
        for (name, _), peaks in self.slice_peaks.items():
            is_small = (peaks * _SMALL < peaks.max()) & (peaks * _DEAD > peaks.max())
            names += [name] * bool(is_small.float().mean() >= _LEAST_SHARE_OF_SLICES)
        return tuple(dict.fromkeys(names))


def observe(graph: Graph, batches: Sequence[Batch]) -> Observed:
    observed, keys = Observed(), tensor_keys(graph)
    chances = {keys.get(node.results[0]) for node in graph.nodes if node.op.overloadpacket in _PROBABILITIES}
    sliced = {name for name, ref in graph.outputs.items() if ref in keys and keys[ref] not in chances}
    distinct = first_of_each(keys)

    def add(batch: Batch, refs: Sequence[Ref], tensors: Sequence[torch.Tensor]) -> None:
        for ref, tensor in zip(refs, tensors, strict=True):
            if ref in distinct and (ends := _ends(tensor, batch)).numel():
                low, high = observed.ranges.get(ref, (float("inf"), -float("inf")))
                observed.ranges[ref] = min(low, float(ends.min())), max(high, float(ends.max()))

    def execute(batch: Batch, node: Node, args: tuple[Any, ...], kwargs: Any) -> Sequence[torch.Tensor]:
        results = call(node, args, kwargs)
        add(batch, node.results, results)
        if node.op is aten.scaled_dot_product_attention.default:
            ref = node.results[0]
            observed.score_peaks[ref] = max(observed.score_peaks.get(ref, 0), _score_peak(*args[:2], **kwargs))
        return results

    for batch in progress.track(batches, "finding ranges"):
        add(batch, list(graph.inputs.values()), batch.inputs)
        for name, output in run(graph, batch.inputs, partial(execute, batch)).items():
            if name in sliced and output.numel():
                for axis in {min(1, output.dim() - 1), output.dim() - 1} - {-1}:
                    peaks = output.abs().nan_to_num(0, 0, 0).movedim(axis, 0).reshape(output.shape[axis], -1).amax(1)
                    observed.slice_peaks[name, axis] = peaks.maximum(observed.slice_peaks.get((name, axis), peaks))
    by_key = {distinct[ref]: ends for ref, ends in observed.ranges.items()}
    observed.ranges = {ref: by_key[key] for ref, key in keys.items() if key in by_key}
    return observed


def _ends(tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    if batch.masks and tensor.dim() > 1:
        has_heads = tensor.dim() == 4 and any(tensor.shape[::2] == mask.shape for mask in batch.masks)
        tensor = valid_rows(tensor.transpose(1, 2).flatten(2) if has_heads else tensor, -1, batch)
    ends = torch.stack(tensor.aminmax()) if tensor.numel() else tensor
    return ends if ends.isfinite().all() else tensor[tensor.isfinite()]


def _score_peak(query: torch.Tensor, key: torch.Tensor, scale: float | None = None, enable_gqa: bool = False) -> float:
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3) if enable_gqa else key
    return float((query @ key.mT).abs().max()) * (query.shape[-1] ** -0.5 if scale is None else abs(scale))
