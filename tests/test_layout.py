import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines import schemas

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", schemas.texts())
def test_the_schemas_are_those_of_the_types(name):
    assert (ROOT / "pipelines/schemas" / name).read_text() == schemas.texts()[name], "run `make schemas`"


def test_the_layer_check_can_fail(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for package in ("compiler", "pipelines"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "compiler/graph/upward.py").write_text("def f():\n    from compiler.targets import programs\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "compiler.graph.upward -> compiler.targets.programs" in done.stdout
