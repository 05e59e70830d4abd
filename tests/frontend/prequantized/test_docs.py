"""The examples in the manual run as they stand."""

import re
from pathlib import Path

import pytest

import compiler

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_each_example_gives_a_verified_bundle(tmp_path, monkeypatch):
    pytest.importorskip("iree.compiler")
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "quantized-models.md").read_text(), re.DOTALL))
    exec("import torch; torch.manual_seed(0)\n" + code, {})
    assert [compiler.load_bundle(path).status for path in tmp_path.iterdir()] == ["verified"] * code.count("out_dir")
