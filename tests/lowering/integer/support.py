"""Converting with int8-integer, and measuring the result against PyTorch."""

import re

import torch
from torch.utils._pytree import tree_leaves

import compiler
from compiler.common.agreement import sqnr
from tests.support import Function, run_by_position


def convert(model, calls, folder, **keys):
    """Calibrated on `calls`. Verification has shown the result to equal its simulation on Arm's reference model."""
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    keys = {"calibration": calls, "max_loss": None, **keys}
    bundle = compiler.convert(
        model, calls[0], target="tosa", quantize="int8-integer", out_dir=folder / "bundle", **keys
    )
    assert bundle.status == "verified"
    assert bundle.manifest["tosa"]["profiles"] == ["pro_int"]
    assert not re.search(r"[x<]b?f\d+>", (bundle.path / "main.mlir").read_text())
    assert all(output["min_sqnr_db"] is None for output in bundle.manifest["programs"][0]["outputs"])
    return bundle


def distance(bundle, model, args):
    """The SQNR in dB of the worst output."""
    with torch.no_grad():
        expected = tree_leaves(model(*args))
    pairs = zip(expected, run_by_position(bundle, args), strict=True)
    return min(sqnr(want.numpy(), got.reshape(want.shape)) for want, got in pairs)
