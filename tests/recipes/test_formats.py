"""The number formats, and a toy one that this file alone adds."""

from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import to_dtype

import compiler
from compiler.common.agreement import sqnr
from compiler.formats.base import FORMATS, Format, peak_scales, register_format
from compiler.formats.gptq import compensations
from compiler.formats.matrices import quantize_matrix, restored, stored_bits
from compiler.frontend.prequantized.layouts import LAYOUTS, Layout
from compiler.frontend.prequantized.weights import FormattedWeight
from compiler.hub.quantization_config import PARSERS, LayerSchemes, QuantizationConfig
from compiler.spec.recipes import (
    INT4_CHANNELS,
    INT4_GROUPS,
    MXFP4,
    NESTED_INT4,
    RECIPES,
    Granularity,
    Recipe,
    Scheme,
    register,
)
from tests import tiny
from tests.frontend.checkpoints import assert_converts, edit_json, float_checkpoint, float_model
from tests.runtime.bundles import bundle_of
from tests.support import assert_matches

INT6 = Scheme("int6", Granularity.GROUP, group=16)
FOUR_BITS = [INT4_GROUPS, INT4_CHANNELS, NESTED_INT4, MXFP4]


class Int6(Format):
    dtype, bits = "int6", 6

    def parameters(self, groups, scheme, importance):
        return peak_scales(groups, 31), None

    def nearest(self, steps, zeros):
        return steps.round().clamp(-31, 31)


def read_int6(layer, schemes):
    values = layer.take("codes", [torch.int8])
    return FormattedWeight(schemes.weights, values.shape, values, layer.take("steps", [torch.float32]))


@pytest.fixture
def int6():
    with mock.patch.dict(FORMATS), mock.patch.dict(RECIPES), mock.patch.dict(PARSERS), mock.patch.dict(LAYOUTS):
        register_format(Int6())
        register(Recipe("int6-weight", INT6, max_loss=0.05))
        PARSERS["int6"] = lambda settings: QuantizationConfig("int6", [("", LayerSchemes(INT6))])
        LAYOUTS["int6"] = Layout(read_int6, r"(.*\.)codes")
        yield


def test_a_new_format_serves_a_recipe(int6, tmp_path):
    torch.manual_seed(0)
    model, calls = nn.Linear(64, 48), [(torch.randn(16, 64),) for _ in range(8)]
    keys = {"quantize": "int6-weight", "calibration": calls, "weights": "external"}
    bundle = compiler.convert(model, calls[0], target="stablehlo", out_dir=tmp_path, **keys)
    assert bundle.status == "verified" and bundle.manifest["quantization"]["layers"][0]["precision"] == "int6-weight"
    (codes,) = [x for x in load_file(tmp_path / "weights.safetensors").values() if x.numel() == 64 * 48]
    assert codes.dtype == torch.int8 and codes.abs().max() == 31
    assert_matches(bundle, model, calls[1], 30)


def test_a_new_format_serves_a_checkpoint(int6, tmp_path):
    folder, layer = float_checkpoint(tmp_path), "model.layers.0.mlp.up_proj."
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    codes, steps = torch.randint(-31, 32, (96, 64), dtype=torch.int8), torch.rand(96, 4) / 100
    model.get_parameter(f"{layer}weight").data = codes * steps.repeat_interleave(16, 1)
    tensors = {name: x.clone() for name, x in model.state_dict().items() if name != f"{layer}weight"}
    save_file(tensors | {f"{layer}codes": codes, f"{layer}steps": steps}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "int6"})
    assert_converts(folder, model, "stablehlo")


