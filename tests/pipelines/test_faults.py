"""Each fault is caused for real. Afterwards nothing is lost, half written or left running."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import psutil
import pytest

from compiler import files
from compiler.errors import ConversionError
from pipelines.execution import memory
from tests.pipelines.commands import ROOT, is_gone, wait_until
from tests.pipelines.local_hub import closed_endpoint
from tests.pipelines.nets import save_checkpoint

SMALL = {"name": "small", "factory": "nets.py:small"}
STALLS = {"name": "stalls", "factory": "nets.py:stalls"}
CONVERT = ("ConvertAll", "--config", "list.yaml")
# Drops all of Linux's capabilities, by which root may write anywhere.
OBEY_PERMISSIONS = """
import ctypes
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files.names_under(folder)}


def leftovers(project):
    return [path for place in (project.folder, project.scratch) for path in place.rglob("*building")]


def stalled_processes(project):
    wait_until((project.folder / "stalled").exists, "the stage stalls")
    return [psutil.Process(int(pid)) for pid in (project.folder / "stalled").read_text().split()]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("fault", ["kill -9", "Ctrl-C"])
def test_a_stopped_run_leaves_no_process_and_the_next_one_resumes(project, fault, workers):
    project.list(STALLS)
    started = project.start(*CONVERT, "--workers", workers)
    processes = stalled_processes(project) + started.family()
    if fault == "kill -9":
        os.kill(started.pid, signal.SIGKILL)
    else:
        os.killpg(started.pid, signal.SIGINT)
    ended = started.wait()
    assert ended.status != 0
    assert "Traceback" not in ended.output
    wait_until(lambda: all(map(is_gone, processes)), "every process ends")

    assert bool(leftovers(project)) or fault == "Ctrl-C"

    project.run("Download", "--config", "list.yaml", "--model", "stalls")  # which has no use for those folders
    assert leftovers(project) == []
    project.convert()
    assert project.index()["stalls/none/tosa"]["ran"] == ["export", "lower", "verify", "bundle"]


KILL_AFTER_CALIBRATING = """
import os, signal
from compiler import progress

command = os.getpid()

def report(activity, done, total):
    with open("activities", "a") as stream:
        print(activity, total, file=stream)
    if activity == "measuring quality" and not os.path.exists("killed"):
        open("killed", "w")
        os.kill(command, signal.SIGKILL)

progress.report = report
"""


@pytest.mark.slow
def test_a_killed_quantize_does_not_calibrate_again(project):
    def blocks_calibrated():
        return set(re.findall(r"calibrating the blocks ([1-9]\d*)", (project.folder / "activities").read_text()))

    save_checkpoint(project.folder / "bert")
    project.list({"id": "./bert", "sequence_length": 8, "quantize": "int8-static", "max_loss": 0.9})
    command = ("Quantize", "--config", "list.yaml", "--model", "bert")
    project.run(*command, prelude=KILL_AFTER_CALIBRATING, expect=-signal.SIGKILL)
    assert blocks_calibrated()
    project.write("activities", "")
    project.run(*command, prelude=KILL_AFTER_CALIBRATING)
    assert not blocks_calibrated()
    assert not list(project.cache.glob("quantize/*.resume"))


def test_ctrl_c_inside_a_fork_hook_still_stops_the_run(project):
    project.list(SMALL)
    press = "import os, signal; os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))"
    ended = project.start(*CONVERT, "--workers", "4", prelude=press).wait()
    assert ended.status == -signal.SIGINT
    assert "interrupted" in ended.output
    assert not (project.artifacts / "index.json").exists()


def test_every_file_follows_the_umask(project):
    project.list(SMALL, weights="external")
    project.convert(prelude="import os; os.umask(0o027)")
    written = [*project.artifacts.rglob("*"), *project.cache.rglob("*")]
    assert any(path.suffix == ".safetensors" for path in written)
    assert {path: path.stat().st_mode & 0o777 for path in written} == {
        path: 0o750 if path.is_dir() else 0o640 for path in written
    }


