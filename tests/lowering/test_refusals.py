"""What cannot match PyTorch is refused, with a message that leads to the cause."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from compiler.errors import UnsupportedError
from tests.support import TARGETS, Function


def refusal(model, args, folder, target="tosa"):
    model = model if isinstance(model, nn.Module) else Function(model)
    with pytest.raises(UnsupportedError) as caught:
        compiler.convert(model, args, target=target, out_dir=folder / "bundle", verify=False)
    assert not (folder / "bundle").exists()
    return str(caught.value)


def line_of(function, offset=0):
    return f"test_refusals.py:{function.__code__.co_firstlineno + offset}"


class Special(nn.Module):
    def forward(self, x):
        return x.digamma().digamma()


class Router(nn.Module):
    def forward(self, x):
        return x.nonzero(), torch.poisson(x)


@pytest.mark.parametrize("target", TARGETS)
def test_one_error_lists_every_op(target, tmp_path):
    model = nn.Sequential(nn.Sequential(nn.ReLU(), Special()), Router())
    message = refusal(model, (torch.rand(3),), tmp_path, target)
    assert message.startswith("3 ops")
    assert f"aten.digamma.default x2 in 0.1 ({line_of(Special.forward, 1)}): it has no lowering rule" in message
    assert f"aten.nonzero.default x1 in 1 ({line_of(Router.forward, 1)}): a size depends on the data" in message
    assert re.search(r"aten.poisson\S* x1 in 1 .*: it draws random numbers", message)


def test_the_error_does_not_blame_ops_that_convert(tmp_path):
    message = refusal(lambda x: (torch.fft.rfft(x).abs(), x.nonzero()), (torch.rand(4),), tmp_path)
    assert message.startswith("1 op ")


class InNumpy(nn.Module):
    def forward(self, x):
        return x * x.numpy().sum()


def test_a_failed_export_names_the_module_and_the_line(tmp_path):
    message = refusal(nn.Sequential(nn.ReLU(), InNumpy()), (torch.rand(3),), tmp_path)
    assert f"torch.export cannot capture 1 ({line_of(InNumpy.forward, 1)})" in message


def test_an_error_names_the_function_that_the_model_called(tmp_path):
    message = refusal(lambda x: torch.special.multigammaln(x, 2), (torch.rand(3) + 1,), tmp_path)
    assert "special_multigammaln (as aten.lgamma.default) x1" in message


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: F.avg_pool1d(x, 8200, 100), "TOSA limits a window"),
        (lambda x: x.view(torch.int32), "reads the bits"),
        (lambda x: torch.fft.rfft(x).abs(), "Fourier transform"),
        (lambda x: torch.complex(x, x), "no complex64 tensors"),
        (lambda x: x[..., :0], "at least one element"),
        (lambda x: x.reshape(1, 1, 1, 1, 1, 1, -1), "at most 6 axes"),
    ],
)
def test_limits_of_tosa(function, reason, tmp_path):
    assert reason in refusal(function, (torch.rand(1, 1, 9000),), tmp_path)


class Unrolled(nn.Module):
    def forward(self, x):
        return sum(x[:, step] for step in range(x.shape[1]))


def test_a_size_that_the_model_fixes_is_not_frozen_silently(tmp_path):
    model, place = nn.Sequential(nn.ReLU(), Unrolled()), re.escape(f"in 1 ({line_of(Unrolled.forward, 1)})")
    with pytest.raises(UnsupportedError, match=f"asked to be dynamic, {place}"):
        compiler.convert(model, torch.rand(1, 5, 2), target="stablehlo", out_dir=tmp_path, sequence_length="dynamic")
