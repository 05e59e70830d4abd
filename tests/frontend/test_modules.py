import dataclasses
import subprocess
import sys
import zipfile
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from compiler.errors import InputError, UnsupportedError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.frontend.signature import unique_names
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from tests.tiny import run


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def subject(model, *args, calibration=None, **keys):
    return subject_from_module(model, args, None, Variant.of(**keys), calibration)


def test_inputs_are_named_after_parameters_and_other_arguments_stay_fixed():
    class Nested(nn.Module):
        def forward(self, pair, scale, first=None, second=None):
            return (pair[0] - pair[1]["b"]) * scale + first - 2 * second

    a, b, c, d = torch.randn(4, 3)
    program = subject_from_module(
        Nested(), ([a, {"b": b}], 3), {"second": d, "first": c}, Variant()
    ).calibration_program
    assert program.input_names == ["pair.0", "pair.1.b", "first", "second"]
    torch.testing.assert_close(run(program, (d, c, b, a))["output_0"], (d - c) * 3 + b - 2 * a)


@dataclasses.dataclass
class Box:
    corner: torch.Tensor


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: ([x + 1, x + 2], {"pooled": x.sum()}, x), ["output_0", "output_1", "pooled", "output_3"]),
        (lambda x: {"layers": (x, x), "none": None, "count": 3}, ["layers.0", "layers.1", "count"]),
        (lambda x: {"x": x, "X": x, "../up": x}, ["x_1", "X_2", "_._up"]),
        (lambda x: (namedtuple("Pair", "low high")(x, x), Box(x)), ["low", "high", "corner"]),
        (lambda x: {"logits": x, "past_key_values": ((x, x),)}, ["logits"]),
    ],
)
def test_output_names(function, names):
    program = subject(Function(function), torch.ones(2)).calibration_program
    assert list(run(program, program.example)) == names


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text(max_size=200)))
def test_any_names_become_distinct_file_names(names):
    safe = unique_names(names)
    assert len({name.lower() for name in safe}) == len(names)
    assert all(name.isascii() and "/" not in name and name[0] != "." and len(name) < 200 for name in safe)


def test_outputs_selects_by_name_or_prefix_and_refuses_others():
    model = Function(lambda x: {"a": x, "layers": (x + 1, x + 2), "b": x})
    program = subject(model, torch.ones(2), outputs=("b", "layers")).calibration_program
    assert list(run(program, program.example)) == ["b", "layers.0", "layers.1"]
    with pytest.raises(InputError, match=r"'c'.*a, layers.0"):
        subject(model, torch.ones(2), outputs=("c",))


def test_an_output_that_cannot_be_opened_is_refused_not_dropped():
    with pytest.raises(UnsupportedError, match="object at 1"):
        subject(Function(lambda x: (x, object())), torch.ones(2))


def test_the_model_and_the_arguments_are_left_unchanged():
    class Untidy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.9))
            self.apply_layers = self.layers.forward
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return self.apply_layers(x.mul_(2))

    model, x = Untidy(), torch.randn(4, 3)
    state, before = {name: tensor.clone() for name, tensor in model.state_dict().items()}, x.clone()
    program = subject(model, x).calibration_program
    program.samples()
    outputs = [run(program, program.example)["output_0"] for _ in range(2)]

    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(x, before)
    assert program.module.model.layers[0].weight is model.layers[0].weight
    torch.testing.assert_close(outputs, [model.eval()(x.clone())] * 2)


def test_a_layer_that_merges_weights_on_eval_does_so_in_its_own_copy():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if self.training and not mode:
                self.weight.data += 1
            return super().train(mode)

    model = Merging(2, 2)
    before = model.weight.clone()
    program = subject(model, torch.ones(1, 2)).calibration_program
    assert torch.equal(model.weight, before)
    assert torch.equal(program.module.model.weight, before + 1)


