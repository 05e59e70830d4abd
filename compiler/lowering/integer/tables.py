"""Nonlinear functions, as tables."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from compiler.graph.refusals import Refusal
from compiler.lowering.curves import Curve
from compiler.lowering.integer.builder import IntegerBuilder
from compiler.lowering.integer.fixed import (
    WIDE,
    Fixed,
    Range,
    Tensor,
    add,
    centered,
    fixed,
    per_tensor,
    rescaled,
    stored,
    times,
    unmasked,
)
from compiler.primitives import fixed_point
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

_EXTRA = 2**fixed_point.TABLE_FRACTION_BITS
# The error of a table, against the spread of the function's values.
_GOOD_ERROR, _WORST_ERROR = 2**-10, 2**-6
_BENDS = (4.0, 8.0, 16.0, 32.0)
# Beyond this span of angles, one table of sines has too few entries for each turn.
_FEW_TURNS = 8 * math.pi


@dataclass(frozen=True)
class _Table:
    """Entries for `center - radius` to `center + radius`, and the slopes with which the function goes on from there."""

    center: float
    radius: float
    step: float
    entries: Tensor
    slopes: tuple[float, float] = (0.0, 0.0)

    @staticmethod
    def of(curve: Curve, center: float, radius: float, ceiling: float = math.inf) -> "_Table":
        values = _sampled(curve, center + fixed_point.table_points() * radius / 32768).nan_to_num(0)
        step = (min(float(values.abs().max()), ceiling) or 1.0) / 32767
        return _Table(center, radius, step, fixed_point.table_entries(values / step))

    def __call__(self, x: Tensor) -> Tensor:
        index = ((x - self.center) / self.radius * 32768).round().clamp(-32768, 32767).short()
        beyond = self.slopes[0] * (x + self.radius).clamp(max=0) + self.slopes[1] * (x - self.radius).clamp(min=0)
        return fixed_point.table(index, self.entries) * (self.step / _EXTRA) + beyond


def _sampled(curve: Curve, x: Tensor) -> Tensor:
    return curve(x.float()).double()


def tabulated(b: IntegerBuilder, x: Fixed, curve: Curve) -> Fixed:
    """`curve(x)` by the first table that is accurate over the values that `x` takes."""
    low, high = unmasked(x).observed or (-min(x.bound, _BENDS[-1]), min(x.bound, _BENDS[-1]))
    if x.is_int8:
        low, high = ((end - x.zero) * float(x.scale) for end in (-128, 127))
    points = torch.linspace(low, high, 3001, dtype=torch.float64)
    wanted = _sampled(curve, points)
    points, wanted = points[wanted.isfinite()], wanted[wanted.isfinite()]
    if not len(points):
        raise Refusal("it is not finite on the values that calibration saw")
    spread = max(float(wanted.max() - wanted.min()), float(wanted.abs().max()) / 16, 1e-30)
    errors, ceiling = [], (2 if b.profile.rounds_tables else 4) * float(wanted.abs().max())
    candidates = list(_candidates(curve, low, high, ceiling, x.observed is not None or x.is_int8))
    # Going on as a straight line takes several ops in 32 bits, and int8's steps are too coarse to find where it starts.
    if x.bits <= 16 or x.is_int8:
        candidates.sort(key=lambda table: (any(table.slopes), table.radius > high - low))
    for table in candidates:
        errors.append((float((table(points) - wanted).square().mean().sqrt()) / spread, table))
        if errors[-1][0] < _GOOD_ERROR:
            break
    error, best = min(errors, key=lambda pair: pair[0], default=(math.inf, None))
    if best is None or error > _WORST_ERROR:
        raise Refusal(f"no table follows it closely between {low:.3g} and {high:.3g}")

    def narrowing(scale: Tensor, zero: int, dtype: torch.dtype) -> Value | None:
        if dtype != torch.int8 or scale.numel() > 1 or not (x.is_int8 or (x.bits == 8 and x.observed)):
            return None
        # It may be a part of a tensor that is stored in 16 bits for the sake of another user.
        source = stored(b, replace(x, observed=_varying_range(points, wanted, float(scale)), is_stored=False))
        real = _sampled(curve, (torch.arange(-128, 128) - source.zero) * source.scale).nan_to_num(0)
        return b.lookup(source.values, ((real / scale).round() + zero).clamp(-128, 127).to(dtype))

    result = _applied(b, x, best)
    if b.profile.rounds_tables and not any(best.slopes):
        result = fixed(rescaled(b, result, best.step, 0, torch.int16), best.step)
    return replace(result, narrowing=narrowing, error=float((best(points) - wanted).abs().max()))


def _varying_range(points: Tensor, values: Tensor, step: float) -> tuple[float, float]:
    """The range of the points without the ends where the function is flat to half a step, as GELU's left is."""
    first, last = ((values - values[end]).abs().gt(step / 2).nonzero().flatten() for end in (0, -1))
    if not len(first) or not len(last) or first[0] > last[-1]:
        return float(points[0]), float(points[-1])
    return float(points[first[0] - 1]), float(points[last[-1] + 1])


