"""Each integer rule against PyTorch's float op."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering.integer.support import convert, distance
from tests.support import disturbed

SHAPE = (2, 4, 6, 8)
LOWEST = torch.finfo(torch.float32).min


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def causal():
    return torch.ones(6, 8, dtype=torch.bool).tril()


# 16-bit inputs and outputs alone limit these to about 70 dB.
WIDE = {
    "arithmetic": lambda x, y: (x + y, x - 2 * y, 3 - x, x * y, -x / 7, x * torch.arange(8.0), x.abs(), x - 32768),
    "clamps": lambda x, y: (x.relu(), F.relu6(x), x.clamp(-1, 0.5), x.clamp(min=1), torch.maximum(x, y)),
    "quotients": lambda x, y: (x / (y.abs() + 0.5), (y * y + 1).rsqrt(), 1 / (-1 - y.abs())),
    "roots_and_logs": lambda x, y: ((x * x + 0.1).sqrt(), (x.abs() + 0.1).log(), F.normalize(x, dim=-1)),
    "tables": lambda x, y: (x.sigmoid(), x.tanh(), F.gelu(x), F.silu(x), F.hardswish(x), F.elu(x), F.leaky_relu(x)),
    "curves": lambda x, y: (x.sin(), (x / 4).exp(), F.softplus(x), F.mish(x), x.erf(), x**3),
    "outliers": lambda x, y: F.gelu(x * 40).clamp(max=1).sigmoid(),
    "spelled_out_gelu": lambda x, y: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3)))),
    "softmax": lambda x, y: (x.softmax(-1), x.softmax(1), x.log_softmax(-1)),
    "masks": lambda x, y: (
        x.masked_fill(~causal(), -math.inf).softmax(-1),
        (x + torch.where(causal(), 0, LOWEST)).softmax(-1),
        torch.where(causal(), x, -1e4).softmax(-1),
        (x + (1 - (y[:, :1, :1] > -1).float()) * -10000).softmax(-1),
    ),
    "norms": lambda x, y: (F.layer_norm(x, (6, 8)), rms_norm(x), F.rms_norm(x, (8,)), F.group_norm(x, 2)),
    "large_eps": lambda x, y: (F.layer_norm(x, (8,), eps=3.0), F.layer_norm(x / 1000, (8,), eps=0.1)),
    "reductions": lambda x, y: (x.sum(1), x.mean((2, 3)), x.amax(-1), x.min(1).values, x.var(-1), x.cumsum(2)),
    "by_index": lambda x, y: (
        x.index_add(3, torch.arange(8) // 3, y, alpha=-2),
        x.scatter_reduce(3, (torch.arange(8) // 3).expand(SHAPE), y, "amax", include_self=False),
        x.index_put((torch.tensor([1, 1]),), y, accumulate=True),
    ),
    "planar_spectra": lambda x, y: (torch.fft.fft2(x).abs(), torch.fft.irfft2(torch.fft.rfft2(y) / 2)),
    "orders": lambda x, y: (x.topk(2).values, F.adaptive_max_pool2d(x, 2), x + torch.ones_like(y)),
    "pools": lambda x, y: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, 1, dilation=2),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (1, 3)),
    ),
    "moves": lambda x, y: (
        torch.cat([x, y * 3], 1).permute(0, 2, 3, 1)[:, 1::2].flatten(1),
        F.pad(x, (1, 2), value=0.7),
        F.interpolate(x, scale_factor=2.0),
        F.interpolate(x, scale_factor=2.0, mode="bilinear"),
        torch.stack(x.chunk(2, 1)),
        torch.where(causal(), x, y),
    ),
}
# These round an operand to 8 bits.
NARROW = {
    "matmul": lambda x, y: (x @ y.transpose(2, 3), x[0, 0] @ y[0, 0, 0]),
    "attention": lambda x, y: F.scaled_dot_product_attention(x / 3, y, x + y, is_causal=True),
    "grouped_attention": lambda x, y: F.scaled_dot_product_attention(
        x / 3, y[:, :2], y[:, 2:], causal()[:, :6], enable_gqa=True
    ),
}
LAYERS = {
    "linear": lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5, bias=False), nn.LayerNorm(5)),
    "conv": lambda: nn.Sequential(
        nn.Conv2d(4, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU6(), nn.Conv2d(6, 6, 2, groups=6)
    ),
    "conv_variants": lambda: nn.Sequential(nn.Conv2d(4, 6, 2, dilation=2, groups=2), nn.Flatten(2), nn.Conv1d(6, 3, 3)),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2, padding=1)),
    "transposed": lambda: nn.Sequential(nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)),
}


def calls(count=2):
    torch.manual_seed(0)
    return [tuple(torch.randn(SHAPE) * (2 - index) for index in range(count)) for _ in range(8)]


@pytest.mark.parametrize("name", WIDE | NARROW)
def test_a_function(name, tmp_path):
    function, data = (WIDE | NARROW)[name], calls()
    assert distance(convert(function, data, tmp_path), function, data[0]) > (50 if name in WIDE else 30)


@pytest.mark.parametrize("keep_float", [[], ["*"]], ids=["narrow", "widened"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, keep_float, tmp_path):
    data = calls(1)
    model = disturbed(LAYERS[name]())
    assert distance(convert(model, data, tmp_path, keep_float=keep_float), model, data[0]) > (38 if keep_float else 30)


def test_inputs_far_beyond_calibration_saturate_and_never_overflow(tmp_path):
    model = disturbed(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8), nn.Softmax(-1)))
    data = calls(1)
    bundle = convert(model, data, tmp_path)
    for x in (data[0][0] * 1e6, torch.full(SHAPE, -1e6), torch.zeros(SHAPE)):
        assert bundle.run(input=x)["output_0"].sum(-1) == pytest.approx(1, abs=0.01)
