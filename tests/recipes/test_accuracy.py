"""Each technique has to beat plain rounding on the kind of model that it is for."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import compiler
from compiler import conversion
from compiler.common.agreement import sqnr
from compiler.data.batches import Batch
from compiler.data.metrics import Agreement, EveryOutput, Perplexity
from compiler.errors import ConversionError
from compiler.formats.matrices import quantize_matrix, restored
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.interpreter import run
from compiler.graph.layers import find_sites, prepared
from compiler.lowering.plan import Layer, Plan
from compiler.quantize import histogram
from compiler.quantize.calibration import calibrate
from compiler.quantize.drafting import Drafter
from compiler.quantize.planner import Planner
from compiler.quantize.rewrite import apply_plan, with_plan
from compiler.spec.recipes import INT4_GROUPS, INT8_CHANNELS, RECIPES
from compiler.spec.variant import Variant
from tests.support import disturbed


def calls(make, count=24):
    return [(make(),) for _ in range(count)]


def planned(model, calibration, recipe, max_loss=None):
    variant = Variant.of(quantize=recipe, max_loss=max_loss)
    subject = subject_from_module(model, calibration[0], None, variant, calibration)
    return conversion.quantize(subject, variant), conversion.capture_program(subject.calibration_program)


def fit_of(graph, batches, metric, folder):
    sites = list(find_sites(graph).values())
    (fit,) = calibrate(graph, sites, batches, metric, RECIPES["fp16"], folder).fits.values()
    return fit


def decibels(graph, model, x):
    return sqnr(model(x).detach().numpy(), run(graph, [x])["output_0"].numpy())


def with_outlier_channels():
    torch.manual_seed(0)
    model = disturbed(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)), 0.02)
    with torch.no_grad():
        for before, after in ((0, 1), (1, 3)):
            model[before].weight[:2] *= 100
            model[after].weight[:, :2] /= 100
    return model


@pytest.mark.parametrize("recipe", ["int8-dynamic", "int8-static"])
def test_smoothing_removes_outliers_at_no_cost(recipe, tmp_path):
    model, x = with_outlier_channels(), torch.randn(64, 64)
    plan, graph = planned(model, calls(lambda: torch.randn(64, 64)), recipe)
    plain = Drafter(RECIPES["int8-dynamic"], list(find_sites(prepared(graph)).values()), {}, tmp_path).plan()
    smooth = apply_plan(plan, {"main": graph})["main"]
    assert decibels(smooth, model, x) > decibels(with_plan(plain, prepared(graph)), model, x) + 12
    assert not any("aten.mul" in str(node.op) for node in smooth.nodes)


def test_bias_correction_takes_out_the_mean_error():
    torch.manual_seed(0)
    model, x = nn.Linear(256, 64), torch.randn(64, 256) + 10
    plan, graph = planned(model, calls(lambda: torch.randn(64, 256) + 10), "int8-weight")
    corrected = decibels(apply_plan(plan, {"main": graph})["main"], model, x)
    for layer in plan.layers.values():
        layer.correction = None
    assert corrected > decibels(apply_plan(plan, {"main": graph})["main"], model, x) + 12


def test_range_clips_an_outlier_only_if_it_does_not_matter():
    torch.manual_seed(0)
    values, weights = torch.cat([torch.randn(5000, 1), torch.tensor([[200.0]])]), torch.ones(5001, 1)

    def high(importance):
        weights[-1], counts = importance, torch.zeros(1, histogram.BINS)
        histogram.add(counts, values, weights)
        return histogram.best_range(histogram.pooled(counts), float(values.min()), 200.0)[1]

    assert high(1e-6) < 10 and high(1.0) == 200


def test_padding_is_left_out_of_the_statistics(tmp_path):
    x = torch.randn(1, 6, 4)
    x[:, 4:] = 1000
    subject = subject_from_module(nn.Linear(4, 4), x, None, Variant())
    graph = prepared(conversion.capture_program(subject.calibration_program))
    batch = Batch((x,), (torch.arange(6)[None] < 4,))
    assert max(map(abs, fit_of(graph, [batch], subject.data().metric, tmp_path).reach)) == x[0, :4].abs().max()


def test_channels_that_calibration_never_lit_are_not_clipped(tmp_path):
    torch.manual_seed(0)
    head = nn.Linear(512, 512)

    def features(channel):
        return (0.05 * torch.rand(1, 512) + 10 * torch.eye(512)[channel],)

    keys = {"quantize": "int8-static", "calibration": [features(channel) for channel in range(24)], "max_loss": None}
    bundle = compiler.convert(head, features(0), target="stablehlo", out_dir=tmp_path, **keys)
    (x,) = features(400)
    (found,) = bundle.run(input=x).values()
    assert torch.cosine_similarity(torch.tensor(found), head(x)).item() > 0.995


def test_a_classifier_weighs_the_samples_that_it_is_sure_of_too(tmp_path):
    head = nn.Linear(2, 2, bias=False)
    head.weight.data = torch.eye(2)
    graph = prepared(
        conversion.capture_program(subject_from_module(head, torch.ones(1, 2), None, Variant()).calibration_program)
    )
    graph.outputs = {"logits": next(iter(graph.outputs.values()))}

    def weight(margin):
        batches = [Batch((torch.tensor([[margin, 0.0]]),), ())] * 200
        return fit_of(graph, batches, Agreement(), tmp_path).activation_cost / margin**2

    assert weight(9.0) == pytest.approx(weight(0.1), rel=0.25)


@pytest.mark.parametrize(("metric", "aim"), [(Agreement(), 0.05), (None, 0.05), (Perplexity(), 0.02)])
def test_static_ranges_leave_a_wider_margin_only_for_perplexity(metric, aim, tmp_path):
    calibration, variant = calls(lambda: torch.randn(4, 8)), Variant.of(quantize="int8-static")
    subject = subject_from_module(nn.Linear(8, 8), calibration[0], None, variant, calibration)
    data = replace(subject.data(), metric=EveryOutput(metric))
    graph = conversion.capture_program(subject.calibration_program)
    assert Planner(graph, data, variant, tmp_path, {}).aim(0.1) == pytest.approx(aim)


class Spiky(nn.Module):
    """One layer's input varies in size by token, which no single scale and no smoothing can serve."""

    def __init__(self, spiky):
        super().__init__()
        self.layers, self.spiky = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(8)), spiky
        for layer in self.layers:
            nn.init.orthogonal_(layer.weight)
        self.register_buffer("sizes", torch.logspace(0, 4, 16)[:, None])

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x * self.sizes) / self.sizes if index in self.spiky else layer(x)
        return x


