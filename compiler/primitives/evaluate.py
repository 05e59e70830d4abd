"""What each primitive means, in PyTorch. It folds constants, and simulates integer programs bit for bit."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from compiler.primitives import fixed_point
from compiler.primitives.primitive import BINARY, UNARY, VIEWS, P, Primitive
from compiler.primitives.value import Value, in_order

Tensor = torch.Tensor

# Sums of this many products of int8 are exact in float32, which is much faster than any integer type.
_EXACT_DEPTH = 1024
_REDUCERS: dict[str, Any] = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda value, *operands: function(*operands)


def _composite(value: Value, *operands: Tensor) -> Tensor:
    function = value.attributes["composite"].decomposition
    known = dict(zip(function.inputs.values(), operands, strict=True))
    for inner in (inner for inner in in_order(function.outputs.values()) if inner not in known):
        known[inner] = evaluate(inner, *map(known.get, inner.operands))
    return known[function.outputs["result"]]


def _round_to(value: Value, x: Tensor) -> Tensor:
    limits = torch.iinfo(value.dtype)
    return x.double().round().clamp(limits.min, limits.max)


def _slice(value: Value, x: Tensor) -> Tensor:
    ranges = zip(value.attributes["starts"], value.shape, value.attributes["steps"], strict=True)
    return x[tuple(slice(start, start + size * step, step) for start, size, step in ranges)]


def _pad(value: Value, x: Tensor, fill: Tensor) -> Tensor:
    return F.pad(x, [amount for pair in reversed(value.attributes["pads"]) for amount in pair], value=fill.item())


def _reduce(value: Value, x: Tensor) -> Tensor:
    for axis in value.attributes["axes"]:
        x = _REDUCERS[value.attributes["combine"]](x, axis, keepdim=True)
    return x


def _take(value: Value, x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(value.attributes["axis"], indices.flatten().long()).reshape(value.shape)


def _put(value: Value, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    places = torch.atleast_2d(indices).long()[..., None].expand_as(rows)
    if (combine := value.attributes.get("combine")) is None:
        return x.scatter(1, places, rows)
    return x.scatter_reduce(1, places, rows, {"max": "amax", "min": "amin"}.get(combine, combine))


def _order(value: Value, x: Tensor, *_: Tensor) -> Tensor:
    return x.argsort(stable=True, descending=value.attributes["descending"])[:, : value.shape[1]]


def _product(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == torch.int16:  # its sums are exact in float64
        return (x.double() @ y.double()).long()
    if x.dtype != torch.int8:
        return x.float() @ y.float() if x.is_floating_point() else x.long() @ y.long()
    pairs = zip(x.split(_EXACT_DEPTH, -1), y.split(_EXACT_DEPTH, -2), strict=True)
    return functools.reduce(Tensor.add_, ((left.float() @ right.float()).int() for left, right in pairs))


def _offset_matmul(value: Value, x: Tensor, y: Tensor) -> Tensor:
    x_zero, y_zero = value.attributes["zero_points"]
    x_sums, y_sums = x.sum(-1, keepdim=True, dtype=torch.int32), y.sum(-2, keepdim=True, dtype=torch.int32)
    return _product(x, y).sub_(y_sums * x_zero).sub_((x_sums - x_zero * x.shape[-1]) * y_zero)


def _taps(value: Value, x: Tensor, kernel: Sequence[int], fill: float) -> list[Tensor]:
    """The input at each position of the kernel, across all windows."""
    geometry = value.attributes
    x = F.pad(x, [0, 0, *(amount for pair in reversed(geometry["pads"]) for amount in pair)], value=fill)
    gaps, taps = geometry.get("dilations", [1] * len(kernel)), []
    for offsets in itertools.product(*map(range, kernel)):
        axes = zip(offsets, gaps, geometry["strides"], value.shape[1:-1], strict=True)
        taps.append(x[(slice(None), *(slice(at * gap, at * gap + n * step, step) for at, gap, step, n in axes))])
    return taps


def _conv(value: Value, x: Tensor, weight: Tensor, bias: Tensor | int = 0) -> Tensor:
    zero, groups = value.attributes.get("zero_point", 0), value.attributes.get("groups", 1)
    patches = torch.stack(_taps(value, x, weight.shape[1:-1], zero), -2).flatten(0, -3)
    patches = patches.unflatten(-1, (groups, -1)).movedim(-2, 0).flatten(2)
    rows = weight.flatten(1).unflatten(0, (groups, -1))
    sums = _product(patches, rows.mT).movedim(0, 1).reshape(value.shape)
    return sums.add_(bias - weight.flatten(1).sum(1, dtype=sums.dtype) * zero)


def _depthwise_conv(value: Value, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps = _taps(value, x.to(value.dtype) - value.attributes["zero_point"], weight.shape[:2], 0)
    pairs = zip(taps, weight.flatten(0, 1).to(value.dtype), strict=True)
    return functools.reduce(Tensor.add_, (tap[..., None] * factors for tap, factors in pairs)).flatten(-2) + bias


def _pool(value: Value, x: Tensor) -> Tensor:
    combine, kernel = value.attributes["combine"], value.attributes["kernel"]
    if combine == "max":
        lowest = -torch.inf if value.is_float else torch.iinfo(x.dtype).min
        return functools.reduce(torch.maximum, _taps(value, x, kernel, lowest))
    sums, counts = (functools.reduce(torch.add, _taps(value, part, kernel, 0)) for part in (x, torch.ones_like(x)))
    return sums / counts if combine == "mean" else sums


def _rescale(value: Value, x: Tensor) -> Tensor:
    how = value.attributes
    zeros = how.get("input_zero_point", 0), how["zero_point"]
    return fixed_point.rescale(x, how["multipliers"], how["shifts"], *zeros, value.dtype)


def _scaled_conv(value: Value, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    sums = replace(value, dtype=torch.int64, attributes=value.attributes | {"zero_point": 0})
    return _rescale(value, (_depthwise_conv if value.attributes.get("depthwise") else _conv)(sums, x, weight, bias))


def _qparams(value: Value, part: Sequence[float]) -> Tensor:
    return torch.tensor(part).reshape(-1, *[1] * (value.rank - 1 - (value.attributes["type"].axis or 0))).squeeze(0)


def _quantize(value: Value, x: Tensor) -> Tensor:
    qparams = value.attributes["type"]
    return ((x / _qparams(value, qparams.scales)).round() + _qparams(value, qparams.zeros)).clamp(
        qparams.low, qparams.high
    )


def _dequantize(value: Value, x: Tensor) -> Tensor:
    return (x - _qparams(value, value.attributes["type"].zeros)) * _qparams(value, value.attributes["type"].scales)


_TORCH_NAMES = {P.MAX: "maximum", P.MIN: "minimum", P.REM: "fmod", P.SELECT: "where", P.ROUNDED_DIV: "div"}
_TORCH_NAMES |= {P.SHL: "bitwise_left_shift", P.SHR: "bitwise_right_shift", P.SIGN: "sign", P.DEFINED_POW: "pow"}
_TORCH_NAMES |= {kind: f"bitwise_{kind}" for kind in (P.AND, P.OR, P.XOR, P.NOT)}

# An input and a symbolic size are not here, because they come from the caller.
REFERENCE: dict[Primitive, Callable[..., Any]] = {
    **{kind: _plain(getattr(torch, kind)) for kind in (UNARY | BINARY) - {P.CLZ, P.ROUNDED_SHR, *_TORCH_NAMES}},
    **{kind: _plain(getattr(torch, name)) for kind, name in _TORCH_NAMES.items()},
    P.CONST: lambda value: value.data,
    P.IOTA: lambda value: torch.arange(value.shape[0]),
    P.CLZ: _plain(fixed_point.leading_zeros),
    P.DIV: lambda value, a, b: a / b if value.is_float else torch.div(a, b, rounding_mode="trunc"),
    P.SCALED_MUL: lambda value, x, y: fixed_point.scaled_product(x, y, value.attributes["shift"]),
    P.ROUNDED_SHR: lambda value, x, bits: (x.long() * 2 + (1 << bits.long())) >> (bits + 1),
    P.CLAMP: lambda value, x: x.clamp(value.attributes["low"], value.attributes["high"]),
    P.BOUND: lambda value, low, x, high: x.clamp(low, high),
    **dict.fromkeys((P.CAST, P.BARRIER), lambda value, x: x),
    P.CAST_SIGNED: lambda value, x: x.view(torch.int8),
    P.ROUND_TO: _round_to,
    P.RESCALE: _rescale,
    P.QUANTIZE: _quantize,
    P.DEQUANTIZE: _dequantize,
    P.TABLE: _plain(fixed_point.table),
    P.RESHAPE: lambda value, x: x.reshape(value.shape),
    **dict.fromkeys((P.TRANSPOSE, P.PERMUTE), lambda value, x: x.permute(value.attributes["order"])),
    **dict.fromkeys((P.BROADCAST, P.TILE), lambda value, x: x.expand(value.shape)),
    P.SLICE: _slice,
    P.PAD: _pad,
    P.CONCAT: lambda value, *parts: torch.cat(parts, value.attributes["axis"]),
    P.REVERSE: lambda value, x: x.flip(value.attributes["axis"]),
    P.TAKE: _take,
    P.GATHER: lambda value, x, indices: x[torch.arange(len(x))[:, None], indices],
    **dict.fromkeys((P.PUT, P.SCATTER, P.SCATTER_ROWS), _put),
    P.REDUCE: _reduce,
    P.PAIRED_SUM: lambda value, a, b: (a + b).sum(value.attributes["axis"]),
    P.ARGMAX: lambda value, x: x.argmax(value.attributes["axis"], keepdim=True),
    **dict.fromkeys((P.ARGSORT, P.SORT), _order),
    P.COMPOSITE: _composite,
    P.MATMUL: _plain(_product),
    P.OFFSET_MATMUL: _offset_matmul,
    **dict.fromkeys((P.CONV, P.DENSE_CONV), _conv),
    P.CONVOLUTION: lambda value, x, kernel: _conv(value, x, kernel.movedim(-1, 0)),
    P.SCALED_CONV: _scaled_conv,
    P.SCALED_MATMUL: lambda value, x, y: _rescale(value, _product(x, y)),
    P.DEPTHWISE_CONV: _depthwise_conv,
    **dict.fromkeys((P.POOL, P.POOL2D), _pool),
}
# Computed while the program is built, where the operands are constants. The rest would undo how a weight is stored.
FOLDED = (UNARY | BINARY | VIEWS) - {P.CLZ} | {P.SELECT, P.CLAMP, P.CAST, P.ROUND_TO, P.PAD, P.CONCAT, P.REVERSE}
FOLDED |= {P.REDUCE, P.TAKE, P.ARGSORT}


def evaluate(value: Value, *operands: Any) -> Tensor:
    return REFERENCE[value.kind](value, *operands).to(value.dtype)
