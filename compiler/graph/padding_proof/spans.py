"""What is known of the values in one region of a tensor, and what an elementwise op makes of that."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler.graph.intervals import CASTS, COMPARISONS, families, of_type
from compiler.graph.ir import Node, Ref
from compiler.graph.torch_internals import OpFamily, aten

Ends = tuple[float, float]
_UNBOUNDED: Ends = (-math.inf, math.inf)


@dataclass(frozen=True)
class Span:
    low: float = -math.inf
    high: float = math.inf
    # Zero times NaN is not zero, so padding that may be NaN cannot be multiplied away.
    may_be_nan: bool = False
    # Bounds on the value less the unpadded size. They tell a position in the padding from one before it.
    past_end: Ends = _UNBOUNDED
    # A negative number that was added to every value, as an additive mask does.
    shift: float = 0

    @property
    def value(self) -> float | None:
        return self.low if self.low == self.high else None

    @property
    def is_finite(self) -> bool:
        return not self.may_be_nan and self.low < math.inf and self.high > -math.inf

    @property
    def lowered_by(self) -> float:
        return -min(self.shift, self.high, 0)

    @property
    def truth(self) -> bool | None:
        return False if self.value == 0 else True if self.low > 0 or self.high < 0 else None


FINITE, UNKNOWN, NONNEGATIVE, EITHER = Span(), Span(may_be_nan=True), Span(0), Span(0, 1)


def exactly(value: Any) -> Span:
    return UNKNOWN if value != value else Span(float(value), float(value))


def of_data(data: torch.Tensor) -> Span:
    if not data.numel():
        return FINITE
    low, high = (float(end) for end in data.double().aminmax())
    return Span(low, high) if low <= high else UNKNOWN


def join(*spans: Span) -> Span:
    return Span(
        *_hull((x.low, x.high) for x in spans),
        any(x.may_be_nan for x in spans),
        _hull(x.past_end for x in spans),
        -min(x.lowered_by for x in spans),
    )


def finite_from(*spans: Span) -> Span:
    """The result of an op that is defined on all finite values."""
    return FINITE if all(x.is_finite for x in spans) else UNKNOWN


def summed(x: Span) -> Span:
    """The sum of one or more of these values."""
    if not x.is_finite:
        return UNKNOWN
    return Span(x.low if x.low >= 0 else -math.inf, x.high if x.high <= 0 else math.inf)


def plus(x: Span, y: Span) -> Span:
    if x.may_be_nan or y.may_be_nan or not (x.is_finite or y.is_finite or x == y):
        return UNKNOWN
    if not (x.is_finite and y.is_finite):
        return y if x.is_finite else x
    past_end = _meet(_sum(x.past_end, (y.low, y.high)), _sum(y.past_end, (x.low, x.high)))
    return Span(x.low + y.low, x.high + y.high, past_end=past_end, shift=-x.lowered_by - y.lowered_by)


def minus(x: Span, y: Span) -> Span:
    result = plus(x, UNKNOWN if y.may_be_nan else Span(-y.high, -y.low))
    if not result.is_finite:
        return result
    low, high = _meet((result.low, result.high), _sum(x.past_end, (-y.past_end[1], -y.past_end[0])))
    return replace(result, low=low, high=high)


def times(x: Span, y: Span) -> Span:
    for a, b in ((x, y), (y, x)):
        if b.value == 1:
            return a
        if b.is_finite and b.low > 0 and a.value == -math.inf:
            return a
    if not (x.is_finite and y.is_finite):
        return UNKNOWN
    corners = [a * b if a and b else 0.0 for a in (x.low, x.high) for b in (y.low, y.high)]
    shift = min((a.shift * b.low for a, b in ((x, y), (y, x)) if b.low > 0), default=0)
    return Span(min(corners), max(corners), shift=shift)


def _sum(a: Ends, b: Ends) -> Ends:
    return a[0] + b[0], a[1] + b[1]


def _meet(a: Ends, b: Ends) -> Ends:
    return max(a[0], b[0]), min(a[1], b[1])


def _hull(ends: Iterable[Ends]) -> Ends:
    lows, highs = zip(*ends, strict=True)
    return min(lows), max(highs)


def _reciprocal(x: Span) -> Span:
    return Span(1 / x.high, 1 / x.low) if x.truth else UNKNOWN


def elementwise(node: Node, spans: list[Any]) -> Span:
    """The span of an elementwise op's result.

    `spans` is `node.args`, with a span for each tensor and each symbolic number.
    """
    family, dtype = node.op.overloadpacket, node.results[0].dtype
    numbers = [exactly(x) if isinstance(x, int | float) else x for x in spans]
    if family in _SELECTIONS:
        condition, if_true, if_false = (numbers[place] for place in _SELECTIONS[family])
        return {True: if_true, False: if_false, None: join(if_true, if_false)}[condition.truth]
    if dtype.is_complex or any(x.dtype.is_complex for x in node.operands):
        return UNKNOWN
    if all(x.value is not None for x in spans if isinstance(x, Span)) and (found := _at_corners(node, spans)):
        return found
    found = _RULES[family](node, *numbers) if family in _RULES else UNKNOWN
    if dtype.is_floating_point:
        return found
    # An integer is never NaN, but it is truncated, and a narrow one wraps around.
    ends = of_type(dtype) if dtype.itemsize < 4 else _UNBOUNDED
    if found.may_be_nan or found.low < ends[0] or found.high > ends[1]:
        return Span(*ends)
    low, high = (end if math.isinf(end) else math.trunc(end) for end in (found.low, found.high))
    return replace(found, low=low, high=high)


def _at_corners(node: Node, spans: list[Any], in_floats: bool = False) -> Span | None:
    """The op itself, on the ends of its operands' spans."""

    def ends(given: Any, span: Any) -> list[Any]:
        if not isinstance(span, Span):
            return [span]
        dtype = given.dtype if isinstance(given, Ref) and not in_floats else torch.float64
        return [torch.tensor(end, dtype=torch.float64).to(dtype) for end in {span.low, span.high}]

    try:
        corners = itertools.product(*map(ends, node.args, spans))
        return join(*(exactly(node.op(*corner, **node.kwargs).item()) for corner in corners))
    except RuntimeError:  # such as an integer division by zero
        return None


