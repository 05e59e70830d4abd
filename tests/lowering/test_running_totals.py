"""PyTorch keeps a running total of floats in float64, so a long one does not drift."""

import pytest
import torch

from tests.lowering.harness import Case, assert_all_pass
from tests.support import TARGETS, Function, assert_matches, converts


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_running_total_does_not_drift(target):
    turns = torch.rand(3, 20000)
    turns[1, 900] = torch.inf
    assert_all_pass(
        [
            Case("phase", lambda x: x.cumsum(1)[::2, 1000:] % 1, (turns,), of_largest=1.1e-3),
            Case("infinity", lambda x: x.cumsum(1), (turns,)),
        ],
        [target],
    )


@pytest.mark.slow
def test_a_running_total_over_a_long_symbolic_length(tmp_path):
    model = Function(lambda x: ((x.cumsum(1) * 6).sin(), x.logcumsumexp(1)))
    bundle = converts(model, (torch.rand(1, 20000),), "stablehlo", tmp_path, dynamic_axes={"args_0": {1: "n"}})
    assert_matches(bundle, model, (torch.rand(1, 3),))
