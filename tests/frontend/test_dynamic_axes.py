"""Symbolic sizes on any axis. Nothing that was asked to be dynamic is frozen without an error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import compiler
from compiler.conversion import capture_program
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.spec.variant import Variant
from tests.support import Function, assert_matches, converts

IMAGE = {"args_0": {2: "height", -1: "width"}}
KERNEL = torch.randn(2, 2, 3, 3, generator=torch.Generator().manual_seed(0))


def program(model, args, **keys):
    model = model if isinstance(model, nn.Module | torch.export.ExportedProgram) else Function(model)
    return subject_from_module(model, args, None, Variant.of(**keys)).programs[0]


def pools(x):
    return (
        F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, 1),
        F.max_pool1d(x[:, :, 0], 2), F.avg_pool1d(x[:, :, 0], 2),
    )  # fmt: skip


def resizes(x):
    return (
        F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 7), mode="nearest-exact"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, (6, 4), mode="bicubic"),
        F.interpolate(KERNEL, x.shape[2:], mode="bilinear", align_corners=True),
        F.conv_transpose2d(x, KERNEL, stride=2), F.pad(x, (0, -x.shape[3] % 4, 0, -(-x.shape[2] // 3))),
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("model", [pools, resizes])
def test_images_of_any_size(model, tmp_path):
    bundle = converts(model, (torch.randn(1, 2, 8, 10),), "stablehlo", tmp_path, dynamic_axes=IMAGE)
    assert_matches(bundle, model, (torch.randn(1, 2, 13, 6),))


@pytest.mark.slow
def test_a_model_that_takes_only_multiples_says_so(tmp_path):
    def unet(x):
        return x + F.interpolate(F.max_pool1d(x, 4), scale_factor=4)

    bundle = converts(unet, (torch.randn(1, 2, 8),), "stablehlo", tmp_path, dynamic_axes={"args_0": {2: "steps"}})
    assert bundle.manifest["programs"][0]["symbols"] == {"steps": {"min": 4, "max": 512, "step": 4}}
    with pytest.raises(InputError, match="steps"):
        bundle.run(args_0=torch.randn(1, 2, 10))


def test_a_waveform_starts_at_the_least_length_that_the_model_takes():
    found = program(
        lambda x: F.conv1d(x[:, None], torch.ones(1, 1, 10), stride=5), torch.ones(1, 99), sequence_length="dynamic"
    )
    assert found.bounds == {"sequence": (10, 4096, 1)}


def test_an_exported_programs_own_sizes_count_as_given(tmp_path):
    sizes = {0: Dim("rows", max=9), 1: 2 * Dim("half", min=2, max=8)}
    exported = torch.export.export(nn.ReLU(), (torch.ones(3, 6),), dynamic_shapes=(sizes,))
    assert program(exported, ()).bounds == {"rows": (1, 9, 1), "input_1": (4, 16, 2)}
    assert list(program(exported, (), batch_size=(2,)).bounds) == ["input_1"]
    assert program(exported, (), dynamic_axes={}).bounds == {}
    with pytest.raises(UnsupportedError, match="keep the sizes of the example"):
        compiler.convert(exported, (), target="tosa", out_dir=tmp_path)


@pytest.mark.parametrize(
    ("model", "axes", "error", "words"),
    [
        (lambda x, y: x, {"z": {0: "n"}}, InputError, "inputs are: args_0, args_1"),
        (lambda x, y: x, {"args_0": {2: "n"}}, InputError, r"axis 2 of args_0, whose shape is \[3, 4\]"),
        (lambda x, y: x, {"args_0": {0: "n", 1: "n"}}, InputError, "one size in the example"),
        (lambda x, y: x @ torch.ones(4, 2), {"args_0": {1: "n"}}, UnsupportedError, "runs only where n is 4"),
        (
            lambda x, y: x + y,
            {"args_0": {0: "n"}, "args_1": {0: "m"}},
            UnsupportedError,
            "n is 3|one symbol|fixes a size",
        ),
        (lambda x, y: x * 2 if x.shape[0] > 40 else x, {"args_0": {0: "n"}}, UnsupportedError, "path when n is 41"),
        (lambda x, y: x + 1 if x.shape[0] % 2 else x, {"args_0": {0: "n"}}, UnsupportedError, "path when n is 1"),
    ],
)
def test_what_cannot_vary_is_an_error(model, axes, error, words):
    with pytest.raises(error, match=words):
        capture_program(program(model, (torch.randn(3, 4), torch.randn(3, 4)), dynamic_axes=axes))
