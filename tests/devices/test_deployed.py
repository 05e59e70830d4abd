"""What holds for every kind of deployed file: it ran, a fault in it fails, and without a runtime it says so."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler.common.agreement import sqnr
from compiler.devices import deploying
from compiler.devices.vulkan import runner as vulkan
from compiler.runtime.manifests import read_manifest
from compiler.runtime.runners import open_program
from compiler.runtime.samples import replay, stored_samples
from compiler.spec import entries
from compiler.verify import programs
from compiler.verify.check.runners import chosen_runner
from tests import tiny
from tests.bundle.stored import FORMAT_1
from tests.bundle.test_readme import blocks_of
from tests.runtime.bundles import bundle_of
from tests.runtime.test_generation import language_model
from tests.runtime.test_token_cost import EXPERTS
from tests.support import Function, assert_matches, disturbed

needs_mesa = pytest.mark.skipif(not vulkan.MESA.exists(), reason="needs `make vulkan`")
needs_qemu = pytest.mark.skipif(not Path(sys.prefix, "iree-aarch64").exists(), reason="needs `make qemu`")
slow = pytest.mark.slow
TARGET_OF = {"litert": "stablehlo", "vgf": "tosa", "iree": "stablehlo", "iree-aarch64": "tosa", "iree-riscv64": "tosa"}


def convert(folder, device, **keys):
    model, x = disturbed(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))), torch.randn(3, 16)
    bundle = compiler.convert(model, x, target=TARGET_OF[device], out_dir=folder, deploy=device, **keys)
    return model, x, bundle.manifest["programs"][0]["deployed"][device]


def run_readme(folder, device, environment=os.environ):
    """What the README's lines for that device print."""
    language, script = blocks_of(compiler.load_bundle(folder))[f"Run the file for {device}"]
    command = [sys.executable, "-c", script] if language == "python" else ["sh", "-ec", script]
    environment = environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("device", ["litert", pytest.param("iree", marks=slow)])
def test_the_readme_runs_the_file_on_a_sample(tmp_path, device):
    convert(tmp_path, device)
    printed = re.search(r"-?\d+\.\d+", run_readme(tmp_path, device))[0]
    assert float(printed) == pytest.approx(np.load(tmp_path / "samples/main.0/output_0.npy")[0, 0], rel=1e-3)


@needs_mesa
def test_an_integer_vgf_is_bit_exact_and_its_scenario_runs_as_stored(tmp_path):
    calls = [(torch.randn(3, 16),) for _ in range(8)]
    *_, deployed = convert(tmp_path / "bundle", "vgf", quantize="int8-integer", calibration=calls, max_loss=None)
    assert deployed["status"] == "verified" and "min_sqnr_db" not in deployed
    run_readme(tmp_path / "bundle", "vgf", vulkan.environment())
    assert np.array_equal(
        *(np.load(tmp_path / "bundle" / each / "output_0.npy") for each in ("results", "samples/main.0"))
    )


def test_without_a_driver_the_vgf_is_written_and_unverified(tmp_path, monkeypatch):
    monkeypatch.setattr(vulkan, "MESA", tmp_path / "nothing")
    *_, deployed = convert(tmp_path / "bundle", "vgf")
    assert deployed["status"] == "unverified" and "make vulkan" in deployed["reason"]
    assert (tmp_path / "bundle/main.vgf").read_bytes().startswith(b"VGF")


@slow
def test_iree_reads_external_weights_from_the_bundles_own_file(tmp_path):
    model, x, deployed = convert(bundle := tmp_path / "bundle", "iree", weights="external")
    assert deployed["status"] == "verified" and deployed["parameters"] == "weights.safetensors"
    np.save(tmp_path / "x.npy", x.numpy())
    command = [Path(sys.executable).with_name("iree-run-module"), "--module=main.vmfb", *deployed["run_flags"]]
    subprocess.run([*command, "--input=@../x.npy", "--output=@../y.npy"], cwd=bundle, check=True)
    assert sqnr(model(x).detach().numpy(), np.load(tmp_path / "y.npy")) > 100
    assert_matches(compiler.load_bundle(bundle, deployed="iree"), model, (x,))


@slow
def test_iree_attends_with_rotated_queries_that_share_their_keys(tmp_path):
    heads = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    model = language_model("llama", tiny.DECODER | heads, num_hidden_layers=1, max_position_embeddings=512)
    bundle = bundle_of(model, None, tmp_path, sequence_length=(4,), kv_cache=512, deploy=("iree",))
    assert {program.deployed["iree"].status for program in bundle.spec.programs} == {"verified"}


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.ModuleList([
            nn.Conv2d(8, 6, (3, 2), (2, 1), 1), nn.Conv2d(8, 8, 3, 1, 2, 2), nn.Conv2d(8, 12, 3, groups=2),
            nn.Conv2d(8, 16, 3, 2, groups=8), nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 3, 2),
        ])  # fmt: skip
        self.line, self.volume = nn.Conv1d(8, 5, 4, 3), nn.Conv3d(1, 3, 2)

    def forward(self, x):
        return *(layer(x) for layer in self.each), self.line(x.flatten(2)), self.volume(x[:, None])