@pytest.mark.skipif(sys.platform != "linux", reason="gives up root's rights in Linux's way")
def test_a_read_only_cache_serves_what_it_has_and_names_what_it_lacks(project):
    project.list(SMALL)
    project.convert()
    subprocess.run(["chmod", "-R", "a-w", project.cache], check=True)
    try:
        held = contents(project.cache)
        project.list(SMALL, {"name": "other", "factory": "nets.py:other"})
        project.artifacts = project.folder / "elsewhere"
        project.convert("--artifacts-dir", "elsewhere", expect=1, prelude=OBEY_PERMISSIONS)
        assert contents(project.cache) == held
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.cache], check=True)
    served, lacking = project.index().values()
    assert (served["status"], served["ran"]) == ("verified", ["bundle"])
    assert "is read-only, and lacks this model's export stage" in lacking["error"]


def test_a_task_whose_process_dies_is_run_again(project):
    project.list(STALLS)
    started = project.start(*CONVERT, "--workers", "2")
    stage, _ = stalled_processes(project)
    stage.parent().kill()
    ended = started.wait()
    assert ended.status == 0, ended.output
    assert "died unexpectedly" in ended.output


def test_a_stage_past_its_timeout_is_stopped_with_all_that_it_started(project):
    project.list(STALLS)
    started = project.start(*CONVERT, "--stage-timeout", "4")
    processes = stalled_processes(project)
    assert started.wait().status == 1
    entry = project.index()["stalls/none/tosa"]
    assert (entry["stage"], entry["error"][:19]) == ("export", "timed out after 4 s")
    assert "in stalls" in (project.artifacts / entry["log"]).read_text()
    wait_until(lambda: all(map(is_gone, processes)), "every process ends")


