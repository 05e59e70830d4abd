"""Loops, branches, and the other ways to write a forward that a trace keeps whole."""

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan
from torch.ao import quantization as eager
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from compiler.conversion import capture_program
from compiler.errors import UnsupportedError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.interpreter import run
from compiler.graph.storage import load_graphs, save_graphs
from compiler.spec.variant import Variant
from tests.support import TARGETS, Function, assert_matches, converts, op_counts

WEIGHT = torch.randn(40, 40, generator=torch.Generator().manual_seed(0)) / 7
LOOPS = {"tosa": "tosa.while_loop", "stablehlo": "stablehlo.while"}


def until_small(x):
    def step(count, v):
        return count + 1, (v @ WEIGHT / v.abs().max()).tanh() * v.abs().max() / 3

    return torch.while_loop(lambda count, v: v.abs().max() > 0.1, step, (torch.tensor(0), x))


@pytest.mark.parametrize("target", ["tosa", pytest.param("stablehlo", marks=pytest.mark.slow)])
def test_a_while_loop_is_the_targets_own(target, tmp_path):
    bundle = converts(until_small, (torch.randn(2, 40),), target, tmp_path)
    assert op_counts(bundle)[LOOPS[target]] == 1
    for scale in (0.01, 500):  # no step, and many
        assert_matches(bundle, until_small, (scale * torch.randn(2, 40),))


def running(x):
    return scan(lambda h, row: ((h @ WEIGHT + row).tanh(), h.sum()), torch.zeros(40), x, reverse=True)


def rows_until(x, count):
    return torch.while_loop(
        lambda i, total: i < count, lambda i, total: (i + 1, total + x[i.item()]), (count * 0, x[0] * 0)
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (running, (torch.randn(5, 40),)),
        (rows_until, (torch.randn(5, 3), torch.tensor(4))),
        (running, (torch.randn(300, 40),)),
        (lambda x: torch_map(lambda row: row.softmax(0), x), (torch.randn(3, 4),)),
        (lambda x: torch.while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v * i + 1), (0, x))[1], (torch.randn(3),)),
        (lambda x: torch.cond(x.sum() > 0, lambda x: until_small(x)[1], torch.neg, (x,)), (torch.randn(2, 40),)),
    ],
)
def test_loops(function, args, target, tmp_path):
    converts(function, args, target, tmp_path)


@pytest.mark.slow
def test_a_scan_over_a_symbolic_length(tmp_path):
    bundle = converts(running, (torch.randn(5, 40),), "stablehlo", tmp_path, batch_size="dynamic")
    assert_matches(bundle, running, (torch.randn(9, 40),))


@pytest.mark.slow
def test_a_loop_survives_the_cache(tmp_path):
    model = Function(lambda x: x)
    model.function = nn.GRU(2, 3, batch_first=True, bidirectional=True)
    subject = subject_from_module(model, torch.randn(1, 4, 2), None, Variant.of(sequence_length="dynamic"))
    save_graphs({"main": capture_program(subject.programs[0])}, tmp_path)
    x = torch.randn(1, 7, 2)
    torch.testing.assert_close(tuple(run(load_graphs(tmp_path)["main"], [x]).values()), model(x))


@pytest.mark.slow
def test_a_branch_on_a_constant_may_change_the_shape(tmp_path):
    def halved(x):
        return torch.cond(WEIGHT.abs().sum() > 0, lambda x: x[:2].clone(), lambda x: x.clone(), (x,)).flip(0) + 1

    converts(halved, (torch.randn(4, 3),), "tosa", tmp_path)


@pytest.mark.slow
def test_a_branch_that_is_not_taken_reads_nothing_out_of_range(tmp_path):
    def lookup(i):
        return torch.cond((i < 40).all(), lambda i: WEIGHT[i].clone(), lambda i: torch.ones(2, 40), (i,))

    assert_matches(converts(lookup, (torch.tensor([1, 2]),), "tosa", tmp_path), lookup, (torch.tensor([1, 10**6]),))


@torch.library.custom_op("hf2mlir_tests::gated", mutates_args=())
def gated(x: torch.Tensor, shift: int) -> torch.Tensor:
    return x * x.roll(shift, -1).sigmoid()


@torch.library.custom_op("hf2mlir_tests::doubled_", mutates_args=("x",))
def doubled_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("hf2mlir_tests::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sinc(x.numpy()))


gated.register_fake(lambda x, shift: torch.empty_like(x))
in_numpy.register_fake(torch.empty_like)
torch.library.define("hf2mlir_tests::squared", "(Tensor x) -> Tensor")
torch.library.impl("hf2mlir_tests::squared", "cpu", lambda x: x * x)
torch.library.register_fake("hf2mlir_tests::squared", torch.empty_like)


def test_custom_ops_convert_by_their_bodies(tmp_path):
    def model(x):
        y = gated(x, 2) + 1
        doubled_(y)
        return torch.ops.hf2mlir_tests.squared(y)

    converts(model, (torch.randn(2, 5),), "tosa", tmp_path)
    with pytest.raises(UnsupportedError, match=r"custom op hf2mlir_tests.in_numpy.default is not plain PyTorch"):
        converts(lambda x: in_numpy(x), (torch.randn(3),), "tosa", tmp_path)


def test_a_layer_may_be_cast_to_its_own_dtype_in_forward():
    class Router(nn.Linear):
        def forward(self, x):
            return nn.Linear.forward(self.to(torch.float32), x)

    model, x = Router(4, 2), torch.randn(3, 4)
    graph = capture_program(subject_from_module(model, (x,), None, Variant()).calibration_program)
    torch.testing.assert_close(run(graph, (-x,))["output_0"], model(-x))


@pytest.mark.slow
def test_flex_attention(tmp_path):
    slopes, mask = torch.rand(4), create_block_mask(lambda b, h, q, k: q > k, None, None, 6, 6, device="cpu")

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j), mask, enable_gqa=True)

    converts(attend, (torch.randn(2, 4, 6, 16), torch.randn(2, 2, 6, 16), torch.randn(2, 2, 6, 16)), "tosa", tmp_path)


@pytest.mark.parametrize(
    ("layer", "shape", "dtype"),
    [
        pytest.param(
            lambda: nn.GRU(4, 6, batch_first=True, bidirectional=True), (2, 2, 4), torch.qint8, marks=pytest.mark.slow
        ),
        (lambda: nn.LSTMCell(4, 6), (2, 4), torch.qint8),
        pytest.param(lambda: nn.LSTM(4, 6, 2), (3, 2, 4), torch.qint8, marks=pytest.mark.slow),
        pytest.param(lambda: nn.LSTM(4, 6), (3, 2, 4), torch.float16, marks=pytest.mark.slow),
        pytest.param(lambda: nn.GRUCell(4, 6), (2, 4), torch.qint8, marks=pytest.mark.slow),
        pytest.param(lambda: nn.RNNCell(4, 6), (2, 4), torch.qint8, marks=pytest.mark.slow),
    ],
)
def test_quantized_recurrent_layers_round_as_pytorch_does(layer, shape, dtype):
    torch.manual_seed(0)
    model, x = eager.quantize_dynamic(nn.Sequential(layer()), dtype=dtype), torch.randn(shape)
    program = subject_from_module(model, x, None, Variant()).calibration_program
    torch.testing.assert_close(run(capture_program(program), [x]), program.module(x), rtol=1e-4, atol=1e-5)