@slow
@pytest.mark.parametrize(
    ("target", "recipe"), [*(("stablehlo", each) for each in ("none", "bf16", "int8-static")), ("tosa", "none")]
)
def test_iree_runs_each_kind_of_convolution(tmp_path, target, recipe):
    calls = [(torch.randn(2, 8, 9, 7),) for _ in range(8)]
    keys = {"quantize": recipe, "calibration": calls, "max_loss": None} if recipe != "none" else {}
    bundle = compiler.convert(
        disturbed(Convolutions()), calls[0], target=target, out_dir=tmp_path, deploy="iree", **keys
    )
    assert bundle.spec.programs[0].deployed["iree"].status == "verified"


@slow
def test_iree_gathers_from_every_third_element(tmp_path):
    model, call = Function(lambda x, at: x[::3][at] * 2), (torch.randn(15), torch.randint(0, 5, (160,)))
    bundle = compiler.convert(model, call, target="stablehlo", out_dir=tmp_path, deploy="iree")
    assert bundle.spec.programs[0].deployed["iree"].status == "verified"


@slow
def test_experts_in_four_bits_generate_on_devices(tmp_path):
    model = tiny.build("AutoModelForCausalLM", "mixtral", EXPERTS, strength=0.05, eos_token_id=None)
    keys = {"quantize": "int4-weight", "max_loss": None, "sequence_length": (4,), "kv_cache": 12}
    tokens = bundle_of(model, None, tmp_path, deploy=("iree", "litert"), **keys).generate([5, 9, 31], max_new_tokens=4)
    for device in ("iree", "litert"):
        assert compiler.load_bundle(tmp_path, deployed=device).generate([5, 9, 31], max_new_tokens=4) == tokens


@slow
def test_a_file_for_a_processor_that_cannot_be_run_says_why(tmp_path):
    *_, deployed = convert(tmp_path, "iree-riscv64")
    assert deployed["status"] == "unverified" and "qemu-user" in deployed["reason"]


@pytest.mark.parametrize(
    "device",
    [
        "litert",
        pytest.param("vgf", marks=needs_mesa),
        pytest.param("iree", marks=slow),
        pytest.param("iree-aarch64", marks=[slow, needs_qemu]),
    ],
)
def test_one_wrong_weight_in_the_file_fails_the_bundle(tmp_path, monkeypatch, device):
    model = disturbed(nn.Linear(16, 32))
    right = model.weight[3, 5].detach().numpy()

    def with_a_fault(name, compilation):
        program = deploying.with_deployed(name, compilation)
        file = compilation.out / program.deployed[name].file
        file.write_bytes(file.read_bytes().replace(right.tobytes(), (right + np.float32(0.1)).tobytes()))
        return program

    monkeypatch.setattr(programs, "with_deployed", with_a_fault)
    with pytest.raises(compiler.VerificationError, match=f"its file for {device} is not: on sample 0 of main"):
        compiler.convert(model, torch.randn(3, 16), target=TARGET_OF[device], out_dir=tmp_path / "out", deploy=device)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("runner", "bundle"),
    [("litert", "net/none/stablehlo"), pytest.param("vulkan", "rounded/int8-dynamic/tosa", marks=needs_mesa)],
)
def test_check_runs_a_bundle_that_was_stored_without_the_file(runner, bundle):
    folder = FORMAT_1 / "stored" / bundle
    manifest = read_manifest(folder)
    (program,) = manifest.programs
    runtime = open_program(folder, manifest, program, chosen_runner(runner, manifest.target))
    assert [each.miss() for each in replay(runtime, program, stored_samples(folder, program))] in ([None], [None] * 2)


def variants(**keys):
    return entries.expand(entries.checked({"id": "some/model", **keys}, Path())).variants


def test_each_device_applies_to_the_targets_that_it_reads():
    found = {each.target.name: each.target.deploy for each in variants(deploy=["litert", "vgf", "iree"])}
    assert found == {"tosa": ("vgf", "iree"), "stablehlo": ("litert", "iree")}
    with pytest.raises(compiler.InputError, match="vgf is made from tosa"):
        variants(deploy="vgf", targets="stablehlo")
    with pytest.raises(compiler.InputError, match="fixed sizes"):
        variants(deploy="litert", batch_size="dynamic")


@slow
@needs_mesa
@pytest.mark.parametrize("recipe", ["fp16", "int4-weight", "int8-static"])
def test_a_vgf_of_each_kind_of_recipe_runs(tmp_path, recipe):
    calls = [(torch.randn(3, 16),) for _ in range(8)]
    assert convert(tmp_path, "vgf", quantize=recipe, calibration=calls, max_loss=None)[2]["status"] == "verified"
