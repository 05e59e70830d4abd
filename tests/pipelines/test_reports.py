"""What the index, the reports and Compare say of one small batch."""

import csv
import json
import shutil

import pytest

from compiler.errors import InputError
from pipelines.results import comparison, index
from pipelines.results.summary import summarize
from tests.pipelines.commands import Project
from tests.pipelines.nets import NETS, save_samples

JUDGED = "judged/int8-weight/tosa"


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("batch"))
    project.write("nets.py", NETS)
    save_samples(project.folder / "data.npz")
    net = {"factory": "nets.py:medium", "quantize": "int8-weight"}
    project.list(
        {**net, "name": "judged", "evaluation": "data.npz"},
        {**net, "name": "synthetic"},
        {**net, "name": "float", "quantize": "none", "weights": "external"},
    )
    project.output = project.convert()
    return project


@pytest.fixture
def after(batch, tmp_path):
    return shutil.copytree(batch.artifacts, tmp_path / "after")


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_an_unjudged_bundle_is_never_shown_as_judged(batch):
    verdicts = {entry["name"]: entry.get("quality") for entry in batch.index().values()}
    assert verdicts == {"judged": "within", "synthetic": "unjudged", "float": None}
    with (batch.artifacts / "report.csv").open() as stream:
        rows = {row["name"]: row for row in csv.DictReader(stream)}
    assert {name: row["quality"] or None for name, row in rows.items()} == verdicts
    assert "data.npz" in rows["judged"]["data_files"]

    table = {line.split()[0]: line for line in batch.output.splitlines() if " verified " in line}
    assert "within budget" in table["judged"]
    assert "unjudged" in table["synthetic"]
    assert "budget" not in table["synthetic"] + table["float"]
    assert "quality of 1 unjudged" in (batch.artifacts / "report.html").read_text()


def test_a_weights_file_that_programs_share_counts_once(after):
    entry = next(entry for entry in index.read(after) if entry.name == "float")
    folder, alone = after / entry.path, summarize(after, entry).bytes
    assert alone == (folder / "main.tosa").stat().st_size + (folder / "weights.safetensors").stat().st_size

    def add_program(manifest):
        manifest["programs"].append({**manifest["programs"][0], "name": "second", "file": "second.tosa"})
        manifest["files"]["second.tosa"] = manifest["files"]["main.tosa"]

    added = shutil.copy(folder / "main.tosa", folder / "second.tosa").stat().st_size
    edit(folder / "manifest.json", add_program)
    assert summarize(after, entry).bytes == alone + added


def with_cycles(cycles):
    figures = {"cycles": cycles, "milliseconds": 1, "sram_bytes": 9, "flash_bytes": 9, "costliest": []}
    names = dict.fromkeys(("file", "device", "system_config", "memory_mode"), "main.tosa")
    return lambda manifest: manifest["programs"][0].update(npu=names | figures)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda manifest: manifest.update(status="unverified"), "it was verified and is unverified"),
        (lambda manifest: manifest.clear(), "it was verified and is damaged"),
        (lambda manifest: manifest["verification"].update(min_sqnr_db=71), "agreement with PyTorch fell"),
        (lambda manifest: manifest["quantization"]["quality"].update(loss=0.015), "to 1.50%"),
    ],
)
def test_compare_names_a_regression_and_lets_the_way_back_pass(batch, after, capsys, change, told):
    edit(after / JUDGED / "manifest.json", change)
    assert not comparison.compare(batch.artifacts, after)
    output = capsys.readouterr().out
    assert told in output
    assert "1 of 3 bundles regressed" in output
    assert comparison.compare(after, batch.artifacts)


def test_compare_follows_size_cycles_and_ops(after, tmp_path, capsys):
    edit(after / JUDGED / "manifest.json", with_cycles(1000))
    before = shutil.copytree(after, tmp_path / "before")
    edit(after / JUDGED / "manifest.json", with_cycles(1010))
    edit(
        after / JUDGED / "manifest.json",
        lambda m: m["programs"][0]["ops"].append({"op": "tosa.sin", "type": "f32", "count": 3}),
    )
    assert comparison.compare(before, after)
    output = capsys.readouterr().out
    assert "1,000 -> 1,010" in output
    assert "tosa.sin f32 0 -> 3" in output

    edit(after / JUDGED / "manifest.json", with_cycles(1500))
    program = after / JUDGED / "main.tosa"
    program.write_bytes(program.read_bytes() * 2)
    assert not comparison.compare(before, after)
    output = capsys.readouterr().out
    assert "NPU cycles grew by 50.0%" in output
    assert "size grew by 100.0%" in output


def test_the_compare_command_exits_by_its_result_and_needs_no_index(batch, after, tmp_path):
    assert "0 of 3 bundles regressed" in batch.run("Compare", "--before", after)
    (after / "index.json").unlink()
    shutil.rmtree(after / "float")
    assert "is absent" in batch.run("Compare", "--before", "artifacts", "--artifacts-dir", after, expect=1)
    with pytest.raises(InputError, match="give --before an artifacts directory"):
        comparison.compare(tmp_path / "nothing", after)
