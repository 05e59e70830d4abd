"""The layer-by-layer check: sound programs pass it with room to spare, and small faults in rounded ones do not."""

import math
import re
import shutil

import pytest
import torch
from torch import nn

import compiler
from compiler.graph.torch_internals import aten, quantized
from compiler.verify import divergence, programs
from compiler.verify.roundings import Rounded
from tests.support import TARGETS, Function, disturbed
from tests.verify.test_verification import Net, break_rule

RECIPES = ["fp16", "bf16", "int8-dynamic", "int8-static"]


class Mixed(nn.Module):
    """Everything that rounds inside an op: a bias in whole steps, a convolution's sum, and attention's weights."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU6())
        self.mix, self.qkv, self.norm = nn.Conv2d(8, 16, 1), nn.Linear(16, 48), nn.LayerNorm(16)
        self.up, self.gate, self.down = nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)

    def forward(self, x):
        tokens = self.mix(self.stem(x)).flatten(2).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(*self.qkv(tokens)[:, None].chunk(3, -1), is_causal=True)
        scores = self.down(self.gate(self.up(self.norm(tokens + mixed[:, 0]))))
        return scores, scores.argmax(-1)


def convert(folder, recipe="none", target="stablehlo", dtype=torch.float32, **keys):
    torch.manual_seed(0)
    model, calls = disturbed(Mixed()).to(dtype), [(torch.randn(2, 2, 8, 8, dtype=dtype),) for _ in range(4)]
    if recipe != "none":
        keys |= {"calibration": calls, "max_loss": None}
    return compiler.convert(model, calls[0], target=target, quantize=recipe, out_dir=folder / "bundle", **keys)


def failure(folder, *args, **keys):
    with pytest.raises(compiler.VerificationError) as error:
        convert(folder, *args, **keys)
    if reproducer := re.search(r"is in (\S+)$", str(error.value)):
        shutil.rmtree(reproducer[1])
    return str(error.value)


def assert_proved(bundle):
    for layers in bundle.spec.verification.layers.values():
        assert layers.roundings and layers.samples
        assert min(layers.min_sqnr_db or math.inf, layers.outputs_sqnr_db or math.inf) > 90
    assert list(bundle.spec.verification.layers) == list(bundle.specs)


@pytest.mark.parametrize(("recipe", "target"), [("bf16", "tosa"), ("int8-static", "tosa")])
def test_a_sound_program_is_far_above_the_floor(recipe, target, tmp_path):
    assert_proved(convert(tmp_path, recipe, target))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_on_every_target(recipe, target, tmp_path):
    assert_proved(convert(tmp_path, recipe, target))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_that_arrives_in_16_bits(dtype, target, tmp_path):
    assert_proved(convert(tmp_path, target=target, dtype=dtype))


@pytest.mark.parametrize(
    "keys",
    [
        {"target": "stablehlo", "batch_size": "dynamic", "weights": "external"},
        pytest.param({"target": "stablehlo", "stablehlo": {"quantized_types": True}}, marks=pytest.mark.slow),
        pytest.param({"target": "linalg"}, marks=pytest.mark.slow),
    ],
)
def test_other_forms_of_a_bundle(keys, tmp_path):
    torch.manual_seed(0)
    model, calls = disturbed(Net()), [(torch.randn(4, 32),) for _ in range(4)]
    keys = {"quantize": "int8-static", "calibration": calls, "max_loss": None, **keys}
    assert_proved(compiler.convert(model, calls[0], out_dir=tmp_path, **keys))


def test_a_program_without_roundings_is_not_lowered_again(tmp_path):
    assert "layers" not in convert(tmp_path, "int8-weight", "tosa").manifest["verification"]


def test_the_first_wrong_layer_and_its_op_are_named(tmp_path, monkeypatch):
    break_rule(monkeypatch, aten.gelu.default, lambda b, y: y * 1.002)
    message = failure(tmp_path, "int8-dynamic", "tosa")
    assert re.search(r"first layer that diverges is up \(test_layers\.py:\d+\), or one after it up to down", message)
    assert "first op that diverges is aten.gelu.default in gate" in message


def test_a_fault_in_a_model_that_arrived_quantized_is_found(tmp_path, monkeypatch):
    def rounded_twice(x):
        y = torch.fake_quantize_per_tensor_affine(x, 0.05, 3, -128, 127)
        y = nn.functional.layer_norm(y, (40,))
        return torch.fake_quantize_per_tensor_affine(y, 0.03, 0, -128, 127)

    break_rule(monkeypatch, aten.layer_norm.default, lambda b, y: y + 0.003)
    with pytest.raises(compiler.VerificationError, match="first layer that diverges") as error:
        compiler.convert(Function(rounded_twice), torch.randn(40, 40), target="tosa", out_dir=tmp_path)
    shutil.rmtree(re.search(r"is in (\S+)$", str(error.value))[1])


def test_a_wrong_scale_that_the_program_finds_itself_is_found(tmp_path, monkeypatch):
    break_rule(monkeypatch, quantized.choose_qparams_per_token.default, lambda b, pair: (pair[0] * 1.01, pair[1]))
    assert "first op that diverges is quantized_decomposed.choose_qparams" in failure(tmp_path, "int8-dynamic", "tosa")


def test_outputs_that_differ_in_their_last_bits_leave_it_to_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "digest", lambda arrays: b"")
    (layers,) = convert(tmp_path, "int8-dynamic", "tosa").spec.verification.layers.values()
    assert not layers.same_outputs


def test_locate_admits_what_it_did_not_try(tmp_path, monkeypatch):
    monkeypatch.setattr(divergence, "_MAX_TRIALS", 1)
    break_rule(monkeypatch, aten.gelu.default, lambda b, y: y * 1.01)
    message = failure(tmp_path, "none", "tosa")
    assert "could not be run alone" in message and "stops after 1 ops" in message and "Each op" not in message


@pytest.mark.parametrize("decibels", [20, 40, 55, 65])
def test_the_estimate_sees_through_the_rounding(decibels):
    generator = torch.Generator().manual_seed(0)
    exact, noise = torch.randn(2, 200_000, generator=generator) * 20
    actual = (exact + noise * 10 ** (-decibels / 20)).round()
    assert Rounded(exact, actual, 1.0).sqnr() == pytest.approx(decibels, abs=1.5)
    assert Rounded(exact, exact.round(), 1.0).sqnr() == math.inf
    assert Rounded(exact, exact.trunc(), 1.0).sqnr() < 35
    assert Rounded(exact, actual * math.nan, 1.0).sqnr() == -math.inf
