"""Every script of a bundle's README runs as printed, without this project, and gives what `run` and `generate` give."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import compiler
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.support import Function, disturbed

slow = pytest.mark.slow
# Without this project, and with a default device that is not the first.
PRELUDE = "import sys; sys.modules['compiler'] = sys.modules['pipelines'] = None\n"
SECOND_DEVICE = "import jax; jax.config.update('jax_default_device', jax.devices()[1])\n"
KEEP = """
import pickle
pickle.dump({k: globals()[k] for k in ("outputs", "tokens", "prompt_length") if k in globals()}, open("kept", "wb"))
"""


def run_all(bundle, tmp_path):
    """For each heading, the variables that its script leaves, or what its commands print."""
    folder, results = shutil.copytree(bundle.path, tmp_path / "a copy"), {}
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    text = (folder / "README.md").read_text()
    blocks = re.findall(r"^## ([^\n]*)\n(?:(?!^## ).)*?^```(\w+)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert 2 * len(blocks) == text.count("```")
    for heading, language, script in blocks:
        prelude = PRELUDE + SECOND_DEVICE * ("import jax" in script)
        command = [sys.executable, "-c", prelude + script + KEEP] if language == "python" else ["sh", "-ec", script]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stderr[-2000:]}"
        results[heading] = np.load(folder / "kept", allow_pickle=True) if language == "python" else done.stdout
    program = bundle.spec.programs[0]
    for spec, actual in zip(program.outputs, results["Run a sample"]["outputs"], strict=True):
        expected = np.load(folder / program.samples[0] / f"{spec.name}.npy")
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=2e-2 * np.abs(expected).max())
    return results


def assert_same(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        np.testing.assert_allclose(outputs[name], want, atol=1e-5)


def net():
    torch.manual_seed(0)
    return disturbed(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8)))


BATCHES = [(torch.randn(1, 3, 6, 6, generator=torch.Generator().manual_seed(seed)),) for seed in range(8)]
CALIBRATED = {"calibration": BATCHES, "max_loss": None}


@pytest.mark.parametrize("target", ["stablehlo", *(pytest.param(t, marks=slow) for t in ("tosa", "linalg", "torch"))])
def test_narrow_inputs(tmp_path, target):
    args = (torch.randn(2, 3).bfloat16(), torch.tensor([3, 200, 7], dtype=torch.uint8), torch.tensor(True))
    model = Function(lambda x, n, flag: (torch.where(flag, x, -x), n + 1))
    results = run_all(compiler.convert(model, args, target=target, out_dir=tmp_path / "bundle"), tmp_path)
    assert list(results) == ["Run a sample", "Compile it with IREE"]


@slow
@pytest.mark.parametrize(
    "keys",
    [
        {"target": "tosa"},
        {"target": "tosa", "quantize": "bf16", "weights": "external", "max_loss": None},
        {"target": "linalg", "weights": "external"},
        {"batch_size": "dynamic", "weights": "external"},
        {"quantize": "int8-static", "stablehlo": {"quantized_types": True}, **CALIBRATED},
        {"stablehlo": {"version": "1.19.0"}},
    ],
    ids=str,
)
def test_each_kind_of_program(tmp_path, keys):
    bundle = compiler.convert(net(), BATCHES[0], out_dir=tmp_path / "bundle", **{"target": "stablehlo"} | keys)
    results = run_all(bundle, tmp_path)
    if "weights" not in keys:
        printed = re.search(r"1x8xf32=\[(.*)\]", results["Compile it with IREE"])[1].split()
        np.testing.assert_allclose(np.array(printed, float), results["Run a sample"]["outputs"][0][0], atol=0.1)


@slow
@pytest.mark.parametrize("keys", [{}, {"npu": "ethos-u55-128"}], ids=str)
def test_scales_and_vela(tmp_path, keys):
    keys = {"target": "tosa", "quantize": "int8-integer", **CALIBRATED, **keys}
    bundle = compiler.convert(net(), BATCHES[0], out_dir=tmp_path / "bundle", **keys)
    results = run_all(bundle, tmp_path)
    assert_same(
        results["Run `main` on your own data"]["outputs"],
        bundle.run(input=np.load(bundle.path / "samples/main.0/input.npy")),
    )
    assert "NPU operators" in results["Compile it for an Ethos-U"]


@slow
@pytest.mark.parametrize("sizes", [{"batch_size": (2,), "sequence_length": (12,)}, {"sequence_length": "dynamic"}])
def test_text(tmp_path, sizes):
    model, tokenizer = tiny.build("AutoModel", "bert", tiny.TEXT), tiny.tokenizer()
    (tmp_path / "bundle").mkdir()
    bundle = bundle_of(model, tokenizer, tmp_path / "bundle", target="stablehlo", **sizes)
    fitting = {"padding": "max_length", "max_length": 12} if "batch_size" in sizes else {}
    inputs = tokenizer(
        ["The river is in the north."] * sizes.get("batch_size", (1,))[0], return_tensors="pt", **fitting
    )
    expected = {name: y.detach() for name, y in model(**inputs).items()}
    assert_same(run_all(bundle, tmp_path)["Run `main` on your own data"]["outputs"], expected)


@slow
def test_the_hosts_program_feeds_the_npus(tmp_path):
    model, tokenizer = tiny.build("AutoModel", "bert", tiny.TEXT), tiny.tokenizer()
    keys = {"quantize": "int8-integer", "npu": "ethos-u55-128", "max_loss": None, "sequence_length": (12,)}
    (tmp_path / "bundle").mkdir()
    bundle = bundle_of(model, tokenizer, tmp_path / "bundle", target="tosa", **keys)
    expected = bundle.run(**tokenizer(["The river is in the north."], padding="max_length", max_length=12))
    assert_same(run_all(bundle, tmp_path)["Run `main` on your own data"]["outputs"], expected)


@slow
@pytest.mark.parametrize("keys", [{}, {"quantize": "int8-integer", "npu": "ethos-u85-256", "max_loss": None}], ids=str)
def test_images(tmp_path, keys):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    model, processor = tiny.build("AutoModelForImageClassification", "resnet", sizes), tiny.image_processor()
    (tmp_path / "bundle").mkdir()
    bundle = bundle_of(model, processor, tmp_path / "bundle", target="tosa", **keys)
    expected = bundle.run(**processor(images=Image.radial_gradient("L").convert("RGB"), return_tensors="np"))
    assert_same(run_all(bundle, tmp_path)["Run `main` on your own data"]["outputs"], expected)


@pytest.mark.parametrize("kind", ["decoder", *(pytest.param(kind, marks=slow) for kind in ("chat", "t5", "whisper"))])
def test_the_generation_loop_gives_the_tokens_of_generate(tmp_path, kind):
    processor, prompt = tiny.tokenizer(causal=kind in ("decoder", "chat")), "The river is in the"
    keys = {"target": "tosa", "kv_cache": 12, "sequence_length": (3,)}
    if kind == "t5":
        model, prompt = tiny.build("AutoModelForSeq2SeqLM", "t5", tiny.T5), "The river is in the north."
        keys["sequence_length"] = (12,)
    elif kind == "whisper":
        model = tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER, begin_suppress_tokens=None)
        processor, prompt = tiny.whisper_extractor(), np.sin(np.arange(16000, dtype=np.float32) / 8)
    else:
        model = tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER, num_hidden_layers=1)
    if kind == "chat":
        processor.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %} it is"
        prompt, keys = (
            [{"role": "user", "content": "What is a river?"}],
            keys | {"target": "stablehlo", "cache_logits": "last"},
        )
    (tmp_path / "bundle").mkdir()
    bundle = bundle_of(model, processor, tmp_path / "bundle", **keys)
    kept = run_all(bundle, tmp_path)["Generate"]
    assert len(new := kept["tokens"][kept["prompt_length"] :]) > 1
    assert new == bundle.generate(prompt, return_ids=True)