def convert_spiky(spiky, folder, **keys):
    torch.manual_seed(0)
    data = calls(lambda: torch.randn(16, 32), 48)
    keys |= {"target": "stablehlo", "quantize": "int8-static", "calibration": data}
    return compiler.convert(Spiky(spiky), data[0], out_dir=folder, **keys)


def test_search_raises_only_the_layer_at_fault(tmp_path):
    bundle = convert_spiky([5], tmp_path)
    report = bundle.manifest["quantization"]
    assert bundle.status == "verified" and report["quality"]["loss"] < 0.015
    assert [(row["name"], row["precision"]) for row in report["raised"]] == [("layers.5", "int8-weight")]
    assert "activations" in report["raised"][0]["reason"]
    assert max(report["layers"], key=lambda layer: layer["sensitivity"])["name"] == "layers.5"


def test_a_budget_out_of_reach_is_degraded(tmp_path):
    bundle = convert_spiky(range(8), tmp_path)
    report = bundle.manifest["quantization"]
    assert bundle.status == "degraded" and "over the budget of 3.0%. Try" in report["message"]
    assert report["quantized_share"]["layers"] > 0.5


def test_no_budget_means_no_search(tmp_path):
    bundle = convert_spiky([5], tmp_path, max_loss=None)
    report = bundle.manifest["quantization"]
    assert (bundle.status, report["raised"]) == ("verified", []) and report["quality"]["loss"] > 0.03


def test_fp16_overflow_is_kept_in_float():
    torch.manual_seed(0)
    model = Spiky([2])
    model.sizes *= 1000
    plan, _ = planned(model, calls(lambda: torch.randn(16, 32)), "fp16", max_loss=0.01)
    assert [row.name for row in plan.report.raised] == ["layers.2"] and plan.report.message is None


def test_a_plan_survives_the_disk_and_must_match(tmp_path):
    model, x = with_outlier_channels(), torch.randn(64, 64)
    plan, graph = planned(model, calls(lambda: torch.randn(64, 64), 8), "int4-weight")
    plan.save(tmp_path)
    loaded = Plan.load(tmp_path)
    torch.testing.assert_close(
        *(run(apply_plan(p, {"main": graph})["main"], [x]) for p in (plan, loaded)), rtol=0, atol=0
    )
    loaded.layers["gone:linear:0"] = Layer()
    with pytest.raises(ConversionError, match="layers that no program has: gone"):
        apply_plan(loaded, {"main": graph})


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.integers(1, 5),
    st.sampled_from([1, 7, 8, 48, 64]),
    st.floats(-12, 4),
    st.sampled_from([INT8_CHANNELS, INT4_GROUPS]),
)
def test_rounding_error_is_bounded_at_any_scale(rows, columns, exponent, scheme):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns)) * 10**exponent
    weight[0] = 0
    stored = quantize_matrix(weight, scheme)
    error = (restored(stored) - weight).abs().amax(1)
    assert (error <= weight.abs().amax(1) * (0.501 / 127 if stored.scheme == INT8_CHANNELS else 0.4) + 1e-7).all()
    assert not restored(stored)[0].any()
