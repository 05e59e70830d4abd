"""`compiler.convert` and `compiler.load_bundle`, as a user calls them."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import compiler
from tests.support import TARGETS, Function, assert_matches, disturbed


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(50, 8), nn.Dropout(0.5), nn.Linear(8, 3)

    def forward(self, ids, scale):
        return {"logits": self.head(self.drop(self.embed(ids))) * scale}


EXAMPLE = (torch.tensor([[1, 2, 49]]), torch.tensor([1.5]))


@pytest.fixture(scope="module", params=TARGETS)
def bundle(request, tmp_path_factory):
    torch.manual_seed(0)
    return compiler.convert(Tagger(), EXAMPLE, target=request.param, out_dir=tmp_path_factory.mktemp("a bundle"))


def test_manifest_lists_every_file_and_no_path(bundle):
    files = {str(p.relative_to(bundle.path)): p.read_bytes() for p in bundle.path.rglob("*") if p.is_file()}
    assert not any(str(bundle.path.parent).encode() in data or __file__.encode() in data for data in files.values())
    del files["manifest.json"]
    assert bundle.manifest["files"] == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    program = bundle.manifest["programs"][0]
    assert program["inputs"][0] == {"name": "ids", "dtype": "int32", "shape": [1, 3], "range": [0, 49]}
    assert program["outputs"] == [{"name": "logits", "dtype": "float32", "shape": [1, 3, 3], "min_sqnr_db": 70}]
    assert re.search(r'loc\("head"\("test_api.py":\d+', (bundle.path / "main.mlir").read_text())


def test_readme_runs_without_this_project(bundle, tmp_path):
    moved = shutil.copytree(bundle.path, tmp_path / "moved")
    script = (moved / "README.md").read_text().partition("```python")[2].partition("```")[0]
    check = "assert np.allclose(outputs[0], np.load('samples/main.0/logits.npy'), atol=1e-5)"
    assert "compiler" not in script
    subprocess.run([sys.executable, "-c", script + check], cwd=moved, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": [[1, 2, 3]]}, "missing scale: the program main takes ids, scale"),
        ({"idz": [[1, 2, 3]], "scale": [1.0]}, "unknown idz; missing ids"),
        ({"ids": [1, 2, 3], "scale": [1.0]}, r"ids has shape \[3\], and the program takes \[1, 3\]"),
        ({"ids": [[1.0, 2, 3]], "scale": [1.0]}, "ids is float64, and the program takes int32"),
        ({"ids": [[1, 2, 3]], "scale": ["1"]}, "scale is str"),
        ({"ids": [[1, 50, 3]], "scale": [1.0]}, "ids holds 50, and the program takes values from 0 to 49"),
        ({"ids": [[1, -(2**40), 3]], "scale": [1.0]}, "ids holds -1099511627776"),
        ({"ids": [[1, 2], [3]], "scale": [1.0]}, "not a rectangular array"),
    ],
)
def test_run_checks_its_inputs(bundle, inputs, message):
    with pytest.raises(compiler.InputError, match=message):
        compiler.load_bundle(bundle.path).run(**inputs)


def test_model_is_left_unchanged_and_output_repeats(tmp_path):
    model = disturbed(Tagger()).train()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first, second = (
        compiler.convert(model, EXAMPLE, target="tosa", out_dir=tmp_path / name, quantize="int8-dynamic")
        for name in "ab"
    )
    assert model.training and model.drop.training
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    assert first.manifest == second.manifest


def test_unverified_bundle_still_runs(tmp_path):
    model = disturbed(Tagger())
    bundle = compiler.convert(model, EXAMPLE, target="stablehlo", out_dir=tmp_path, verify=False)
    assert (bundle.status, bundle.manifest["verification"]) == ("unverified", None)
    assert_matches(bundle, model, EXAMPLE)


def test_only_a_bundle_is_ever_replaced(tmp_path):
    def convert(function):
        return compiler.convert(
            Function(function), torch.ones(2), target="tosa", out_dir=tmp_path / "out", verify=False
        )

    convert(torch.neg)
    with pytest.raises(compiler.UnsupportedError):
        convert(torch.nonzero)
    (name,) = (spec["name"] for spec in compiler.load_bundle(tmp_path / "out").manifest["programs"][0]["inputs"])
    assert compiler.load_bundle(tmp_path / "out").run(**{name: np.ones(2)})["output_0"].tolist() == [-1, -1]
    assert convert(lambda x: x * 3).run(**{name: np.ones(2)})["output_0"].tolist() == [3, 3]

    (tmp_path / "out/samples/notes.txt").write_text("mine")
    with pytest.raises(compiler.InputError, match=r"samples/notes\.txt, which is not part of a bundle"):
        convert(torch.neg)
    assert (tmp_path / "out/samples/notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_load_explains_what_is_not_a_bundle(bundle, tmp_path):
    with pytest.raises(compiler.InputError, match="is not a bundle"):
        compiler.load_bundle(tmp_path)
    for text, message in [
        ("{", "is damaged"),
        ('{"format_version": 2}', "Upgrade"),
        (json.dumps(bundle.manifest), "lacks"),
    ]:
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(compiler.InputError, match=message):
            compiler.load_bundle(tmp_path)


def test_importing_the_package_does_not_import_torch():
    code = "import sys, compiler; compiler.load_bundle; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
