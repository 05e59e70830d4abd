"""The integer rules for an NPU: against PyTorch, on Arm's reference model, and through Vela."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from tests.lowering.integer.support import convert, distance
from tests.lowering.integer.test_rules import LAYERS, NARROW, SHAPE, WIDE, calls
from tests.support import Function, disturbed

U55, U85 = "ethos-u55-128", "ethos-u85-256"
FUNCTIONS = WIDE | NARROW
# An Ethos-U55 has no comparison or `select`.
BEYOND_U55 = {"masks", "orders", "moves"}
CONVOLUTIONS = {
    "stem": lambda: nn.Conv2d(4, 6, (3, 7), 2, (1, 3)),
    "patches": lambda: nn.Sequential(nn.Conv2d(4, 6, 4, 4), nn.Flatten(2), nn.LayerNorm(2, eps=1.0)),
    "long_strides": lambda: nn.Conv2d(4, 6, (3, 7), (4, 5), (2, 1)),
    "audio": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 6, 10, 5), nn.GELU()),
    "padded": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 3, 2, groups=4), nn.Hardswish()),
    "resized": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.Conv2d(4, 6, 3)),
    "bilinear": lambda: nn.Sequential(nn.Conv2d(4, 6, 1), nn.Upsample(scale_factor=2, mode="bilinear")),
    "bottleneck": lambda: nn.Sequential(
        nn.Conv2d(4, 48, 1), nn.ReLU6(), nn.Conv2d(48, 48, 3, 2, 1, groups=48), nn.SiLU(), nn.Conv2d(48, 4, 1)
    ),
    "prelu": lambda: nn.Sequential(nn.Conv2d(4, 6, 1), nn.PReLU(6)),
    "pooled": lambda: nn.Sequential(nn.Conv2d(4, 40, 1), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)),
}
QUICK = {("norms", U55), ("attention", U85), ("stem", U55), ("long_strides", U85), ("linear", U55)}


def cases(names):
    pairs = [(name, device) for name in names for device in (U55, U85)]
    return [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in pairs]


@pytest.mark.parametrize(("name", "device"), cases(FUNCTIONS))
def test_a_function(name, device, tmp_path):
    function, data = FUNCTIONS[name], calls()
    if device == U55 and name in BEYOND_U55:
        with pytest.raises(compiler.UnsupportedError, match=f"cannot run on {U55}"):
            convert(function, data, tmp_path, npu=device)
    else:
        assert distance(convert(function, data, tmp_path, npu=device), function, data[0]) > 27


@pytest.mark.parametrize("keep_float", [[], ["*"]], ids=["narrow", "widened"])
@pytest.mark.parametrize(("name", "device"), cases(LAYERS | CONVOLUTIONS))
def test_a_layer(name, device, keep_float, tmp_path):
    data, model = calls(1), disturbed((LAYERS | CONVOLUTIONS)[name]())
    if (name, device) == ("conv3d", U55):
        with pytest.raises(compiler.UnsupportedError, match="no 3-D kernels"):
            convert(model, data, tmp_path, keep_float=keep_float, npu=device)
        return
    bundle = convert(model, data, tmp_path, keep_float=keep_float, npu=device)
    assert distance(bundle, model, data[0]) > (36 if keep_float else 28)


@pytest.mark.slow
@pytest.mark.parametrize("keep_float", [[], ["*"]], ids=["narrow", "widened"])
@pytest.mark.parametrize(("device", "extensions"), [(U55, ["int16"]), (U55, []), (U85, ["int16"]), (U85, [])])
def test_inputs_far_beyond_calibration_saturate_and_never_overflow(device, extensions, keep_float, tmp_path):
    mix = Function(lambda x: x + F.scaled_dot_product_attention(x, x, x) * x)
    model = disturbed(
        nn.Sequential(nn.Linear(8, 32), nn.GELU(), mix, nn.LayerNorm(32), nn.Linear(32, 8), nn.Softmax(-1))
    )
    data = calls(1)
    bundle = convert(model, data, tmp_path, npu=device, keep_float=keep_float, tosa={"extensions": extensions})
    for x in (data[0][0] * 1e6, torch.full(SHAPE, -1e6), torch.zeros(SHAPE)):
        assert bundle.run(input=x)["output_0"].sum(-1) == pytest.approx(1, abs=0.01)