@pytest.mark.parametrize(
    ("scheme", "floor", "bits"),
    [(INT4_GROUPS, 22, 4.625), (INT4_CHANNELS, 19, 4.125), (NESTED_INT4, 21.5, 4.375), (MXFP4, 18.5, 4.25)],
)
def test_four_bits_of_a_normal_weight_and_what_gptq_gains(scheme, floor, bits):
    torch.manual_seed(0)
    weight, x = torch.randn(48, 256), torch.randn(2000, 32) @ torch.randn(32, 256) + torch.randn(2000, 256)
    nearest = quantize_matrix(weight, scheme)
    assert sqnr(weight.numpy(), restored(nearest).numpy()) > floor
    assert stored_bits(nearest, weight.numel()) == bits * weight.numel()
    compensated = quantize_matrix(weight, scheme, compensation=compensations([x[:1500].t() @ x[:1500]], None, 1500))
    errors = [(x[1500:] @ (restored(each) - weight).t()).square().mean() for each in (nearest, compensated)]
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize(("ratio", "bits"), [(30, 4.625), (3000, 4.75)])
def test_a_large_group_does_not_cost_its_row_the_others(tmp_path, ratio, bits):
    torch.manual_seed(0)
    layer = nn.Linear(256, 512, bias=False)
    layer.weight.data[:, :32] *= ratio
    keys = {"target": "stablehlo", "quantize": "int4-weight", "max_loss": None}
    bundle = compiler.convert(layer, torch.randn(8, 256), out_dir=tmp_path, **keys)
    x = torch.randn(8, 256) * (torch.arange(256) >= 32)
    assert sqnr(layer(x).detach().numpy(), bundle.run(input=x)["output_0"]) > 20
    assert bundle.manifest["quantization"]["mean_bits"] == pytest.approx(bits, abs=0.006)
    assert 0 < bundle.manifest["programs"][0]["bytes"] - bits / 8 * layer.weight.numel() < 3500


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(2, 5), st.sampled_from([1, 7, 24, 96]), st.floats(-12, 4), st.sampled_from(FOUR_BITS))
def test_four_bits_hold_any_shape_at_any_scale(rows, columns, exponent, scheme):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns)) * 10**exponent
    weight[0], weight[1, : columns // 3] = 0, 0
    real = restored(quantize_matrix(weight, scheme))
    assert ((real - weight).abs().amax(1) <= 0.5 * weight.abs().amax(1) + 1e-7).all()
    assert not real[weight == 0].any()


def test_torchao_reads_the_mxfp4_that_a_recipe_writes():
    torch.manual_seed(0)
    stored = quantize_matrix(torch.randn(8, 64) * torch.logspace(-6, 3, 8)[:, None], MXFP4)
    scales = stored.scales.view(torch.float8_e8m0fnu)
    assert torch.equal(to_dtype(stored.values, scales, torch.float4_e2m1fn_x2, 32, torch.float32), restored(stored))


@pytest.mark.parametrize("given", [True, False])
def test_layers_that_would_overflow_float16_stay_in_float32(given, tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 3, 1)
    model, calls = nn.Sequential(*layers), [(torch.randn(1, 3, 6, 6),) for _ in range(8)]
    model[0].weight.data *= 1000
    model[1].weight.data *= 1000
    keys = {"quantize": "fp16", "calibration": calls if given else None}
    bundle = compiler.convert(model, calls[0], target="tosa", out_dir=tmp_path, **keys)
    kept = {layer["name"]: layer["reason"].split()[1] for layer in bundle.manifest["quantization"]["raised"]}
    assert bundle.status == "verified" and kept == {"1": "output", "2": "input"}
    assert_matches(bundle, model, (torch.randn(1, 3, 6, 6),), 50)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp4-weight", "w4a8-dynamic"])
def test_a_mixture_of_experts_generates_in_four_bits(recipe, tmp_path):
    model = float_model("mixtral", num_local_experts=4, num_experts_per_tok=2)
    keys = {"quantize": recipe, "max_loss": None, "kv_cache": 16, "sequence_length": (4,), "weights": "external"}
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, **keys)
    assert bundle.status == "verified" and bundle.manifest["quantization"]["mean_bits"] < 4.8
    stored = (tmp_path / "weights.safetensors").stat().st_size
    assert stored < 0.8 * sum(parameter.numel() for parameter in model.parameters())
