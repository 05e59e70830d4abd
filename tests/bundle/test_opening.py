"""What the first release stored still opens, and what is damaged does not."""

import copy
import json
import random
import runpy

import numpy as np
import pytest
import torch

import compiler
from compiler.common.agreement import sqnr
from pipelines import model_list
from pipelines.results import index
from tests.bundle.stored import FORMAT_1, copy_of, editing

LABELS = ["net/none/tosa", "net/none/stablehlo", "rounded/int8-dynamic/tosa"]
X = np.linspace(-2, 2, 18, dtype=np.float32).reshape(3, 6)


def test_the_stored_list_and_index_name_the_stored_bundles():
    assert sorted(variant.label for variant in model_list.load(str(FORMAT_1 / "models.yaml")).variants) == sorted(
        LABELS
    )
    for entry in index.read(FORMAT_1 / "stored"):
        assert entry.program_sha256 == index.program_sha256(compiler.load_bundle(FORMAT_1 / "stored" / entry.path).spec)


@pytest.mark.parametrize(("label", "floor"), zip(LABELS, [120, 120, 40], strict=True))
def test_a_stored_bundle_runs_and_keeps_its_manifest_as_a_dict(label, floor):
    bundle = compiler.load_bundle(FORMAT_1 / "stored" / label)
    model, _ = runpy.run_path(FORMAT_1 / "net.py")["build"]()
    assert bundle.status == "verified"
    assert bundle.manifest == json.loads((bundle.path / "manifest.json").read_text())
    assert sqnr(model(torch.from_numpy(X)).detach().numpy(), bundle.run(input=X)["output_0"]) > floor


@pytest.mark.parametrize("file", ["main.tosa", "weights.safetensors"])
def test_one_changed_bit_is_noticed_before_the_first_run(tmp_path, file):
    folder = copy_of(LABELS[2], tmp_path / "bundle")
    data = bytearray((folder / file).read_bytes())
    data[-1] ^= 1
    (folder / file).write_bytes(data)
    with pytest.raises(compiler.InputError, match=f"{file} is damaged"):
        compiler.load_bundle(folder).run(input=X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.pop("status"), "missing required field `status`"),
        (lambda m: m.update(format_version=2), "Upgrade"),
        (lambda m: m.update(target="verilog"), "target 'verilog'"),
        (lambda m: m.update(target="stablehlo"), "section of its target"),
        (lambda m: m.update(programs=[]), "length >= 1"),
        (lambda m: m["programs"].append(m["programs"][0]), "two programs"),
        (lambda m: m["programs"][0].update(file="../main.tosa"), "outside the bundle"),
        (lambda m: m["programs"][0].update(file="other.tosa"), "lacks its file"),
        (lambda m: m["programs"][0]["inputs"][0].update(dtype="float"), "unknown dtype"),
        (lambda m: m["programs"][0]["inputs"][0].update(scale=0.5), "zero point"),
        (lambda m: m["programs"][0]["inputs"][0].update({"from": "nowhere"}), "no output"),
        (lambda m: m["programs"][0]["outputs"][0].update(shape=["n", 4]), "no symbols"),
        (lambda m: m["programs"][0]["weights"]["names"].append("absent"), "lacks a weight"),
    ],
)
def test_a_malformed_manifest_is_explained(tmp_path, change, message):
    folder = copy_of(LABELS[2], tmp_path / "bundle")
    with editing(folder) as manifest:
        change(manifest)
    with pytest.raises(compiler.InputError, match=message):
        compiler.load_bundle(folder).run(input=X)


def places_in(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key])


def test_any_damage_to_a_manifest_is_an_input_error_or_harmless():
    folder = FORMAT_1 / "stored" / LABELS[2]
    whole, generator, refused = json.loads((folder / "manifest.json").read_text()), random.Random(0), 0
    for _ in range(500):
        manifest = copy.deepcopy(whole)
        parent, key = generator.choice(list(places_in(manifest)))
        if generator.random() < 0.3:
            del parent[key]
        else:
            parent[key] = generator.choice([None, -1, 1.5, "", "a\0b", [], {}, [[]], True])
        try:
            compiler.Bundle(folder, manifest).program("main")
        except compiler.InputError:
            refused += 1
    assert refused > 300


def test_keys_of_a_later_release_are_kept(tmp_path):
    folder = copy_of(LABELS[0], tmp_path / "bundle")
    with editing(folder) as manifest:
        manifest["signed_by"] = manifest["programs"][0]["note"] = "someone"
    bundle = compiler.load_bundle(folder)
    assert bundle.manifest["signed_by"] == "someone" and bundle.run(input=X)["output_0"].shape == (3, 4)
