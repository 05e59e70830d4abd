"""Helpers that the compiler's tests share."""

import json
from collections import Counter

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import compiler
from compiler.common.agreement import sqnr

TARGETS = ("tosa", "stablehlo")


class Function(torch.nn.Module):
    """`function(*tensors)` as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def disturbed(model, strength=0.2):
    """A new model has zero biases and unit norms, which would hide a lowering that drops them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(strength * torch.randn_like(parameter))
        for name, buffer in model.named_buffers():
            if name.endswith("running_mean"):
                buffer.normal_(0, strength)
            elif name.endswith("running_var"):
                buffer.uniform_(0.5, 1.5)
    return model.eval()


def run_by_position(bundle, args):
    names = [spec["name"] for spec in bundle.manifest["programs"][0]["inputs"]]
    return list(bundle.run(**dict(zip(names, args, strict=True))).values())


def assert_matches(bundle, model, args, floor=70):
    with torch.no_grad():
        expected = tree_leaves(model(*args))
    for want, got in zip(expected, run_by_position(bundle, args), strict=True):
        assert got.shape == tuple(want.shape)
        if want.is_floating_point():
            assert sqnr(want.float().numpy(), got.astype(np.float32)) >= floor
        else:
            np.testing.assert_array_equal(got, want.numpy())


def converts(model, args, target, folder, **keys):
    """Convert and verify, and check the example itself, which verification leaves out."""
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    bundle = compiler.convert(model, args, target=target, out_dir=folder / "bundle", **keys)
    assert bundle.status == "verified"
    assert_matches(bundle, model, args)
    return bundle


def op_counts(bundle):
    """Counts by op name, and by (op name, element type)."""
    counts = Counter()
    for program in json.loads((bundle.path / "manifest.json").read_text())["programs"]:
        for row in program["ops"]:
            counts[row["op"]] += row["count"]
            counts[row["op"], row["type"]] += row["count"]
    return counts
