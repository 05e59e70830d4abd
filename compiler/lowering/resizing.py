"""Interpolation, one axis at a time, as a weighted sum of lookups. A channels-last tensor stays so."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from compiler.graph.ir import is_static
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import OpFamily, aten
from compiler.lowering.dtypes import working_type
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# Each op with the number of neighbours that one output reads along an axis.
_CENTERED = [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)]
_NEAREST = [f"upsample_nearest{rank}d" for rank in (1, 2, 3)] + _CENTERED
_TAPS = dict.fromkeys(_NEAREST, 1) | {"upsample_linear1d": 2, "upsample_bilinear2d": 2, "upsample_trilinear3d": 2}
_ANTIALIASED = {"_upsample_bilinear2d_aa": 2, "_upsample_bicubic2d_aa": 4}
_TAPS |= {"upsample_bicubic2d": 4} | _ANTIALIASED
_CUBIC = -0.75

Resize = Callable[[torch.Tensor], torch.Tensor]


def _neighbours(resize: Resize, length: int, taps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions and weights [taps, outputs] that PyTorch itself uses, found by resizing combs.

    An output reads adjacent inputs, and so meets one tooth at most of a comb whose teeth are `taps` apart.
    """
    places = torch.arange(length)
    combs = (places % taps == torch.arange(taps)[:, None]).float()
    weights = resize(combs)
    heaviest = weights.abs().argmax(0, keepdim=True)
    positions = (resize(combs * places) / weights).nan_to_num().round().clamp(0, length - 1)
    return torch.where(weights == 0, positions.gather(0, heaviest), positions).int(), weights


def _resize_lines(family: OpFamily, axis: int, count: int, flags: list[Any], scales: list[Any]) -> Resize:
    def resize(lines: torch.Tensor) -> torch.Tensor:
        # The other axes are long enough to keep clear of the shortcuts that PyTorch takes for a single pixel.
        shape = [lines.shape[1] if other == axis else 1 for other in range(len(scales))]
        image = lines.reshape(-1, 1, *shape).expand(-1, 1, *(-1 if n == axis else 2 for n in range(len(scales))))
        sizes = [count if other == axis else 2 for other in range(len(scales))]
        own = [scale if other == axis else None for other, scale in enumerate(scales)]
        resized = family.default(image.contiguous(), sizes, *flags, *own)
        return resized.movedim(axis + 2, 1).reshape(len(lines), count, -1)[..., 0]

    return resize


def _cubic_weights(share: Value) -> list[Value]:
    def near(distance: Value) -> Value:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Value) -> Value:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    return [far(share + 1), near(share), near(1 - share), far(2 - share)]


def _resized_at_run_time(b: Builder, x: Value, axis: int, name: str, flags: list[Any], factor: float | None) -> Value:
    """Resizes an axis of symbolic size, by PyTorch's own formulas."""
    if name in _ANTIALIASED:
        raise Refusal("antialiasing needs sizes that are not symbolic")
    taps, length, count = _TAPS[name], x.shape[axis], b.out.shape[axis]
    old, new, places = (b.value(n, torch.float32) for n in (length, count, b.iota(count)))
    step = b.scalar(1 / factor, torch.float32) if factor else b.rounded_quotient(old, new)
    if taps == 1:
        exact = (places + 0.5 if name in _CENTERED else places) * step
    elif flags[0]:  # the corners align
        exact = places * b.rounded_quotient(old - 1, b.maximum(new - 1, 1))
    else:
        exact = b.maximum((places + 0.5) * step - 0.5, 0 if taps == 2 else -1)
    below = b.unary(P.FLOOR, exact)
    first = b.cast(below, torch.int32) - (taps == 4)
    reads = [b.take(x, b.minimum(b.maximum(first + tap, 0), length - 1), axis) for tap in range(taps)]
    if taps == 1:
        return reads[0]
    weights = [1 - (exact - below), exact - below] if taps == 2 else _cubic_weights(exact - below)
    return functools.reduce(operator.add, (v * b.along(w, axis, x.rank) for v, w in zip(reads, weights, strict=True)))


def _resizing(name: str) -> Callable[..., Value]:
    def lower(b: Builder, x: Value, size: Any, *rest: Any) -> Value:
        taps, rank = _TAPS[name], x.rank - 2
        flags, scales = (list(rest[: taps > 1]), list(rest[taps > 1 :]))
        scales = list(scales[0]) if isinstance(scales[0], list | tuple) else (scales * rank)[:rank]
        if taps > 1 and not x.is_float:
            raise Refusal("PyTorch interpolates integers with a rounding of its own; convert them to float first")
        x = b.cast(x, working_type(x.dtype)) if taps > 1 else x
        for axis in reversed(range(rank)):
            length, count = x.shape[axis + 2], b.out.shape[axis + 2]
            if not is_static((length, count)):
                x = _resized_at_run_time(b, x, axis + 2, name, flags, scales[axis])
                continue
            reach = taps * math.ceil(length / max(count - 1, 1)) + 2 if name in _ANTIALIASED else taps
            resize = _resize_lines(getattr(aten, name), axis, count, flags, scales)
            terms = []
            for positions, weights in zip(*_neighbours(resize, length, min(reach, length)), strict=True):
                if weights.any():
                    same = torch.equal(positions, torch.arange(length, dtype=torch.int32))
                    term = x if same else b.take(x, b.const(positions), axis + 2)
                    terms.append(term * b.along(b.const(weights), axis + 2, x.rank) if taps > 1 else term)
            x = functools.reduce(operator.add, terms)
        return x

    return lower


for _name in _TAPS:
    rule(getattr(aten, _name).default, getattr(aten, _name).vec, moves=True)(_resizing(_name))