def _monotone(node: Node, *numbers: Any) -> Span:
    spans = [span if isinstance(given, Ref) or not isinstance(given, int | float) else given
             for given, span in zip(node.args, numbers, strict=True)]  # fmt: skip
    if any(x.may_be_nan for x in spans if isinstance(x, Span)):
        return UNKNOWN
    found = _at_corners(node, spans, in_floats=True) or UNKNOWN
    if node.op.overloadpacket in (aten.maximum, aten.clamp):  # to the float minimum, which a mask may have passed
        return replace(found, shift=-min(x.lowered_by for x in numbers[:2] if x is not None))
    return found


def _add(node: Node, x: Span, y: Span, alpha: Span | None = None) -> Span:
    x, y = (y, x) if node.op.overloadpacket is aten.rsub else (x, y)
    scale = node.kwargs.get("alpha", 1)
    y = times(y, alpha or (exactly(scale) if isinstance(scale, int | float) else FINITE))
    return plus(x, y) if node.op.overloadpacket is aten.add else minus(x, y)


def _compare(node: Node, x: Span, y: Span) -> Span:
    difference, name = minus(x, y), node.op.overloadpacket.__name__
    low, high = difference.low, difference.high
    signs = {sign for sign, possible in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if possible}
    true_at = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}[name]
    return Span(signs <= true_at, bool(signs & true_at))


def _logical(absorbing: bool, node: Node, *operands: Span) -> Span:
    if node.results[0].dtype != torch.bool:
        return exactly(0) if not absorbing and any(x.value == 0 for x in operands) else FINITE
    truths = {x.truth for x in operands}
    return exactly(absorbing) if absorbing in truths else EITHER if None in truths else exactly(not absorbing)


def _cast(node: Node, x: Span, *_: Any) -> Span:
    if node.results[0].dtype != torch.bool:
        return x
    return EITHER if x.truth is None else exactly(x.truth)


def _multiply(node: Node, x: Span, y: Span) -> Span:
    return _power(node, x, exactly(2)) if node.args[0] is node.args[1] else times(x, y)


def _divide(node: Node, x: Span, y: Span) -> Span:
    quotient = times(x, _reciprocal(y))
    return finite_from(quotient) if node.kwargs or node.op.overloadpacket is not aten.div else quotient


def _power(node: Node, x: Span, exponent: Span) -> Span:
    power = exponent.value
    if not (x.is_finite and exponent.is_finite):
        return UNKNOWN
    if x.low > 0:
        return NONNEGATIVE if power is None or power < 0 else Span(min(x.low, 1) ** power)
    if power is None or power < 0 or (x.low < 0 and power % 1):
        return UNKNOWN
    return NONNEGATIVE if x.low >= 0 or power % 2 == 0 else FINITE


def _within(span: Span) -> Callable[..., Span]:
    return lambda node, x, *_: span if x.is_finite else UNKNOWN


# The places of the condition, and of the values where it holds and where it does not.
_SELECTIONS = {aten.where: (0, 1, 2), aten.masked_fill: (1, 2, 0)}
_RULES: dict[OpFamily, Callable[..., Span]] = {
    **dict.fromkeys((*CASTS, aten.to), _cast),
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(families("add sub rsub"), _add),
    **dict.fromkeys(families("div floor_divide remainder fmod"), _divide),
    **dict.fromkeys(families("bitwise_and __and__ logical_and"), functools.partial(_logical, False)),
    **dict.fromkeys(families("bitwise_or __or__ logical_or"), functools.partial(_logical, True)),
    **dict.fromkeys(families("relu neg exp exp2 expm1 sigmoid tanh erf sqrt floor ceil round trunc sign"), _monotone),
    **dict.fromkeys(families("maximum minimum clamp hardtanh atan asinh"), _monotone),
    **dict.fromkeys(families("log log2 log10 rsqrt"), lambda node, x: _monotone(node, x) if x.low > 0 else UNKNOWN),
    **dict.fromkeys(families("gelu silu mish elu leaky_relu erfc atan2 hypot"), _within(FINITE)),
    **dict.fromkeys(families("sin cos"), _within(Span(-1, 1))),
    aten.log1p: lambda node, x: _monotone(node, x) if x.low > -1 else UNKNOWN,
    aten.abs: _within(NONNEGATIVE),
    aten.reciprocal: lambda node, x: _reciprocal(x),
    aten.mul: _multiply,
    aten.pow: _power,
}
