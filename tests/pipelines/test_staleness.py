"""Every edit reruns the stages that depend on it, and no others."""

import os
import shutil
import sys

import grimp
import numpy as np
import pytest
from safetensors.numpy import save_file

from compiler.spec.devices import GENERIC, NPUS
from compiler.spec.variant import Variant
from pipelines.cache import checkpoint, keys, sources
from pipelines.cache.store import Store
from tests.pipelines.nets import save_checkpoint, save_samples

EVERY_STAGE = ["quantize", "export", "lower", "verify", "bundle"]
FROM_EXPORT = EVERY_STAGE[1:]
ASSEMBLED = """
import glob
import os

import numpy as np
import torch

import sizes


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * sizes.GAIN * float(os.environ.get("LATE_GAIN", 1))


def build():
    layer = Scaled(4, 4)
    layer.weight.data.fill_(float(np.load(max(glob.glob("epoch*.npy")), mmap_mode="r")[0]))
    return layer, (torch.arange(8.0).reshape(2, 4),)
"""
RESTLESS = """
import os

import nets


def build():
    return nets.small(seed=os.getpid())
"""


def outcome(project, label):
    entry = project.index()[label]
    return entry["ran"], entry["change"], entry.get("cause")


def test_a_new_target_or_name_reuses_the_earlier_stages(project):
    project.list({"name": "net", "factory": "nets.py:small"})
    project.convert()
    project.list({"name": "renamed", "factory": "nets.py:small"}, targets=["tosa", "stablehlo"])
    project.convert()
    assert outcome(project, "renamed/none/tosa") == (["bundle"], "new", None)
    assert outcome(project, "renamed/none/stablehlo") == (["lower", "verify", "bundle"], "new", None)


