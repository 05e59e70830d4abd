"""What `run` does for tensors that are carried, drawn, padded, checked or transposed."""

import numpy as np
import pytest
import torch

import compiler
from tests.bundle.stored import editing
from tests.support import Function


def annotated(folder, function, args, annotations):
    bundle = compiler.convert(Function(function), args, target="tosa", out_dir=folder, verify=False)
    with editing(folder) as manifest:
        (program,) = manifest["programs"]
        for tensor, keys in zip([*program["inputs"], *program["outputs"]], annotations, strict=True):
            tensor.update(keys)
            if "initial" in keys:
                np.save(folder / keys["initial"], np.full(tensor["shape"], 10, tensor["dtype"]))
                manifest["files"][keys["initial"]] = ""
    return compiler.load_bundle(folder), [spec["name"] for spec in bundle.manifest["programs"][0]["inputs"]]


def test_state_is_carried_until_it_is_reset_and_not_by_a_call_that_fails(tmp_path):
    def step(x, total):
        return total + x, (x >= 0).all()

    keys = [{}, {"from": "output_0", "initial": "total.npy"}, {}, {"check": "x must not be negative"}]
    bundle, (x, total) = annotated(tmp_path, step, (torch.ones(2), torch.ones(2)), keys)
    first = bundle.run(**{x: [1.0, 2.0]})
    assert list(first) == ["output_0"] and first["output_0"].tolist() == [11, 12]
    with pytest.raises(compiler.InputError, match="must not be negative"):
        bundle.run(**{x: [-1.0, 2.0]})
    assert bundle.run(**{x: [1.0, 2.0]})["output_0"].tolist() == [12, 14]
    assert bundle.run(**{x: [1.0, 2.0], total: [0.0, 0.0]})["output_0"].tolist() == [1, 2]
    bundle.reset()
    assert bundle.run(**{x: [0.0, 0.0]})["output_0"].tolist() == [10, 10]


def test_padding_is_cut_off_and_a_length_over_the_bound_is_an_error(tmp_path):
    keys = [{}, {}, {"length": "output_1", "length_axis": 1}, {}]
    bundle, (x, n) = annotated(tmp_path, lambda x, n: (x + 1, n + 1), (torch.ones(2, 4), torch.tensor(1)), keys)
    assert bundle.run(**{x: np.zeros((2, 4)), n: 2})["output_0"].tolist() == [[1, 1, 1]] * 2
    with pytest.raises(compiler.InputError, match=r"size of 5.*at most 4.*size_bound"):
        bundle.run(**{x: np.zeros((2, 4)), n: 4})


def test_noise_is_drawn_anew_unless_there_is_a_seed(tmp_path):
    args, keys = (torch.ones(4000), torch.ones(4000)), [{"noise": "normal"}, {"noise": "uniform"}, {}, {}]
    bundle, _ = annotated(tmp_path, lambda a, b: (a * 2, b * 2), args, keys)
    bundle.reset(seed=1)
    normal, uniform = bundle.run().values()
    assert abs(normal.std() - 2) < 0.1 and abs(uniform.mean() - 1) < 0.05 and uniform.min() >= 0
    assert (bundle.run()["output_0"] != normal).any()
    bundle.reset(seed=1)
    assert (bundle.run()["output_0"] == normal).all()


def test_floats_for_a_channels_last_input_come_as_pytorch_has_them(tmp_path):
    keys = [{"layout": "NHWC", "scale": 0.5, "zero_point": 0}, {}]
    bundle, (x,) = annotated(tmp_path, lambda x: x.int(), (torch.ones(1, 2, 4, 3, dtype=torch.int8),), keys)
    image = np.arange(24, dtype=np.float32).reshape(1, 3, 2, 4)
    steps = (2 * image).transpose(0, 2, 3, 1).astype(np.int8)
    assert (bundle.run(**{x: image})["output_0"] == steps).all() and (
        bundle.run(**{x: steps})["output_0"] == steps
    ).all()
    with pytest.raises(compiler.InputError, match=r"floats as NCHW, \[1, 3, 2, 4\]"):
        bundle.run(**{x: steps.astype(np.float32)})
