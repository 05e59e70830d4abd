"""State between calls, and noise."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler.errors import UnsupportedError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.spec.variant import Variant
from tests.support import Function


class Module(nn.Module):
    def __init__(self, forward, buffers=(), **attributes):
        super().__init__()
        self.step = forward
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def streaming(s, x):
    window = torch.cat([s.history, x], -1)
    s.history = window[..., -2:]  # replaced, where `gain` is written in place
    s.gain.mul_(s.decay)
    s.decay.sub_(0.1)
    s.calls += 1
    return s.conv(window) * s.gain


def streamer():
    buffers = {
        "history": torch.zeros(1, 2, 2),
        "gain": torch.ones(()),
        "decay": torch.ones(()),
        "calls": torch.zeros(()),
    }
    return Module(streaming, buffers, conv=nn.Conv1d(2, 2, 3))


def inputs_of(model, **keys):
    return subject_from_module(model, torch.randn(1, 2, 3), None, Variant.of(**keys)).probe.input_names


def test_buffers_are_carried_from_call_to_call(tmp_path):
    model, chunks = streamer(), torch.randn(3, 1, 2, 3)
    twin = copy.deepcopy(model)
    bundle = compiler.convert(model, chunks[0], target="tosa", out_dir=tmp_path / "b")
    assert (model.calls, model.gain, model.history.abs().sum()) == (0, 1, 0)
    (program,) = bundle.manifest["programs"]
    assert [(x["name"], x.get("from"), "initial" in x) for x in program["inputs"]] == [
        ("x", None, False),
        ("state.history", "next_state.history", False),
        ("state.gain", "next_state.gain", True),
        ("state.decay", "next_state.decay", True),
    ]
    assert len(program["samples"]) == 4
    for chunk in chunks:
        np.testing.assert_allclose(bundle.run(x=chunk)["output_0"], twin(chunk).detach(), atol=1e-5)


def test_calibration_runs_as_successive_calls():
    chunks = torch.randn(8, 1, 2, 3)
    data = subject_from_module(streamer(), chunks[0], None, Variant(), [(chunk,) for chunk in chunks]).data()
    first, second = (batch.inputs for batch in data.calibration[:2])
    assert not first[1].any()
    assert torch.equal(second[1], first[0][..., -2:])


def remembers(s, x):
    before, s.last = s.last, x
    return x if before is None else x - before


def remembers_only(s, x):
    before, s.last = s.last, x
    return before


def counts(s, x):
    s.steps += 1
    return x * s.steps


def accumulates(s, x):
    return s.totals[0].add_(x) + 0


def grows(s, x):
    s.cache = torch.cat([s.cache, x])
    return s.cache.sum(0)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Module(remembers, last=None), "attribute last"),
        (nn.Sequential(Module(counts, steps=0)), "attribute 0.steps"),
        (Module(remembers, {"last": None}), "attribute last"),
        (Module(accumulates, totals=[torch.zeros(1, 2, 3)]), "attribute totals"),
        (Module(grows, {"cache": torch.zeros(0, 2, 3)}), "cache, whose shape"),
    ],
)
def test_other_state_is_refused_by_name(model, words):
    with pytest.raises(UnsupportedError, match=words):
        inputs_of(model)
    assert not any(total.any() for total in getattr(model, "totals", ()))


def test_a_delay_is_state():
    assert inputs_of(Module(remembers_only, {"last": torch.zeros(1, 2, 3)})) == ["x", "state.last"]


def test_a_table_that_is_registered_anew_is_not_state():
    def forward(s, x):
        s.register_buffer("table", torch.arange(x.shape[-1]), persistent=False)
        return x + s.table

    assert inputs_of(Module(forward, {"table": torch.arange(1)})) == ["x"]


def test_a_log_or_a_table_that_is_made_once_is_not_state():
    def forward(s, x):
        s.table = torch.arange(3) if s.table is None else s.table
        s.seen = x
        return x + s.table

    assert inputs_of(Module(forward, table=None, seen=None)) == ["x"]


@pytest.mark.slow
def test_noise_becomes_inputs(tmp_path):
    def sample(x):
        return torch.distributions.Normal(x, 2.0, validate_args=False).rsample() + torch.rand(3)

    x, normal, uniform = torch.randn(4, 3), torch.randn(4, 3), torch.rand(3)
    bundle = compiler.convert(Function(sample), x[:2], target="stablehlo", out_dir=tmp_path / "b", batch_size="dynamic")
    inputs = bundle.manifest["programs"][0]["inputs"][1:]
    assert [(x["shape"], x["noise"]) for x in inputs] == [(["batch", 3], "normal"), ([3], "uniform")]
    actual = bundle.run(args_0=x, noise_0=normal, noise_1=uniform)["output_0"]
    np.testing.assert_allclose(actual, x + 2 * normal + uniform, atol=1e-5)


def test_noise_that_no_output_uses_adds_no_input():
    assert inputs_of(Function(lambda x: (x + 1, torch.randn_like(x))), outputs=("output_0",)) == ["args_0"]