def test_an_edited_checkpoint_is_noticed_even_with_its_old_size_and_time(project):
    weights = save_checkpoint(project.folder / "bert") / "model.safetensors"
    project.list({"id": "./bert", "sequence_length": 8})
    project.convert()
    before, content = weights.stat(), weights.read_bytes()
    weights.touch()
    project.write("bert/notes.txt", "nothing that the model reads")
    project.convert()
    assert outcome(project, "bert/none/tosa") == ([], "same", None)

    weights.write_bytes(content[:-4] + np.float32(0.5).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.convert()
    assert outcome(project, "bert/none/tosa") == (FROM_EXPORT, "changed", "checkpoint edited")


def test_an_adapters_keys_follow_its_base(tmp_path):
    def keys_now():
        found = checkpoint.locate(store, variant, hub_timeout=1)
        assert checkpoint.source(variant, found).base.id == "base"
        inputs = keys.read_inputs(store, variant, found)
        return keys.stage_keys(variant, inputs, found)["export"], keys.fingerprint(variant, inputs)

    for folder in ("base", "lora"):
        (tmp_path / folder).mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    (tmp_path / "lora/adapter_config.json").write_text(
        '{"peft_type": "LORA", "r": 2, "base_model_name_or_path": "base"}'
    )
    for name in ("base/model.safetensors", "lora/adapter_model.safetensors"):
        save_file({"weight": np.ones(2, np.float32)}, tmp_path / name)
    store, variant = Store(tmp_path / "cache"), Variant.of(id=str(tmp_path / "lora"))
    key, before = keys_now()
    save_file({"weight": np.zeros(2, np.float32)}, tmp_path / "base/model.safetensors")
    new_key, after = keys_now()
    assert new_key != key
    assert keys.cause(before, after) == "base model changed"


def test_a_factory_is_keyed_on_what_it_returns(project):
    project.write("assembled.py", ASSEMBLED)
    project.write("sizes.py", "GAIN = 1")
    np.save(project.folder / "epoch1.npy", [1.0])
    project.list({"name": "net", "factory": "assembled.py:build"})
    project.convert()
    project.write("assembled.py", ASSEMBLED + "# nothing that the model does")
    project.convert()
    assert outcome(project, "net/none/tosa") == ([], "same", None)

    environment = {}
    edits = (
        lambda: project.write("sizes.py", "GAIN = 2"),
        lambda: np.save(project.folder / "epoch2.npy", [3.0]),
        lambda: environment.update(LATE_GAIN="5"),
    )
    for edit in edits:
        edit()
        project.convert(env=environment)
        assert outcome(project, "net/none/tosa") == (FROM_EXPORT, "changed", "factory edited")


def test_edited_calibration_data_reruns_only_the_recipe_that_uses_it(project):
    def save_data(spread):
        samples = np.random.default_rng(0).normal(0, spread, (16, 2, 8))
        np.savez(project.folder / "data.npz", input=samples.astype(np.float32))

    entry = {"name": "net", "factory": "nets.py:small", "calibration": "data.npz", "max_loss": None}
    project.list(entry, quantize=["none", "int8-static"])
    save_data(1)
    project.convert()
    project.convert()
    assert outcome(project, "net/int8-static/tosa") == ([], "same", None)
    save_data(2)
    project.convert()
    assert outcome(project, "net/none/tosa") == ([], "same", None)
    assert outcome(project, "net/int8-static/tosa") == (EVERY_STAGE, "changed", "calibration data edited")


def test_a_plan_is_not_applied_to_another_model_than_its_own(project):
    project.write("restless.py", RESTLESS)
    project.list({"name": "net", "factory": "restless.py:build", "quantize": "int8-weight"})
    assert "changed while" in project.convert(expect=1)
    assert not list(project.cache.glob("export/*"))


def test_data_that_changes_during_a_stage_is_not_cached(project):
    save_samples(project.folder / "data.npz")
    edits = "import nets\n\ndef build():\n    open('data.npz', 'a').write('#')\n    return nets.medium()\n"
    project.write("edits.py", edits)
    project.list({"name": "net", "factory": "edits.py:build", "quantize": "int8-weight", "calibration": "data.npz"})
    assert "the calibration changed while" in project.convert(expect=1)
    assert not list(project.cache.glob("quantize/*"))


def test_the_same_inputs_give_the_same_bytes_anywhere(project):
    project.list({"name": "net", "factory": "nets.py:small"}, targets=["tosa", "stablehlo"])
    project.convert()
    shutil.rmtree(project.cache)
    project.convert("--workers", "2", "--cache-dir", "else where")
    for label in project.index():
        assert outcome(project, label) == (EVERY_STAGE, "same", None)


PLANNED = {"quantize": "int8-integer", "npu": "ethos-u55-128"}


@pytest.mark.parametrize(
    ("edited", "first_stage", "first_on_an_npu"),
    [
        ("data/passages.txt", "quantize", "quantize"),
        ("common/media.py", "quantize", "quantize"),  # which reads calibration pictures
        ("devices/ethos_u/u55.py", "deploy-iree", "quantize"),
        ("verify/references.py", "export", "export"),
        ("targets/tosa/emitter.py", "lower", "lower"),
        ("targets/stablehlo/emitter.py", "lower", "lower"),
        ("devices/ethos_u/vela.py", "lower", "lower"),
        ("runtime/runners.py", "verify", "verify"),
        ("runtime/session.py", "verify", "verify"),
        ("devices/iree/runner.py", "deploy-iree", "deploy-iree"),
        ("bundle/writing.py", "bundle", "bundle"),
    ],
)
def test_an_upgrade_reruns_the_stages_from_the_first_that_can_run_the_code(
    monkeypatch, edited, first_stage, first_on_an_npu
):
    def stage_keys():
        sources.code.cache_clear()
        variants = [Variant.of(deploy=("iree",), **settings) for settings in ({"quantize": "int8-static"}, PLANNED)]
        return [keys.stage_keys(variant, {}, checkpoint.Checkpoint()) for variant in variants]

    before = stage_keys()
    monkeypatch.setitem(sources._contents(), edited, sources._contents()[edited] + b"# edited")
    after = stage_keys()
    sources.code.cache_clear()
    for old, new, first in zip(before, after, (first_stage, first_on_an_npu), strict=True):
        assert [stage for stage in old if old[stage] != new[stage]] == list(old)[list(old).index(first) :]


def test_no_file_of_the_runtime_and_no_runner_is_in_the_key_of_quantize():
    held = set().union(*(sources.files_of("quantize", npu) for npu in (GENERIC, *NPUS.values())))
    assert {name for name in held if name.startswith("runtime/") or name.endswith(("runner.py", "emitter.py"))} == set()


def test_the_keys_follow_every_import_that_the_layer_check_sees():
    def file_of(module):
        path = module.removeprefix("compiler").strip(".").replace(".", "/")
        return f"{path}.py" if f"{path}.py" in sources._contents() else f"{path}/__init__.py".lstrip("/")

    graph = grimp.build_graph("compiler", cache_dir=None)
    for module in graph.modules:
        imported = set(map(file_of, graph.find_modules_directly_imported_by(module)))
        assert imported - {"__init__.py"} <= sources.imports_of(file_of(module)), module


def test_a_devices_file_is_made_again_once_its_runtime_is_there(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    variant = Variant.of(deploy=("vgf", "iree", "litert"), target="tosa")
    before = keys.stage_keys(variant, {}, checkpoint.Checkpoint())
    (tmp_path / "vulkan").mkdir()
    after = keys.stage_keys(variant, {}, checkpoint.Checkpoint())
    assert [stage for stage in before if before[stage] != after[stage]] == ["deploy-vgf", "bundle"]
    assert "deploy-litert" not in before  # which reads no TOSA


def test_each_deployed_file_is_a_stage_of_its_own(project):
    project.list({"name": "net", "factory": "nets.py:small", "deploy": "litert"}, targets="stablehlo")
    assert "litert verified" in project.convert()
    project.list({"name": "net", "factory": "nets.py:small", "deploy": ["iree", "litert"]}, targets="stablehlo")
    project.convert()
    entry = project.index()["net/none/stablehlo"]
    assert (entry["ran"], entry["deployed"]) == (["deploy-iree", "bundle"], {"iree": "verified", "litert": "verified"})
    assert all("iree verified" in (project.artifacts / name).read_text() for name in ("report.html", "report.csv"))
    assert (project.artifacts / entry["path"] / "main.tflite").exists()


def test_a_file_is_hashed_again_only_when_its_stamp_differs(tmp_path, monkeypatch):
    store, file = Store(tmp_path / "cache"), tmp_path / "weights"
    file.write_bytes(b"one")
    first = store.digests(tmp_path, ["weights"], ours=True)
    with monkeypatch.context() as patch:
        patch.delattr("compiler.files.sha256")
        assert store.digests(tmp_path, ["weights"]) == first
    file.write_bytes(b"other")
    assert store.digests(tmp_path, ["weights"]) != first
