"""What a trace assumes is proved, checked or refused: a program matches PyTorch, or its call fails."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from compiler.common.agreement import sqnr
from compiler.conversion import capture_program
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.interpreter import run
from compiler.spec.variant import Variant
from tests.support import Function, assert_matches, run_by_position

ROWS = torch.arange(12.0).reshape(4, 3)
TIMES = torch.tensor([0, 1.5, 4], dtype=torch.float64)
TWO_SIZES = {"args_0": {0: "m"}, "args_1": {0: "n"}}


def captured(function, *example, **keys):
    return capture_program(subject_from_module(Function(function), example, None, Variant.of(**keys)).programs[0])


def failed_checks(graph, *inputs):
    return [name for name, holds in run(graph, inputs).items() if graph.annotation(name).check and not holds]


def mask(*bits):
    return torch.tensor(bits).bool()


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[1:] - t[:-1],
        lambda t: t.var(),
        lambda t: t[1:] > t[:-1],
        lambda t: t.argmax(),
        lambda t: t @ torch.tensor([1.0, -2, 1], dtype=torch.float64),
        lambda t: t.softmax(0),
        lambda t: t % (t[0] * 0 + 60),
        lambda t: (t / 1e7).exp().log(),
    ],
)
def test_float64_that_float32_would_lose_fails_a_check(function):
    graph = captured(function, TIMES)
    assert failed_checks(graph, TIMES + 20) == []
    assert failed_checks(graph, TIMES + 1.7e9) == ["float32_suffices"]


def test_a_float64_angle_limits_its_input_and_a_plain_cast_needs_nothing():
    graph = captured(lambda t: (t.double() * 2).sin().float(), torch.rand(3))
    assert (graph.annotation("args_0").range, len(graph.outputs)) == ((-4096, 4096), 1)
    assert not captured(lambda t: (t * 2).float().sin() + (t.abs() + 1).float(), TIMES).annotations


def test_the_error_of_a_check_names_the_line(tmp_path):
    model = Function(lambda t: t[1:] - t[:-1])
    bundle = compiler.convert(model, TIMES, target="tosa", out_dir=tmp_path / "b")
    assert_matches(bundle, model, [TIMES * 7])
    with pytest.raises(InputError, match=r"needs float64, in the top module \(support.py:\d+"):
        bundle.run(args_0=TIMES + 1.7e9)
    with pytest.raises(UnsupportedError, match="on its example the result needs float64"):
        compiler.convert(model, TIMES + 1.7e9, target="tosa", out_dir=tmp_path / "b")


@pytest.mark.parametrize(
    ("function", "check"),
    [
        (lambda x, keep: x[keep.nonzero().squeeze()].mean(0).sum(), "squeezes_as_traced"),
        (lambda x, keep: x[keep].squeeze(0).softmax(0).square().sum(), "squeezes_as_traced"),
        (lambda x, keep: (x[keep] * x[:2]).sum(), "assertions_hold"),
        (lambda x, keep: (x[keep] * x[~keep]).sum(), "assertions_hold"),
    ],
)
def test_a_size_that_is_taken_to_be_above_one_is_checked(function, check):
    graph = captured(function, ROWS, mask(1, 1, 0, 0))
    assert failed_checks(graph, ROWS, mask(0, 1, 0, 1)) == []
    assert failed_checks(graph, ROWS, mask(0, 0, 0, 1)) == [check]


def test_a_branch_or_a_loop_is_checked_only_where_it_runs():
    def step(x):
        return x + x[(x[:, 0] > 4).nonzero().squeeze()].mean(0).sum()

    branch = captured(lambda x: torch.cond(x[0, 0] >= 0, step, torch.neg, (x,)), ROWS)
    loop = captured(lambda x: torch.while_loop(lambda x: x[0, 0] < 50, lambda x: (step(x),), (x,))[0], ROWS)
    one_row = ROWS * torch.tensor([[1.0], [0], [0], [1]])
    assert failed_checks(branch, one_row - 1) == failed_checks(loop, ROWS) == []
    assert failed_checks(branch, one_row) == failed_checks(loop, one_row) == ["squeezes_as_traced"]


def test_squeezing_a_named_axis_assumes_nothing():
    graph = captured(lambda x, keep: x[keep.nonzero().squeeze(1)].sum(), ROWS, mask(1, 1, 0, 0))
    assert len(graph.outputs) == 1


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda q, k: (q @ k.T).mean() * (0.5 if q.shape[0] * k.shape[0] > 2048 else 1), "m is 41 and n is 50"),
        (lambda q, k: (q @ k.T).mean() * (0.5 if q.shape[0] + k.shape[0] == 100 else 1), "m is 36 and n is 64"),
        (lambda q, k: (q @ k.T).mean() * (0.5 if q.shape[0] == 1 else 1), "m is 1"),
    ],
)
def test_a_branch_on_sizes_with_another_result_is_refused(function, words):
    with pytest.raises(UnsupportedError, match=rf"another path when {words}, in .*test_assumptions.py"):
        captured(function, ROWS, ROWS[:3], dynamic_axes=TWO_SIZES)


def test_a_branch_on_sizes_that_the_example_does_not_show_is_checked():
    graph = captured(lambda x: x.clamp(max=50) if x.shape[0] > 20 else x * 1, ROWS, batch_size="dynamic")
    assert failed_checks(graph, torch.ones(20, 3)) == []
    assert failed_checks(graph, torch.ones(21, 3)) == ["sizes_as_traced"]


def test_a_branch_on_sizes_that_only_skips_work_or_always_holds_costs_nothing():
    def padded(x):
        assert x.shape[0] < 1000
        missing = -x.shape[0] % 3
        return (F.pad(x, (0, 0, 0, missing)) if missing else x).sum(0)

    assert len(captured(padded, ROWS, batch_size="dynamic").outputs) == 1


def caught(test):
    def forward(x):
        with contextlib.suppress(Exception):
            x = x / 255 if test(x) else x
        return 2 * x

    return forward


@pytest.mark.parametrize(
    "test",
    [
        lambda x: x.max() > 2,
        lambda x: x.max().item() > 2,
        lambda x: max(2.0, x.max().item()) != 2,
        lambda x: int(x.max().item()) // 2,
        lambda x: (x > 2).sum().item() / 2 >= 0.5,
        lambda x: x.std().item() > 2,
        lambda x: not torch.allclose(x, x.clamp(max=2)),
        lambda x: not x.equal(x.clamp(max=2)),
    ],
)
def test_a_branch_inside_try_is_checked(test):
    graph = captured(caught(test), torch.tensor([0.1, 0.2]))
    assert failed_checks(graph, torch.tensor([0.9, 0])) == []
    assert failed_checks(graph, torch.tensor([255.0, 0])) == ["takes_traced_path"]


def test_a_try_does_not_hide_what_cannot_be_traced():
    with pytest.raises(UnsupportedError, match=r"cannot capture .*test_assumptions.py"):
        captured(caught(lambda x: x.numpy().max() > 2), torch.tensor([0.1, 0.2]))


def test_a_branch_that_constants_or_types_decide_costs_nothing():
    def forward(x, ids):
        is_plain = torch.allclose(ROWS, ROWS + 1e-9) and (ids.bool().sum() <= 4) and torch.equal(ROWS, ROWS)
        return x + ids if is_plain else x

    assert len(captured(forward, torch.ones(4), torch.arange(4)).outputs) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.distributions.Normal(0, x, validate_args=True).log_prob(x),
        lambda x: (torch._check_tensor_all(x > 0), x + 1)[1],
        lambda x: (torch._assert_async((x > 0).all()), x + 1)[1],
    ],
)
def test_a_check_inside_the_model_becomes_a_check_of_the_program(function):
    graph = captured(function, torch.ones(3))
    assert failed_checks(graph, torch.rand(3) + 1) == []
    assert failed_checks(graph, torch.tensor([1.0, -1, 1]))


def test_one_hot_adds_no_check():
    assert len(captured(lambda i: F.one_hot(i, 5), torch.arange(3)).outputs) == 1


def test_python_numbers_are_outputs(tmp_path):
    model = Function(lambda x: (2 * x, (x > 0).sum().item(), x.max().item(), x.shape[0], x.min().item() > 0, None))
    bundle = compiler.convert(model, torch.ones(4), target="stablehlo", out_dir=tmp_path / "b", batch_size="dynamic")
    assert [y.tolist() for y in run_by_position(bundle, [torch.tensor([1.5, -1, 0.5])])] == [
        [3, -2, 1],
        2,
        1.5,
        3,
        False,
    ]


def _normalized(x):
    with contextlib.suppress(RuntimeError):
        return x / 255 if x.abs().max() > 50 else x
    return x


# Each takes and gives a vector of floats and one of integers.
STEPS = [
    lambda m, x, i: (x, (i * 50257 + i.flip(0)) % 1009),
    lambda m, x, i: (x, i * 3 - 7),
    lambda m, x, i: (x, (i * 2654435761 >> 7) & 4095),
    lambda m, x, i: (x, i * i.flip(0)),
    lambda m, x, i: (x + i.sum(), i),
    lambda m, x, i: (x, i + (x * 8).long()),
    lambda m, x, i: ((x.double() + i - i.double().amax()).float(), i),
    lambda m, x, i: (x + (i.double() * 0.001).sin().float(), i),
    lambda m, x, i: (x + x[(x > 0).nonzero().squeeze()].unsqueeze(-1).sum(0).sum(), i),
    lambda m, x, i: (_normalized(x), i),
    lambda m, x, i: (x.clamp(max=30) if x.shape[0] > 9 else x, i),
    lambda m, x, i: (x * (x > 0).sum().item(), i),
    lambda m, x, i: (x, i + m.total.add_(i.amax())),
    lambda m, x, i: (x / m.peak.copy_(torch.maximum(m.peak, x.abs().max())), i),
]


class Random(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.register_buffer("total", torch.tensor(0))
        self.register_buffer("peak", torch.tensor(10.0))

    def forward(self, x, i):
        for step in self.steps:
            x, i = step(self, x, i)
        return x * 1, i * 1


@pytest.mark.parametrize(
    "seed", [*range(1), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, len(STEPS)))]
)
def test_every_call_of_a_random_program_matches_pytorch_or_is_refused(seed, tmp_path):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    steps, is_symbolic = [STEPS[seed % len(STEPS)], *pick.sample(STEPS, 2)], seed % 3 > 0
    example = (torch.tensor([3.0, -2, 4, 5]), torch.tensor([1, 5, 2, 9]))
    keys = {"target": "stablehlo", "batch_size": "dynamic"} if is_symbolic else {"target": "tosa"}
    bundle, model = compiler.convert(Random(steps), example, out_dir=tmp_path / "b", **keys), Random(steps)
    answered = 0
    for _ in range(60):
        size, scale, top = (
            pick.choice([1, 4, 12] if is_symbolic else [4]),
            pick.choice([1, 1, 99, 1e9]),
            pick.choice([3, 9, 17, 31]),
        )
        x = torch.randint(-40, 40, (size,), generator=generator) * scale / 4
        i = torch.randint(-(2**top), 2**top, (size,), generator=generator) + pick.choice([0, 0, 0, 2**30])
        try:
            actual = bundle.run(x=x, i=i)
        except InputError:
            bundle.reset()
            model = Random(steps)
            continue
        floats, integers = model(x, i)
        assert sqnr(floats.numpy(), actual["output_0"]) > 50, (x, i)
        np.testing.assert_array_equal(actual["output_1"], integers)
        answered += 1
    assert answered
