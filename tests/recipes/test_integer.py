"""Whole models with int8-integer: precision, extensions, refusals, and Arm's NPU compiler."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.ao import quantization as eager

import compiler
from compiler import stages
from compiler.common.agreement import sqnr
from compiler.lowering import registry
from compiler.lowering.integer import walker  # noqa: F401  (the walker registers the rules)
from compiler.lowering.integer.fixed import times
from compiler.primitives import fixed_point
from compiler.spec.variant import Variant
from compiler.targets.tosa.files import validate
from tests.frontend.prequantized import test_eager_ops
from tests.frontend.prequantized.models import QuantLinear, mnist_net, pt2e, tiny_bert
from tests.frontend.prequantized.test_ways import trained_with_fake_quantization
from tests.lowering.integer.support import convert, distance
from tests.support import Function, disturbed, op_counts, run_by_position

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
INTEGER = {"target": "tosa", "quantize": "int8-integer"}
QUICK = ("conv_bn_relu", "transposed", "add_relu", "mul", "cat", "matmul", "avg_pool", "views", "hardswish")
QUICK += ("relu6", "layer_norm", "instance_norm")
SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, attn_implementation="eager")),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=64, num_key_value_heads=2)
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_calls(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def padded_texts():
    return [(torch.randint(0, 99, (1, 16)), (torch.arange(16) < length).long()[None]) for length in range(16, 8, -1)]


def assert_all_on_the_npu(bundle, folder):
    pytest.importorskip("ethosu.vela")
    command = [Path(sys.executable).with_name("vela"), bundle.path / "main.tosa", "--output-dir", folder / "vela"]
    done = subprocess.run([*command, "--accelerator-config", "ethos-u85-256"], capture_output=True, text=True)
    assert "CPU operators = 0 " in done.stdout, done.stdout + done.stderr


def test_a_statically_quantized_net_converts_on_its_own_scales(tmp_path):
    model, x = mnist_net(), torch.rand(16, 1, 28, 28)
    bundle = compiler.convert(model, (x,), out_dir=tmp_path / "bundle", **INTEGER)
    (program,) = bundle.manifest["programs"]
    (given,), (made,) = program["inputs"], program["outputs"]
    assert (given["dtype"], given["scale"], given["zero_point"]) == ("int8", float(model[0].scale), -128)
    assert (made["dtype"], made["scale"], made["zero_point"]) == ("int8", model[10].scale, model[10].zero_point - 128)
    assert np.abs(run_by_position(bundle, (x,))[0] - model(x).numpy()).max() < 1.01 * made["scale"]
    assert (bundle.manifest["tosa"]["extensions"], op_counts(bundle)["tosa.rescale"]) == ([], 4)
    assert_all_on_the_npu(bundle, tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in test_eager_ops.CASES]
)
def test_an_eager_quantized_op_is_within_one_step(name, tmp_path):
    model, args, expected, step = test_eager_ops.build(name)
    bundle = compiler.convert(model, args, out_dir=tmp_path, **INTEGER)
    test_eager_ops.assert_within_a_step(bundle, args, expected, step)


def test_pt2e_and_fake_quantized_models_need_no_calibration(tmp_path):
    args = (torch.randn(2, 3, 8, 8),)
    for model in (pt2e(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sigmoid()), args, is_per_channel=True), QuantLinear(8, 8)):
        assert distance(compiler.convert(model, args, out_dir=tmp_path, **INTEGER), model, args) > 45


def test_a_model_from_quantization_aware_training_keeps_its_scales(tmp_path):
    model, args = trained_with_fake_quantization(), (torch.randn(2, 3, 8, 8) * 3,)
    bundle = compiler.convert(model, args, out_dir=tmp_path, **INTEGER)
    assert bundle.manifest["programs"][0]["inputs"][0]["scale"] == model[0].activation_post_process.scale.item()
    assert distance(bundle, model.apply(eager.disable_observer), args) > 35


def test_bert_with_and_without_the_int16_extension(tmp_path):
    model, data = tiny_bert()[0], padded_texts()
    usual, base = convert(model, data, tmp_path / "a"), convert(model, data, tmp_path / "b", tosa={"extensions": []})
    assert distance(usual, model, data[3]) > 25
    assert (usual.manifest["tosa"]["extensions"], base.manifest["tosa"]["extensions"]) == (["int16"], [])
    np.testing.assert_array_equal(run_by_position(usual, data[3])[0], run_by_position(base, data[3])[0])
    with pytest.raises(compiler.ConversionError, match="int16"):
        validate(usual.path / "main.mlirbc", base.manifest["tosa"])
    assert_all_on_the_npu(usual, tmp_path)


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name, tmp_path):
    model = disturbed(DECODERS[name](), 0.1)
    wrapped = nn.Sequential(model)
    wrapped.forward = lambda ids, mask: model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    data = padded_texts()
    assert distance(convert(wrapped, data, tmp_path), wrapped, data[0]) > 22


def test_the_search_widens_the_layer_that_needs_it(tmp_path):
    # Rows of very different sizes, which the norm at the end makes equally important.
    model = disturbed(nn.Sequential(nn.Linear(16, 16, bias=False), nn.LayerNorm(16), nn.Linear(16, 16)))
    data = [(x * torch.logspace(-2, 0.5, 8)[:, None],) for (x,) in random_calls(1, 8, 16, count=48)]
    narrow, searched = convert(model, data, tmp_path / "a"), convert(model, data, tmp_path / "b", max_loss=0.005)
    report = searched.manifest["quantization"]
    assert [(layer["name"], layer["precision"]) for layer in report["raised"]] == [("0", "int16-activations")]
    assert report["quality"]["loss"] < 0.005 < narrow.manifest["quantization"]["quality"]["loss"]


def test_stages_store_the_plan_and_serve_several_shapes(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build():\n    torch.manual_seed(0)\n"
        "    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), (torch.randn(2, 8),)\n"
    )
    variant = Variant.of(factory=f"{tmp_path}/net.py:build", batch_size=(2, 4), **INTEGER)
    plan, exported, lowered, verified, out = folders = [tmp_path / name for name in "abcde"]
    for folder in folders:
        folder.mkdir()
    stages.quantize(None, variant, plan)
    stages.export(None, variant, plan, exported)
    stages.lower(exported, variant, lowered)
    stages.verify(exported, lowered, variant, verified, tmp_path / "reproducer")
    stages.bundle(exported, lowered, verified, variant, {}, out)
    assert compiler.load_bundle(out).run(input=torch.randn(3, 8))["output_0"].shape == (3, 8)


def test_ops_without_an_integer_form_are_named_with_their_modules(tmp_path):
    model = nn.Sequential(
        nn.Linear(8, 8), Function(lambda x: x.prod(-1)), Function(lambda x: torch.atan2(x, x.flip(0)))
    )
    with pytest.raises(compiler.ConversionError, match=r"(?s)2 ops.*aten.prod.* in 1 .*aten.atan2.* in 2 "):
        convert(model, random_calls(4, 8), tmp_path)


def test_dynamic_scales_are_refused(tmp_path):
    with pytest.raises(compiler.ConversionError, match="must be static"):
        convert(eager.quantize_dynamic(nn.Sequential(nn.Linear(8, 8))), random_calls(4, 8), tmp_path)


def test_an_accumulator_that_could_overflow_is_an_error(tmp_path):
    model = nn.Linear(140_000, 1)
    nn.init.ones_(model.weight)
    with pytest.raises(compiler.ConversionError, match="overflow the int32 accumulator"):
        convert(model, [(torch.rand(1, 140_000),)], tmp_path)


def test_a_bias_that_dwarfs_its_weights_is_kept(tmp_path):
    model, data = disturbed(nn.Linear(8, 4)), random_calls(4, 8)
    model.weight.data[0] *= 1e-12
    assert distance(convert(model, data, tmp_path), model, data[0]) > 35


def test_a_wrong_rule_cannot_agree_with_itself(tmp_path, monkeypatch):
    model = disturbed(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)))
    right = registry.INTEGER_RULES[torch.ops.aten.layer_norm]
    monkeypatch.setitem(registry.INTEGER_RULES, torch.ops.aten.layer_norm, lambda b, *a: times(b, right(b, *a), 1.1))
    with pytest.raises(compiler.ConversionError, match="further than rounding"):
        convert(model, random_calls(16, 8), tmp_path)


def test_one_bit_of_difference_from_the_simulation_fails(tmp_path, monkeypatch):
    right = fixed_point.rescale
    monkeypatch.setattr(fixed_point, "rescale", lambda *args: right(*args) | 1)
    with pytest.raises(compiler.ConversionError, match="differs from PyTorch"):
        convert(nn.Linear(8, 8), random_calls(4, 8), tmp_path)


def log_mel(wave):
    spectrum = torch.stft(wave, 64, 32, window=torch.hann_window(64), return_complex=True)
    return (torch.eye(33)[:32].reshape(8, 4, 33).sum(1) @ spectrum.abs() ** 2 + 1e-6).log()


def filtered(wave):
    spectrum = torch.fft.rfft(wave.reshape(10, 64))
    other = torch.fft.fft(spectrum, dim=0).conj() / 8
    return torch.fft.irfft(spectrum * torch.linspace(1, 0, 33)), torch.view_as_real(spectrum * other + other)


def test_a_spectrum_keeps_its_quiet_bins(tmp_path):
    tone = torch.sin(torch.arange(640) * torch.pi / 8)
    data = [(tone * level + 0.02 * torch.randn(1, 640),) for level in (1, 0.5, 0.1)]
    (actual,) = run_by_position(convert(log_mel, data, tmp_path), data[0])
    expected = log_mel(*data[0]).numpy()
    assert expected.max() - expected.min() > 10  # over 40 dB
    assert np.abs(actual - expected).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("npu", [None, "ethos-u85-256"])
@pytest.mark.parametrize("function", [log_mel, filtered])
def test_fourier_transforms(function, npu, tmp_path):
    data = random_calls(1, 640)
    assert distance(convert(function, data, tmp_path, **({"npu": npu} if npu else {})), function, data[0]) > 45


def test_an_output_keeps_the_precision_of_each_slice(tmp_path):
    def detect(x):
        return torch.cat([x[:, :4] * 300, (x[:, 4:] - 4).sigmoid()], 1), x + 1

    data = random_calls(16, 8)
    bundle = convert(detect, data, tmp_path)
    assert [output["dtype"] for output in bundle.manifest["programs"][0]["outputs"]] == ["int32", "int16"]
    assert sqnr(detect(*data[0])[0][:, 4:].numpy(), run_by_position(bundle, data[0])[0][:, 4:]) > 40


@pytest.mark.parametrize("zero_point", [0, -1000])
def test_a_model_with_int16_activations_converts_on_its_own_scales(zero_point, tmp_path):
    ops, layer = torch.ops.quantized_decomposed, nn.Conv2d(3, 4, 3)
    layer.weight.data = torch.randint(-127, 128, layer.weight.shape) / 512

    def rounded(x):
        grid = 2e-4, zero_point, -32768, 32767, torch.int16
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)

    model = nn.Sequential(Function(rounded), layer, Function(rounded), nn.SiLU(), Function(rounded))
    args = (torch.randn(1, 3, 8, 8),)
    bundle = compiler.convert(model, args, out_dir=tmp_path, **INTEGER)
    (given,) = bundle.manifest["programs"][0]["inputs"]
    assert (given["dtype"], given["scale"], given["zero_point"]) == ("int16", 2e-4, zero_point)
    assert distance(bundle, model, args) > 55
