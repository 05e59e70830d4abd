"""Sizes that depend on the data. Each graph is traced on one input and compared with PyTorch on others."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import compiler
from compiler.conversion import capture_program
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.interpreter import run
from compiler.graph.passes.padded_outputs import as_captured
from compiler.spec.variant import Variant
from tests.support import TARGETS, Function, assert_matches

SEEDED = torch.Generator().manual_seed(0)
KERNEL, VECTOR = torch.randn(4, 4, 3, generator=SEEDED), torch.randn(4, generator=SEEDED)


def inputs(seed):
    """Rows, a mask that keeps from 3 to 8 of them, and how often to repeat each."""
    generator = torch.Generator().manual_seed(seed)
    x, order = torch.randn(8, 4, generator=generator), torch.randperm(8, generator=generator)
    return x, order < 3 + seed % 6, torch.randint(0, 3, (8,), generator=generator) + (order == 0)


def line(x, m):
    return x[m].T[None]


def attend(q, k, **options):
    return F.scaled_dot_product_attention(q[None, None], k[None, None], k[None, None] * 2, **options)


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def regrouped(x, m):
    """All the rows again, with more padding than their count needs, as in a mixture of experts."""
    return torch.cat([x[m], x[~m]])


ROWS = torch.arange(8).flip(0)
GROUPS = {
    "selections": lambda x, m, d: (
        x[m], x.masked_select(x > 0), (x > 0).nonzero(), x.T[:, m], x[m, 1], x[torch.where(m)[0] - 8],
        x.repeat_interleave(d, 0), x[m][x[m][:, 0] > 0], x[m].repeat_interleave(d[m], 0), x[torch.arange(8) % 3 == 0],
    ),
    "distinct values": lambda x, m, d: (
        *d.unique(return_inverse=True, return_counts=True), *d[m].unique_consecutive(return_counts=True),
        d[m].bincount(),
    ),
    "reductions": lambda x, m, d: (
        x[m].sum(0), x[m].mean(), x[m].prod(0), (-x[m].abs()).amax(0), x[m].abs().min(), x[m].var(0), x[m].argmax(),
        x[m].T.argmin(), *x[m].max(0), (x[m] > 0).any(0), (x[m] < 1).all(0), x[m].softmax(0), x[m].log_softmax(0),
        x[m].cumsum(0), x[m].logsumexp(0), x[m].norm(), x[m].sort(0).values, x[m].topk(2, 0).values,
    ),
    "moves": lambda x, m, d: (
        x[m].flip(0), x[m][-1], x[m][1:-1], x[m][::2], x[m].T.flatten(), x[m].reshape(4, -1), x[m].repeat(2, 2),
        torch.cat([x[m], x, x[~m]]), torch.stack([x[m], -x[m]]), F.pad(x[m], (1, 1, 2, 1), value=3), x[m].roll(1, 0),
        F.pad(line(x, m), (2, 1), mode="reflect"), F.pad(line(x, m), (2, 1), mode="replicate"), *x[m].chunk(2, 1),
    ),
    "layers": lambda x, m, d: (
        F.conv1d(line(x, m) + 1, KERNEL, VECTOR, 2, 1), F.conv_transpose1d(line(x, m) + 1, KERNEL, VECTOR, 2),
        F.max_pool1d(line(x, m) - 9, 3, 2, 1), F.avg_pool1d(line(x, m), 2), F.adaptive_avg_pool1d(line(x, m), 1),
        F.group_norm(line(x, m), 2, VECTOR, VECTOR), F.instance_norm(line(x, m)), F.layer_norm(x[m], x[m].shape),
        x[m].T @ x[m].exp(), attend(x, x[m]), attend(x[m], x[m], is_causal=True), F.linear(x[m], x).relu(),
        F.interpolate(line(x, m), scale_factor=2),
    ),
    "writes": lambda x, m, d: (
        assigned(x, m, x[m].softmax(0)), assigned(x, (m, 1), 7.0), assigned(x, m.nonzero()[:, 0], x[m] * 2),
        assigned(x[m], 1, VECTOR), assigned(x, slice(0, x[m].shape[0]), x[m]), x.index_add(0, d[m], x[m]),
        x.scatter_add(0, d[m][:, None], x[m]), x.masked_scatter(m[:, None], x[m] + 1),
    ),
    "sizes that are equal only at run time": lambda x, m, d: (
        x.index_add(0, ROWS, regrouped(x, m)), x.index_copy(0, ROWS, regrouped(x, m)),
        x.index_add(0, regrouped(d, m), x), x.T.index_add(0, torch.arange(4), regrouped(x, m).T),
        x.scatter_add(0, regrouped(d, m)[:, None], x), x.scatter(1, regrouped(d, m)[:, None], 2.0),
        x.gather(1, regrouped(d, m)[:, None]),
        F.scaled_dot_product_attention(x[None], x[None], regrouped(x, m)[None]),
        F.scaled_dot_product_attention(x[None], regrouped(x, m)[None], x[None]),
    ),
    "numbers": lambda x, m, d: (
        x[d[0].item() :], x[: m.sum()], x[d[0]], x[d[0].item() : d[0].item() + 2], x * x.sum().item(),
        x / x[m].shape[0], torch.arange(m.sum()), torch.full((2,), d.max().item()), x.clamp(max=x[0, 0].item()),
        *x.split([m.sum().item(), 8 - m.sum().item()]), 24 // d[m].clamp(min=1), 2 - x[m],
    ),
}  # fmt: skip
QUICK = ("selections", "sizes that are equal only at run time")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in GROUPS])
def test_padding_changes_no_value(name):
    program = subject_from_module(
        Function(GROUPS[name]), inputs(2), None, Variant.of(size_bound=40)
    ).calibration_program
    graph = capture_program(program)
    padded = as_captured(program, graph).module
    for seed in range(6):
        expected = padded(*inputs(seed))
        torch.testing.assert_close(run(graph, inputs(seed)), expected, rtol=1e-4, atol=1e-5, check_stride=False)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", GROUPS)
def test_padded_programs_match(name, target, tmp_path):
    model = Function(GROUPS[name])
    bundle = compiler.convert(model, inputs(2), target=target, out_dir=tmp_path / "b", size_bound=40)
    for seed in (0, 4):
        actual = bundle.run(**dict(zip(("args_0", "args_1", "args_2"), inputs(seed), strict=True)))
        for index, expected in enumerate(model(*inputs(seed))):
            np.testing.assert_allclose(actual[f"output_{index}"], expected, rtol=1e-4, atol=1e-5)


def test_an_output_is_cut_to_its_length_and_may_not_pass_the_bound(tmp_path):
    model, x = Function(lambda x: x[x > 1]), torch.tensor([2.0, 0, 0, 3, 0, 0])
    with pytest.raises(UnsupportedError, match=r"depends on the data.*size_bound"):
        compiler.convert(model, x, target="tosa", out_dir=tmp_path / "b")
    with pytest.raises(InputError, match="size_bound is 1, and every sample passes it: output_0 has the length 2"):
        compiler.convert(model, x, target="tosa", out_dir=tmp_path / "b", size_bound=1)
    bundle = compiler.convert(model, x, target="tosa", out_dir=tmp_path / "b", size_bound=3)
    outputs = bundle.manifest["programs"][0]["outputs"]
    assert [(y["shape"], y.get("length")) for y in outputs] == [([3], "output_0.length"), ([], None)]
    for values in ([0.0] * 6, [5.0, 0, 6, 0, 0, 7]):
        assert bundle.run(args_0=np.array(values))["output_0"].tolist() == [v for v in values if v]
    with pytest.raises(InputError):
        bundle.run(args_0=np.full(6, 2.0))


@pytest.mark.slow
def test_a_size_inside_the_model_is_checked_against_the_bound(tmp_path):
    model, x = Function(lambda x, d: x.repeat_interleave(d).mean()), torch.arange(3.0)
    bundle = compiler.convert(model, (x, torch.tensor([1, 2, 0])), target="tosa", out_dir=tmp_path / "b", size_bound=4)
    assert bundle.run(args_0=x, args_1=[0, 1, 3])["output_0"] == 1.75
    with pytest.raises(InputError, match="size_bound of 4"):
        bundle.run(args_0=x, args_1=[2, 2, 90])


@pytest.mark.slow
def test_a_bound_that_follows_from_the_shapes_needs_no_key_and_adds_no_output(tmp_path):
    model, args = Function(lambda x, m: x[m].softmax(0).square().sum(0)), inputs(0)[:2]
    bundle = compiler.convert(model, args, target="stablehlo", out_dir=tmp_path / "b", batch_size="dynamic")
    assert len(bundle.manifest["programs"][0]["outputs"]) == 1
    assert_matches(bundle, model, [tensor[:6] for tensor in inputs(4)[:2]])


class Branching(nn.Module):
    def forward(self, x, i):
        return x[i] if (i < 3).all() else x[:2] * 0


def test_a_python_branch_is_taken_as_traced_and_checked(tmp_path):
    x = torch.randn(3, 2)
    bundle = compiler.convert(Branching(), (x, torch.tensor([0, 2])), target="tosa", out_dir=tmp_path / "b")
    np.testing.assert_array_equal(bundle.run(x=x, i=[1, 1])["output_0"], x[[1, 1]])
    with pytest.raises(
        InputError, match=rf"another path.*test_padding.py:{Branching.forward.__code__.co_firstlineno + 1}"
    ):
        bundle.run(x=x, i=[1, 10**6])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2 if x.sum().item() < 10.5 else x,
        lambda x: x * float(x.sum()) if float(x.sum()) < 10 else x,
        lambda x: sum(x for _ in range(int(x.sum()))),
        lambda x: x * 2 if len(x[x > 1.5]) == 1 else x,
        lambda x: x * 2 if max(x.tolist()) < 4 else x,
    ],
)
def test_every_value_that_python_takes_is_checked(model):
    graph = capture_program(
        subject_from_module(Function(model), torch.tensor([1.0, 2]), None, Variant()).calibration_program
    )
    assert run(graph, [torch.tensor([1.0, 2])])["takes_traced_path"]
    assert not run(graph, [torch.tensor([7.0, 8])])["takes_traced_path"]


def test_a_branch_that_the_samples_take_both_ways_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="samples do not agree"):
        model = Function(lambda i: i + 1 if i[0] > 0 else i)
        compiler.convert(model, torch.tensor([1, 0, 0]), target="tosa", out_dir=tmp_path / "b")


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        y, last = self.layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, batch_first=True, padding_value=-1), last


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.GRU(2, 3, bidirectional=True),
        lambda: nn.LSTM(2, 3, 2, proj_size=2, bias=False),
        lambda: nn.RNN(2, 3, nonlinearity="relu"),
    ],
)
def test_packed_sequences(layer):
    x = torch.randn(2, 3, 2)
    program = subject_from_module(
        Packed(layer()), (x, torch.tensor([3, 1])), None, Variant.of(size_bound=3)
    ).calibration_program
    graph = capture_program(program)
    for lengths in torch.tensor([[1, 2], [3, 3]]):
        with torch.no_grad():
            torch.testing.assert_close(run(graph, (x, lengths)), as_captured(program, graph).module(x, lengths))
