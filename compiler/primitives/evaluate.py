"""What each primitive means, in PyTorch. The builder folds constants with it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from compiler.primitives.value import Value

Tensor = torch.Tensor


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda value, *operands: function(*operands)


def _round_to(value: Value, x: Tensor) -> Tensor:
    limits = torch.iinfo(value.dtype)
    return x.double().round().clamp(limits.min, limits.max)


def _slice(value: Value, x: Tensor) -> Tensor:
    ranges = zip(value.attributes["starts"], value.shape, value.attributes["steps"], strict=True)
    return x[tuple(slice(start, start + size * step, step) for start, size, step in ranges)]


def _pad(value: Value, x: Tensor, fill: Tensor) -> Tensor:
    return F.pad(x, [amount for pair in reversed(value.attributes["pads"]) for amount in pair], value=fill.item())


def _reduce(value: Value, x: Tensor) -> Tensor:
    reducers: dict[str, Any] = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}
    for axis in value.attributes["axes"]:
        x = reducers[value.attributes["combine"]](x, axis, keepdim=True)
    return x


def _take(value: Value, x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(value.attributes["axis"], indices.flatten().long()).reshape(value.shape)


_SAME_NAME = ["abs", "neg", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal"]
_SAME_NAME += ["sin", "cos", "tanh", "sigmoid", "erf", "add", "sub", "mul", "pow", "atan2", "eq", "gt", "ge"]
_OTHER_NAME = {"max": "maximum", "min": "minimum", "rem": "fmod", "select": "where", "rounded_div": "div"}
_OTHER_NAME |= {"shl": "bitwise_left_shift", "shr": "bitwise_right_shift"}
_OTHER_NAME |= {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}

MEANINGS: dict[str, Callable[..., Tensor]] = {
    **{name: _plain(getattr(torch, name)) for name in _SAME_NAME},
    **{name: _plain(getattr(torch, other)) for name, other in _OTHER_NAME.items()},
    "div": lambda value, a, b: a / b if value.is_float else torch.div(a, b, rounding_mode="trunc"),
    "clamp": lambda value, x: x.clamp(value.attributes["low"], value.attributes["high"]),
    "cast": lambda value, x: x,
    "round_to": _round_to,
    "reshape": lambda value, x: x.reshape(value.shape),
    "transpose": lambda value, x: x.permute(value.attributes["order"]),
    "broadcast": lambda value, x: x.expand(value.shape),
    "slice": _slice,
    "pad": _pad,
    "concat": lambda value, *parts: torch.cat(parts, value.attributes["axis"]),
    "reverse": lambda value, x: x.flip(value.attributes["axis"]),
    "reduce": _reduce,
    "take": _take,
    "argsort": lambda value, x: x.argsort(stable=True, descending=value.attributes["descending"])[:, : value.shape[1]],
}


def evaluate(value: Value, *operands: Any) -> Tensor:
    return MEANINGS[value.kind](value, *operands).to(value.dtype)
