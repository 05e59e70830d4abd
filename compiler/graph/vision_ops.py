"""torchvision's compiled ops in plain PyTorch, with the conventions of its CPU kernels. A trace then follows these."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

Tensor = torch.Tensor
# Pixels along one axis, each with its weight.
Taps = list[tuple[Tensor, Tensor]]

# A bin's samples are more than half a pixel apart, so no more than these weigh on one pixel.
_SAMPLES_NEAR_A_PIXEL = 6


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """One step for each box that is kept, so that memory follows the number of boxes and not its square."""
    order = scores.sort(stable=True, descending=True).indices
    first = (order >= 0, order < 0)

    def step(waiting: Tensor, kept: Tensor, ranked: Tensor) -> tuple[Tensor, Tensor]:
        is_best = waiting & (waiting.cumsum(0) == 1)
        best = torch.where(is_best[:, None], ranked, 0).sum(0, keepdim=True)
        corners = torch.cat([ranked[:, :2].maximum(best[:, :2]), ranked[:, 2:].minimum(best[:, 2:])], 1)
        shared = (corners[:, 2:] - corners[:, :2]).clamp(min=0).prod(1)
        overlap = shared / (_area(best) + _area(ranked) - shared)
        return waiting & ~is_best & ~(overlap > threshold), kept | is_best

    _, kept = torch.ops.higher_order.while_loop(lambda waiting, *_: waiting.any(), step, first, (boxes[order],))
    return order[kept]


def _area(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _clamped_taps(places: Tensor, size: int) -> Taps:
    """A sample up to one pixel outside takes the edge's value, and one farther out is zero."""
    inside, clamped = (places >= -1) & (places <= size), places.clamp(0, size - 1)
    low = clamped.floor()
    return [(low.long(), (1 - (clamped - low)) * inside), ((low + 1).long(), (clamped - low) * inside)]


def _zero_padded_taps(places: Tensor, size: int) -> Taps:
    low = places.floor()
    pairs = ((low, 1 - (places - low)), (low + 1, places - low))
    return [(at.clamp(0, size).long(), weight * ((at >= 0) & (at < size))) for at, weight in pairs]


