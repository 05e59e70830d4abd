"""Embedding bags and strided views at other sizes than the example's, and medians of series with gaps."""

import pytest
import torch
from torch import nn

import compiler
from tests.lowering.integer import support as integer
from tests.support import Function, assert_matches


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(30, 8, mode=mode, padding_idx=3) for mode in ("sum", "mean", "max"))

    def forward(self, ids, offsets):
        return [table(ids, offsets) for table in self.tables]


def bags(count, *starts):
    return torch.randint(30, (count,)), torch.tensor([0, *starts])


@pytest.mark.slow
def test_bags_of_any_number_and_size(tmp_path):
    model, axes = Bags(), {"ids": {0: "ids"}, "offsets": {0: "bags"}}
    bundle = compiler.convert(model, bags(12, 2, 2, 7), target="stablehlo", out_dir=tmp_path / "b", dynamic_axes=axes)
    for args in (bags(21, 0, 5, 5, 20, 21), bags(1), (torch.tensor([3, 3, 4]), torch.tensor([0, 2]))):
        assert_matches(bundle, model, args)


@pytest.mark.slow
def test_bags_in_integers_may_be_larger_than_in_calibration(tmp_path):
    model = Bags()
    bundle = integer.convert(model, [bags(12, 3, 6, 9) for _ in range(6)], tmp_path)
    assert integer.distance(bundle, model, bags(12, 0, 0, 11)) > 35


def frames(x):
    count = (x.shape[1] - 3) // 2
    across = x.T.as_strided((count, 3), (2, 1), x.shape[1])
    return x.as_strided((2, count, 3), (x.shape[1], 2, 1)) + 0, across + 0, x[1].as_strided((count, 2), (2, 1)) + 0


def test_a_strided_view_of_any_length(tmp_path):
    keys = {"target": "stablehlo", "dynamic_axes": {"args_0": {1: "n"}}, "verify": False}
    bundle = compiler.convert(Function(frames), torch.randn(2, 9), out_dir=tmp_path / "b", **keys)
    assert_matches(bundle, frames, (torch.randn(2, 20),))
    with pytest.raises(compiler.UnsupportedError, match="gaps in memory"):
        gappy = Function(lambda x: x[:, ::2].as_strided((x.shape[1] // 2,), (2,)) + 0)
        compiler.convert(gappy, torch.randn(2, 9), out_dir=tmp_path / "b", **keys)


def test_medians_leave_gaps_out(tmp_path):
    def medians(x):
        return x.nanmedian(1).values.nan_to_num(9), x[:2].nanmedian(1).indices, x.nanmedian()

    bundle = compiler.convert(Function(medians), torch.randn(4, 6), target="tosa", out_dir=tmp_path / "b")
    assert_matches(
        bundle,
        medians,
        (torch.randn(4, 6).masked_fill(torch.arange(6) < torch.tensor([[1], [2], [5], [6]]), torch.nan),),
    )
