"""A checkpoint's weights stay in its files through every stage."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from compiler import stages
from compiler.data.records import passages
from compiler.files import size_of
from compiler.graph.storage import write_tensors
from compiler.graph.weights import is_lazy
from compiler.lowering.plan import Plan
from compiler.quantize import calibration
from compiler.spec.variant import Variant
from compiler.targets import weights
from compiler.verify.exported import Exported
from tests import tiny
from tests.support import disturbed

WIDTH = 128


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WIDTH, tie_word_embeddings=True, **sizes)
    folder = tmp_path_factory.mktemp("checkpoint")
    disturbed(transformers.LlamaForCausalLM(config), 0.02).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "share"),
    [("none", 0.1), ("int4-weight", 0.4), pytest.param("int8-dynamic", 0.6, marks=pytest.mark.slow)],
)
def test_no_stage_holds_or_copies_the_weights(checkpoint, recipe, share, tmp_path, monkeypatch):
    variant = Variant.of(id=str(checkpoint), quantize=recipe, weights="external", sequence_length=(8,))
    plan, exported, lowered, verified = folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
    stages.quantize(checkpoint, variant, plan, tmp_path / "resume")
    stages.export(checkpoint, variant, plan, exported)
    assert not (tmp_path / "resume").exists()
    assert size_of(exported) < share * size_of(checkpoint)
    copies = {file.stat().st_ino for file in exported.iterdir() if file.stat().st_size > WIDTH**2 * 4}
    assert copies <= {file.stat().st_ino for file in plan.iterdir()}

    shutil.rmtree(plan)  # as pruning the cache may
    written = {}
    monkeypatch.setattr(
        weights, "write_tensors", lambda named, path: written.update(named) or write_tensors(named, path)
    )
    stages.lower(exported, variant, lowered)
    large = [tensor for tensor in written.values() if tensor.numel() >= WIDTH**2 / 2]
    assert len(large) == 8 and all(map(is_lazy, large))
    stages.verify(exported, lowered, variant, verified, tmp_path / "reproducer")

    if recipe == "none":
        sample = Exported.load(exported).samples["main"][0]
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        torch.testing.assert_close(sample.expected["logits"], model(**sample.inputs).logits)


def test_the_library_reads_what_the_streaming_writer_wrote(tmp_path):
    dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int64]
    shapes = [(), (0, 3), (3,), (5, 7), (8, 16)]
    tensors = {f"é {dtype} {shape}": (torch.randn(shape) * 3).to(dtype) for dtype in dtypes for shape in shapes}
    tensors["strided"] = torch.randn(6, 4).t()[::2]
    write_tensors(tensors, tmp_path / "file.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "file.safetensors"), tensors, rtol=0, atol=0)
    data = (tmp_path / "file.safetensors").read_bytes()
    assert data.index(np.asarray(tensors["é torch.float32 (8, 16)"]).tobytes()) % 64 == 0


WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
ARCHITECTURES = {
    # Weights shared by all layers, an input shared by all layers, merged experts, and folded batch norms.
    "albert": ("AutoModelForMaskedLM", tiny.TEXT | WIDE | {"embedding_size": 32}, "int4-weight", "stablehlo"),
    "t5": ("AutoModelForSeq2SeqLM", tiny.T5 | {"d_model": 64, "d_kv": 16, "num_layers": 2}, "int8-static", "tosa"),
    "mixtral": ("AutoModelForCausalLM", tiny.DECODER | WIDE | {"num_local_experts": 4}, "int4-weight", "tosa"),
    "resnet": ("AutoModel", {"embedding_size": 16, "hidden_sizes": [64], "depths": [2]}, "int8-integer", "tosa"),
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures_are_calibrated_in_blocks_and_verified(model_type, tmp_path, monkeypatch):
    auto_class, sizes, recipe, target = ARCHITECTURES[model_type]
    model, keys = tiny.build(auto_class, model_type, sizes, 0.05).bfloat16(), {"sequence_length": (16,)}
    if model_type == "resnet":
        checkpoint, keys = tiny.saved(tmp_path / "model", model, tiny.image_processor()), {}
    else:
        checkpoint = tiny.saved(tmp_path / "model", model, tiny.tokenizer(model_type == "mixtral"))
        keys["calibration"] = tmp_path / "text.txt"
        keys["calibration"].write_text("\n".join(passages()[:8]))
    monkeypatch.setattr(calibration, "_BLOCK_BYTES", 200_000)
    variant = Variant.of(id=str(checkpoint), quantize=recipe, target=target, **keys)
    plan, exported, lowered, verified = folders = [tmp_path / name for name in "abcd"]
    for folder in folders:
        folder.mkdir()
    stages.quantize(checkpoint, variant, plan)
    stages.export(checkpoint, variant, plan, exported)
    stages.lower(exported, variant, lowered)
    stages.verify(exported, lowered, variant, verified, tmp_path / "reproducer")
    found = Plan.load(plan)
    assert not [warning for warning in found.warnings if "gradient" in warning or "backward" in warning]
    assert found.report.calibration and found.report.quality.loss < 0.2
