"""A whole device in one file: it lacks `maximum`, and has its own rule for the ReLU that would need it."""

import pytest
import torch
from torch import nn

import compiler
from compiler.graph.torch_internals import aten
from compiler.lowering.integer import elementwise, fixed
from compiler.lowering.integer.profile import Profile
from compiler.primitives.primitive import P
from compiler.spec import devices
from tests.lowering.integer.support import convert, distance
from tests.support import Function, op_counts


def relu(b, x):
    return fixed.times(b, fixed.add(b, x, elementwise.magnitude(b, x)), 0.5)


def profile(name):
    return Profile(name, lacks=frozenset({P.MAX}), rules={aten.relu: relu})


@pytest.fixture(autouse=True)
def toy():
    devices.register_npu(devices.Device("toy", profile=f"{__name__}:profile"))
    yield
    del devices.NPUS["toy"]


def calls():
    torch.manual_seed(0)
    return [(torch.randn(4, 8),) for _ in range(4)]


def test_its_rule_takes_the_place_of_the_common_one(tmp_path):
    model, data = nn.ReLU(), calls()
    bundle = convert(model, data, tmp_path, npu="toy")
    assert (op_counts(bundle)["tosa.maximum"], op_counts(bundle)["tosa.abs"]) == (0, 1)
    assert distance(bundle, model, data[0]) > 60


def test_what_it_lacks_is_refused_with_the_module(tmp_path):
    model = nn.Sequential(nn.ReLU(), Function(lambda x: torch.maximum(x, x.flip(0))))
    with pytest.raises(compiler.UnsupportedError, match=r"(?s)cannot run on toy.*tosa.maximum x1 in 1 "):
        convert(model, calls(), tmp_path, npu="toy")
