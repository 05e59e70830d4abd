"""Rotations keep a model's function, reach the layers that they should, and cut the loss."""

import pytest
import torch
from torch import nn

import compiler
from compiler import conversion
from compiler.common.agreement import sqnr
from compiler.errors import ConversionError, VerificationError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.interpreter import run
from compiler.graph.layers import ROTATION
from compiler.lowering.plan import Rotated
from compiler.quantize import rotation_choice
from compiler.quantize.rotation import rewriting
from compiler.quantize.rotation.orthogonal import Rotation
from compiler.spec.recipes import INT4_CHANNELS
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.subjects import subject_from_transformers
from tests.support import assert_matches, disturbed

slow = pytest.mark.slow
SIZES = {**tiny.DECODER, "hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 24}
SIZES |= {"num_key_value_heads": 1, "num_hidden_layers": 2}
DOWN = "model.layers.0.mlp.down_proj:linear:0"


def captured(model, *example):
    return conversion.capture_program(subject_from_module(model, example, None, Variant()).calibration_program)


def rotations_of(graph):
    return rotation_choice.for_weights(rewriting.places_in(graph), INT4_CHANNELS, has_cache=False)


def assert_same_function(graph, rotations, inputs):
    rotated = rewriting.rotated(graph, rotations)
    for expected, actual in zip(run(graph, inputs).values(), run(rotated, inputs).values(), strict=True):
        assert sqnr(expected.numpy(), actual.numpy()) > 100
    return rotated


@pytest.mark.parametrize("size", [8, 24, 128, 576, 896, 1024])
def test_a_rotation_is_orthogonal_and_spreads_every_channel(size):
    matrix = Rotation(size).of_weight(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.t(), torch.eye(size))
    assert matrix.abs().max() <= (2.001 / size) ** 0.5


@pytest.mark.parametrize(
    ("model_type", "streams", "heads"),
    [
        ("llama", 10, 2),
        ("gpt2", 4, 0),  # layer norms, and one layer for queries, keys and values
        pytest.param("qwen3", 10, 2, marks=slow),
        pytest.param("gpt_neox", 4, 0, marks=slow),  # attention and the MLP side by side
        pytest.param("gemma2", 0, 2, marks=slow),  # a norm after each layer's output
        pytest.param("bert", 0, 2, marks=slow),  # its norms' gains are inside the stream
        pytest.param("mixtral", 0, 2, marks=slow),
    ],
)
def test_the_rotated_model_is_the_model(model_type, streams, heads):
    sizes = SIZES | {"hidden_size": 192, "head_dim": 96}
    model = tiny.build("AutoModel" if model_type == "bert" else "AutoModelForCausalLM", model_type, sizes, 0.1)
    calibration_program = subject_from_transformers(model, None, Variant.of(sequence_length=(6,))).calibration_program
    graph = conversion.capture_program(calibration_program)
    rotations = rotations_of(graph)
    sides = [each.input for each in rotations.values()]
    assert (sides.count("stream"), sides.count("heads")) == (streams, heads)
    assert_same_function(graph, rotations, calibration_program.example)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).relu())


class Stack(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(Block() for _ in range(3)), between

    def forward(self, x):
        for block in self.blocks:
            x = self.between(x + 0.5 * block(x))
        return x


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x / x[..., :1].abs().add(1),
        lambda x: x.transpose(0, 1) - torch.arange(32.0),
        lambda x: x + 1,
        lambda x: 1 / (2 + x * x),
        lambda x: x * torch.arange(1.0, 33) / 16,
        lambda x: x.flatten(1).view(2, 32, 2).transpose(1, 2),
        lambda x: x + x.sum(-1, keepdim=True) / 9,
        lambda x: nn.functional.layer_norm(x, [32]),
    ],
)
def test_any_stream_that_is_found_keeps_the_function(between):
    torch.manual_seed(0)
    example = (torch.randn(2, 2, 32),)
    graph = captured(disturbed(Stack(between)), *example)
    rotations = rewriting.folded(list(rewriting.places_in(graph).streams()), [])
    assert [each.input for each in rotations.values()].count("stream") == 3
    assert_same_function(graph, rotations, example)


