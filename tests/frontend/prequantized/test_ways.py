"""Each way of arriving quantized keeps its own integers, and computes in them."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization as eager

import compiler
from tests.frontend.prequantized.models import (
    QuantLinear,
    Stubbed,
    mnist_net,
    products,
    pt2e,
    statically_quantized,
    tiny_bert,
)
from tests.support import TARGETS, assert_matches, disturbed, op_counts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, args, target, folder, floor, integer_products):
    bundle = compiler.convert(model, args, target=target, out_dir=folder / "bundle")
    assert bundle.status == "verified"
    assert_matches(bundle, model, args, floor)
    assert products(bundle, "i8") == integer_products
    return bundle


def mlp():
    return disturbed(nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 40)))


def conv_net():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 6, 3))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("qconfig", [eager.default_dynamic_qconfig, eager.per_channel_dynamic_qconfig])
def test_dynamic_scales_are_pytorchs(qconfig, target, tmp_path):
    model = eager.quantize_dynamic(mlp(), {nn.Linear: qconfig})
    x = torch.randn(2, 5, 24)
    bundle = check(model, (x,), target, tmp_path, 60, 2)
    for other in (x.abs() + 1, -x.abs(), x * 1e-4, x * 0):
        assert_matches(bundle, model, (other,), 55)


def test_dynamic_fp16_weights_stay_16_bit(tmp_path):
    model = eager.quantize_dynamic(mlp(), {nn.Linear}, dtype=torch.float16)
    assert op_counts(check(model, (torch.randn(4, 24),), "tosa", tmp_path, 70, 0))["tosa.const", "f16"] == 2


def test_a_whole_bert_with_quantized_embeddings(tmp_path):
    model, args = tiny_bert()
    configs = {nn.Linear: eager.default_dynamic_qconfig, nn.Embedding: eager.float_qparams_weight_only_qconfig}
    check(eager.quantize_dynamic(model, configs), args, "tosa", tmp_path, 30, 13)


def test_static_layers_are_joined_by_rescale(tmp_path):
    model = mnist_net()
    before = copy.deepcopy(model.state_dict())
    counts = op_counts(check(model, (torch.rand(4, 1, 28, 28),), "tosa", tmp_path, 35, 4))
    assert (counts["tosa.rescale"], counts["tosa.mul", "f32"], counts["tosa.max_pool2d", "i8"]) == (4, 2, 2)
    assert list(model.state_dict()) == list(before)
    assert torch.equal(model[1].weight().int_repr(), before["1.weight"].int_repr())


def test_a_graph_from_convert_fx(tmp_path):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 3, padding=1)

        def forward(self, x):
            return torch.relu(self.conv(x) + x)

    x = torch.randn(2, 3, 8, 8)
    prepared = prepare_fx(disturbed(Residual()), eager.get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    check(convert_fx(prepared), (x,), "tosa", tmp_path, 40, 1)


def trained_with_fake_quantization(calls=2):
    model = nn.Sequential(eager.QuantStub(), *conv_net(), eager.DeQuantStub()).train()
    model.qconfig = eager.get_default_qat_qconfig("x86")
    model = eager.prepare_qat(eager.fuse_modules_qat(model, [["1", "2", "3"]]))
    for _ in range(calls):
        model(torch.randn(4, 3, 8, 8))
    return model.eval()


@pytest.mark.parametrize("target", TARGETS)
def test_observers_that_are_on_are_frozen_in_a_copy(target, tmp_path):
    model, x = trained_with_fake_quantization(), torch.randn(2, 3, 8, 8) * 2
    before = copy.deepcopy(model.state_dict())
    bundle = compiler.convert(model, (x,), target=target, out_dir=tmp_path / "bundle")
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert_matches(bundle, model.apply(eager.disable_observer), (x,), 40)
    assert products(bundle, "i8") == 2


def test_fake_quantization_that_is_off_is_float(tmp_path):
    model = trained_with_fake_quantization().apply(eager.disable_fake_quant)
    check(model, (torch.randn(2, 3, 8, 8),), "tosa", tmp_path, 70, 0)


def test_a_quantizer_without_a_scale_is_refused(tmp_path):
    with pytest.raises(compiler.ConversionError, match="has seen no data"):
        compiler.convert(trained_with_fake_quantization(0), torch.randn(2, 3, 8, 8), target="tosa", out_dir=tmp_path)


@pytest.mark.parametrize("flags", [{}, {"narrow_range": False}, {"unsigned": True}, {"disabled": True}])
def test_tensor_quantizers_are_known_by_their_amax(flags, tmp_path):
    check(QuantLinear(16, 16, **flags), (torch.randn(16, 16) * 2,), "tosa", tmp_path, 70, "disabled" not in flags)


@pytest.mark.parametrize(("target", "fold", "per_channel"), [("tosa", False, True), ("stablehlo", True, False)])
def test_pt2e_graphs(target, fold, per_channel, tmp_path):
    args = (torch.randn(2, 3, 8, 8),)
    check(pt2e(conv_net(), args, fold, is_per_channel=per_channel), args, target, tmp_path, 40, 2)


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_pt2e_graphs(target, tmp_path):
    args = (torch.randn(8, 24),)
    check(pt2e(mlp(), args, is_per_channel=True, is_dynamic=True), args, target, tmp_path, 55, 2)


@pytest.mark.parametrize("target", TARGETS)
def test_a_half_model_multiplies_in_16_bits(target, tmp_path):
    bundle = check(mlp().half(), (torch.randn(8, 24).half(),), target, tmp_path, 55, 0)
    assert products(bundle, "f16") == 2


def test_what_is_not_supported_is_named(tmp_path):
    x = torch.randn(3, 2, 4)
    prelu = statically_quantized(Stubbed(lambda m, x: m.act(x), act=nn.PReLU()), (x,), qconfig=eager.default_qconfig)
    open_ended = statically_quantized(nn.Sequential(eager.QuantStub(), nn.Linear(4, 4)), (x,))
    for model, words in [(prelu, "quantized.prelu"), (open_ended, "DeQuantStub")]:
        with pytest.raises(compiler.ConversionError, match=words):
            compiler.convert(model, (x,), target="tosa", out_dir=tmp_path / "bundle")
