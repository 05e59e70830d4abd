"""Arm's model converter, the way from TOSA to Vulkan, as a consumer of bundles."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import compiler
from tests.bundle.stored import FORMAT_1
from tests.support import disturbed

CONVERTER = Path(sys.executable).with_name("model-converter")
pytestmark = pytest.mark.skipif(not CONVERTER.exists(), reason="needs ai-ml-sdk-model-converter")


def as_vgf(program, folder):
    done = subprocess.run([CONVERTER, "--input", program, "--output", folder / "main.vgf"], capture_output=True)
    return (folder / "main.vgf").read_bytes() if done.returncode == 0 else None


@pytest.mark.parametrize(
    "recipe",
    [
        "int8-integer",
        *(pytest.param(r, marks=pytest.mark.slow) for r in ("none", "fp16", "int4-weight", "int8-static")),
    ],
)
def test_a_tosa_program_becomes_a_vgf_with_its_weights_and_names(tmp_path, recipe):
    model = disturbed(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64), nn.Softmax(1)))
    batches = [(torch.randn(1, 3, 6, 6),) for _ in range(8)]
    keys = {"quantize": recipe, "calibration": batches, "max_loss": None} if recipe != "none" else {}
    bundle = compiler.convert(model, batches[0], target="tosa", out_dir=tmp_path / "bundle", verify=False, **keys)
    vgf = as_vgf(bundle.path / "main.tosa", tmp_path)
    assert vgf.startswith(b"VGF") and b"output_0" in vgf and len(vgf) > 128 * 64 // 2


def test_the_converter_can_refuse(tmp_path):
    assert as_vgf(FORMAT_1 / "stored/net/none/stablehlo/main.mlirbc", tmp_path) is None