def test_samples_differ_from_the_example_but_stay_in_the_models_domain():
    class Picky(nn.Module):
        def forward(self, x, index):
            return x.log()[index[0], index[1]]

    program = subject(Picky(), torch.rand(2, 9) * 0.01 + torch.eye(2, 9), torch.tensor([1, 8])).calibration_program
    assert len(program.samples()) == 2
    for x, index in program.samples():
        assert (x > 0).all() and not torch.equal(x, program.example[0])
        assert index.tolist() == [1, 8]


def test_zeros_are_jittered_and_masks_are_only_moved():
    class Masked(nn.Module):
        def forward(self, x, bias):
            return (x + bias).softmax(-1)

    bias = torch.tensor([0, 0, -torch.inf])
    x, moved = subject(Masked(), torch.zeros(3), bias).calibration_program.samples()[0]
    assert x.abs().min() > 0 and moved.tolist() == [-torch.inf, 0, 0]


def test_symbolic_sizes_are_sampled_at_one_and_at_the_largest():
    class Positions(nn.Module):
        def forward(self, ids):
            return ids + torch.arange(70)[: ids.shape[1]]

    found = subject(Positions(), torch.ones(1, 5).long(), batch_size="dynamic", sequence_length="dynamic")
    (program,) = found.programs
    assert program.bounds == {"batch": (1, 64, 1), "sequence": (1, 64, 1)}
    assert {(1, 1), (64, 4), (1, 64)} < {tuple(ids.shape) for (ids,) in program.samples()}
    assert not found.calibration_program.symbolic_axes and found.calibration_program.example[0].shape == (1, 5)


def test_calibration_is_rebatched_and_a_part_is_held_out():
    rows = torch.randn(14, 3)
    data = subject(nn.Linear(3, 2), rows[:4], calibration=((part,) for part in rows.split(7))).data()
    seen, judged = (torch.cat([b.inputs[0][: b.rows] for b in part]) for part in (data.calibration, data.evaluation))
    assert (len(seen), len(judged), data.evaluation_source) == (10, 4, "user")
    assert sorted(torch.cat([seen, judged]).tolist()) == sorted(rows.tolist())
    assert all(batch.inputs[0].shape == (4, 3) for batch in data.calibration)


def test_npz_with_labels_is_judged_by_accuracy(tmp_path):
    model, x = nn.Linear(3, 4), torch.randn(10, 1, 3)
    np.savez(tmp_path / "e.npz", input=x.double().numpy(), label=model(x).argmax(-1).flatten().numpy())
    found = subject(model, x[0], evaluation=tmp_path / "e.npz")
    data = found.data()
    summaries = [
        data.metric.summarize(run(found.calibration_program, batch.inputs), batch) for batch in data.evaluation
    ]
    quality = data.metric.compare(summaries, summaries)
    assert (quality.metric, quality.value, quality.samples) == ("accuracy", 1.0, 10)
    assert data.calibration_source == "synthetic"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 1, 3))}, "inputs are input"),
        ({"input": np.ones((2, 1, 5))}, "has shape"),
        ({"input": np.full((2, 1, 3), np.nan)}, "NaN"),
        ({"input": np.array([{}], object)}, "numeric arrays"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "c.npz", **arrays)
    with pytest.raises(InputError, match=message):
        subject_from_module(nn.Linear(3, 2), torch.ones(1, 3), None, Variant.of(calibration=tmp_path / "c.npz")).data()


def test_keys_for_checkpoints_are_refused():
    with pytest.raises(InputError, match="kv_cache: only for transformers checkpoints"):
        subject(nn.Linear(3, 2), torch.ones(1, 3), kv_cache=8)


