"""The shortcuts by which weights reach the files must change nothing."""

import json
import subprocess
from importlib import metadata

import pytest
import torch
from torch import nn

import compiler
from compiler.targets.stablehlo import backend, splicing
from compiler.targets.tosa.files import validate
from tests.support import Function, assert_matches, converts, disturbed, op_counts


def wide_net():
    torch.manual_seed(0)
    return disturbed(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 300)))


@pytest.mark.parametrize("recipe", ["none", "bf16", "int8-weight"])
def test_spliced_artifact_is_the_serializers_own(recipe, tmp_path, monkeypatch):
    def artifact(folder):
        keys = {"target": "stablehlo", "quantize": recipe, "verify": False}
        return (
            compiler.convert(wide_net(), torch.ones(2, 256), out_dir=folder, **keys).path / "main.mlirbc"
        ).read_bytes()

    spliced = []
    monkeypatch.setattr(backend, "write_spliced", lambda *args: spliced.append(splicing.write_spliced(*args)) or True)
    fast = artifact(tmp_path / "fast")
    monkeypatch.setattr(backend, "write_spliced", lambda *args: False)
    assert spliced == [True]
    assert fast == artifact(tmp_path / "plain")
    assert (tmp_path / "fast/main.mlir").read_text() == (tmp_path / "plain/main.mlir").read_text()


def test_a_real_splat_is_not_taken_for_a_stand_in(tmp_path):
    lookalike = torch.frombuffer(bytearray([33, 0x51, 0x51, 0x51]), dtype=torch.float32).item()
    weight = torch.randn(128, 128)
    converts(lambda x: (x * lookalike, x * weight), (torch.randn(128, 128),), "stablehlo", tmp_path)


def test_flatbuffer_holds_what_tosa_opt_would_write(tmp_path):
    bundle = compiler.convert(wide_net(), torch.ones(2, 256), target="tosa", out_dir=tmp_path, quantize="int8-weight")
    serialize = "--tosa-serialize=tosa-flatbuffer-filename=plain.tosa retain-graph-input-output-names"
    validate(tmp_path / "main.mlirbc", bundle.manifest["tosa"], serialize)
    tools = metadata.distribution("tosa-tools").locate_file("tosa_tools/bin")
    decode = [tools / "flatc", "--json", "--strict-json", "--raw-binary", tools / "tosa.fbs", "--"]
    subprocess.run([*decode, "main.tosa", "plain.tosa"], cwd=tmp_path, check=True, capture_output=True)
    assert json.loads((tmp_path / "main.json").read_text()) == json.loads((tmp_path / "plain.json").read_text())


@pytest.mark.parametrize("target", ["tosa", "stablehlo"])
def test_large_weights_go_outside_by_themselves(target, tmp_path, monkeypatch):
    monkeypatch.setattr("compiler.targets.weights.EMBEDDED_LIMIT", 500_000)
    model, example = wide_net(), (torch.randn(2, 256),)
    program = converts(model, example, target, tmp_path).manifest["programs"][0]
    assert program["weights"]["names"][:2] == ["0.weight", "0.bias"]
    assert (tmp_path / "bundle" / program["file"]).stat().st_size < 20_000


def test_names_like_the_serializers_own_stay_apart(tmp_path):
    model = Function(lambda x: {"layer_0": x + 1, "layer_1": x * 3 + 2, "same": x})
    example = (torch.randn(3),)
    assert_matches(compiler.convert(model, example, target="tosa", out_dir=tmp_path), model, example)


def test_batch_norm_is_folded_unless_that_would_copy_a_weight(tmp_path):
    conv, example = nn.Conv2d(4, 4, 3, padding=1, bias=False), (torch.randn(2, 4, 5, 5),)
    once = disturbed(nn.Sequential(conv, nn.BatchNorm2d(4)))
    assert op_counts(converts(once, example, "tosa", tmp_path))["tosa.mul"] == 0
    twice = disturbed(nn.Sequential(conv, nn.BatchNorm2d(4), conv, nn.BatchNorm2d(4)))
    assert op_counts(converts(twice, example, "tosa", tmp_path))["tosa.mul"] == 2
