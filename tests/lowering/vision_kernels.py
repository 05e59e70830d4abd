"""torchvision's ops by their definitions, one element at a time. They stand in where its library does not load."""

import itertools
import math

import numpy as np
import torch

f32 = np.float32


def nms(boxes, scores, threshold):
    def overlap(a, b):
        shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
        with np.errstate(invalid="ignore"):
            return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    kept = []
    for place in sorted(range(len(scores)), key=lambda place: -scores[place]):
        if not any(overlap(boxes[other], boxes[place]) > threshold for other in kept):
            kept.append(place)
    return np.array(kept, np.int64)


def bilinear(planes, y, x):
    """With zeros outside."""
    total = np.zeros(len(planes))
    for row, column in itertools.product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1)):
        if 0 <= row < planes.shape[1] and 0 <= column < planes.shape[2]:
            total += planes[:, row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
    return total


def each_bin(x, rois, bins, is_sensitive, value):
    result = np.zeros((len(rois), x.shape[1] // (math.prod(bins) if is_sensitive else 1), *bins), f32)
    for number, i, j in np.ndindex(len(rois), *bins):
        planes = x[int(rois[number, 0])]
        planes = planes[i * bins[1] + j :: math.prod(bins)] if is_sensitive else planes
        result[number, :, i, j] = value(planes, rois[number, [2, 1]], rois[number, [4, 3]], np.array([i, j]))
    return result


def roi_align(x, rois, scale, height, width, ratio, aligned, is_sensitive=False):
    bins, size = np.array([height, width], f32), np.array(x.shape[2:])

    def value(planes, start, end, place):
        start, end = (corner * f32(scale) - f32(aligned / 2) for corner in (start, end))
        step = (end - start if aligned else np.maximum(end - start, 1)) / bins
        counts = (ratio, ratio) if ratio > 0 else np.ceil(step).astype(int)
        points = [start + (place + (np.add(at, 0.5)) / counts) * step for at in itertools.product(*map(range, counts))]
        inside = [np.clip(point, 0, size - 1) for point in points if (point >= -1).all() and (point <= size).all()]
        return sum(bilinear(planes, *point) for point in inside) / max(len(points), 1)

    return each_bin(x, rois, (height, width), is_sensitive, value)


def ps_roi_align(x, rois, scale, height, width, ratio):
    return with_unused(roi_align(x, rois, scale, height, width, ratio, True, is_sensitive=True))


def roi_pool(x, rois, scale, height, width, is_sensitive=False):
    def value(planes, start, end, place):
        start, end = (np.sign(z) * np.floor(np.abs(z * f32(scale)) + 0.5) for z in (start, end))
        step = np.maximum(end - start + (not is_sensitive), 1).astype(f32) / np.array([height, width], f32)
        edges = np.floor(place.astype(f32) * step), np.ceil((place + 1).astype(f32) * step)
        (top, left), (bottom, right) = np.clip(edges + start, 0, np.array(x.shape[2:]) - is_sensitive).astype(int)
        window = planes[:, top:bottom, left:right]
        return (window.mean if is_sensitive else window.max)((1, 2)) if window.size else 0

    return with_unused(each_bin(x, rois, (height, width), is_sensitive, value))


def ps_roi_pool(*args):
    return roi_pool(*args, is_sensitive=True)


def with_unused(result):
    return result, np.zeros(result.shape, np.int32)


def deform_conv2d(x, weight, offset, mask, bias, *settings):
    stride, padding, dilation = np.reshape(settings[:6], (3, 2))
    groups, offset_groups, uses_mask = settings[6:]
    result = np.zeros((len(x), len(weight), *offset.shape[2:])) + bias[:, None, None]
    for image, i, j, tap in np.ndindex(len(x), *offset.shape[2:], taps := weight[0, 0].size):
        within, samples = divmod(tap, weight.shape[3]), []
        for group, planes in enumerate(np.split(x[image], offset_groups)):
            at = group * taps + tap
            point = (i, j) * stride - padding + within * dilation + offset[image, 2 * at : 2 * at + 2, i, j]
            samples.append(bilinear(planes, *point) * (mask[image, at, i, j] if uses_mask else 1))
        parts = zip(np.split(weight[(..., *within)], groups), np.split(np.concatenate(samples), groups), strict=True)
        result[image, :, i, j] += np.concatenate([matrix @ vector for matrix, vector in parts])
    return result.astype(f32)


def box_iou_rotated(first, second):
    """By clipping one outline to each side of the other."""

    def corners(x, y, width, height, degrees):
        units = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
        return complex(x, y) + (units.real * width + 1j * units.imag * height) * np.exp(-1j * math.radians(degrees))

    def overlap(a, b):
        outline, sides = list(corners(*b)), corners(*a)
        for start, end in zip(sides, np.roll(sides, -1), strict=True):
            depths, clipped = [((point - start) / (end - start)).imag for point in outline], []
            for place, (point, depth) in enumerate(zip(outline, depths, strict=True)):
                if (depths[place - 1] < 0) != (depth < 0):
                    clipped.append(point + (outline[place - 1] - point) * depth / (depth - depths[place - 1]))
                clipped += [point] * bool(depth >= 0)
            outline = clipped
        shared = abs(sum((np.conj(outline[place - 1]) * point).imag for place, point in enumerate(outline))) / 2
        return shared / (a[2] * a[3] + b[2] * b[3] - shared)

    return np.array([[overlap(a, b) for b in second.astype(float)] for a in first.astype(float)], f32)


def _pooled(x, rois, scale, height, width, *_, channels=None):
    return x.new_empty(rois.shape[0], channels or x.shape[1], height, width)


def _with_indices(*args, is_sensitive=True):
    result = _pooled(*args, channels=args[0].shape[1] // (args[3] * args[4]) if is_sensitive else None)
    return result, torch.empty_like(result, dtype=torch.int32)


_POOL = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SETTINGS = ", ".join(f"SymInt {name}" for name in ["sh", "sw", "ph", "pw", "dh", "dw", "groups", "offset_groups"])
# Each kernel's schema, and the shapes of its results.
_DECLARATIONS = {
    nms: (None, None),
    roi_align: (f"({_POOL}, int sampling_ratio, bool aligned) -> Tensor", _pooled),
    ps_roi_align: (f"({_POOL}, int sampling_ratio) -> (Tensor, Tensor)", _with_indices),
    roi_pool: (f"({_POOL}) -> (Tensor, Tensor)", lambda *args: _with_indices(*args, is_sensitive=False)),
    ps_roi_pool: (f"({_POOL}) -> (Tensor, Tensor)", _with_indices),
    deform_conv2d: (
        f"(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, {_SETTINGS}, bool use_mask) -> Tensor",
        lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
    ),
    box_iou_rotated: ("(Tensor boxes1, Tensor boxes2) -> Tensor", lambda a, b: a.new_empty(a.shape[0], b.shape[0])),
}


def on_tensors(kernel):
    def call(*args):
        result = kernel(*(x.detach().numpy() if isinstance(x, torch.Tensor) else x for x in args))
        return tuple(map(torch.from_numpy, result)) if isinstance(result, tuple) else torch.from_numpy(result)

    return call


def stand_in():
    for kernel, (schema, shapes) in _DECLARATIONS.items():
        name = f"torchvision::{kernel.__name__}"
        if schema:
            torch.library.define(name, schema)
            torch.library.register_fake(name, shapes)
        torch.library.impl(name, "CPU", on_tensors(kernel))
