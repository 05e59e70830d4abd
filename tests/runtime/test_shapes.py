import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler.common.agreement import sqnr
from compiler.errors import InputError
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.spec.variant import Variant
from tests import tiny
from tests.bundle.stored import editing
from tests.runtime.bundles import bundle_of, written
from tests.support import Function

TEXTS = ["the river is in the north of the city", "it was", "she is in the water"]


@pytest.fixture(scope="module")
def encoder():
    return tiny.build("AutoModel", "bert", tiny.TEXT)


@pytest.fixture(scope="module")
def buckets(encoder, tmp_path_factory):
    # The hidden size is 16 too, so the pooled output has an axis that only looks like the sequence.
    sizes = {"batch_size": (1, 4), "sequence_length": (16, 6)}
    return bundle_of(encoder, tiny.tokenizer(), tmp_path_factory.mktemp("buckets"), target="tosa", **sizes)


@pytest.fixture(scope="module")
def symbolic(encoder, tmp_path_factory):
    sizes = {"batch_size": "dynamic", "sequence_length": "dynamic"}
    return bundle_of(encoder, tiny.tokenizer(), tmp_path_factory.mktemp("symbolic"), **sizes)


def assert_matches(bundle, model, texts, **padding):
    inputs = tiny.tokenizer()(texts, return_tensors="pt", **(padding or {"padding": True}))
    outputs = bundle.run(**inputs)
    for name, expected in model(**inputs).items():
        assert outputs[name].shape == expected.shape
        assert sqnr(expected.detach().numpy(), outputs[name]) >= 70


@pytest.mark.parametrize(
    ("texts", "program"), [(TEXTS[1:2], "main_b1_s6"), (TEXTS[:1], "main_b1_s16"), (TEXTS, "main_b4_s16")]
)
def test_the_smallest_bucket_that_fits_is_used_and_its_padding_removed(encoder, buckets, texts, program):
    bundle = compiler.load_bundle(buckets.path)
    assert_matches(bundle, encoder, texts)
    assert list(bundle._runtimes) == [program]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 17)] * 3, "no program fits batch 1, sequence 17"),
        ([(1, 4), (1, 5), (1, 4)], "disagree on the sequence size"),
        ([(4,)] * 3, "needs 2 axes"),
        ([(1, 4)] * 2, "takes input_ids, attention_mask, token_type_ids"),
    ],
)
def test_inputs_that_fit_no_bucket(buckets, shapes, message):
    names = ("input_ids", "attention_mask", "token_type_ids")
    with pytest.raises(InputError, match=message):
        buckets.run(**{name: np.ones(shape, np.int64) for name, shape in zip(names, shapes, strict=False)})


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def test_padding_that_would_change_the_outputs_is_refused(tmp_path):
    x = torch.randn(2, 4, 3)
    variant = Variant.of(target="tosa", sequence_length=(4, 8))
    bundle = written(subject_from_module(Mean(), (x,), None, variant), variant, tmp_path)
    np.testing.assert_allclose(bundle.run(x=x)["output_0"], x.mean(1), atol=1e-6)
    with pytest.raises(InputError, match="sequence cannot be padded"):
        bundle.run(x=x[:, :3])


class Last(nn.Module):
    def forward(self, x):
        return x.cumsum(1), x[:, -1]


def test_a_model_that_reads_its_last_position_is_padded_on_the_left(tmp_path):
    x, variant = torch.randn(2, 5, 3), Variant.of(target="tosa", sequence_length=(4, 8))
    outputs = written(subject_from_module(Last(), (x,), None, variant), variant, tmp_path).run(x=x)
    torch.testing.assert_close(tuple(map(torch.tensor, outputs.values())), Last()(x))


def bucketed(model, example, folder, **keys):
    model = model if isinstance(model, nn.Module) else Function(model)
    variant = Variant.of(target="tosa", **keys)
    return written(subject_from_module(model, example, None, variant), variant, Path(tempfile.mkdtemp(dir=folder)))


def test_an_axis_that_holds_both_sizes_is_never_cut(tmp_path):
    x = torch.randn(4, 8, 2)
    bundle = bucketed(lambda x: x.flatten(0, 1) + 1, x[:1], tmp_path, batch_size=[1, 4], sequence_length=[8])
    np.testing.assert_allclose(bundle.run(args_0=x)["output_0"], x.flatten(0, 1) + 1)
    with pytest.raises(InputError, match="batch cannot be padded: it may reach output_0, from which"):
        bundle.run(args_0=x[:3])


def test_padding_that_an_example_would_not_show_is_refused_also_in_a_stored_bundle(tmp_path):
    x = torch.rand(1, 8, 2)
    bundle = bucketed(lambda x: x.amax(1), x, tmp_path, sequence_length=[4, 8])
    with pytest.raises(InputError, match="it may reach output_0 through amax in the top module"):
        bundle.run(args_0=-x[:, :3])
    with editing(bundle.path) as manifest:
        manifest["model"]["buckets"] = {
            "axes": {"args_0": {1: "sequence"}},
            "padded": {"sequence": "right"},
            "padding": {},
        }
    stored = compiler.load_bundle(bundle.path)
    np.testing.assert_allclose(stored.run(args_0=-x)["output_0"], (-x).amax(1))
    with pytest.raises(InputError, match="Convert the model again"):
        stored.run(args_0=-x[:, :3])


def test_a_stored_checkpoint_still_pads_behind_its_mask(encoder, buckets, tmp_path):
    with editing(path := shutil.copytree(buckets.path, tmp_path / "stored")) as manifest:
        manifest["model"]["buckets"] = {key: manifest["model"]["buckets"][key] for key in ("axes", "padded", "padding")}
    assert_matches(compiler.load_bundle(path), encoder, TEXTS)


