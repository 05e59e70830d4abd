"""Kinds of module that converters get wrong, each through `compiler.convert`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from tests.lowering.harness import Case, assert_all_pass
from tests.support import TARGETS, Function, assert_matches, converts, disturbed, op_counts


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scale_a_column(x):
    y = x + 1
    y[1:, 2].mul_(-3)
    return y


def test_ops_that_are_often_lowered_wrongly():
    image, table = torch.randn(2, 6, 7, 10), torch.randn(5, 7, 3)
    layers = {
        "pointwise conv1d": (nn.Conv1d(7, 5, 1), table),
        "a stride that leaves a remainder": (nn.Conv2d(6, 3, (2, 3), stride=(3, 4)), image),
        "groups": (nn.Conv2d(6, 9, 3, padding=(0, 2), groups=3), image),
        "same padding": (nn.Conv2d(6, 6, (2, 4), padding="same", groups=6), image),
        "batch norm": (nn.BatchNorm2d(6), image),
        "instance norm with statistics": (nn.InstanceNorm2d(6, affine=True, track_running_stats=True), image),
        "max pool without a stride": (nn.MaxPool2d(3), image),
        "padding that counts": (nn.AvgPool2d(3, 2, 1), image),
        "padding that does not": (nn.AvgPool2d(3, 2, 1, count_include_pad=False), image),
        "upsampling": (nn.Upsample(scale_factor=3, mode="bilinear"), image),
    }
    cases = [Case(name, disturbed(layer).requires_grad_(False), (x,)) for name, (layer, x) in layers.items()]
    sideways, causal = torch.randn(10, 7).T, torch.ones(7, 7, dtype=torch.bool).tril()
    functions = {
        "an int64 scalar": (lambda n, x: x / (n * 2 - 1), torch.tensor(3), table),
        "a float64 scalar": (lambda x: x * torch.tensor(0.3, dtype=torch.float64) - 1.5, table),
        "from the end": (lambda x: (x[-2], x[:, -4:-1], x[..., -9:]), table),
        "tensor indices": (lambda x, i: x[torch.arange(5), i], table, torch.tensor([6, -7, 0, -1, 3])),
        "as_strided": (lambda x: x.as_strided((4, 3), (5, 2), 7) + 0, table),
        "extremes": (lambda x: (x.amin((-1, 0)), *x.max(-2)), table),
        "uneven chunks": (lambda x: x.chunk(3, 1), table),
        "broadcast batches": (torch.matmul, torch.randn(4, 1, 2, 7), table),
        "a transposed constant": (lambda x: x - sideways, image),
        "truncation": (lambda x: (x * 3).int(), table),
        "a boolean mask": (lambda x, m: F.scaled_dot_product_attention(x, x * 2, x + 1, m), image, causal),
        "promotion": (lambda x, i: torch.where(x > 0, i, x), table, torch.tensor([4, 5, 6], dtype=torch.int32)),
        "a write to a view": (scale_a_column, table),
    }
    cases += [Case(name, function, tuple(inputs)) for name, (function, *inputs) in functions.items()]
    cases.append(Case("a norm far from zero", lambda x: F.layer_norm(x, (10,)), (image + 200,), of_largest=1e-4))
    assert_all_pass(cases)


class Signature(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.randn(3), persistent=False)

    def forward(self, x, gain=None, shift=None):
        y = x * gain + shift + self.offset
        return {"rows": [y[0], y[1]], "total": (y.sum(),)}


@pytest.mark.parametrize("target", TARGETS)
def test_keywords_nested_outputs_and_unsaved_buffers(target, tmp_path):
    model, (x, gain, shift) = Signature(), torch.randn(3, 2, 3)
    bundle = compiler.convert(model, (x,), {"shift": shift, "gain": gain}, target=target, out_dir=tmp_path / "bundle")
    assert_matches(bundle, model, (x, gain, shift))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, bidirectional=True, batch_first=True)
        self.gru, self.rnn, self.cell = nn.GRU(8, 3, num_layers=2), nn.RNN(3, 2, nonlinearity="relu"), nn.LSTMCell(2, 2)

    def forward(self, x):
        y, state = self.lstm(x)
        y = self.rnn(self.gru(y)[0])[0]
        return y, state, self.cell(y[0])


@pytest.mark.parametrize("target", TARGETS)
def test_recurrent_layers(target, tmp_path):
    converts(disturbed(Recurrent()), (torch.randn(2, 3, 3),), target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_both_branches_of_a_condition(target, tmp_path):
    def branch(x):
        with torch.no_grad():
            return torch.cond(x.sum() > 0, lambda v: (v.sin(), v + 1), lambda v: (v.cos(), v * 2), (x,))

    bundle = converts(branch, (torch.rand(4),), target, tmp_path)
    assert_matches(bundle, Function(branch), (-torch.rand(4),))


def test_a_convolutional_net_stays_channels_last(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
            self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8))
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
            self.head = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(24, 4, 3), nn.SiLU())

        def forward(self, x):
            x = self.stem(x)
            y = self.down(x)
            y = y * self.gate(y)
            larger = [F.interpolate(y, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
            return self.head(torch.cat([x, *larger], 1))

    bundle = converts(disturbed(Net()), (torch.randn(2, 3, 8, 12),), "tosa", tmp_path)
    assert op_counts(bundle)["tosa.transpose"] <= 2


@pytest.mark.parametrize("target", TARGETS)
def test_a_scale_for_each_image_keeps_a_net_channels_last(target, tmp_path):
    model = disturbed(nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 3), nn.ReLU()))))
    images = torch.randn(2, 16, 10, 12) * torch.tensor([1.0, 50.0]).reshape(2, 1, 1, 1)
    bundle = compiler.convert(model, images, target=target, out_dir=tmp_path, quantize="int8-dynamic", max_loss=None)
    assert bundle.status == "verified"
    assert bundle.manifest["quantization"]["quantized_share"]["layers"] == 1
    assert op_counts(bundle)[f"{target}.transpose"] <= 2
    assert_matches(bundle, model, (images,), 30)


@pytest.mark.parametrize("target", TARGETS)
def test_a_tied_weight_is_stored_once(target, tmp_path):
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False))
    model[1].weight = model[0].weight
    bundle = converts(model, (torch.randint(0, 1000, (1, 5)),), target, tmp_path)
    assert 1 <= bundle.manifest["programs"][0]["bytes"] / model[0].weight.nbytes < 1.1


def test_symbolic_sizes_in_slices_sorts_and_writes(tmp_path):
    def function(x):
        length = x.shape[1]
        ordered, order = x.sort(1)
        moved = torch.zeros_like(x).scatter(1, order, x.cumsum(1))
        return ordered[:, length // 2 :], x[:, -length:] + moved, x[:, length - 1], F.pad(x.mT, (1, 1), "replicate")

    model = Function(function)
    keys = {"target": "stablehlo", "batch_size": "dynamic", "sequence_length": "dynamic"}
    bundle = compiler.convert(model, (torch.randn(2, 6, 3),), out_dir=tmp_path / "bundle", **keys)
    assert_matches(bundle, model, (torch.randn(3, 9, 3),))
