"""64-bit integer arithmetic on tensors of 32 bits.

A number is a list of limbs, the least first, and each limb is a tensor or a Python integer. The last limb has the sign.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.graph.intervals import Interval
from compiler.graph.passes.building import Term
from compiler.graph.torch_internals import aten

Limbs = list[Any]

# So few that the five products of one column add up within 32 bits.
BITS = 13
_BASE, _WORD_BITS = 1 << BITS, 64
# This many limbs can be summed, and a divisor up to this takes a whole limb at each step.
HEADROOM = 1 << (30 - BITS)


def width(values: Interval) -> int:
    """The bits that these values need, with the sign."""
    return min(max(~int(values.low), int(values.high), 0).bit_length() + 1, _WORD_BITS)


def _count(bits: int) -> int:
    return -(-bits // BITS)


def _is_zero(limb: Any) -> bool:
    return isinstance(limb, int) and limb == 0


def _sum(parts: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, [part for part in parts if not _is_zero(part)] or [0])


def carried(parts: Limbs, count: int) -> Limbs:
    """`count` limbs of the number that the parts add up to, or of its low bits if there are more parts."""
    limbs, carry = [], 0
    for place in range(count):
        whole = _sum([*parts[place : place + 1], carry])
        limbs.append(whole & (_BASE - 1) if place < count - 1 else whole)
        carry = whole >> BITS
    return limbs


def wrapped(parts: Limbs, bits: int) -> Limbs:
    """The number's low `bits`, as a signed number. At 64, this is the overflow of PyTorch's own integers."""
    *lower, top = carried(parts, _count(bits))
    half = 1 << (bits - 1) % BITS
    return [*lower, ((top + half) & (2 * half - 1)) - half]


def split(x: Any, values: Interval) -> Limbs:
    return carried([x], _count(width(values)))


def low_word(x: Sequence[Term]) -> Term:
    """The low 32 bits, as a signed number."""
    word = functools.reduce(operator.or_, (limb << BITS * place for place, limb in enumerate(x[: _count(32)])))
    return word.to(torch.int32).to(torch.int64)


def from_float(x: Term) -> Limbs:
    """Truncated. Each step is exact, since it only scales by a power of two or takes off leading bits."""
    x = x if x.dtype == torch.float64 else x.to(torch.float32)
    size = x.apply(aten.abs.default).apply(aten.clamp.default, None, 2.0 ** (_WORD_BITS - 1))
    above = [(size * float(_BASE**-place)).apply(aten.floor.default) for place in range(_count(_WORD_BITS) + 1)]
    sign = 1 - 2 * (x < 0).to(torch.int64)
    return [(own - higher * _BASE).to(torch.int64) * sign for own, higher in itertools.pairwise(above)]


def to_float(x: Sequence[Term]) -> Term:
    return functools.reduce(lambda high, limb: high * _BASE + limb, [limb.to(torch.float32) for limb in x[::-1]])


def add(x: Limbs, y: Limbs) -> Limbs:
    """This, `subtract` and `multiply` give parts, which still have to be carried."""
    return [_sum(pair) for pair in itertools.zip_longest(x, y, fillvalue=0)]


def subtract(x: Limbs, y: Limbs) -> Limbs:
    return add(x, [limb * -1 for limb in y])


def multiply(x: Limbs, y: Limbs) -> Limbs:
    columns: list[list[Any]] = [[] for _ in range(min(len(x) + len(y) - 1, _count(_WORD_BITS)))]
    for (i, a), (j, b) in itertools.product(enumerate(x), enumerate(y)):
        if i + j < len(columns) and not (_is_zero(a) or _is_zero(b)):
            columns[i + j].append(a * b)
    return list(map(_sum, columns))


def each(function: Callable[..., Any], *numbers: Limbs) -> Limbs:
    """`function` of the numbers' first limbs, of their second limbs, and so on."""
    count = max(map(len, numbers))
    return list(map(function, *(x if len(x) == count else carried(x, count) for x in numbers)))


def select(condition: Term, x: Limbs, y: Limbs) -> Limbs:
    return each(lambda a, b: condition.builder.term(a).where(condition, b), x, y)


def less(x: Limbs, y: Limbs) -> Term:
    return carried(subtract(x, y), max(len(x), len(y)))[-1] < 0


def equal(x: Sequence[Term], y: Limbs) -> Term:
    return functools.reduce(operator.and_, each(lambda a, b: x[0].builder.term(a).equals(b), list(x), y))


def power_of_two(exponent: Term) -> Limbs:
    """`2 ** exponent` in limbs, or 0 for an exponent that is negative or beyond them."""
    bit = exponent.builder.term(1) << exponent % BITS
    return [bit.where((exponent // BITS).equals(place), 0) for place in range(_count(_WORD_BITS))]


def short_division(x: Limbs, divisor: Any) -> tuple[Limbs, Limbs]:
    """The floored quotient and the remainder, for a divisor from 1 to `HEADROOM`."""
    quotient, rest = list[Any](), 0
    for limb in x[::-1]:
        part = _sum([rest * _BASE, limb])
        quotient.insert(0, part // divisor)
        rest = part - quotient[0] * divisor
    return quotient, [rest]


def long_division(x: Sequence[Term], bits: int, divisor: Limbs) -> tuple[Limbs, Limbs]:
    """The quotient and remainder of `x` by any positive divisor, found one bit at a time.

    This is non-restoring division: a remainder that has become negative gets the divisor added in the next step.
    """
    quotient: Limbs = [0] * _count(bits)
    rest = carried([x[-1] >> 31], len(divisor))
    for position in reversed(range(bits)):
        place = min(position // BITS, len(x) - 1)
        bit, sign = (x[place] >> position - place * BITS) & 1, (rest[-1] >> 31) | 1
        parts = [own * 2 - sign * part for own, part in zip(rest, divisor, strict=True)]
        rest = carried(add(parts, [bit]), len(divisor))
        quotient[position // BITS] += sign * (1 << position % BITS)
    overshot = rest[-1] >> 31
    return add(quotient, [overshot]), add(rest, [part & overshot for part in divisor])
