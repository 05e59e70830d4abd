"""Learned fake quantization, and graphs that were exported after they were quantized."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as eager
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

import compiler
from tests.support import assert_matches, op_counts

slow = pytest.mark.slow


class Learned(nn.Linear):
    """Its zero points were trained to lie between integers, and one beyond the range."""

    def __init__(self):
        super().__init__(32, 4)
        self.step, self.zero = nn.Parameter(torch.tensor([0.03])), nn.Parameter(torch.tensor([2.6]))
        self.steps = nn.Parameter(torch.tensor([0.002, 0.003, 0.004, 0.002]))
        self.zeros = nn.Parameter(torch.tensor([0.4, -1.5, 2.5, 140.0]))

    def forward(self, x):
        x = torch._fake_quantize_learnable_per_tensor_affine(x, self.step, self.zero, -128, 127, 1.0)
        weight = torch._fake_quantize_learnable_per_channel_affine(self.weight, self.steps, self.zeros, 0, -128, 127)
        return F.linear(x, weight, self.bias)


def with_learnable_modules():
    quantizer = _LearnableFakeQuantize(eager.MovingAverageMinMaxObserver, quant_min=0, quant_max=255)
    weights = eager.default_weight_fake_quant
    layer = torch.ao.nn.qat.Linear(32, 4, qconfig=eager.QConfig(None, weights))
    model = nn.Sequential(quantizer, layer)
    model(torch.randn(16, 32))
    quantizer.enable_param_learning().zero_point.data += 0.7
    layer.apply(eager.disable_observer)
    return model.eval()


@pytest.mark.parametrize("build", [Learned, with_learnable_modules])
def test_learned_scales_and_zero_points(build, tmp_path):
    torch.manual_seed(0)
    model = build()
    bundle = compiler.convert(model, (torch.randn(4, 32),), target="tosa", out_dir=tmp_path)
    assert bundle.status == "verified" and op_counts(bundle)["tosa.matmul", "i8"] == 1
    assert_matches(bundle, model, (2 * torch.randn(4, 32),), 90)


@pytest.mark.parametrize("by_channel", [False, pytest.param(True, marks=slow)])
def test_the_reference_form_of_pt2e(by_channel, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8)).eval()
    example = (torch.randn(4, 3, 4, 4),)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=by_channel))
    prepared = prepare_pt2e(torch.export.export(net, example).module(), quantizer)
    prepared(*example)
    model = convert_pt2e(prepared, use_reference_representation=True)
    bundle = compiler.convert(model, example, target="stablehlo", out_dir=tmp_path)
    assert bundle.status == "verified"
    assert by_channel or not op_counts(bundle)["stablehlo.dot_general", "f32"]
    assert_matches(bundle, model, (torch.randn(4, 3, 4, 4),), 40)


@pytest.mark.parametrize(
    ("config", "operands", "bytes_each"),
    [
        (ao.Int8DynamicActivationInt8WeightConfig(), "i8", 1),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "f32", 0.5),
        pytest.param(ao.Int8WeightOnlyConfig(), "f32", 1, marks=slow),
        pytest.param(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), "f32", 0.5, marks=slow),
        pytest.param(ao.Float8WeightOnlyConfig(), "f32", 1, marks=slow),
    ],
)
def test_a_program_that_was_exported_after_quantize(config, operands, bytes_each, tmp_path):
    torch.manual_seed(0)
    model, example = nn.Sequential(nn.Linear(256, 512)).eval(), (torch.randn(4, 256),)
    ao.quantize_(model, config)
    program = torch.export.export(model, example)
    bundle = compiler.convert(program, example, target="tosa", out_dir=tmp_path)
    assert bundle.status == "verified" and op_counts(bundle)["tosa.matmul", operands] == 1
    assert (tmp_path / "main.tosa").stat().st_size < 256 * 512 * (bytes_each + 0.45)
    assert_matches(bundle, model, (torch.randn(4, 256),), 50)
