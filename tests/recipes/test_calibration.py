"""Calibration works a block at a time, goes on after a kill, and says when it had to fall back."""

import pytest
import torch
from torch import nn

import compiler
from compiler import conversion
from compiler.data.batches import Batch
from compiler.formats import gptq
from compiler.formats.matrices import restored
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph import blocks
from compiler.graph.interpreter import run, run_each
from compiler.quantize import calibration, rewrite
from compiler.quantize import planner as planning
from compiler.quantize.plans import make_plan
from compiler.spec.variant import Variant
from tests.support import assert_matches, disturbed


class Tied(nn.Module):
    """Residual layers between an embedding and a head that share a weight, with an output from the middle."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(96, 32)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(4)
        )

    def forward(self, ids):
        x, scale = self.embedding(ids), (ids % 2 + 1).float()[..., None]
        states = [x := x + layer(x) * scale for layer in self.layers]
        return {"logits": x @ self.embedding.weight.t() / 8, "middle": states[1]}


@pytest.fixture(scope="module")
def tied():
    torch.manual_seed(0)
    calls = [(torch.randint(96, (2, 16)),) for _ in range(12)]
    subject = subject_from_module(disturbed(Tied(), 0.05), calls[0], None, Variant(), calls)
    return conversion.capture_program(subject.calibration_program), subject


def plan_of(tied, recipe, resume=None):
    return make_plan(*tied, Variant.of(quantize=recipe), resume)


@pytest.mark.parametrize("limit", [1, 5000, 30000, 10**9])
def test_blocks_in_a_row_are_the_graph(tied, limit):
    graph, subject = tied
    calls = [batch.inputs for batch in subject.data().calibration[:3]]
    parts = blocks.split(graph, lambda node: sum(map(blocks.size_in_bytes, node.results)), limit)
    assert (len(parts) > 1) == (limit < 10**9)
    edge = calls
    for part in parts:
        outputs = list(run_each(part, edge))
        edge = [list(each.values()) for each in outputs]
    torch.testing.assert_close(outputs, [run(graph, inputs) for inputs in calls])


@pytest.mark.parametrize("recipe", ["int4-weight", "int8-static"])
def test_many_blocks_give_the_plan_of_one(tied, recipe, monkeypatch):
    # The noise is drawn from the same generator as the sampled tokens, of which a block has its own number.
    monkeypatch.setattr(torch, "multinomial", lambda weights, count, *_, **__: torch.arange(count) % len(weights))
    whole = plan_of(tied, recipe)
    monkeypatch.setattr(calibration, "_BLOCK_BYTES", 100_000)
    split = plan_of(tied, recipe)
    assert not split.warnings
    for one, many in zip(whole.report.layers, split.report.layers, strict=True):
        assert many.sensitivity == pytest.approx(one.sensitivity, rel=0.01)
    for key, weight in whole.weights.items():
        assert (restored(weight) != restored(split.weights[key])).float().mean() < 0.02


def test_a_killed_calibration_goes_on_from_its_last_block(tied, monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "_BLOCK_BYTES", 100_000)
    observe, visited = calibration._Calibrator._observe, []

    def dying(self, index, carried):
        visited.append(index)
        observe(self, index, carried)
        if len(visited) == 3:
            raise KeyboardInterrupt

    expected = plan_of(tied, "int4-weight")
    monkeypatch.setattr(calibration._Calibrator, "_observe", dying)
    with pytest.raises(KeyboardInterrupt):
        plan_of(tied, "int4-weight", tmp_path)
    resumed = plan_of(tied, "int4-weight", tmp_path)
    last = visited[0]
    assert visited == [last, last - 1, last - 2, *range(last - 2, -1, -1)]
    assert resumed.report == expected.report
    assert all(torch.equal(weight.values, resumed.weights[key].values) for key, weight in expected.weights.items())

    next(tmp_path.rglob("fits-1.safetensors")).write_bytes(b"")
    assert plan_of(tied, "int4-weight", tmp_path).report == expected.report

    visited.clear()
    with pytest.raises(KeyboardInterrupt):  # another recipe starts afresh in the same folder
        plan_of(tied, "int8-static", tmp_path)


@pytest.mark.parametrize("change", ["bias", "norm", "one weight", "activation", "eps"])
def test_a_calibration_does_not_take_over_the_work_for_another_model(change, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 16))
    calls = [(torch.randn(8, 16),) for _ in range(6)]

    def input_scale(folder):
        subject = subject_from_module(model, calls[0], None, Variant(), calls)
        plan = plan_of((conversion.capture_program(subject.calibration_program), subject), "int8-static", folder)
        return plan.layers["3:linear:0"].scale

    before = input_scale(tmp_path)
    model[0].bias.data[1] += 9 * (change == "bias")
    model[1].weight.data *= 1 + (change == "norm")
    model[0].weight.data[1, 1] += 9 * (change == "one weight")
    model[1].eps += change == "eps"
    model[2] = nn.Tanh() if change == "activation" else model[2]
    assert input_scale(tmp_path) == input_scale(None) != before


def test_quality_is_that_of_the_graph_that_ships(tied, monkeypatch):
    good = plan_of(tied, "int8-weight").report.quality.loss
    monkeypatch.setattr(rewrite, "absorb_factors", lambda graph, _: _without_first_residual(graph))
    assert plan_of(tied, "int8-weight").report.quality.loss > 10 * good + 0.01


def _without_first_residual(graph):
    node = next(
        node for node in graph.nodes if node.op is torch.ops.aten.add.Tensor and len(node.results[0].shape) == 3
    )
    graph.substitute({node.results[0]: node.args[1]})
    return graph


def test_a_parameter_named_smoothing_is_left_alone(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 32)
            self.smoothing = nn.Parameter(torch.randn(32))

        def forward(self, x):
            return self.last(self.first(x).relu() * self.smoothing)

    torch.manual_seed(0)
    model, example = Net(), (torch.randn(8, 32),)
    bundle = compiler.convert(model, example, target="stablehlo", out_dir=tmp_path, quantize="int8-weight")
    assert_matches(bundle, model, example, 35)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(lambda x: x.argmax(-1), "no float output has a gradient"), (lambda x: x // 0.01, "the backward pass failed")],
)
def test_a_backward_pass_that_gives_nothing_is_a_warning_in_the_manifest(ending, cause, tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return ending(super().forward(x))

    torch.manual_seed(0)
    calls = [(torch.randn(8, 32),) for _ in range(6)]
    keys = {"quantize": "int8-weight", "calibration": calls, "max_loss": None, "verify": False}
    bundle = compiler.convert(Net(32, 16), calls[0], target="stablehlo", out_dir=tmp_path, **keys)
    assert any(cause in warning for warning in bundle.manifest["warnings"])


def test_gptq_reaches_layers_wider_than_a_span_and_says_when_it_cannot(monkeypatch):
    torch.manual_seed(0)
    model, mixing = nn.Linear(256, 64, bias=False), torch.randn(8, 256)

    def error_and_warnings():
        calls = [(torch.randn(64, 8) @ mixing,) for _ in range(8)]
        subject = subject_from_module(model, calls[0], None, Variant(), calls)
        plan = plan_of((conversion.capture_program(subject.calibration_program), subject), "int4-weight")
        (weight,) = plan.weights.values()
        original = model.weight * (1 if weight.smoothing is None else weight.smoothing)
        inputs = mixing / (1 if weight.smoothing is None else weight.smoothing)
        return float(((restored(weight) - original) @ inputs.t()).norm()), plan.warnings

    monkeypatch.setattr(gptq, "MAX_SPAN", 100)
    compensated, warnings = error_and_warnings()
    assert not warnings
    monkeypatch.setattr(gptq, "_DAMPING", -1.0)
    monkeypatch.setattr(gptq, "_DAMPING_FOR_FEW_ROWS", -9.0)
    nearest, warnings = error_and_warnings()
    assert "GPTQ failed on the inputs of (top)" in warnings[0] and compensated < nearest / 2


def test_a_decoders_mask_does_not_hide_the_encoders_tokens():
    encoder, decoder = (torch.arange(6)[None] < length for length in (5, 2))
    x = torch.arange(6.0).reshape(1, 6, 1)
    assert calibration.valid_rows(x, -1, Batch((x,), (encoder, decoder))).flatten().tolist() == [0, 1, 2, 3, 4]
    assert calibration.valid_rows(x[:, :4], -1, Batch((x,), (encoder, decoder[:, :4]))).flatten().tolist() == [0, 1]


@pytest.mark.parametrize(("max_loss", "rounds"), [(0.5, 1), (1e-9, 2)])
def test_only_a_model_that_misses_its_goal_is_calibrated_on_all_the_data(tied, max_loss, rounds, monkeypatch):
    counts = []

    def counting(graph, sites, batches, *rest):
        counts.append(len(batches))
        return calibration.calibrate(graph, sites, batches, *rest)

    monkeypatch.setattr(planning, "calibrate", counting)
    for name, value in (("_QUICK_WORK", 0), ("_CALIBRATION_ROWS", 64), ("_LEAST_BATCHES", 2)):
        monkeypatch.setattr(planning, name, value)
    plan = make_plan(*tied, Variant.of(quantize="int8-static", max_loss=max_loss))
    assert len(counts) == rounds and counts[0] == 2 and all(count > 4 for count in counts[1:])
    assert bool(plan.report.raised) == (rounds == 2)


def test_a_weight_that_is_most_of_the_loss_is_widened_beyond_the_usual_share():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    for layer in model[:2]:  # four bits hold these exactly
        layer.weight.data = torch.eye(64)
    calls = [(torch.randn(32, 64),) for _ in range(24)]
    subject = subject_from_module(model, calls[0], None, Variant(), calls)
    graph = conversion.capture_program(subject.calibration_program)
    first = make_plan(graph, subject, Variant.of(quantize="mxfp4-weight", max_loss=None)).report.quality.loss
    for budget, widened in ((1.4 * first, ["2"]), (5 * first, [])):
        plan = make_plan(graph, subject, Variant.of(quantize="mxfp4-weight", max_loss=budget))
        assert [row.name for row in plan.report.raised] == widened