def test_a_factory_imports_its_neighbours_and_gives_the_same_weights_each_time(tmp_path):
    (tmp_path / "factory_sizes.py").write_text("WIDTH = 3\n")
    (tmp_path / "nets.py").write_text(
        "import torch\nfrom factory_sizes import WIDTH\n"
        "def build():\n    return torch.nn.Linear(WIDTH, 2), (torch.randn(1, WIDTH),)\n"
        "def broken():\n    return 1 / 0\n"
    )
    first, second = (
        load_subject(None, Variant.of(factory=f"{tmp_path}/nets.py:build")).calibration_program for _ in range(2)
    )
    torch.testing.assert_close(run(first, first.example), run(second, second.example), rtol=0, atol=0)
    with pytest.raises(InputError, match="line 6: ZeroDivisionError"):
        load_subject(None, Variant.of(factory=f"{tmp_path}/nets.py:broken"))
    with pytest.raises(InputError, match="no function 'absent'"):
        load_subject(None, Variant.of(factory=f"{tmp_path}/nets.py:absent"))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_saved_program_loads_but_its_pickles_do_not_run(tmp_path):
    model, x = nn.Linear(3, 2), torch.randn(1, 3)
    program = torch.export.export(model, (x,))
    torch.export.save(program, tmp_path / "good.pt2")
    loaded = load_subject(tmp_path / "good.pt2", Variant()).calibration_program
    torch.testing.assert_close(run(loaded, (2 * x,))["output_0"], model(2 * x))

    program._example_inputs = ((Touch(tmp_path / "ran"),), {})
    torch.export.save(program, tmp_path / "bad.pt2")
    with pytest.raises(InputError, match="would run code"):
        load_subject(tmp_path / "bad.pt2", Variant())
    assert not (tmp_path / "ran").exists()


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2))

    def forward(self, x, *, gain):
        with torch.no_grad():
            return {"y": self.layers(x)[: x.shape[0] // 2 + 1].sin() * gain}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    sizes = {"x": {0: torch.export.Dim.AUTO}, "gain": None}
    program = torch.export.export(Rich(), (torch.ones(6, 2),), {"gain": torch.ones(2)}, dynamic_shapes=sizes)
    torch.export.save(program, path := tmp_path_factory.mktemp("saved") / "plain.pt2")
    assert load_subject(path, Variant.of(dynamic_axes={})).calibration_program.input_names == ["x", "gain"]
    return path


def edited(saved, old, new):
    """The program with a text replaced. TOUCH in the new text stands for code that makes the file `ran` beside it."""
    path, code = saved.with_name("edited.pt2"), f"open('{saved.with_name('ran')}', 'w').close()"
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as archive:
        assert any(old.encode() in source.read(name) for name in source.namelist())
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(old.encode(), new.replace("TOUCH", code).encode()))
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"Symbol(', '"TOUCH or Symbol('),
        ("Integer(2)", 'Abs(\\"TOUCH\\")'),
        ("torch.ops.aten.sin.default", "torch.os.system"),
        ("torch.ops.aten.sin.default", "torch.ops.aten.from_file.default"),
        ("_operator.floordiv", "_operator.methodcaller"),
        ('"x"', '"x=TOUCH"'),
        ('"forward_arg_names": ["x", "gain"]', '"forward_arg_names": ["x", "gain=TOUCH"]'),
        ('[\\\\\\"gain', "[\\\\\\\"gain':TOUCH,'gain"),
        ("layers.0.bias", 'layers.0\\", TOUCH) or getattr(self, \\"0.bias'),
        ("builtins.dict", "collections.defaultdict"),
    ],
)
def test_no_text_of_a_saved_program_runs_as_code(saved, old, new):
    with pytest.raises(InputError, match=r"would run code.*trust_remote_code"):
        load_subject(edited(saved, old, new), Variant.of(dynamic_axes={}))
    assert not saved.with_name("ran").exists()


def test_the_guards_of_a_saved_program_are_not_run(saved):
    variant = Variant.of(dynamic_axes={})
    calibration_program = load_subject(
        edited(saved, '"guards_code": [', '"guards_code": ["TOUCH or True", '), variant
    ).calibration_program
    assert run(calibration_program, calibration_program.example) and not saved.with_name("ran").exists()


def test_modules_do_not_import_transformers():
    code = "import sys, compiler.loading; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_sizes_that_equal_a_checkpoints_defaults_take_effect():
    found = subject(torch.nn.Linear(4, 2), torch.ones(3, 5, 4), batch_size=(1,), sequence_length=(128,))
    assert found.calibration_program.example[0].shape == (1, 128, 4)
