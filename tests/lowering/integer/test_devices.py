"""The integer rules for an NPU: against PyTorch, on Arm's reference model, and through Vela."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import compiler
from tests.lowering.integer.support import convert, distance
from tests.lowering.integer.test_rules import LAYERS, NARROW, SHAPE, WIDE, calls
from tests.support import Function, disturbed, run_by_position

U55, U85 = "ethos-u55-128", "ethos-u85-256"
FUNCTIONS = WIDE | NARROW
# An Ethos-U55 has no comparison or `select`.
BEYOND_U55 = {"masks", "orders", "moves", "by_index"}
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


def on_each_device(quick):
    return [pytest.param(npu, marks=() if npu == quick else pytest.mark.slow) for npu in (None, U55, U85)]


@pytest.mark.parametrize("npu", on_each_device(quick=None))
def test_sines_of_a_time_step_hold_over_hundreds_of_turns(npu, tmp_path):
    def embedded(t):
        angles = t[:, None].float() * 1e-4 ** (torch.arange(8) / 8)
        return angles.sin(), angles.cos()

    data = [(torch.arange(start, 1000, 100),) for start in (0, 50)]
    bundle = convert(embedded, data, tmp_path, npu=npu)
    assert distance(bundle, embedded, (torch.arange(7, 3000, 300),)) > 50


@pytest.mark.parametrize("npu", [None, pytest.param(U85, marks=pytest.mark.slow)])
def test_attention_gives_zeros_for_a_row_that_is_masked_throughout(npu, tmp_path):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x + 2, mask)

    data = [(x, torch.ones(6, 6, dtype=torch.bool).tril()) for (x,) in calls(1)]
    first_row_empty = data[0][0], data[0][1].tril(-1)
    assert distance(convert(attend, data, tmp_path, npu=npu), attend, first_row_empty) > 25


def test_one_half_of_a_16_bit_tensor_can_enter_an_8_bit_table(tmp_path):
    first, last = nn.Linear(8, 16), nn.Linear(8, 4)

    def gated(x):
        state, gate = first(x).chunk(2, -1)
        return state.tanh(), last(gate.sigmoid())

    model, data = Function(gated), calls(1)
    model.layers = nn.ModuleList([first, last])
    assert distance(convert(model, data, tmp_path, npu=U55), model, data[0]) > 30


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(1),
        pytest.param(lambda x: (x.argmin(-1, True), x.argmax(), *x.max(2), *x.min(1)), marks=pytest.mark.slow),
    ],
    ids=["label_map", "other_forms"],
)
def test_an_ethos_u55_finds_the_place_of_an_extreme_without_comparisons(function, tmp_path):
    x = torch.randperm(192, generator=torch.Generator().manual_seed(0)).reshape(1, 4, 6, 8) - 50.0
    actual = run_by_position(convert(function, [(x,)], tmp_path, npu=U55), (x,))
    for want, got in zip(tree_leaves(function(x)), actual, strict=True):
        assert got == pytest.approx(want.numpy(), abs=0.6 * want.is_floating_point())
