"""Whether two ways of running a model in PyTorch agree."""

import torch

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_TOLERANCE = 1e-3
_MASK_MAGNITUDE = 1e30


def nearly_equal(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """Equal but for the order of their sums. Masked values, which would drown the rest, are left out."""
    if expected.shape != actual.shape:
        return False
    tolerance = _TOLERANCE.get(expected.dtype, _FLOAT32_TOLERANCE)
    expected, actual = expected.double(), actual.double()
    real = expected.abs() < _MASK_MAGNITUDE
    return bool((expected - actual)[real].norm() <= tolerance * expected[real].norm())