def test_only_the_ends_of_a_stream_are_rotated_at_run_time_and_an_open_one_is_left_alone():
    torch.manual_seed(0)
    example = (torch.randn(2, 32),)
    graph = captured(disturbed(Stack(lambda x: x)), *example)
    rotated = assert_same_function(graph, rotations_of(graph), example)
    assert sum(node.origin.op == ROTATION and node.op is torch.ops.aten.linear.default for node in rotated.nodes) == 2
    graph = captured(disturbed(Stack(torch.tanh)), *example)
    assert rewriting.rotated(graph, rotations_of(graph)) is graph
    with pytest.raises(ConversionError, match="rotate: false"):
        rewriting.rotated(graph, {"blocks.0.down:linear:0": Rotated("heads")})


def with_outliers():
    """Its input has one spike in each row, in any channel, so that smoothing cannot help."""
    torch.manual_seed(0)
    layers = [nn.Linear(128, 128) for _ in range(5)]
    model = nn.Sequential(layers[0], nn.LayerNorm(128), *layers[1:])
    rows = torch.randn(20, 32, 128)
    rows[:, 0] += 150 * nn.functional.one_hot(torch.randint(128, (20,)), 128)
    return model, [(batch,) for batch in rows]


def test_int8_static_rotates_the_input_that_it_loses_on(tmp_path):
    model, calls = with_outliers()
    keys = {"target": "stablehlo", "quantize": "int8-static", "calibration": calls, "max_loss": 0.004}
    bundle = compiler.convert(model, calls[0], out_dir=tmp_path / "rotated", **keys)
    report = bundle.manifest["quantization"]
    assert [layer.get("rotation") for layer in report["layers"]] == ["run time", None, None, None, None]
    assert bundle.status == "verified" and not report["raised"] and report["mean_bits"] == 8.25
    assert_matches(bundle, model, calls[1], 27)
    plain = compiler.convert(model, calls[0], out_dir=tmp_path / "plain", rotate=False, verify=False, **keys)
    assert plain.manifest["quantization"]["raised"][0]["name"] == "0"


@pytest.mark.parametrize("fault", ["not undone", "no gain", "other signs at run time"])
def test_a_wrong_rotation_fails_verification(fault, monkeypatch):
    torch.manual_seed(0)
    variant = Variant.of(quantize="w4a8-integer", target="tosa")
    subject = subject_from_module(disturbed(Stack(lambda x: x)), (torch.randn(4, 32),), None, variant)
    right = Rotation.of_activations
    if fault == "no gain":
        monkeypatch.setattr(rewriting, "_with_affine_part", lambda weight, bias, _: (weight, bias))
    elif fault == "not undone":
        monkeypatch.setattr(Rotation, "of_activations", lambda self, x, inverse=False: right(self, x))
    else:
        monkeypatch.setattr(Rotation, "of_activations", lambda self, *args: right(Rotation(self.size, False), *args))
    with pytest.raises(VerificationError):
        conversion.export(subject, conversion.quantize(subject, variant))


@slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_rotated_integer_decoder_generates(model_type, tmp_path):
    model = tiny.build("AutoModelForCausalLM", model_type, SIZES | {"hidden_size": 192, "num_hidden_layers": 1}, 0.03)
    keys = {"quantize": "w4a8-integer", "target": "tosa", "npu": "ethos-u85-256", "max_loss": 0.2}
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, kv_cache=16, sequence_length=(4,), **keys)
    report = bundle.manifest["quantization"]
    assert bundle.status == "verified" and bundle.manifest["verification"]["generation"]["steps"] >= 3
    assert [program["name"] for program in bundle.manifest["programs"]] == ["prefill", "decode"]
    assert {layer.get("rotation") for layer in report["layers"]} - {None, "run time"} == {"stream"}
    assert 4 < report["mean_bits"] < 5.5


@slow
@pytest.mark.parametrize(
    "shapes", [{"kv_cache": 16, "sequence_length": (4,)}, {"batch_size": "dynamic", "sequence_length": "dynamic"}]
)
def test_every_shape_gets_the_rotations_at_run_time(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(rotation_choice, "for_inputs", lambda *_: {DOWN: Rotated("run time")})
    model = tiny.build("AutoModelForCausalLM", "llama", SIZES | {"num_hidden_layers": 1}, 0.03)
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, quantize="int8-static", max_loss=0.03, **shapes)
    assert bundle.status == "verified"
    assert [layer["name"] for layer in bundle.manifest["quantization"]["layers"] if "rotation" in layer] == [
        DOWN.partition(":")[0]
    ]
