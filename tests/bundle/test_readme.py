"""Every script of a bundle's README runs as printed, without this project, and gives what `run` and `generate` give."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from torch import nn

import compiler
from compiler.bundle import readme
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of, written
from tests.support import Function, disturbed

slow = pytest.mark.slow
# Without this project, and with a default device that is not the first.
PRELUDE = "import sys; sys.modules['compiler'] = sys.modules['pipelines'] = None\n"
SECOND_DEVICE = "import jax; jax.config.update('jax_default_device', jax.devices()[1])\n"
KEEP = """
import pickle
names = {"outputs", "others", "tokens", "prompt_length"} & globals().keys()
pickle.dump({name: globals()[name] for name in names}, open("kept", "wb"))
"""


def blocks_of(bundle):
    text = (bundle.path / "README.md").read_text()
    blocks = re.findall(r"^## ([^\n]*)\n(?:(?!^## ).)*?^```(\w+)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert 2 * len(blocks) == text.count("```")
    return {heading: (language, script) for heading, language, script in blocks}


def run_here(bundle, script):
    with contextlib.chdir(bundle.path):
        exec(script, variables := {})
    return variables


def run_apart(folder, language, script):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    prelude = PRELUDE + SECOND_DEVICE * ("import jax" in script)
    command = [sys.executable, "-c", prelude + script + KEEP] if language == "python" else ["sh", "-ec", script]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stderr[-2000:]}"
    return np.load(folder / "kept", allow_pickle=True) if language == "python" else done.stdout


def run_all(bundle, tmp_path, apart=False, commands=False):
    """For each heading, the variables that its script leaves, or what its commands print.

    A process of its own for each script takes seconds, so only the tests that ask for `apart` show that it needs
    nothing of this project.
    """
    folder, results = shutil.copytree(bundle.path, tmp_path / "a copy"), {}
    for heading, (language, script) in blocks_of(bundle).items():
        if language == "python" and not apart:
            results[heading] = run_here(bundle, script)
        elif language == "python" or commands:
            results[heading] = run_apart(folder, language, script)
    sampled = results["Run a sample"]
    for program in bundle.spec.programs:
        outputs = sampled["outputs"] if program is bundle.spec.programs[0] else sampled["others"][program.name]
        for spec, actual in zip(program.outputs, outputs, strict=True):
            expected = np.load(folder / program.samples[0] / f"{spec.name}.npy").astype(float)
            np.testing.assert_allclose(actual.astype(float), expected, atol=2e-2 * np.abs(expected).max())
    return results


def shown_call(bundle):
    """What the README's line for hf2mlir's users gives."""
    with contextlib.chdir(bundle.path):
        return eval(re.search(r"With hf2mlir.*`(.*)`", (bundle.path / "README.md").read_text())[1])


def folder_in(tmp_path):
    (tmp_path / "bundle").mkdir()
    return tmp_path / "bundle"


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
    bundle = compiler.convert(model, args, target=target, out_dir=tmp_path / "bundle")
    results = run_all(bundle, tmp_path, apart=True, commands=True)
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
    results = run_all(bundle, tmp_path, commands=True)
    if "weights" not in keys:
        printed = re.search(r"1x8xf32=\[(.*)\]", results["Compile it with IREE"])[1].split()
        np.testing.assert_allclose(np.array(printed, float), results["Run a sample"]["outputs"][0][0], atol=0.1)


@slow
@pytest.mark.parametrize("keys", [{}, {"npu": "ethos-u55-128"}], ids=str)
def test_scales_and_vela(tmp_path, keys):
    keys = {"target": "tosa", "quantize": "int8-integer", **CALIBRATED, **keys}
    bundle = compiler.convert(net(), BATCHES[0], out_dir=tmp_path / "bundle", **keys)
    results = run_all(bundle, tmp_path, commands=True)
    assert_same(
        results["Run `main` on your own data"]["outputs"],
        bundle.run(input=np.load(bundle.path / "samples/main.0/input.npy")),
    )
    assert "NPU operators" in results["Compile it for an Ethos-U"]


@slow
@pytest.mark.parametrize("sizes", [{"batch_size": (2,), "sequence_length": (12,)}, {"sequence_length": "dynamic"}])
def test_text(tmp_path, sizes):
    model, tokenizer = tiny.build("AutoModel", "bert", tiny.TEXT), tiny.tokenizer()
    bundle = bundle_of(model, tokenizer, folder_in(tmp_path), target="stablehlo", **sizes)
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
    bundle = bundle_of(model, tokenizer, folder_in(tmp_path), target="tosa", **keys)
    expected = bundle.run(**tokenizer(["The river is in the north."], padding="max_length", max_length=12))
    assert_same(run_all(bundle, tmp_path)["Run `main` on your own data"]["outputs"], expected)


@slow
@pytest.mark.parametrize("keys", [{}, {"quantize": "int8-integer", "npu": "ethos-u85-256", "max_loss": None}], ids=str)
def test_images(tmp_path, keys):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}
    model, processor = tiny.build("AutoModelForImageClassification", "resnet", sizes), tiny.image_processor()
    bundle = bundle_of(model, processor, folder_in(tmp_path), target="tosa", **keys)
    expected = bundle.run(**processor(images=Image.radial_gradient("L").convert("RGB"), return_tensors="np"))
    assert_same(run_all(bundle, tmp_path)["Run `main` on your own data"]["outputs"], expected)


@pytest.mark.parametrize(
    "kind", ["decoder", *(pytest.param(kind, marks=slow) for kind in ("chat", "t5", "whisper", "mamba"))]
)
def test_the_generation_loop_gives_the_tokens_of_generate(tmp_path, kind):
    processor, prompt = tiny.tokenizer(causal=kind in ("decoder", "chat")), "The river is in the"
    keys = {"target": "tosa", "kv_cache": 12, "sequence_length": (3,)}
    if kind == "t5":
        model, prompt = tiny.build("AutoModelForSeq2SeqLM", "t5", tiny.T5), "The river is in the north."
        keys["sequence_length"] = (12,)
    elif kind == "whisper":
        model = tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER, begin_suppress_tokens=None)
        processor, prompt = tiny.whisper_extractor(), np.sin(np.arange(16000, dtype=np.float32) / 8)
    elif kind == "mamba":
        model = tiny.build("AutoModelForCausalLM", "mamba", tiny.TEXT, state_size=4)
    else:
        model = tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER, num_hidden_layers=1)
    if kind == "chat":
        processor.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %} it is"
        prompt, keys = (
            [{"role": "user", "content": "What is a river?"}],
            keys | {"target": "stablehlo", "cache_logits": "last"},
        )
    bundle = bundle_of(model, processor, folder_in(tmp_path), **keys)
    kept = run_all(bundle, tmp_path, apart=kind == "chat", commands=kind == "t5")["Generate"]
    assert len(new := kept["tokens"][kept["prompt_length"] :]) > 1
    assert new == bundle.generate(prompt, return_ids=True)
    if kind != "whisper":
        assert shown_call(bundle) == bundle.generate(prompt)
    if kind == "t5":
        assert sorted(path.name for path in tmp_path.glob("a copy/*.vmfb")) == ["decode.vmfb", "encode.vmfb"]


@slow
def test_whispers_script_names_the_language(tmp_path):
    model = tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER, begin_suppress_tokens=None)
    languages = {"lang_to_id": {"<|en|>": 10, "<|de|>": 11}, "task_to_id": {"transcribe": 12}, "is_multilingual": True}
    vars(model.generation_config).update(languages, no_timestamps_token_id=13, _from_model_config=False)
    bundle = bundle_of(
        model, tiny.whisper_extractor(), folder_in(tmp_path), target="tosa", kv_cache=12, sequence_length=(3,)
    )
    kept = run_here(bundle, blocks_of(bundle)["Generate"][1].replace("language = 'en'", "language = 'de'"))
    assert kept["tokens"][1] == 11
    assert kept["tokens"][kept["prompt_length"] :] == bundle.generate(kept["wave"], language="de", return_ids=True)


def test_a_cross_encoders_script_takes_a_pair_picks_its_bucket_and_cuts_nothing(tmp_path):
    model = tiny.build("AutoModelForSequenceClassification", "bert", tiny.TEXT, num_labels=1)
    model.config.sentence_transformers = {"activation_fn": "torch.nn.Sigmoid"}
    variant = Variant.of(target="tosa", sequence_length=(8, 16, 20))
    subject = load_subject(tiny.saved(tmp_path / "model", model, tiny.tokenizer()), variant)
    bundle = written(subject, variant, folder_in(tmp_path))
    script = blocks_of(bundle)["Run `main_b1_s8` on your own data"][1]
    kept = run_here(bundle, script)
    expected = model(**tiny.tokenizer()(kept["query"], kept["passage"], return_tensors="pt")).logits.sigmoid().detach()
    assert kept["program"]["name"] == "main_b1_s16"
    np.testing.assert_allclose([kept["outputs"]["scores"], shown_call(bundle)["scores"]], [expected] * 2, atol=1e-5)
    with pytest.raises(ValueError, match="the text has 21 tokens, and this bundle takes 20"):
        run_here(bundle, script.replace("the north.", "the north" + " it" * 7))


def test_a_script_refuses_what_run_refuses(tmp_path):
    table = nn.Embedding(5, 2)
    bundle = compiler.convert(table, (torch.tensor([1, 4]),), target="stablehlo", out_dir=tmp_path)
    kept = run_here(bundle, blocks_of(bundle)["Run a sample"][1])
    with pytest.raises(ValueError, match=r"must lie in \[0, 4\]"):
        run_here(bundle, blocks_of(bundle)["Run a sample"][1] + "load(programs['main'])([[1, 5]])")
    assert kept["outputs"][0].shape == (2, 2)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from([*"\\`*_[]()!<>&|~#\n a1", "```", "**", "&amp;", "<img src=x>", "http://a.b"])).map(
        "".join
    )
)
def test_any_note_stays_text(note):
    shown = f"Note: {' '.join(note.split())}".strip()
    (_, inline, _) = MarkdownIt().enable(["table", "strikethrough"]).parse(f"Note: {readme._text(note)}")
    assert [(token.type, token.content) for token in inline.children] == [("text", shown)]
