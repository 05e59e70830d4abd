"""State between calls, and noise."""

import copy
import dataclasses
import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler.errors import InputError, UnsupportedError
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
    return subject_from_module(model, torch.randn(1, 2, 3), None, Variant.of(**keys)).calibration_program.input_names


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
    return s.totals[0].add_(x) + s.totals[1]


def warms_up(s, x):
    s.steps += 1
    return x if s.steps < 100 else -x


def delays(s, x):
    s.line.append(x)
    return x if (old := s.line.pop(0)) is None else x + old


def delays_numbers(s, x):
    s.line.append(x.sum().item())
    return x + s.line.pop(0)


def averages_late(s, x):
    s.seen.append(x)
    return x if len(s.seen) < 100 else sum(s.seen) / len(s.seen)


def skips_first(s, x):
    gain, s.first = 0.0 if s.first else 1.0, False
    return (x - x) * gain


def tracks_number(s, x):
    s.peak = max(s.peak, x.max().item())
    return x / s.peak


def counts_in_array(s, x):
    s.steps[0] += 1
    return x * min(s.steps[0], 1)


def grows(s, x):
    s.cache = torch.cat([s.cache, x])
    return s.cache.sum(0)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Module(remembers, last=None), "attribute last"),
        (nn.Sequential(Module(counts, steps=0)), "attribute 0.steps"),
        (Module(remembers, {"last": None}), "attribute last"),
        (Module(warms_up, steps=0), "attribute steps"),
        (Module(delays, line=[None] * 64), "attribute line"),
        (Module(delays_numbers, line=[0.0] * 64), "attribute line.0"),
        (Module(averages_late, seen=[]), "attribute seen"),
        (Module(skips_first, first=True), "attribute first"),
        (Module(tracks_number, peak=100.0), "attribute peak"),
        (Module(lambda s, x: x * next(s.gains), gains=itertools.cycle([1, 1, 2])), "attribute gains"),
        (Module(counts_in_array, steps=np.zeros(1)), "attribute steps"),
        (Module(accumulates, totals=list(torch.zeros(2, 1, 2, 3))), "shares its memory"),
        (Module(grows, {"cache": torch.zeros(0, 2, 3)}), "cache, whose shape"),
    ],
)
def test_other_state_is_refused_by_name(model, words):
    with pytest.raises(UnsupportedError, match=words):
        inputs_of(model)
    assert not any(total.any() for total in getattr(model, "totals", ()))


def test_a_number_in_a_dict_that_the_example_leaves_alone_is_refused(tmp_path):
    def forward(s, x):
        s.stats["peak"] = max(s.stats["peak"], x.long().max().item())
        return x / s.stats["peak"]

    with pytest.raises(UnsupportedError, match=r"attribute stats\.peak"):
        compiler.convert(Module(forward, stats={"peak": 100}), torch.ones(2), target="tosa", out_dir=tmp_path / "b")


def in_attribute():
    def forward(s, x):
        s.peak = torch.maximum(s.peak, x.abs().max())
        return x / s.peak

    return Module(forward, peak=torch.tensor(10.0))


def in_list():
    return Module(delays, line=[torch.zeros(2)] * 5)


def in_deque():
    return Module(lambda s, x: (s.line[0] + x, s.line.append(x))[0], line=deque(torch.zeros(4, 2).unbind(), 4))


def in_dict_and_tuple():
    def forward(s, x):
        a, b = s.memory["pair"]
        s.memory["pair"] = (x, a)
        return x + b

    return Module(forward, memory={"pair": (torch.zeros(2), torch.ones(2))})


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor


def in_objects():
    def forward(s, x):
        s.plain.total += x
        s.slotted.total = s.slotted.total + s.plain.total
        return s.slotted.total + 0

    return Module(forward, plain=SimpleNamespace(total=torch.zeros(2)), slotted=Slotted(torch.zeros(2)))


def in_closure():
    last, total = torch.zeros(2), torch.zeros(2)

    def forward(s, x):
        nonlocal last
        before, last = last, x
        return total.add_(before) + 0

    return Module(forward)


def in_global_and_class():
    source = """
class Net(torch.nn.Module):
    total = torch.zeros(2)
    def forward(self, x):
        global last
        Net.total, last = Net.total + last, x
        return Net.total + x
"""
    exec(source, scope := {"torch": torch, "last": torch.zeros(2)})
    return scope["Net"]()


def in_parameters():
    def forward(s, x):
        s.fast.data += x
        s.slow.data = 0.5 * s.slow + s.fast
        return s.slow * x

    return Module(forward, fast=nn.Parameter(torch.ones(2)), slow=nn.Parameter(torch.ones(2)))


def in_a_flag():
    def forward(s, x):
        y = x * s.started
        s.started.fill_(1)
        return y

    return Module(forward, started=torch.zeros(()))


KEEPERS = [in_attribute, in_list, in_deque, in_dict_and_tuple, in_objects, in_closure, in_global_and_class]


@pytest.mark.parametrize("build", [*KEEPERS, in_parameters, in_a_flag])
def test_state_is_carried_wherever_it_is_kept_and_the_model_is_left_alone(build, tmp_path):
    model = build()
    bundle = compiler.convert(model, torch.ones(2), target="tosa", out_dir=tmp_path / "b")
    for x in torch.randn(8, 2) * 50:
        with torch.no_grad():
            np.testing.assert_allclose(bundle.run(x=x)["output_0"], model(x), rtol=1e-4, atol=1e-3)


def masks_its_weight(s, x):
    s.layer.weight.data *= s.mask
    return s.layer(x)


def bounds_its_weight(s, x):
    s.layer.weight.data = s.layer.weight.data.clamp(-0.1, 0.1)
    return s.layer(x)


@pytest.mark.parametrize("forward", [masks_its_weight, bounds_its_weight])
def test_a_weight_that_each_call_writes_alike_is_a_constant(forward, tmp_path):
    model, x = Module(forward, {"mask": torch.eye(3)}, layer=nn.Linear(3, 3)), torch.randn(2, 3)
    before = model.layer.weight.detach().clone()
    bundle = compiler.convert(model, x, target="tosa", out_dir=tmp_path / "b")
    assert torch.equal(model.layer.weight, before) and len(bundle.manifest["programs"][0]["inputs"]) == 1
    np.testing.assert_allclose(bundle.run(x=x)["output_0"], model(x).detach(), atol=1e-6)


def test_a_refused_model_keeps_its_weights(tmp_path):
    table = nn.Embedding(20, 4, max_norm=1.0)
    before = table.weight.detach().clone()
    with pytest.raises(UnsupportedError):
        compiler.convert(table, torch.tensor([1, 2, 3]), target="tosa", out_dir=tmp_path / "b")
    assert torch.equal(table.weight, before)
    with pytest.raises(InputError, match="lazy"):
        inputs_of(nn.LazyLinear(2))


def test_state_is_found_beside_control_flow():
    def forward(s, x):
        s.total = s.total + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return s.total

    assert inputs_of(Module(forward, total=torch.zeros(1, 2, 3))) == ["x", "state.total"]


def test_logs_and_counters_that_nothing_reads_are_not_state():
    history = []

    def forward(s, x):
        s.calls += 1
        s.total += x.sum().item()
        s.width = x.shape[-1]
        history.append(x)
        return x * s.width

    assert inputs_of(Module(forward, calls=0, total=0.0)) == ["x"] and not history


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
