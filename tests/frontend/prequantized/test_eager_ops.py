"""Every eager quantized op, to one step of PyTorch's own kernel."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as eager

import compiler
from tests.frontend.prequantized.models import Stubbed, products, statically_quantized
from tests.support import op_counts, run_by_position

IMAGE = (2, 4, 6, 6)
PER_TENSOR = eager.default_qconfig


def layer(*modules, shape=IMAGE, qconfig=None):
    fuse = [[f"layer.{index}" for index in range(len(modules))]] if len(modules) > 1 else ()
    return Stubbed(lambda m, x: m.layer(x), layer=nn.Sequential(*modules)), [shape], fuse, qconfig


def function(compute, count=1):
    return Stubbed(compute), [IMAGE] * count, (), None


IN_INTEGERS = {
    "linear": lambda: layer(nn.Linear(6, 5)),
    "linear_relu": lambda: layer(nn.Linear(6, 5), nn.ReLU(), qconfig=PER_TENSOR),
    "conv1d": lambda: layer(nn.Conv1d(4, 3, 3, stride=2, padding=1), shape=(2, 4, 9)),
    "conv_bn_relu": lambda: layer(nn.Conv2d(4, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU()),
    "depthwise": lambda: layer(nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=4)),
    "grouped": lambda: layer(nn.Conv2d(4, 6, 2, dilation=2, groups=2, bias=False)),
    "conv3d": lambda: layer(nn.Conv3d(2, 3, 2, padding=1), shape=(1, 2, 3, 4, 4)),
    "transposed": lambda: layer(nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), qconfig=PER_TENSOR),
    "add": lambda: function(lambda m, x, y: m.ops.add(x, y), 2),
    "add_relu": lambda: function(lambda m, x, y: m.ops.add_relu(x, y), 2),
    "mul": lambda: function(lambda m, x, y: m.ops.mul(x, y), 2),
    "cat": lambda: function(lambda m, x, y: m.ops.cat([x, y], 1), 2),
    "matmul": lambda: function(lambda m, x, y: m.ops.matmul(x, y), 2),
    "add_scalar": lambda: function(lambda m, x: m.ops.add_scalar(x, 5.0)),
    "mul_scalar": lambda: function(lambda m, x: m.ops.mul_scalar(x, -1.5)),
    "max_pool": lambda: layer(nn.MaxPool2d(3, 2, 1)),
    "avg_pool": lambda: layer(nn.AvgPool2d(3, 2, 1)),
    "avg_pool_without_padding": lambda: layer(nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "adaptive_pool": lambda: layer(nn.AdaptiveAvgPool2d((2, 3))),
    "global_pool": lambda: layer(nn.AdaptiveAvgPool2d(1)),
    "mean": lambda: function(lambda m, x: x.mean([2, 3])),
    "views": lambda: function(lambda m, x: F.pad(x[:, 1:], (1, 2)).permute(0, 2, 3, 1).reshape(2, -1).chunk(2, 1)[1]),
    "nearest": lambda: layer(nn.Upsample(scale_factor=2)),
    "relu": lambda: layer(nn.ReLU(inplace=True)),
    "relu6": lambda: layer(nn.ReLU6()),
    "hardtanh": lambda: layer(nn.Hardtanh(-0.5, 0.7)),
    "sigmoid": lambda: layer(nn.Sigmoid()),
    "tanh": lambda: layer(nn.Tanh()),
    "gelu": lambda: layer(nn.GELU()),
    "hardswish": lambda: layer(nn.Hardswish()),
    "hardsigmoid": lambda: layer(nn.Hardsigmoid()),
    "leaky_relu": lambda: layer(nn.LeakyReLU(0.2)),
    "elu": lambda: layer(nn.ELU(0.7)),
    "dropout": lambda: layer(nn.Dropout()),
}
THROUGH_FLOAT = {
    "layer_norm": lambda: layer(nn.LayerNorm(6)),
    "group_norm": lambda: layer(nn.GroupNorm(2, 4)),
    "instance_norm": lambda: layer(nn.InstanceNorm2d(4, affine=True)),
    "batch_norm": lambda: layer(nn.BatchNorm2d(4)),
    "bilinear": lambda: layer(nn.Upsample(scale_factor=2, mode="bilinear")),
}
CASES = IN_INTEGERS | THROUGH_FLOAT


def build(name):
    """The quantized model, its arguments, its result, and the size of a step of that result."""
    torch.manual_seed(0)
    model, shapes, fuse, qconfig = CASES[name]()
    args = tuple(torch.randn(shape) * (2 + 3 * index) + index for index, shape in enumerate(shapes))
    model, steps = statically_quantized(model, args, fuse, qconfig), []
    hook = model.out.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].q_scale()))
    expected = model(*args).numpy()
    hook.remove()
    return model, args, expected, steps[0]


def assert_within_a_step(bundle, args, expected, step):
    errors = np.abs(run_by_position(bundle, args)[0] - expected) / step
    assert errors.max() < 1.01
    assert errors.mean() < 0.2


@pytest.mark.parametrize("target", ["tosa", "stablehlo"])
@pytest.mark.parametrize("name", CASES)
def test_an_op_is_within_one_step(name, target, tmp_path):
    model, args, expected, step = build(name)
    bundle = compiler.convert(model, args, target=target, out_dir=tmp_path / "bundle")
    assert_within_a_step(bundle, args, expected, step)
    assert products(bundle, "f32") == 0
    if target == "tosa" and name in IN_INTEGERS:
        # One multiplication quantizes each input and one dequantizes the output: there is no trip through float.
        assert op_counts(bundle)["tosa.mul", "f32"] == len(args) + 1
