import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler.runtime import mlir
from compiler.verify.check.deviation import CERTAIN, excess, nudged
from compiler.verify.check.slicing import ProgramOps
from tests.bundle.stored import editing
from tests.support import disturbed

FAULTY = ("--runner", f"{Path(__file__).with_name('faulty.py')}:runner")
slow = pytest.mark.slow


def located(project, label, fault):
    """What the search says. Its reproducer must fail with the runner, and pass with the reference."""
    env = {"FAULT": fault}
    output = project.run("Check", "--only", label, *FAULTY, "--locate", "--junit", "junit.xml", env=env, expect=1)
    reproducer = project.folder / "_reproducers" / label / "main"
    assert f"is in {reproducer}" in output
    assert f"is in {reproducer.relative_to(project.folder)}" in (project.folder / "junit.xml").read_text()
    project.run("Check", "--artifacts-dir", reproducer, *FAULTY, env=env, expect=1)
    project.run("Check", "--artifacts-dir", reproducer)
    return output


@pytest.mark.parametrize(
    ("label", "fault", "verdict"),
    [
        (
            "net/none/tosa",
            "tosa.sigmoid scaled",
            r"is wrong is tosa.sigmoid in 3 \(activation.py:\d+\).*\n.*that op alone",
        ),
        ("rounded/int8-dynamic/tosa", 'tosa.matmul reversed "2"', r"is wrong is tosa.matmul in 2 .*xi8>"),
        (
            "rounded/int8-dynamic/tosa",
            "tosa.tanh scaled",
            "reach their floors, but an op is wrong\n.*is tosa.tanh in 1",
        ),
        pytest.param("net/none/stablehlo", "stablehlo.tanh reversed", "is wrong is stablehlo.tanh in 1", marks=slow),
        pytest.param("net/none/tosa", "tosa.sigmoid crash", "fails on is tosa.sigmoid in 3.*SIGABRT", marks=slow),
        pytest.param(
            "net/none/stablehlo", "stablehlo.tanh refuse", "fails on is stablehlo.tanh.*no kernel", marks=slow
        ),
        pytest.param(
            "net/none/tosa", "tosa.tanh fused", "is tosa.tanh in 1.* fused with tosa.add.*\n.*2 ops", marks=slow
        ),
    ],
)
def test_the_wrong_op_is_named_and_reproduced(project, label, fault, verdict):
    output = located(project, label, fault)
    assert re.search(verdict, output), output


@slow
@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ({"batch_size": "dynamic", "weights": "external"}, "stablehlo.tanh scaled"),
        ({"quantize": "int8-static", "stablehlo": {"quantized_types": True}}, "stablehlo.tanh reversed"),
        ({"stablehlo": {"composites": True}}, "stablehlo.tanh reversed"),
        ({"quantize": "bf16"}, "stablehlo.dot_general reversed"),
        ({"quantize": "int8-integer", "target": "tosa", "max_loss": 1}, "tosa.table reversed"),
    ],
)
def test_every_kind_of_program_can_be_searched(project, keys, fault):
    model = disturbed(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8), nn.Tanh()))
    calibration = [(torch.randn(4, 8),) for _ in range(16)] if "quantize" in keys else None
    keys = {"target": "stablehlo", "out_dir": project.artifacts / "kind", "calibration": calibration} | keys
    compiler.convert(model, (torch.randn(4, 8),), **keys)
    assert f"is wrong is {fault.split()[0]}" in located(project, "kind", fault)


@slow
def test_no_op_is_blamed_for_rounding(project):
    """IREE sums and rounds in its own way, and the stored outputs are made to be out of its reach."""
    pytest.importorskip("iree.compiler")
    layers = [each for _ in range(4) for each in (nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256))]
    folder = project.artifacts / "deep"
    model, x = disturbed(nn.Sequential(*layers), 0.05), torch.randn(128, 256)
    compiler.convert(model, (x,), target="tosa", quantize="int8-dynamic", out_dir=folder)
    assert "exposing ops" in project.run("Check", "--only", "deep", "--runner", "iree", "--locate")
    with editing(folder) as manifest:
        manifest["programs"][0]["outputs"][0]["min_sqnr_db"] = 200
    output = project.run("Check", "--only", "deep", "--runner", "iree", "--locate", expect=1)
    assert "Every op is right to within rounding" in output and not (project.folder / "_reproducers").exists()


@pytest.mark.parametrize("target", [pytest.param("tosa", marks=slow), "linalg", "torch"])
def test_a_program_can_be_cut_anywhere(tmp_path, target):
    """A lookup in linalg reads its table from inside a region, and the Torch dialect passes options as values."""
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 4), nn.Softmax(-1))
    keys = {"target": target, "out_dir": tmp_path, "verify": False, "weights": "external"}
    bundle = compiler.convert(model, (torch.randint(9, (2, 3)),), **keys)
    steps = ProgramOps(mlir.read(tmp_path / "main.mlirbc", bundle.spec))
    assert len(steps.steps) > 5 and set(steps.part(steps.steps, steps.returned).inputs) == set(steps.arguments)
    for step in steps.steps:
        assert steps.part([step], step.results).module.operation.verify() and step.op.name in steps.describe(step)


def excess_of(function, operands, actual):
    return excess(function(*operands), actual, [function(*nudged(operands, direction)) for direction in (1, -1)])


@pytest.mark.parametrize("seed", range(5))
def test_rounding_is_told_from_a_fault(seed):
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((64, 512), np.float32)
    x -= x.mean(1, keepdims=True)  # so its sums cancel
    assert excess_of(lambda x: x.sum(1), [x], x[:, ::-1].cumsum(1)[:, -1]) <= 1
    assert excess_of(lambda x: x.sum(1), [x], x[:, 1:].sum(1)) > CERTAIN

    halves = (generator.integers(-100, 100, 1000) + 0.5).astype(np.float32)
    for dtype in (np.float32, np.int8):
        assert excess_of(lambda x, t=dtype: np.rint(x).astype(t), [halves], np.floor(halves).astype(dtype)) <= 1
        assert excess_of(lambda x, t=dtype: np.rint(x).astype(t), [x], np.trunc(x).astype(dtype)) > CERTAIN

    masked = np.where(generator.random(x.shape) < 0.9, np.finfo(np.float32).min, x)
    one_wrong = masked.copy()
    one_wrong.flat[masked.argmax()] *= 1.01
    assert excess_of(np.copy, [masked], masked) == 0 and excess_of(np.copy, [masked], one_wrong) > CERTAIN

    coarse = x.astype(ml_dtypes.bfloat16)
    assert excess_of(np.copy, [coarse], nudged([coarse], 1)[0]) <= 1 < excess_of(np.copy, [coarse], coarse * coarse)


def test_nan_and_integers_must_match():
    values, whole = np.array([np.nan, np.inf, 1], np.float32), np.array([2**31 - 1, 0], np.int32)
    assert excess(values, values.copy()) == 0
    assert excess(values, values[::-1]) == excess(whole, whole - 1) == np.inf
