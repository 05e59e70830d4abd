from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import compiler
from compiler.errors import UnsupportedError
from compiler.spec import recipes
from tests.recipes.nets import conv_net, language_model
from tests.support import TARGETS, assert_matches, op_counts

# The least agreement with float, in dB, that each recipe's rounding allows on these nets.
FLOORS = {
    "fp8-weight": 22,
    "fp16": 50,
    "bf16": 35,
    "int8-weight": 35,
    "int4-weight": 12,
    "mxfp4-weight": 12,
    "w4a8-dynamic": 12,
    "int8-dynamic": 28,
    "int8-static": 25,
}
PRODUCTS = {
    "tosa": ("tosa.matmul", "tosa.conv2d", "tosa.depthwise_conv2d"),
    "stablehlo": ("stablehlo.dot_general", "stablehlo.convolution"),
}
OPERAND_TYPES = {"fp16": "f16", "bf16": "bf16", "int8-dynamic": "i8", "int8-static": "i8", "w4a8-dynamic": "i8"}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("recipe", FLOORS)
def test_conv_net(recipe, target, tmp_path):
    model, example, calibration = conv_net()
    bundle = compiler.convert(model, example, target=target, out_dir=tmp_path, quantize=recipe, calibration=calibration)
    assert bundle.status == "verified"
    assert_matches(bundle, model, example, FLOORS[recipe])
    counts = op_counts(bundle)
    assert sum(counts[op, OPERAND_TYPES.get(recipe, "f32")] for op in PRODUCTS[target]) == 5
    assert not counts["tosa.rsqrt"] + counts["stablehlo.rsqrt"]
    if (recipe, target) == ("int8-static", "tosa"):
        assert counts["tosa.rescale"] >= 2


@pytest.mark.parametrize(
    ("recipe", "target", "largest"),
    [
        ("fp16", "stablehlo", 0.52),
        ("bf16", "tosa", 0.52),
        ("int8-weight", "tosa", 0.3),
        ("fp8-weight", "tosa", 0.3),
        ("int4-weight", "tosa", 0.2),
        ("int4-weight", "stablehlo", 0.2),
        ("mxfp4-weight", "stablehlo", 0.2),
        ("w4a8-dynamic", "stablehlo", 0.2),
        pytest.param("mxfp4-weight", "tosa", 0.2, marks=pytest.mark.slow),
        pytest.param("w4a8-dynamic", "tosa", 0.2, marks=pytest.mark.slow),
        ("int8-dynamic", "stablehlo", 0.3),
        ("int8-static", "tosa", 0.3),
    ],
)
def test_tied_language_model_shrinks(recipe, target, largest, tmp_path):
    model, example, calibration = language_model("gpt2")
    bundle = compiler.convert(
        model, example, target=target, out_dir=tmp_path, quantize=recipe, calibration=calibration, weights="external"
    )
    assert bundle.status == "verified"
    assert_matches(bundle, lambda ids: model(ids).logits, example, FLOORS[recipe])
    float_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert (tmp_path / "weights.safetensors").stat().st_size <= largest * float_bytes + 4096


@pytest.mark.slow
@pytest.mark.parametrize("max_loss", [0.2, 0.002])
def test_integer_convolutions_take_four_bits_until_the_budget_needs_eight(max_loss, tmp_path):
    model, example, calibration = conv_net()
    keys = {"quantize": "w4a8-integer", "npu": "ethos-u55-128", "calibration": calibration, "max_loss": max_loss}
    bundle = compiler.convert(model, example, target="tosa", out_dir=tmp_path, **keys)
    precisions = {layer["name"]: layer["precision"] for layer in bundle.manifest["quantization"]["layers"]}
    assert precisions["stem.0"].startswith("int8-weights")  # its rows are short
    assert precisions["body.0"].startswith("int8-weights") == (max_loss < 0.1)
    assert bundle.manifest["quantization"]["mean_bits"] < 4.5
    assert_matches(bundle, model, example, 15)


def test_keep_float_leaves_a_module_alone(tmp_path):
    model, example, _ = conv_net()
    bundle = compiler.convert(
        model, example, target="tosa", out_dir=tmp_path, quantize="int8-dynamic", keep_float=["body"]
    )
    precisions = {layer["name"]: layer["precision"] for layer in bundle.manifest["quantization"]["layers"]}
    assert [name for name, precision in precisions.items() if precision == "float"] == ["body.0", "body.3"]
    assert op_counts(bundle)["tosa.conv2d", "f32"] == 1
    assert "not measured on real data" in bundle.manifest["warnings"][0]


def test_keep_float_must_match_something(tmp_path):
    model, example, _ = conv_net()
    with pytest.raises(compiler.InputError, match=r"'bodyy' matches no layer.*head\.2"):
        compiler.convert(model, example, target="tosa", out_dir=tmp_path, quantize="fp16", keep_float=["bodyy"])


def test_static_needs_data_or_no_budget(tmp_path):
    keys = {"target": "tosa", "out_dir": tmp_path, "quantize": "int8-static"}
    model, example = nn.Linear(8, 8), (torch.randn(4, 8),)
    with pytest.raises(compiler.InputError, match="Give `calibration`, or set `max_loss: null`"):
        compiler.convert(model, example, **keys)
    assert compiler.convert(model, example, **keys, max_loss=None).status == "verified"


def test_a_recipe_needs_weights(tmp_path):
    with pytest.raises(compiler.InputError, match="nothing to work on"):
        compiler.convert(nn.ReLU(), (torch.randn(4),), target="tosa", out_dir=tmp_path, quantize="int8-weight")


@pytest.mark.parametrize("target", TARGETS)
def test_a_row_of_zeros_has_no_nan(target, tmp_path):
    model = nn.Linear(16, 8)
    bundle = compiler.convert(model, (torch.randn(4, 16),), target=target, out_dir=tmp_path, quantize="int8-dynamic")
    assert_matches(bundle, model, (torch.zeros(4, 16),))


@mock.patch.dict(recipes.RECIPES)
def test_a_recipe_is_added_from_outside_with_one_registration(tmp_path):
    recipes.register(recipes.Recipe("int4-coarse", replace(recipes.INT4_GROUPS, group=128), recipes.INT8_DYNAMIC))
    torch.manual_seed(0)
    model, example = nn.Linear(256, 64), (torch.randn(4, 256),)
    bundle = compiler.convert(
        model, example, target="stablehlo", out_dir=tmp_path, quantize="int4-coarse", weights="external"
    )
    assert bundle.status == "verified" and bundle.manifest["quantization"]["layers"][0]["precision"] == "int4-dynamic"
    scales = [x for x in load_file(bundle.path / "weights.safetensors").values() if x.dtype == torch.float16]
    assert [x.numel() for x in scales] == [64 * 256 // 128]
    assert_matches(bundle, model, example, 15)

    recipes.register(recipes.Recipe("int2-weight", replace(recipes.INT4_GROUPS, dtype="int2")))
    with pytest.raises(UnsupportedError, match="int2-weight has weights that no format quantizes to"):
        compiler.convert(model, example, target="tosa", out_dir=tmp_path / "other", quantize="int2-weight")
