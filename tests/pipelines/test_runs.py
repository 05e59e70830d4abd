"""Whole runs: what they write, print and exit with."""

import configparser
import csv
import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from compiler import files
from pipelines import luigi_defaults
from tests.pipelines.commands import ROOT, installed_command
from tests.pipelines.nets import save_checkpoint

SMALL = {"name": "small", "factory": "nets.py:small"}
OTHER = {"name": "other", "factory": "nets.py:other"}


def validate(file, schema):
    schema = json.loads((ROOT / f"pipelines/schemas/{schema}.schema.json").read_text())
    jsonschema.validate(json.loads(file.read_text()), schema)


def rows(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_a_real_checkpoint_through_the_real_command(project):
    project.list("sentence-transformers/all-MiniLM-L6-v2", targets=["tosa", "stablehlo"], sequence_length=16)
    command = ("ConvertAll", "--config", "list.yaml")
    cold = installed_command(*command, cwd=project.folder)
    assert cold.status == 0, cold.output
    assert "2 verified" in cold.output
    assert not any(noise in cold.output for noise in ("DEBUG", "INFO", "Warning", "Luigi"))

    validate(project.artifacts / "index.json", "index")
    for label, entry in project.index().items():
        manifest = json.loads((project.artifacts / label / "manifest.json").read_text())
        validate(project.artifacts / label / "manifest.json", "manifest")
        assert (entry["status"], entry["change"], entry["path"]) == ("verified", "new", label)
        assert entry["program_sha256"] == manifest["files"][manifest["programs"][0]["file"]]
        assert len(entry["commit"]) == 40
    assert all(float(row["sqnr_db"]) >= 70 for row in rows(project.artifacts / "report.csv"))
    assert {("tosa.matmul", "f32"), ("stablehlo.dot_general", "f32")} <= {
        (row["op"], row["type"]) for row in rows(project.artifacts / "ops.csv")
    }

    # The first warm run still rewrites report.csv, where "new" becomes "same".
    for spared in ({"torch", "transformers", "jax"}, {"pandas"}):
        warm = installed_command(*command, cwd=project.folder, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert warm.status == 0, warm.output
        imported = {line.rpartition("|")[2].strip() for line in warm.output.splitlines()}
        assert "luigi" in imported
        assert not imported & spared
    assert [(entry["change"], entry["ran"]) for entry in project.index().values()] == [("same", [])] * 2


def test_failures_of_every_kind_cost_only_their_own_entry(project):
    token = "a-token-that-must-stay-secret"
    project.list(
        {"name": "=raises", "factory": "nets.py:raises"},
        {"name": "crashes", "factory": "nets.py:crashes"},
        {"name": "no-model", "id": "./absent"},
        {"name": "no-factory", "factory": "absent.py:build"},
        {**OTHER, "name": "no-data", "quantize": "int8-static", "calibration": "absent.npz"},
        SMALL,
    )
    output = project.convert("--workers", "2", expect=1, env={"HF_TOKEN": token})
    index = {entry["name"]: entry for entry in project.index().values()}
    validate(project.artifacts / "index.json", "index")
    assert index.pop("small")["status"] == "verified"
    assert {entry["status"] for entry in index.values()} == {"failed"}
    assert "SIGSEGV" in index["crashes"]["error"]
    assert "in crashes" in (project.artifacts / index["crashes"]["log"]).read_text()
    assert "in raises" in (project.artifacts / index["=raises"]["log"]).read_text()
    assert all("absent" in index[name]["error"] for name in ("no-model", "no-factory", "no-data"))

    assert str(project.folder / "absent") in output
    assert "the model absent does not exist" in index["no-model"]["error"]
    for file in (file for file in project.artifacts.rglob("*") if file.is_file()):
        assert not any(str(folder).encode() in file.read_bytes() for folder in (project.folder.parent, ROOT)), file

    assert "Traceback" not in output
    assert "\x1b" not in output
    assert rows(project.artifacts / "report.csv")[0]["name"] == "'=raises"
    written = [file.read_bytes() for file in project.folder.rglob("*") if file.is_file()]
    assert not any(token.encode() in content for content in (output.encode(), *written))


def test_a_bad_list_is_refused_before_any_work(project):
    project.list(SMALL, {**OTHER, "quantise": "none"})
    output = project.convert(expect=1)
    assert "Did you mean 'quantize'?" in output
    assert "Traceback" not in output
    assert not project.artifacts.exists()


def test_other_entries_are_kept_and_marked_when_the_list_lacks_them(project):
    project.list(SMALL, OTHER)
    project.convert("--only", "sm*")
    assert list(project.index()) == ["small/none/tosa"]
    project.run("Convert", "--config", "list.yaml", "--model", "other")
    assert [entry["listed"] for entry in project.index().values()] == [True, False]
    project.list(OTHER)
    project.convert()
    assert [entry["listed"] for entry in project.index().values()] == [False, True]

    (project.artifacts / "index.json").write_text('{"format_version": 1, "bund')
    project.convert()
    assert {label: entry["status"] for label, entry in project.index().items()} == {
        "small/none/tosa": "verified",
        "other/none/tosa": "verified",
    }


def test_each_stage_runs_by_itself_and_a_dry_run_tells_what_is_left(project):
    def states():
        return project.convert("--dry-run").splitlines()[1].replace("would run", "run").split()[3:9]

    project.list(SMALL)
    assert states() == ["cached", "run", "run", "run", "run", "run"]
    assert not project.cache.exists()
    for stage in ("Download", "Quantize", "Export", "Lower"):
        project.run(stage, "--config", "list.yaml", "--model", "small")
    assert states() == ["cached", "cached", "cached", "cached", "run", "run"]
    assert not project.artifacts.exists()
    for stage in ("Verify", "Bundle"):
        project.run(stage, "--config", "list.yaml", "--model", "small")
    assert project.index()["small/none/tosa"]["ran"] == ["bundle"]
    assert states() == ["cached"] * 6
    assert "does not exist" in project.run("Lower", "--model", "./absent", "--target", "tosa", expect=1)


def test_a_bundle_that_is_asked_for_unverified_is_a_success_and_can_be_verified_later(project):
    project.list({**SMALL, "verify": False})
    project.convert()
    assert project.index()["small/none/tosa"]["status"] == "unverified"
    project.list(SMALL)
    project.convert()
    entry = project.index()["small/none/tosa"]
    assert (entry["status"], entry["ran"]) == ("verified", ["verify", "bundle"])


def test_extract_makes_a_bundle_of_a_part_of_the_same_program(project):
    save_checkpoint(project.folder / "bert")
    project.list({"id": "./bert", "sequence_length": 8})
    project.convert()
    part = "encoder.layer.0.intermediate"
    command = ("Extract", "--bundle", "artifacts/bert/none/tosa", "--module-path")
    project.run(*command, part)
    entry = project.index()[f"bert--{part}/none/tosa"]
    assert (entry["status"], entry["listed"], entry["ran"]) == (
        "verified",
        False,
        ["extract", "lower", "verify", "bundle"],
    )
    (program,) = json.loads((project.artifacts / entry["path"] / "manifest.json").read_text())["programs"]
    assert [tensor["shape"] for tensor in program["inputs"] + program["outputs"]] == [[1, 8, 16], [1, 8, 32]]
    assert "encoder.layer.7" in project.run(*command, "encoder.layer.7", expect=1)

    shutil.rmtree(project.cache)
    assert "add --config" in project.run(*command, part, expect=1)
    save_checkpoint(project.folder / "bert", seed=1)
    assert "another program" in project.run(*command, part, "--config", "list.yaml", expect=1)


def test_check_passes_a_received_directory_and_fails_a_tampered_one(project):
    project.list(SMALL)
    project.convert()
    received = shutil.move(project.artifacts, project.scratch / "received")
    shutil.rmtree(project.cache)
    check = ("Check", "--artifacts-dir", received)
    assert "1 of 1 bundles" in project.run(*check)

    bundle = received / "small/none/tosa"
    sample = bundle / "samples/main.0/output_0.npy"
    values = np.load(sample)
    np.save(sample, values + 0.01)
    assert "wrong hash: samples/main.0/output_0.npy" in project.run(*check, expect=1)

    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"]["samples/main.0/output_0.npy"] = files.sha256(sample)
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    output = project.run(*check, expect=1)
    assert "output_0" in output
    assert "wrong hash" not in output


def test_prune_frees_only_what_the_list_no_longer_needs(project):
    project.list(SMALL, OTHER)
    project.convert()
    mine = project.write(".cache/hf2mlir/export/notes.txt", "mine")
    project.list(SMALL)
    project.run("Prune", "--config", "list.yaml", "--dry-run")
    assert len(list(project.cache.glob("lower/*.json"))) == 2
    project.run("Prune", "--config", "list.yaml")
    assert len(list(project.cache.glob("lower/*"))) == 2  # one folder and its record
    assert mine.exists()
    assert "2 of 2 bundles" in project.run("Check")

    shutil.rmtree(project.artifacts / "small")
    project.convert()
    assert project.index()["small/none/tosa"]["ran"] == ["bundle"]


def test_prune_frees_nothing_while_it_cannot_see_a_listed_model_or_has_no_list(project):
    save_checkpoint(project.folder / "bert")
    project.list({"id": "./bert", "sequence_length": 8}, "never/converted")
    project.run("Export", "--config", "list.yaml", "--model", "bert")
    held = files.names_under(project.cache / "export")
    assert "give --config" in project.run("Prune", expect=1)
    project.write("configs/models.yaml", (ROOT / "configs/models.yaml").read_text())
    assert "give --config" in project.run("Prune", expect=1)
    project.run("Prune", "--config", "list.yaml")
    (project.folder / "bert").rename(project.folder / "away")
    assert "nothing was freed, since the stages of bert" in project.run("Prune", "--config", "list.yaml", expect=1)
    assert files.names_under(project.cache / "export") == held


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot read {here}/data/a.csv, line 3", "cannot read data/a.csv, line 3"),
        ("No such file: '/srv/alice/w.pt'", "No such file: '.../w.pt'"),
        ('File "/opt/env/lib/torch/nn.py", line 1', 'File ".../nn.py", line 1'),
        ("/mnt/My Disk/rows.csv holds no text", ".../rows.csv holds no text"),
        ("see https://example.org/a/b/c, net/none/tosa, ./a/b/c or 1 / 2", None),
    ],
)
def test_text_that_is_passed_on_has_no_absolute_path(text, shown):
    text = text.format(here=Path.cwd())
    assert files.without_folders(text, [Path("/mnt/My Disk")]) == (shown or text)


def test_luigi_cfg_and_the_packaged_defaults_agree():
    config = configparser.ConfigParser()
    config.read(ROOT / "luigi.cfg")
    assert {section: dict(config[section]) for section in config.sections()} == luigi_defaults.DEFAULTS
