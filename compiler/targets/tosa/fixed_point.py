"""The arithmetic of TOSA's `rescale`, as pure functions."""

import math

from compiler.graph.problems import Refusal

MIN_SHIFT, MAX_SHIFT = 2, 62


def multiplier_and_shift(scale: float, bits: int = 32) -> tuple[int, int]:
    """The closest `multiplier / 2**shift` to a positive scale, with a signed multiplier of that many bits."""
    mantissa, exponent = math.frexp(scale)
    multiplier, shift = round(mantissa * 2 ** (bits - 1)), bits - 1 - exponent
    if multiplier == 2 ** (bits - 1):
        multiplier, shift = multiplier // 2, shift - 1
    if shift > MAX_SHIFT:
        return round(scale * 2**MAX_SHIFT), MAX_SHIFT
    if shift < MIN_SHIFT or scale < 0:
        raise Refusal(f"a ratio of scales of {scale:g} is beyond what `rescale` can apply")
    return multiplier, shift
