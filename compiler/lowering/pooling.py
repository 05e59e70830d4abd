"""Pooling in one to three dimensions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler.graph.ir import Size, is_static, numel
from compiler.graph.torch_internals import aten
from compiler.lowering.convolution import per_axis
from compiler.lowering.registry import rule
from compiler.primitives.builder import Builder, lowest
from compiler.primitives.value import Value


@dataclass
class Windows:
    """A pool's geometry, over an input laid out as [N, *spatial, C]."""

    x: Value
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    padding: list[int]
    counts: Sequence[int]

    @staticmethod
    def of(b: Builder, x: Value, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> "Windows":
        sizes, steps, gaps, margins = (list(per_axis(n, rank)) for n in (kernel, stride or kernel, dilation, padding))
        for axis, size in enumerate(x.shape[-rank:]):
            # In ceil mode a lone window may be far larger than the input, as EfficientNet's last one is.
            if isinstance(size, int) and (taps := -(-(size + 2 * margins[axis]) // gaps[axis])) < sizes[axis]:
                sizes[axis] = steps[axis] = taps
        image = b.move_axis(b.with_rank(x, rank + 2), 1, -1)
        return Windows(image, sizes, steps, gaps, margins, b.out.shape[-rank:])  # type: ignore[arg-type]

    @property
    def pads(self) -> list[tuple[int, int]]:
        """What the windows reach beyond the input, which in ceil mode can be more than the padding."""
        axes = zip(
            self.x.shape[1:-1], self.counts, self.kernel, self.strides, self.dilations, self.padding, strict=True
        )
        return [
            (p, max((n - 1) * s + d * (k - 1) + 1 - size - p, 0) if isinstance(size, int) else p + s - 1)
            for size, n, k, s, d, p in axes
        ]

    def pooled(self, b: Builder, combine: str) -> Value:
        """An axis of symbolic size has the most padding that it could need, and so perhaps a window too many."""
        result = b.pool(combine, self.x, self.kernel, self.strides, self.pads)
        return b.window(result, [0] * result.rank, (result.shape[0], *self.counts, result.shape[-1]))

    def taps(self, b: Builder, x: Value, fill: Any) -> Iterator[Value]:
        """Each position of the kernel, across all windows."""
        padded = b.pad(x, [(0, 0), *self.pads, (0, 0)], fill)
        for offsets in itertools.product(*map(range, self.kernel)):
            starts = [offset * dilation for offset, dilation in zip(offsets, self.dilations, strict=True)]
            yield b.window(padded, (0, *starts, 0), (x.shape[0], *self.counts, x.shape[-1]), (1, *self.strides, 1))


def _max_pool(rank: int, with_indices: bool) -> Callable[..., Any]:
    def lower(b: Builder, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
        windows = Windows.of(b, x, rank, kernel, stride, padding, dilation)
        native = max(windows.dilations) == 1 and x.dtype in (torch.float32, torch.int8)
        results = list(_scan_windows(b, windows)) if with_indices or not native else []
        if native:
            results[:1] = [windows.pooled(b, "max")]
        return [b.move_axis(result, -1, 1) for result in results[: 1 + with_indices]]

    return lower


def _scan_windows(b: Builder, windows: Windows) -> tuple[Value, Value]:
    """Each window's maximum and its flat position: the first of equals, or the last NaN, as in PyTorch."""
    x = windows.x if windows.x.is_float else b.cast(windows.x, torch.int32)
    positions = b.reshape(b.iota(numel(x.shape[1:-1])), (1, *x.shape[1:-1], 1))
    taps = zip(windows.taps(b, x, lowest(x.dtype)), windows.taps(b, positions, -1), strict=True)
    best, index = next(taps)
    index = b.broadcast(index, best.shape)
    for value, position in taps:
        wins = (value > best) | ~b.equal(value, value) | (index < 0)
        best, index = b.select(wins, value, best), b.select(wins, position, index)
    return best, index


def _avg_pool(rank: int) -> Callable[..., Value]:
    def lower(
        b: Builder,
        x: Value,
        kernel: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None = None,
    ) -> Value:
        windows = Windows.of(b, x, rank, kernel, stride, padding)
        if not is_static(x.shape[-rank:]):
            return b.move_axis(_mean_of_windows(b, windows, count_include_pad, divisor), -1, 1)
        real, padded = torch.ones(()), torch.ones(())
        for size, count, k, s, p in zip(
            x.shape[-rank:], windows.counts, windows.kernel, windows.strides, windows.padding, strict=True
        ):
            starts = torch.arange(count) * s - p
            real = real[..., None] * ((starts + k).clamp(max=size) - starts.clamp(min=0))
            padded = padded[..., None] * ((starts + k).clamp(max=size + p) - starts)
        divisors = torch.full_like(real, divisor) if divisor else padded if count_include_pad else real
        if not x.is_float:
            return b.move_axis(sum(windows.taps(b, windows.x, 0)) / b.const(divisors.int()[..., None]), -1, 1)  # type: ignore[arg-type]
        mean = windows.pooled(b, "mean")
        return b.move_axis(mean * b.const((real / divisors)[..., None]), -1, 1)

    return lower


def _mean_of_windows(b: Builder, windows: Windows, counts_padding: bool, divisor: int | None) -> Value:
    """Average pooling over symbolic sizes, whose divisors are known only at run time."""
    total = windows.pooled(b, "sum")
    axes = zip(windows.x.shape[1:-1], windows.counts, windows.kernel, windows.strides, windows.padding, strict=True)
    for axis, (size, count, kernel, stride, padding) in enumerate([] if divisor else axes, 1):
        starts, margin = b.iota(count, axis, total.rank) * stride - padding, padding * counts_padding
        total = total / b.cast(b.minimum(starts + kernel, size + margin) - b.maximum(starts, -margin), total.dtype)
    return total / (divisor or 1)


def _mean_by_shares(b: Builder, x: Value, axis: int, count: Size) -> Value:
    """Adaptive windows of symbolic sizes, as a product with each element's share in each."""
    size = x.shape[axis]
    places, windows = b.iota(size, 0, 2), b.iota(count, 1, 2)
    inside = b.cast(((places + 1) * count > windows * size) & (places * count < (windows + 1) * size), x.dtype)
    return b.move_axis(b.matmul(b.move_axis(x, axis, -1), inside / b.reduce("sum", inside, [0])), -1, axis)


def _adaptive_avg_pool(b: Builder, x: Value, sizes: list[int]) -> Value:
    axes = range(x.rank - len(sizes), x.rank)
    x = b.mean(x, [axis for axis in axes if b.out.shape[axis] == 1])
    for axis in axes:
        size, count = x.shape[axis], b.out.shape[axis]
        if size != count and not is_static((*x.shape[-len(sizes) :], count)):
            x = _mean_by_shares(b, x, axis, count)
        elif size != count and size % count == 0:
            last = b.move_axis(b.with_rank(x, len(sizes) + 2), 1, -1)
            kernel = [size // count if other == axis else 1 for other in axes]
            pooled = b.move_axis(b.pool("mean", last, kernel, kernel, [(0, 0)] * len(sizes)), -1, 1)
            x = b.reshape(pooled, pooled.shape[-x.rank :])
        elif size != count:
            bounds = _adaptive_windows(size, count)
            x = b.concat([b.mean(b.slice(x, axis, first, end - first), [axis]) for first, end in bounds], axis)
    return x


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(b: Builder, x: Value, sizes: list[int]) -> list[Value]:
    spatial = x.shape[-len(sizes) :]
    places = b.broadcast(b.reshape(b.iota(numel(spatial)), spatial), x.shape)
    for axis in reversed(range(x.rank - len(sizes), x.rank)):
        size, count, found = x.shape[axis], b.out.shape[axis], []
        for first, end in _adaptive_windows(size, count):
            window, at = (b.slice(v, axis, first, end - first) for v in (x, places))
            best = b.reduce("max", window, [axis])
            first_best = b.reduce("min", b.select(b.equal(window, best), at, numel(spatial)), [axis])
            last_nan = b.reduce("max", b.select(b.equal(window, window), -1, at), [axis])
            found.append((best, b.select(last_nan >= 0, last_nan, first_best)))
        x, places = (b.concat(parts, axis) for parts in zip(*found, strict=True))
    return [x, places]


def _adaptive_windows(size: int, count: int) -> list[tuple[int, int]]:
    return [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


for _rank in (1, 2, 3):
    rule(getattr(aten, f"max_pool{_rank}d").default, moves=True)(_max_pool(_rank, with_indices=False))
    rule(getattr(aten, f"max_pool{_rank}d_with_indices").default, moves=True)(_max_pool(_rank, with_indices=True))
    rule(getattr(aten, f"avg_pool{_rank}d").default)(_avg_pool(_rank))
    rule(getattr(aten, f"adaptive_avg_pool{_rank}d").default)(_adaptive_avg_pool)
rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)(_adaptive_avg_pool)