def _candidates(curve: Curve, low: float, high: float, ceiling: float, is_calibrated: bool) -> Iterator[_Table]:
    """Activation functions are straight beyond a small range, so that outliers need not coarsen their tables."""
    for radius in _BENDS:
        slopes = [_straight_slope(curve, side * radius) for side in (-1, 1)]
        if slopes[0] is not None and slopes[1] is not None:
            yield replace(_Table.of(curve, 0, radius), slopes=(slopes[0], slopes[1]))
            break
    for margin in (4, 2, 1.25, 1) if is_calibrated else ():
        radius = (high - low) / 2 * margin or 1.0
        is_near_zero = max(-low, high) <= radius
        yield _Table.of(curve, 0 if is_near_zero else (low + high) / 2, radius, ceiling)


def _straight_slope(curve: Curve, start: float) -> float | None:
    x = start * torch.logspace(0, 3, 200, dtype=torch.float64)
    y = _sampled(curve, x)
    slope = float((y[-1] - y[0]) / (x[-1] - x[0]))
    slope = 0.0 if abs(slope) < 1e-6 else slope
    return slope if torch.allclose(y, y[0] + slope * (x - start), rtol=2e-5, atol=2e-5) else None


def _applied(b: IntegerBuilder, x: Fixed, table: _Table) -> Fixed:
    index = rescaled(b, add(b, x, -table.center) if table.center else x, table.radius / 32768, 0, torch.int16)
    result = fixed(b.interpolate(index, table.entries), table.step / _EXTRA, 32767 * _EXTRA)
    for side, slope in zip((-1, 1), table.slopes, strict=True):
        if slope and x.bound > table.radius:
            edge = b.const((side * table.radius / x.scale).round().clamp(-(2**30), 2**30).int())
            beyond = (b.maximum if side > 0 else b.minimum)(centered(b, x), edge) - edge
            result = add(b, result, times(b, Fixed(beyond, x.scale, x.limit), slope))
    return result


def exponential(b: IntegerBuilder, x: Fixed) -> Fixed:
    """The exponential of values that are at most zero."""
    table = _Table.of(lambda x: x.clamp(max=0).exp(), 0, 16)
    return _applied(b, x, table)


def spans_many_turns(angles: Range | None) -> bool:
    return angles is not None and angles[1] - angles[0] > _FEW_TURNS


def periodic(b: IntegerBuilder, x: Fixed, curve: Curve) -> Fixed:
    """A sine or a cosine of any angle. With 65,536 steps to a turn, the low 16 bits index the table of one turn."""
    step = 2 * math.pi / 65536
    if x.reach(2) > WIDE * step:
        raise Refusal(f"its angles reach {x.reach(1):.3g}, more turns than 32 bits can count")
    within_turn = rescaled(b, unmasked(x), step, 0, torch.int32) & 65535
    index = b.requantize(within_turn - 32768, torch.ones(1), 0, torch.int16)
    table = _Table.of(curve, math.pi, math.pi)
    return fixed(b.interpolate(index, table.entries), table.step / _EXTRA, 32767 * _EXTRA)


def _mantissa(b: IntegerBuilder, x: Value, step: int) -> tuple[Value, Value]:
    """For `x >= 1`: a shift, by a multiple of `step`, that takes it near 2**31, and that result as a table's index."""
    shift = (b.unary(P.CLZ, x) - 1) & -step
    return shift, b.requantize(((x << shift) >> 15) - 32768, torch.ones(1), 0, torch.int16)


def _fractions() -> Tensor:
    """What each entry of a table stands for, as a share of 2**31, when `_mantissa` makes the index."""
    return (fixed_point.table_points() + 32768).clamp(min=1) / 65536


def inverse_root(b: IntegerBuilder, x: Fixed, degree: int, least: float) -> Fixed:
    """`x ** (-1 / degree)` for a degree of 1 or 2, with `x` taken to be at least `least`."""
    x = per_tensor(b, unmasked(x))
    floor = min(max(int(least / float(x.scale)), 1), 2**30)
    shift, index = _mantissa(b, b.maximum(centered(b, x), floor), degree)
    root = b.interpolate(index, fixed_point.table_entries(_fractions() ** (-1 / degree) * 2**14))  # up to 2**22
    most = (31 - floor.bit_length()) // degree
    values = b.shift_right(root << 8, most - (shift >> (degree - 1)))
    scale = 2.0 ** (most - 29) * (2**31 * float(x.scale)) ** (-1 / degree)
    return fixed(values, scale, 2**30)


def logarithm(b: IntegerBuilder, x: Fixed) -> Fixed:
    x = per_tensor(b, unmasked(x))
    shift, index = _mantissa(b, b.maximum(centered(b, x), 1), 1)
    octave = 2**14 * _EXTRA
    values = b.interpolate(index, fixed_point.table_entries(_fractions().log2() * 2**14)) - shift * octave
    return add(b, fixed(values, math.log(2) / octave, 32 * octave), math.log(2**31 * float(x.scale)))
