"""The pure arithmetic, against the specification's formulas in Python's unbounded integers."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.formats.matrices import restored
from compiler.graph.refusals import Refusal
from compiler.lowering.integer.weights import as_int8
from compiler.primitives import fixed_point

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
int32s = st.integers(-(2**31), 2**31 - 1)
scales = st.floats(-70, 28).map(lambda exponent: 2.0**exponent)


def int32(number):
    return torch.tensor([number], dtype=torch.int32)


@quick
@given(scales)
def test_a_multiplier_and_shift_are_legal_and_nearest(scale):
    multiplier, shift = fixed_point.multiplier_and_shift(scale)
    assert 0 <= multiplier < 2**31
    assert 2 <= shift <= 62
    assert abs(Fraction(scale) * 2**shift - multiplier) <= Fraction(1, 2)
    assert multiplier >= 2**30 or shift == 62


@pytest.mark.parametrize("scale", [2.0**29, -1.0])
def test_a_scale_that_rescale_cannot_apply_is_refused(scale):
    with pytest.raises(Refusal):
        fixed_point.multiplier_and_shift(scale)


@quick
@given(scales)
def test_a_result_below_the_limit_has_an_input_that_the_specification_allows(scale):
    largest = min(int((fixed_point.RESCALE_LIMIT - 1) / scale), 2**31 - 1)
    assert largest < 2 ** (fixed_point.multiplier_and_shift(scale)[1] - 1)


@quick
@given(int32s, scales, st.integers(-128, 127), st.sampled_from([torch.int8, torch.int16, torch.int32]))
def test_rescale_rounds_half_up_and_saturates(value, scale, zero, dtype):
    multiplier, shift = fixed_point.multiplier_and_shift(scale)
    value, zero = value >> max(32 - shift, 0), zero if dtype == torch.int8 else 0
    exact = ((value * multiplier + (1 << (shift - 1))) >> shift) + zero
    found = fixed_point.rescale(int32(value), [multiplier], [shift], 0, zero, dtype)
    assert found.item() == min(max(exact, torch.iinfo(dtype).min), torch.iinfo(dtype).max)


@quick
@given(int32s, int32s, st.integers(32, 62))
def test_a_scaled_product_is_taken_in_64_bits(a, b, shift):
    assert fixed_point.scaled_product(int32(a), int32(b), shift).item() == (a * b + (1 << (shift - 1))) >> shift


@quick
@given(int32s, st.integers(0, 31))
def test_leading_zeros(value, shift):
    assert fixed_point.leading_zeros(int32(value >> shift)).item() == 32 - (value >> shift & 0xFFFFFFFF).bit_length()


@quick
@given(st.integers(0, 2**16), st.integers(-32768, 32767))
def test_a_table_has_legal_slopes_and_interpolates(seed, x):
    entries = fixed_point.table_entries(torch.randn(513, generator=torch.Generator().manual_seed(seed)) * 30000)
    assert entries.int().diff().abs().max() <= 32767
    base, following = entries[(x + 32768) >> 7 :][:2].tolist()
    found = fixed_point.table(torch.tensor([x], dtype=torch.int16), entries)
    assert found.item() == (base << 7) + (following - base) * (x & 127)


@settings(quick, max_examples=20)
@given(st.integers(0, 2**16), st.integers(1, 40), st.integers(0, 255))
def test_weights_that_are_on_a_grid_are_stored_exactly(seed, columns, zero):
    generator = torch.Generator().manual_seed(seed)
    weight = (torch.randint(0, 256, (5, columns), generator=generator) - zero) * torch.rand(5, 1, generator=generator)
    torch.testing.assert_close(sum(map(restored, as_int8(weight))), weight, rtol=1e-5, atol=0)
