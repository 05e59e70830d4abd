import shutil
from pathlib import Path

import junitparser
import numpy as np
import pytest

from compiler.errors import VerificationError
from compiler.runtime.manifests import read_manifest
from compiler.verify.check.integrity import check_bundle
from tests.bundle.stored import copy_of, editing

RUNNERS = """
import os, time
import numpy as np
from tosa_tools import tosa_reference_model

def plain(folder, program):
    def run(arrays):
        assert len(arrays) == len(program["inputs"]) + len(program.get("weights", {"names": []})["names"])
        outputs, _ = tosa_reference_model.run((folder / program["file"]).read_bytes(), arrays)
        return [np.asarray(y).view(s["dtype"]).reshape(s["shape"]) for y, s in zip(outputs, program["outputs"])]
    return run

def moody(folder, program):
    print("log of the compiler \\x1b<&>")
    if folder.name == "crashes":
        os.abort()
    if folder.name == "hangs":
        return lambda arrays: time.sleep(600)
    run = plain(folder, program)
    changes = {"wrong": lambda y: [y[0] * 1.01], "bare": lambda y: y[0], "flat": lambda y: [y[0].ravel()]}
    return lambda arrays: changes.get(folder.name, list)(run(arrays))
"""


def cases_in(file):
    (suite,) = junitparser.JUnitXml.fromfile(str(file))
    cases = {case.classname: case for case in suite}
    assert suite.tests == len(cases)
    assert suite.failures == sum(not case.is_passed and not case.is_skipped for case in cases.values())
    return cases


def test_each_way_for_a_runner_to_fail_is_one_case(project):
    for name in ("crashes", "wrong", "bare", "flat"):
        copy_of("net/none/tosa", project.folder / "loose" / name)
    copy_of("rounded/int8-dynamic/tosa", project.folder / "loose/deep/in/a/tree")
    project.write("loose/site/manifest.json", '{"name": "a web page"}')
    project.write("mine.py", RUNNERS)
    flags = ("--runner", "mine.py:moody", "--junit", "out/junit.xml", "--workers", 3)
    output = project.run("Check", "--artifacts-dir", "loose", *flags, expect=1)
    assert "1 of 5 bundles" in output

    cases = cases_in(project.folder / "out/junit.xml")
    assert cases.pop("deep/in/a/tree").is_passed
    reasons = {name: case.result[0].message for name, case in cases.items()}
    assert reasons["crashes"].startswith("while compiling, the process crashed with SIGABRT")
    assert "output_0 agrees with PyTorch to 40.0 dB" in reasons["wrong"]
    assert "must give a list of 1 outputs" in reasons["bare"] and "has shape [12], not [3, 4]" in reasons["flat"]
    assert "log of the compiler ?<&>" in cases["crashes"].result[0].text


@pytest.mark.slow
def test_a_runner_that_hangs_is_stopped(project):
    copy_of("net/none/tosa", project.folder / "hangs")
    project.write("mine.py", RUNNERS)
    output = project.run(
        "Check", "--artifacts-dir", "hangs", "--runner", "mine.py:moody", "--stage-timeout", 10, expect=1
    )
    assert "hangs: FAILED: on samples/main.0, timed out after 10 s" in output


def test_a_built_in_runner_skips_the_targets_that_it_cannot_take(project):
    (project.artifacts / "net/none/tosa/notes.txt").write_text("a user's own file")
    output = project.run("Check", "--runner", "tosa-reference", "--only", "net", "--junit", "junit.xml")
    cases = cases_in(project.folder / "junit.xml")
    assert {name: case.is_skipped for name, case in cases.items()} == {
        "net/none/tosa": False,
        "net/none/stablehlo": True,
    }
    assert "1 of 1 bundles are whole and reproduce their samples; 1 skipped" in output
    assert "0 of 0 bundles" in project.run("Check", "--runner", "xla", "--only", "*/tosa", expect=1)


def test_iree_runs_both_targets_and_external_weights(project):
    pytest.importorskip("iree.compiler")
    output = project.run("Check", "--runner", "iree", "--junit", "junit.xml")
    assert [case.is_passed for case in cases_in(project.folder / "junit.xml").values()] == [True] * 3, output


@pytest.mark.slow
def test_the_runner_in_the_docs_works(project):
    pytest.importorskip("iree.compiler")
    page = (Path(__file__).parents[2] / "docs/guides/compilers.md").read_text()
    project.write("my_runner.py", page.partition("```python")[2].partition("```")[0])
    assert "3 of 3 bundles" in project.run("Check", "--runner", "my_runner.py:runner")


def test_the_index_is_held_against_the_folder(project):
    shutil.rmtree(project.artifacts / "net/none/stablehlo")
    copy_of("net/none/tosa", project.artifacts / "stray/none/tosa")
    with editing(project.artifacts / "net/none/tosa") as manifest:
        manifest["status"] = "degraded"
    output = project.run("Check", expect=1)
    assert "is not a bundle" in output and "not in the index" in output and "not the bundle that the index" in output
    assert "1 of 4 bundles" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--runner", "tvm"), "there is no runner 'tvm'. Give reference, iree"),
        (("--runner", "absent.py:run"), "does not exist"),
        (("--runner", "mine.py:absent"), "has no function 'absent'"),
        (("--only", "absent"), "matches nothing"),
        (("--artifacts-dir", "absent"), "holds no bundle"),
        (("--junit", "artifacts"), "must name a file"),
    ],
)
def test_a_wrong_flag_is_explained(project, flags, message):
    project.write("mine.py", "")
    output = project.run("Check", *flags, expect=1)
    assert message in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p["inputs"][0].update(shape=[6, 3]), r"input as float32 \[6, 3\], and in main.mlirbc it is"),
        (lambda p: p["outputs"][0].update(dtype="int32"), "output_0 as int32"),
        (lambda p: p["weights"]["names"].pop(), "2 arguments, and it has 3"),
        (lambda p: p["weights"]["names"].reverse(), "and in main.mlirbc it is"),
        (lambda p: p["outputs"][0].update(min_sqnr_db=-100), "floor of output_0 is impossible"),
        (lambda p: p["outputs"][0].update(min_sqnr_db=float("nan")), "floor of output_0 is impossible"),
        (lambda p: p.update(samples=[]), "has no samples"),
        (lambda p: p["samples"].append("samples/other"), "not in the manifest: samples/other"),
    ],
)
def test_a_manifest_must_tell_the_truth_about_its_program(tmp_path, change, message):
    folder = copy_of("rounded/int8-dynamic/tosa", tmp_path / "bundle")
    check_bundle(folder, read_manifest(folder))
    with editing(folder) as manifest:
        change(manifest["programs"][0])
    with pytest.raises(VerificationError, match=message):
        check_bundle(folder, read_manifest(folder))


def test_a_sample_must_have_its_tensors_shape(tmp_path):
    folder = copy_of("net/none/stablehlo", tmp_path / "bundle")
    with editing(folder):
        np.save(folder / "samples/main.1/input.npy", np.zeros((6, 3), np.float32))
    with pytest.raises(VerificationError, match=r"main.1/input.npy has shape \[6, 3\]"):
        check_bundle(folder, read_manifest(folder))