def test_a_write_that_the_disk_refuses_fails_only_its_model(project):
    project.list({"name": "wide", "factory": "nets.py:wide"}, SMALL)
    started = project.start(*CONVERT)
    resource.prlimit(started.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    assert started.wait().status == 1
    index = project.index()
    assert index["small/none/tosa"]["status"] == "verified"
    assert "the disk is full" in index["wide/none/tosa"]["error"]
    assert not list(project.cache.rglob("*.building"))


def test_a_full_disk_fails_only_the_model_that_does_not_fit(project):
    disk = project.scratch / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        project.list({"name": "wide", "factory": "nets.py:wide"}, SMALL)
        project.convert("--cache-dir", disk, expect=1)
    finally:
        subprocess.run(["umount", disk], check=True)
    index = project.index()
    assert index["small/none/tosa"]["status"] == "verified"
    assert "not enough disk space" in index["wide/none/tosa"]["error"]


def test_space_is_checked_before_a_large_write(tmp_path):
    files.require_space(tmp_path / "not yet made", 1)
    with pytest.raises(ConversionError, match=r"1048576\.0 GiB is needed"):
        files.require_space(tmp_path / "not yet made", 1 << 50)


def test_damaged_and_deleted_files_are_rebuilt(project):
    def overwrite(file):
        with file.open("r+b") as stream:
            stream.seek(file.stat().st_size // 2)
            stream.write(b"damage")

    def damage_the_export():
        overwrite(max(project.cache.glob("export/*/*.safetensors"), key=lambda file: file.stat().st_size))
        shutil.rmtree(bundle)

    project.list(SMALL)
    project.convert()
    bundle = project.artifacts / "small/none/tosa"
    whole = contents(bundle)
    for damage, stage in [
        (lambda: overwrite(bundle / "main.tosa"), "bundle"),
        (lambda: (bundle / "manifest.json").write_text("{"), "bundle"),
        (lambda: shutil.rmtree(bundle / "samples"), "bundle"),
        (damage_the_export, "export"),
    ]:
        damage()
        project.convert()
        assert stage in project.index()["small/none/tosa"]["ran"]
        assert contents(bundle) == whole


def test_a_failed_reconversion_keeps_the_earlier_bundle(project):
    project.list({"name": "net", "factory": "nets.py:fragile"})
    project.convert()
    bundle = project.artifacts / "net/none/tosa"
    whole = contents(bundle)
    shutil.rmtree(project.cache)
    broken = project.write("broken", "")
    project.convert(expect=1)
    entry = project.index()["net/none/tosa"]
    assert (entry["status"], entry.get("path"), entry["stale_path"]) == ("failed", None, "net/none/tosa")
    assert contents(bundle) == whole

    broken.unlink()
    project.convert()
    assert project.index()["net/none/tosa"]["change"] == "same"
    assert not (project.artifacts / entry["log"]).exists()


def test_a_users_files_are_never_lost(project):
    project.list(SMALL)
    report = project.write("report.csv", "my,own")
    assert "was not written by hf2mlir" in project.convert("--artifacts-dir", ".", expect=1)
    assert report.read_text() == "my,own"

    readme = project.write("artifacts/small/none/tosa/README.md", "mine")
    assert "would be lost" in project.convert(expect=1)
    assert contents(readme.parent) == {"README.md": b"mine"}

    notes = readme.rename(readme.with_name("notes.md"))
    project.convert()
    project.write("artifacts/report.csv", "edited;in;a;spreadsheet")
    project.list({**SMALL, "factory": "nets.py:other"})
    project.convert()
    assert project.index()["small/none/tosa"]["change"] == "changed"
    assert notes.read_text() == "mine"
    assert (project.artifacts / "report.kept-1.csv").read_text() == "edited;in;a;spreadsheet"


def test_edits_to_the_reports_and_to_a_bundles_readme_are_kept(project):
    project.list(SMALL)
    project.convert()
    edited = {}
    for name in ("report.csv", "ops.csv", "small/none/tosa/README.md"):
        file = project.artifacts / name
        edited[file.with_stem(f"{file.stem}.kept-1")] = text = file.read_text() + "mine,too\n"
        file.write_text(text)
    assert "kept as README.kept-1.md" in project.convert()
    project.convert()
    assert {file: file.read_text() for file in project.artifacts.rglob("*.kept-*")} == edited


def test_a_replacement_that_stopped_halfway_is_finished(project):
    project.list(SMALL)
    project.convert()
    bundle = project.artifacts / "small/none/tosa"
    project.write("artifacts/small/none/tosa/notes.md", "mine")
    whole = contents(bundle)
    bundle.rename(bundle.with_name(".tosa.hf2mlir-replaced"))
    project.write("artifacts/small/none/.tosa.hf2mlir-building/main.tosa", "half")
    project.run("Download", "--config", "list.yaml", "--model", "small")
    assert contents(bundle) == whole
    assert [path.name for path in bundle.parent.iterdir()] == ["tosa"]


def test_a_bundle_shares_its_weights_with_the_cache_but_not_with_another_bundle(project):
    project.list({"name": "wide", "factory": "nets.py:wide"})
    project.convert()
    project.convert("--artifacts-dir", "second")
    (cached,) = project.cache.glob("lower/*/main.tosa")
    assert cached.samefile(project.artifacts / "wide/none/tosa/main.tosa")
    assert not cached.samefile(project.folder / "second/wide/none/tosa/main.tosa")


def test_two_runs_on_one_directory_lose_nothing(project):
    project.list(SMALL, STALLS)
    (project.folder / "list.yaml").rename(project.folder / "first.yaml")
    project.list(SMALL, {"name": "other", "factory": "nets.py:other"})
    first, second = project.start("ConvertAll", "--config", "first.yaml"), project.start(*CONVERT)
    _, helper = stalled_processes(project)
    assert second.wait().status == 0
    assert "a run is using" in project.run("Prune", "--config", "list.yaml", expect=1)
    helper.terminate()
    assert first.wait().status == 0
    assert sorted(entry["name"] for entry in project.index().values()) == ["other", "small", "stalls"]
    assert "3 of 3 bundles" in project.run("Check")


def test_a_stage_waits_until_its_memory_is_free(tmp_path):
    waiting, order = threading.Event(), []

    def second():
        with memory.admitted(tmp_path, 6, 10, waiting.set):
            order.append("second")

    thread = threading.Thread(target=second)
    with memory.admitted(tmp_path, 3, 10, pytest.fail), memory.admitted(tmp_path, 3, 10, pytest.fail):
        thread.start()
        assert waiting.wait(60)
        order.append("first")
    thread.join()
    with memory.admitted(tmp_path, 99, 10, pytest.fail):
        assert order == ["first", "second"]


def test_a_stage_may_pass_its_estimate_only_while_the_others_leave_room(tmp_path):
    with memory.admitted(tmp_path, 3, 10, pytest.fail) as first:
        with memory.admitted(tmp_path, 3, 10, pytest.fail) as second:
            assert first.allows(7)
            assert second.allows(3)
            assert not second.allows(4)
        assert first.allows(10)
        assert not first.allows(11)


def test_a_stage_that_passes_the_memory_limit_is_stopped(project):
    project.list({"name": "hoards", "factory": "nets.py:hoards"}, SMALL)
    project.convert("--memory-gib", "0.9", expect=1)
    stopped, small = project.index().values()
    assert "over the limit of 921.6 MiB; raise --memory-gib" in stopped["error"]
    assert "in hoards" in (project.artifacts / stopped["log"]).read_text()
    assert 100 << 20 < small["peak_memory"]["export"] < 900 << 20


@pytest.mark.slow
def test_stages_that_fit_only_one_at_a_time_are_run_so(project):
    hoards = {"factory": "nets.py:hoards"}
    project.list({**hoards, "name": "first"}, {**hoards, "name": "second", "outputs": "output_0"})
    assert "starts again alone" in project.convert("--memory-gib", "1.6", "--workers", "2")


@pytest.fixture
def luigid(project):
    url = closed_endpoint()
    quick = "retry_delay = 1\nworker_disconnect_delay = 5\nprune_on_get_work = true"
    (project.scratch / "luigi.cfg").write_text((ROOT / "luigi.cfg").read_text().replace("retry_delay = 1", quick))
    command = [Path(sys.executable).with_name("luigid"), "--address", "127.0.0.1", "--port", url.rpartition(":")[2]]

    def answers():
        try:
            return urllib.request.urlopen(f"{url}/api/worker_list").status == 200
        except OSError:
            return False

    with subprocess.Popen(
        [*command, "--state-path", "state"], cwd=project.scratch, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(answers, "luigid answers")
            yield url
        finally:
            server.kill()


def test_workers_under_luigid_share_a_batch_and_survive_each_other(project, luigid):
    project.list(STALLS, SMALL)
    command = (*CONVERT, "--scheduler-url", luigid, "--run-id", "nightly")
    doomed = project.start(*command)
    stalled_processes(project)
    survivor = project.start(*command)
    wait_until((project.artifacts / "small/none/tosa").exists, "the other model is converted meanwhile")
    os.kill(doomed.pid, signal.SIGKILL)
    ended = survivor.wait()
    assert ended.status == 0, ended.output
    assert [entry["status"] for entry in project.index().values()] == ["verified", "verified"]

    # The same id on the next night is a new batch, and each worker exits with its result.
    project.list({**STALLS, "factory": "nets.py:raises"}, {**SMALL, "factory": "nets.py:other"})
    workers = [project.start(*command), project.start(*command)]
    assert [worker.wait().status for worker in workers] == [1, 1]
    assert [entry["status"] for entry in project.index().values()] == ["failed", "verified"]
