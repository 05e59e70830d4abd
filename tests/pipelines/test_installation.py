"""The package as users install it, away from the checkout."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import grimp
import pytest

from compiler.errors import install_command
from tests.pipelines.commands import ROOT


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for package in ("compiler", "pipelines"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def test_the_wheel_holds_every_file_of_the_packages(source, tmp_path):
    expected = {str(file.relative_to(source)) for file in source.glob("*/**/*") if file.is_file()}
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()


def plain(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [packages for name, packages in project["optional-dependencies"].items() if name != "dev"]
    declared = set(map(plain, sum(extras, project["dependencies"])))
    graph = grimp.build_graph("compiler", "pipelines", include_external_packages=True, cache_dir=None)
    imported = {module.partition(".")[0] for module in graph.modules} - {
        "compiler",
        "pipelines",
        *sys.stdlib_module_names,
    }
    owners = importlib.metadata.packages_distributions()
    assert {name for name in imported if declared.isdisjoint(map(plain, owners.get(name, [name])))} == set()


def test_a_missing_extra_is_installed_by_the_names_of_its_own_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert install_command("iree") == f"`pip install {' '.join(extras['iree'])}`"
    assert install_command("unheard-of").startswith("`pip install '.[unheard-of]'`")


def test_nothing_installs_the_project_by_a_name_that_is_not_ours_on_pypi():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    files += [file for pattern in ("*.py", "*.jinja") for file in (ROOT / "compiler").rglob(pattern)]
    assert [file.name for file in files if re.search(r"pip install\W+hf2mlir", file.read_text())] == []


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_runs_the_main_job_with_the_same_defaults(source, project, tmp_path, origin):
    def run(*command, cwd=project.folder):
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent).check_returncode()
    if origin == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source).check_returncode()
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "all"]):
            run("git", *step, cwd=source).check_returncode()
        requirement = f"git+{source.as_uri()}"
    installed = run(programs / "pip", "install", requirement)
    assert installed.returncode == 0, installed.stderr

    convert = (programs / "luigi", "--module", "pipelines", "ConvertAll")
    minilm = run(*convert, "--only", "*MiniLM*/none/*")
    assert minilm.returncode == 0, minilm.stdout + minilm.stderr
    assert "packaged copy" in minilm.stdout
    assert minilm.stderr == ""
    assert [entry["status"] for entry in project.index().values()] == ["verified", "verified"]

    project.write("list.yaml", json.dumps({"models": [{"factory": "nets.py:small", "targets": "linalg"}]}))
    without_iree = run(*convert, "--config", "list.yaml")
    assert without_iree.returncode == 1
    assert "pip install iree-base-compiler==" in without_iree.stdout
