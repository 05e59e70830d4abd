"""The linalg target, and IREE as a consumer of every target."""

import re
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as eager

import compiler
from compiler.common.agreement import shortfall
from compiler.runtime import runners
from compiler.runtime.runners import IREE, open_program
from compiler.targets.linalg import backend
from compiler.targets.stablehlo.builder import StablehloBuilder
from tests.frontend.prequantized.models import mnist_net, tiny_bert
from tests.support import Function, assert_matches, converts, disturbed

pytest.importorskip("iree.compiler")


def assert_plain_linalg(bundle):
    text = (bundle.path / "main.mlir").read_text()
    dialects = {row["op"].partition(".")[0] for row in bundle.manifest["programs"][0]["ops"]}
    assert "linalg" in dialects
    assert dialects <= {"linalg", "tensor", "arith", "math", "scf"}
    assert not re.search(r"[x<]u?[if]64>[ ,)\n]", re.sub(r"dense<[^>]*> : \w+<\w+>", "", text))


def test_a_convolutional_net_with_external_weights(tmp_path):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.GELU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8), nn.AvgPool2d(2)
    model = disturbed(nn.Sequential(*layers))
    assert_plain_linalg(converts(model, (torch.randn(1, 3, 16, 16),), "linalg", tmp_path, weights="external"))


def test_ops_that_the_conversion_would_leave_behind(tmp_path):
    def function(x, indices, pixels):
        return x.scatter_add(1, indices, x), x.sort(1).values, x > 0, pixels.float() / 255, (pixels >> 1) + 100

    args = torch.randn(3, 6), torch.randint(0, 6, (3, 6)), torch.randint(0, 256, (3, 6), dtype=torch.uint8)
    assert_plain_linalg(converts(function, args, "linalg", tmp_path))


@pytest.mark.parametrize("form", [pytest.param("quantize_dynamic", marks=pytest.mark.slow), "fp16"])
def test_bert(form, tmp_path):
    model, args = tiny_bert()
    keys = {"quantize": "fp16", "max_loss": None} if form == "fp16" else {}
    model = model if keys else eager.quantize_dynamic(model, {nn.Linear})
    bundle = compiler.convert(model, args, target="linalg", out_dir=tmp_path, **keys)
    assert bundle.status == "verified"
    assert_plain_linalg(bundle)
    assert re.search(r"ins\(.*x" + ("f16" if keys else "i8"), (bundle.path / "main.mlir").read_text())


def test_a_leftover_op_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "LinalgBuilder", StablehloBuilder)
    model = nn.Sequential(Function(lambda x: x.scatter_add(0, (x > 0).long(), x)))
    with pytest.raises(compiler.ConversionError, match=r"stablehlo.scatter x1 in 0"):
        compiler.convert(model, torch.randn(4, 3), target="linalg", out_dir=tmp_path)


def test_without_iree_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree", None)
    with pytest.raises(compiler.ConversionError, match="pip install iree-base-compiler"):
        compiler.convert(nn.Linear(4, 4), torch.randn(2, 4), target="linalg", out_dir=tmp_path)
    bundle = compiler.convert(nn.Linear(4, 4), torch.randn(2, 4), target="linalg", out_dir=tmp_path, verify=False)
    assert bundle.status == "unverified"


@pytest.mark.parametrize(
    "keys",
    [{"target": "tosa"}, {"target": "stablehlo"}, {"target": "stablehlo", "stablehlo": {"quantized_types": True}}],
    ids=["tosa", "stablehlo", "quantized_types"],
)
def test_iree_runs_the_other_targets(keys, tmp_path):
    model, x = mnist_net(), torch.rand(2, 1, 28, 28)
    bundle = compiler.convert(model, (x,), out_dir=tmp_path, **keys)
    assert_matches(bundle, model, (x,), 35)
    (program,) = bundle.manifest["programs"]
    on_iree = open_program(bundle.path, bundle.spec, bundle.spec.programs[0], IREE)
    sample = {file.stem: np.load(file) for file in (bundle.path / program["samples"][0]).iterdir()}
    (actual,), (output,) = on_iree([sample[spec["name"]] for spec in program["inputs"]]), program["outputs"]
    assert shortfall(sample[output["name"]], actual, output["min_sqnr_db"]) is None


def test_iree_compiles_a_causal_mask_with_data_tiling(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "IREE_FLAGS", [*runners.IREE_FLAGS, "--iree-opt-data-tiling"])
    model = Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    x = torch.randn(1, 2, 128, 16)
    bundle = compiler.convert(model, x, target="stablehlo", out_dir=tmp_path, verify=False)
    (actual,) = open_program(bundle.path, bundle.spec, bundle.spec.programs[0], IREE)([x.numpy()])
    assert shortfall(model(x).numpy(), actual, 80) is None


@pytest.mark.parametrize("recipe", ["fp16", pytest.param("int8-dynamic", marks=pytest.mark.slow)])
def test_a_depthwise_convolution_in_a_narrow_type(tmp_path, recipe):
    model, keys = nn.Conv2d(4, 4, 3, groups=4).eval(), {"quantize": recipe, "max_loss": None}
    assert (
        compiler.convert(model, torch.randn(1, 4, 6, 6), target="linalg", out_dir=tmp_path, **keys).status == "verified"
    )