def _rows_at(table: Tensor, planes: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """From [planes, height, width, channels]. The clamps keep taps of weight zero inside the table."""
    count, height, width, channels = table.shape
    rows = (planes.clamp(0, count - 1) * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - 1)
    return table.reshape(-1, channels)[rows]


def _interpolated(table: Tensor, planes: Tensor, down: Taps, across: Taps) -> Tensor:
    terms = (_rows_at(table, planes, y, x) * (a * b)[..., None] for (y, a), (x, b) in itertools.product(down, across))
    return functools.reduce(torch.add, terms)


def _by_bin(x: Tensor, bins: tuple[int, int], is_sensitive: bool) -> Tensor:
    """As [images, channels, bins down, bins across, height, width]. Position-sensitive bins have their own channels."""
    return x.unflatten(1, (-1, *(bins if is_sensitive else (1, 1))))


def _weighted(x: Tensor, rois: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Each bin's sum of `_by_bin` pixels, with weights [rois, bins, pixels] along each axis."""
    images = (rois[:, :1].long() == torch.arange(x.shape[0])).to(x.dtype)
    down = down[:, :, None, :] * images[:, None, :, None]
    if x.shape[2:4] == (1, 1):
        return torch.einsum("kinh,nchw->kciw", down, x[:, :, 0, 0]) @ across.mT[:, None]
    return (torch.einsum("kinh,ncijhw->kcijw", down, x) * across[:, None, None]).sum(-1)


def _adaptive_weights(start: Tensor, extent: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """[rois, bins, pixels], and each roi's number of samples in a bin. That is as many as the bin has pixels."""
    step = (extent / bins)[:, None, None, None]
    count, first = step.ceil(), start[:, None, None, None] + torch.arange(bins)[:, None, None] * step
    pixels, spacing = torch.arange(size)[:, None], step / count.clamp(min=1)
    nearest = ((pixels - 1 - first) / spacing.clamp(min=0.5) - 0.5).floor().minimum(count - 1).clamp(min=0)
    samples = nearest + torch.arange(_SAMPLES_NEAR_A_PIXEL)
    places = first + (samples + 0.5) * spacing
    weights = (1 - (places.clamp(0, size - 1) - pixels).abs()).clamp(min=0)
    return (weights * ((places >= -1) & (places <= size) & (samples < count))).sum(-1), count


def _aligned(
    x: Tensor, rois: Tensor, scale: float, bins: tuple[int, int], ratio: int, is_centred: bool, is_sensitive: bool
) -> Tensor:
    corners = rois[:, 1:] * scale - 0.5 * is_centred
    extents = corners[:, 2:] - corners[:, :2]
    extents = extents if is_centred else extents.clamp(min=1)
    axes = [(corners[:, 1 - axis], extents[:, 1 - axis], bins[axis], x.shape[2 + axis]) for axis in range(2)]
    x = _by_bin(x, bins, is_sensitive)
    if ratio <= 0:
        (down, rows), (across, columns) = (_adaptive_weights(*axis) for axis in axes)
        return _weighted(x, rois, down, across) / (rows * columns if is_sensitive else (rows * columns).clamp(min=1))

    def taps(start: Tensor, extent: Tensor, count: int, size: int, layout: tuple[int, ...]) -> Taps:
        step = (extent / count)[:, None, None]
        places = start[:, None, None] + torch.arange(count)[:, None] * step + (torch.arange(ratio) + 0.5) * step / ratio
        return _clamped_taps(places.reshape(rois.shape[0], *layout), size)

    # The samples are [rois, bins down, bins across, ratio, ratio].
    both = taps(*axes[0], (bins[0], 1, ratio, 1)), taps(*axes[1], (1, bins[1], 1, ratio))
    own = torch.arange(x.shape[2] * x.shape[3]).reshape(*x.shape[2:4], 1, 1)
    planes = rois[:, :1, None, None, None].long() * own.numel() + own
    samples = _interpolated(x.movedim(1, -1).flatten(0, 2), planes, *both)
    return samples.mean((3, 4)).movedim(-1, 1)


def roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> Tensor:
    return _aligned(x, rois, scale, (height, width), ratio, aligned, is_sensitive=False)


def ps_roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> tuple[Tensor]:
    return (_aligned(x, rois, scale, (height, width), ratio, is_centred=True, is_sensitive=True),)


def _bin_edges(rois: Tensor, scale: float, axis: int, bins: int, extra: int, limit: int) -> tuple[Tensor, Tensor]:
    """The first pixel of each bin, and the one after its last, as [rois, bins]. Halves round away from zero."""
    ends = (rois[:, column, None] * scale for column in (2 - axis, 4 - axis))
    start, end = (x.trunc() + ((x - x.trunc()) * 2).trunc() for x in ends)
    step, places = (end - start + extra).clamp(min=1) / bins, torch.arange(bins)
    low, high = (places * step).floor(), ((places + 1) * step).ceil()
    return (low + start).clamp(0, limit).long(), (high + start).clamp(0, limit).long()


def _running_maxima(x: Tensor, axis: int) -> list[Tensor]:
    """Entry k has, at each pixel, the maximum of the 2**k pixels from there on."""
    levels, size = [x], int(x.shape[axis])
    for level in range(size.bit_length() - 1):
        later = levels[-1].index_select(axis, (torch.arange(size) + 2**level).clamp(max=size - 1))
        levels.append(levels[-1].maximum(later))
    return levels


def roi_pool(x: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor]:
    """Two runs of a power of two cover any bin along an axis, so a bin's maximum is that of four table entries."""
    lowest = torch.finfo(x.dtype).min
    table = torch.where(x > lowest, x, lowest).movedim(1, -1)  # which leaves NaN out, as the kernel does
    table = torch.stack(_running_maxima(torch.stack(_running_maxima(table, 1), 1), 3), 2)
    planes, starts, is_empty = rois[:, :1, None].long(), [], []
    for axis, (bins, layout) in enumerate(((height, (height, 1)), (width, (1, width)))):
        edges = _bin_edges(rois, scale, axis, bins, 1, x.shape[2 + axis])
        low, high = (edge.reshape(rois.shape[0], *layout) for edge in edges)
        runs = 2 ** torch.arange(table.shape[1 + axis])
        level = ((high - low)[..., None] >= runs[1:]).sum(-1)
        planes = planes * runs.shape[0] + level
        starts.append((low, high - runs[level]))
        is_empty.append(high <= low)
    corners = (_rows_at(table.flatten(0, 2), planes, *at) for at in itertools.product(*starts))
    return (
        functools.reduce(torch.maximum, corners).masked_fill((is_empty[0] | is_empty[1])[..., None], 0).movedim(-1, 1),
    )


def ps_roi_pool(x: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor]:
    weights = []
    for axis, bins in enumerate((height, width)):
        pixels = torch.arange(size := x.shape[2 + axis])
        low, high = (edge[..., None] for edge in _bin_edges(rois, scale, axis, bins, 0, size - 1))
        weights.append(((pixels >= low) & (pixels < high)).to(x.dtype) / (high - low).clamp(min=1))
    return (_weighted(_by_bin(x, (height, width), is_sensitive=True), rois, *weights),)


def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    """The samples under each window, and then a pointwise convolution, which recipes quantize as any other."""
    strides, paddings, dilations, (groups, offset_groups, uses_mask) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    kernel, (images, _, *size) = weight.shape[2:], offset.shape
    offset = offset.reshape(images, offset_groups, *kernel, 2, *size)
    taps = []
    for axis in range(2):
        within = (torch.arange(kernel[axis]) * dilations[axis]).reshape(-1, *[1] * (3 - axis))
        windows = (torch.arange(size[axis]) * strides[axis] - paddings[axis]).reshape(-1, *[1] * (1 - axis))
        taps.append(_zero_padded_taps(offset[:, :, :, :, axis] + (within + windows), x.shape[2 + axis]))
    planes = torch.arange(images * offset_groups).reshape(images, offset_groups, 1, 1, 1, 1)
    samples = _interpolated(x.unflatten(1, (offset_groups, -1)).flatten(0, 1).movedim(1, -1), planes, *taps)
    if uses_mask:
        samples = samples * mask.reshape(*samples.shape[:-1], 1)
    columns = samples.movedim(-1, 2).flatten(1, 4)
    return F.conv2d(columns, weight.flatten(1)[:, :, None, None], bias, groups=groups)


def box_iou_rotated(first: Tensor, second: Tensor) -> Tensor:
    """In the frame of a first box, the second's outline is pressed into it. That encloses just their shared area."""
    a, b = first[:, None, None], second[None, :, None]
    turn, other_turn = a[..., 4] * (math.pi / 180), (b[..., 4] - a[..., 4]) * (math.pi / 180)
    dx, dy = b[..., 0] - a[..., 0], b[..., 1] - a[..., 1]
    corner = torch.arange(4)
    along, across = b[..., 2] * ((corner + 1) // 2 % 2 - 0.5), b[..., 3] * (corner // 2 - 0.5)
    x = dx * turn.cos() - dy * turn.sin() + along * other_turn.cos() + across * other_turn.sin()
    y = dx * turn.sin() + dy * turn.cos() - along * other_turn.sin() + across * other_turn.cos()
    # Each edge is cut where it crosses a side's line. Between the cuts, the pressed outline is straight.
    edges = [
        (z[..., None], (z.roll(-1, -1) - z)[..., None], a[..., 2 + axis, None] / 2) for axis, z in enumerate((x, y))
    ]
    sides = torch.arange(-1, 2, 2)
    cuts = [(half * sides - start) / torch.where(step == 0, 1, step) for start, step, half in edges]
    times = F.pad(torch.cat(cuts, -1).clamp(0, 1).sort().values, (1, 0))
    times = F.pad(times, (0, 1), value=1.0)
    x, y = ((start + times * step).maximum(-half).minimum(half) for start, step, half in edges)
    shared = ((x[..., 1:] + x[..., :-1]) * (y[..., 1:] - y[..., :-1])).sum((-2, -1)).abs() / 2
    areas = (first[:, 2] * first[:, 3])[:, None], second[:, 2] * second[:, 3]
    return torch.where((areas[0] < 1e-14) | (areas[1] < 1e-14), 0, shared / (areas[0] + areas[1] - shared))


VISION_OPS: dict[str, Callable[..., Any]] = {
    f"torchvision::{function.__name__}": function
    for function in (nms, roi_align, ps_roi_align, roi_pool, ps_roi_pool, deform_conv2d, box_iou_rotated)
}
