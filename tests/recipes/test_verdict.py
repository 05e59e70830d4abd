"""When a measured loss makes a bundle degraded."""

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler import conversion
from compiler.data.batches import Data
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.quantize.quality import judge
from compiler.spec.quality import Judgement, Quality
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant


def judged(quality, max_loss=0.02, source="user"):
    return judge(quality, Data([], [], None, source, source), max_loss, "Try this.")


def test_a_loss_over_the_budget_is_over_it_on_few_samples_and_asks_for_more():
    unsure = judged(Quality("accuracy", 0.875, 0.625, 0.29, (-0.14, 0.72), 8))
    assert unsure.verdict == "over" and "With 8 samples" in unsure.message and "more `evaluation`" in unsure.message
    sure = judged(Quality("accuracy", 0.875, 0.625, 0.29, (0.2, 0.4), 800))
    assert sure.verdict == "over" and "at least 20.0%" in sure.message and "`evaluation`" not in sure.message


@pytest.mark.parametrize(
    ("max_loss", "source", "verdict"),
    [(0.3, "user", "within"), (0.3, "built-in", "within"), (None, "user", "unjudged"), (0.01, "synthetic", "unjudged")],
)
def test_only_real_data_and_a_budget_give_a_verdict(max_loss, source, verdict):
    judgement = judged(Quality("cosine", 1, 0.8, 0.2, (0.1, 0.4), 50), max_loss, source)
    assert (judgement.verdict, judgement.message) == (verdict, None)
    older = {key: value for key, value in msgspec.to_builtins(judgement).items() if key != "verdict"}
    assert msgspec.convert(older, Judgement).verdict == verdict


def test_the_tasks_own_measure_is_shown_until_another_is_over_the_budget():
    own = Quality("accuracy", 0.9, 0.9, 0.0, (0, 0.1), 50)
    other = Quality("explained variance", 1, 0.9, 0.05, (0.04, 0.06), 50, output="depth")
    worst = msgspec.structs.replace(other, outputs=(own, other))
    assert judged(worst, 0.1).quality.metric == "accuracy"
    assert judged(worst, None).quality.output == "depth"
    assert judged(worst).message.startswith("explained variance of depth went from 1 to 0.9")


def test_a_ruined_output_far_from_zero_is_not_verified(tmp_path):
    torch.manual_seed(0)
    spread, model = torch.tensor([3000.0] + [1.0] * 15), nn.Linear(16, 2)
    model.weight.data, model.bias.data = torch.randn(2, 16) / spread, torch.full((2,), 2900.0)
    rows = torch.randn(20, 16) * spread
    np.savez(tmp_path / "rows.npz", input=rows.numpy())
    keys = {"quantize": "int8-dynamic", "evaluation": tmp_path / "rows.npz"}
    bundle = compiler.convert(model, (rows[:1],), target="tosa", out_dir=tmp_path / "bundle", **keys)
    assert (bundle.status, bundle.manifest["quantization"]["verdict"]) == ("degraded", "over")


def with_an_income(rows):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(rows, 32)
    x[:, 0] = 1e4 * (1 + torch.rand(rows))
    model[0].weight.data[:, 0] *= 1e-5
    return model, x


def report_of(model, example, calibration=None, recipe="int8-dynamic", **keys):
    variant = Variant.of(quantize=recipe, **{"max_loss": RECIPES[recipe].max_loss} | keys)
    return conversion.quantize(subject_from_module(model, (example,), None, variant, calibration), variant).report


@pytest.mark.parametrize("rows", [1, 16])
def test_a_loss_on_the_example_is_over_the_budget(rows):
    report = report_of(*with_an_income(rows))
    assert (report.verdict, report.quality.data) == ("over", "user") and "on the example" in report.message
    assert report_of(*with_an_income(rows), max_loss=None).verdict == "unjudged"


def test_a_loss_on_the_only_batch_is_over_the_budget():
    model, x = with_an_income(16)
    report = report_of(model, torch.zeros_like(x), [(x,)], max_loss=1e-12)
    assert report.verdict == "over" and "the only calibration sample" in report.message


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int4-weight"])
def test_a_small_example_neither_clears_a_sound_model_nor_condemns_it_for_an_output_near_zero(recipe):
    torch.manual_seed(0)
    model, x = nn.Linear(64, 5), torch.randn(1, 64)
    model.bias.data[0] -= model(x)[0, 0].detach()
    assert report_of(model, x, recipe=recipe).verdict == "unjudged"
