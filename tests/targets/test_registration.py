"""A target that lives outside the package: it writes a program as a list of NumPy calls."""

import json

import numpy as np
import pytest
import torch

import compiler
from compiler.errors import InputError, VerificationError
from compiler.lowering.walker import Walker
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import in_order
from compiler.runtime.runners import Runner
from compiler.spec.targets import TARGETS, Target, register_target
from compiler.targets.programs import PrimitiveBackend

NAMES = {P.ADD: "add", P.MUL: "multiply", P.TANH: "tanh"}


def write(function, name, folder, section):
    values = list(dict.fromkeys([*function.inputs.values(), *in_order(function.outputs.values())]))
    steps = [
        value.data.tolist() if value.kind == P.CONST else {NAMES[value.kind]: [*map(values.index, value.operands)]}
        for value in values[len(function.inputs) :]
    ]
    (folder / f"{name}.json").write_text(json.dumps(steps))
    return {"file": f"{name}.json", "mlir": f"{name}.json", "ops": []}


def load(folder, lowered, program):
    def run(arguments):
        values = list(arguments)
        for step in json.loads((folder / program.file).read_text()):
            if isinstance(step, dict):
                [(name, operands)] = step.items()
                step = getattr(np, name)(*(values[index] for index in operands))
            values.append(np.float32(step))
        return values[-1:]

    return run


BACKEND = PrimitiveBackend(lambda graph, variant: Walker(Builder()).lower(graph), write)
RUNNER = Runner("NumPy", load)


class Net(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x * 3) + x


@pytest.fixture
def toy():
    register_target(Target("toy", f"{__name__}:BACKEND", f"{__name__}:RUNNER"))
    yield
    del TARGETS["toy"]


def test_one_registration_adds_a_target(toy, tmp_path):
    x = torch.linspace(-1, 1, 6)
    bundle = compiler.convert(Net(), (x,), target="toy", out_dir=tmp_path / "bundle")
    assert bundle.status == "verified" and bundle.manifest["verification"]["runtime"] == "NumPy"
    np.testing.assert_allclose(*bundle.run(x=x.numpy()).values(), Net()(x), atol=1e-6)


def test_it_is_verified_and_has_only_the_abilities_that_it_states(toy, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="dynamic sizes"):
        compiler.convert(Net(), (torch.ones(2, 3),), target="toy", out_dir=tmp_path / "a", batch_size="dynamic")
    monkeypatch.setitem(NAMES, P.TANH, "sin")
    with pytest.raises(VerificationError):
        compiler.convert(Net(), (torch.randn(6),), target="toy", out_dir=tmp_path / "b")