class Remembering(nn.Module):
    def __init__(self, remembered):
        super().__init__()
        self.remembered, self.last = remembered, torch.zeros(1, 2)

    def forward(self, x):
        y, self.last = x + self.last[:, None], self.remembered(x)
        return y


@pytest.mark.slow
def test_padding_never_reaches_the_state(tmp_path):
    x = torch.randn(1, 4, 2)
    bundle = bucketed(model := Remembering(lambda x: x[:, -1]), x, tmp_path, sequence_length=[4, 8])
    for chunk in (x[:, :3], x, x[:, :1]):
        np.testing.assert_allclose(bundle.run(x=chunk)["output_0"], model(chunk), atol=1e-6)
    with pytest.raises(InputError, match=r"it may reach next_state\.last"):
        bucketed(Remembering(lambda x: (x + 1).sum(1)), x, tmp_path, sequence_length=[4, 8]).run(x=x[:, :3])


@pytest.mark.slow
def test_a_mask_that_is_true_where_it_hides_is_padded_with_true(tmp_path):
    def attend(x, hides):
        return (x @ x.mT).masked_fill(hides[:, None], -1e9).softmax(-1) @ x

    x, hides = torch.randn(1, 4, 2), torch.tensor([[False, False, True, False]])
    bundle = bucketed(attend, (x, hides), tmp_path, sequence_length=[2, 8])
    np.testing.assert_allclose(bundle.run(args_0=x, args_1=hides)["output_0"], attend(x, hides), atol=1e-5)
    with pytest.raises(InputError, match="args_1 hides the first position"):  # it would attend to all 8 positions
        bundle.run(args_0=x, args_1=torch.ones_like(hides))


def test_one_symbolic_program_takes_any_shape_within_its_bounds(encoder, symbolic):
    (program,) = symbolic.manifest["programs"]
    assert program["symbols"] == {"batch": {"min": 1, "max": 64}, "sequence": {"min": 1, "max": 40}}
    verified = {np.load(symbolic.path / sample / "input_ids.npy").shape for sample in program["samples"]}
    assert {(1, 1), (64, 4), (1, 40)} < verified
    assert_matches(symbolic, encoder, TEXTS)


def test_specialize_writes_a_static_verified_bundle(encoder, symbolic, tmp_path):
    static = symbolic.specialize(tmp_path / "static", batch=3, sequence_length=30)
    (program,) = static.manifest["programs"]
    assert static.status == "verified" and "symbols" not in program and program["samples"]
    assert [spec["shape"] for spec in program["outputs"]] == [[3, 30, 16], [3, 16]]
    assert "?" not in (static.path / "main.mlir").read_text() and (static.path / "tokenizer.json").is_file()
    assert_matches(static, encoder, TEXTS, padding="max_length", max_length=30)

    sample = {file.stem: torch.from_numpy(np.load(file)) for file in (static.path / program["samples"][0]).iterdir()}
    expected = encoder(**{spec["name"]: sample[spec["name"]] for spec in program["inputs"]})
    torch.testing.assert_close(sample["last_hidden_state"], expected.last_hidden_state)


@pytest.mark.parametrize("sizes", [{"batch": 1}, {"batch": 1, "sequence": 41}, {"batch": 1.5, "sequence": 2}])
def test_specialize_needs_every_size_within_bounds(symbolic, tmp_path, sizes):
    with pytest.raises(InputError, match=r"each symbolic size|whole number from 1"):
        symbolic.specialize(tmp_path / "static", **sizes)
    assert not (tmp_path / "static").exists()


def test_specialize_never_replaces_its_source(symbolic):
    with pytest.raises(InputError, match="another folder"):
        symbolic.specialize(symbolic.path, batch=1, sequence=2)
    assert json.loads((symbolic.path / "manifest.json").read_text()) == symbolic.manifest


def test_a_static_copy_that_no_pytorch_output_covers_is_unverified(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 3), Mean()), torch.randn(2, 7, 3)
    keys = {"sequence_length": "dynamic", "weights": "external"}
    bundle = compiler.convert(model, (x,), target="stablehlo", out_dir=tmp_path / "symbolic", **keys)
    static = bundle.specialize(tmp_path / "static", sequence=7)
    assert static.status == "unverified" and "fixed sizes" in static.manifest["warnings"][-1]
    np.testing.assert_allclose(static.run(input=x)["output_0"], model(x).detach(), atol=1e-6)


@pytest.fixture
def pointwise(tmp_path):
    keys = {"batch_size": "dynamic", "target": "stablehlo", "out_dir": tmp_path / "symbolic"}
    return compiler.convert(nn.Linear(3, 3), (torch.randn(2, 3),), **keys)


def test_specialize_drops_no_sample_that_mismatches(pointwise, tmp_path):
    with editing(pointwise.path) as manifest:
        outputs = [pointwise.path / place / "output_0.npy" for place in manifest["programs"][0]["samples"]]
        largest = max(outputs, key=lambda file: file.stat().st_size)
        np.save(largest, np.load(largest) * 1.01)
    spoiled, rows = compiler.load_bundle(pointwise.path), len(np.load(largest))
    static = spoiled.specialize(tmp_path / "cut", batch=3)
    assert static.status == "unverified" and "output_0 agrees with PyTorch to 40" in static.manifest["warnings"][-1]
    with pytest.raises(compiler.VerificationError, match="these very sizes"):
        spoiled.specialize(tmp_path / "whole", batch=rows)
    (pointwise.path / "main.mlirbc").write_bytes(b"damaged")
    with pytest.raises(InputError, match="is damaged"):
        compiler.load_bundle(pointwise.path).specialize(tmp_path / "damaged", batch=3)
