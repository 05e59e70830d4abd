import numpy as np
import pytest
import torch

import compiler
from tests.support import TARGETS, Function, converts, op_counts, run_by_position

FLOAT8 = {torch.float8_e4m3fn: "fp8e4m3", torch.float8_e5m2: "fp8e5m2"}


class Stored(torch.nn.Module):
    def __init__(self, dtype, function):
        super().__init__()
        self.function = function
        self.register_buffer("weight", torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).to(dtype))

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.mark.parametrize("dtype", FLOAT8, ids=FLOAT8.get)
@pytest.mark.parametrize("target", TARGETS)
def test_a_cast_rounds_and_overflows_as_in_pytorch(tmp_path, target, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties * 1.001, ties * 0.999, torch.tensor([1e6, -1e6])])
    model = Function(lambda x: x.to(dtype).float())
    bundle = compiler.convert(model, (torch.randn(len(x)),), target=target, out_dir=tmp_path / "bundle")
    np.testing.assert_array_equal(run_by_position(bundle, (x,))[0], model(x).numpy())
    assert target != "tosa" or bundle.manifest["tosa"]["extensions"] == [FLOAT8[dtype]]


@pytest.mark.parametrize("weights", ["embedded", "external"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_weight_stays_one_byte(tmp_path, target, weights):
    model = Stored(torch.float8_e4m3fn, lambda x, weight: x @ (weight.float() * 0.1).T)
    bundle = converts(model, (torch.randn(2, 256),), target, tmp_path, weights=weights)
    file = "weights.safetensors" if weights == "external" else bundle.manifest["programs"][0]["file"]
    assert 1 <= (bundle.path / file).stat().st_size / model.weight.numel() < 1.2


@pytest.mark.parametrize("by_row", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("target", TARGETS)
def test_scaled_mm(tmp_path, target, by_row):
    scales = (torch.rand(4, 1), torch.rand(1, 128)) if by_row else (torch.tensor(0.3), torch.tensor(0.7))
    model = Stored(
        torch.float8_e4m3fn,
        lambda x, weight: torch._scaled_mm(x.to(weight.dtype), weight.T, *scales, torch.ones(128), out_dtype=x.dtype),
    )
    converts(model, (torch.randn(4, 256),), target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_int_mm_multiplies_bytes(tmp_path, target):
    x, y = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    counts = op_counts(converts(torch._int_mm, (x, y), target, tmp_path))
    assert counts["tosa.matmul", "i8"] + counts["stablehlo.dot_general", "i8"] == 1


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        (lambda x: x.to(torch.float8_e4m3fn), {}, "output_0 is a float8 tensor"),
        (lambda x: x.to(torch.float8_e4m3fnuz).float(), {}, "no float8_e4m3fnuz tensors"),
        (lambda x: x.to(torch.float8_e5m2).float(), {"tosa": {"extensions": []}}, "extension fp8e5m2"),
    ],
)
def test_refusals(tmp_path, function, keys, message):
    with pytest.raises(compiler.UnsupportedError, match=message):
        compiler.convert(Function(function), (torch.randn(4),), target="tosa", out_dir=tmp_path / "bundle", **keys)
