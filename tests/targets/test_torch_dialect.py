import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import compiler
from tests import tiny
from tests.frontend.prequantized.test_float8 import Stored
from tests.runtime.bundles import bundle_of
from tests.support import Function, assert_matches, converts, disturbed, op_counts

pytest.importorskip("iree.compiler")
slow = pytest.mark.slow


class Mixed(nn.Module):
    """A tied weight, a mask that is a constant, 64-bit ends, and outputs that are an input and a constant."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(20, 8), nn.BatchNorm1d(5)
        self.register_buffer("mask", torch.ones(5, 5, dtype=torch.bool).tril())

    def forward(self, ids, pixels):
        x = self.norm(self.table(ids))
        logits = F.scaled_dot_product_attention(x, x, x, self.mask) @ self.table.weight.T
        return logits, logits.argmax(-1), pixels, pixels > 100, torch.arange(3)


@pytest.mark.parametrize("weights", ["embedded", pytest.param("external", marks=slow)])
def test_a_float_model_keeps_the_signature_of_the_other_targets(tmp_path, weights):
    args = (torch.randint(20, (2, 5)), torch.randint(256, (4,), dtype=torch.uint8))
    bundle = converts(disturbed(Mixed()), args, "torch", tmp_path, weights=weights)
    (program,) = bundle.manifest["programs"]
    assert [x["dtype"] for x in program["inputs"] + program["outputs"]] == [
        "int32", "uint8", "float32", "int32", "uint8", "bool", "int32",
    ]  # fmt: skip
    assert program["inputs"][0]["range"] == [0, 19] and ("weights" in program) == (weights == "external")
    text = (bundle.path / "main.mlir").read_text()
    assert op_counts(bundle)["torch.aten.embedding", "f32"] == 1 and 'loc("table"' in text
    assert all(op["op"].startswith("torch.") for op in program["ops"]) and "torch.operator" not in text


class Mnist(nn.Sequential):
    def __init__(self):
        features = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        head = [nn.Linear(16 * 12 * 12, 32), nn.ReLU(), nn.Linear(32, 10)]
        super().__init__(quantization.QuantStub(), *features, *head, quantization.DeQuantStub(), nn.LogSoftmax(1))


@pytest.mark.filterwarnings("ignore")
@slow
@pytest.mark.parametrize("way", ["static", "dynamic"])
def test_an_eagerly_quantized_net(tmp_path, way):
    torch.manual_seed(0)
    model, x = Mnist().eval(), torch.rand(4, 1, 28, 28)
    if way == "static":
        model.qconfig = quantization.get_default_qconfig("x86")
        quantization.prepare(model, inplace=True)(torch.rand(16, 1, 28, 28))
        model = quantization.convert(model)
    else:
        model = quantization.quantize_dynamic(model, {nn.Linear})
    bundle = compiler.convert(model, (x,), target="torch", out_dir=tmp_path)
    assert bundle.status == "verified" and any(key[1:] == ("i8",) for key in op_counts(bundle))
    assert_matches(bundle, model, (x,), floor=50)


@slow
@pytest.mark.parametrize("recipe", ["fp16", "bf16", "int8-weight", "int4-weight", "int8-dynamic", "int8-static"])
def test_every_recipe(tmp_path, recipe):
    model = disturbed(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 32), nn.GELU()))
    batches = [(torch.randn(2, 3, 6, 6),) for _ in range(8)]
    keys = {"quantize": recipe, "calibration": batches, "max_loss": None}
    assert compiler.convert(model, batches[0], target="torch", out_dir=tmp_path, **keys).status == "verified"


@slow
@pytest.mark.parametrize(
    ("auto_class", "kind", "sizes", "keys"),
    [
        ("AutoModel", "bert", tiny.TEXT, {}),
        ("AutoModelForSequenceClassification", "gpt2", tiny.TEXT, {}),
        ("AutoModelForSeq2SeqLM", "t5", tiny.T5, {}),
        ("AutoModelForCausalLM", "llama", tiny.DECODER, {"kv_cache": 16}),
    ],
)
def test_transformers(tmp_path, auto_class, kind, sizes, keys):
    model, tokenizer = tiny.build(auto_class, kind, sizes), tiny.tokenizer(causal=kind in ("gpt2", "llama"))
    assert bundle_of(model, tokenizer, tmp_path, target="torch", sequence_length=(8,), **keys).status == "verified"


@slow
def test_a_float8_weight(tmp_path):
    model = Stored(torch.float8_e4m3fn, lambda x, w: x @ (w.float() * 0.1).T)
    converts(model, (torch.randn(2, 256),), "torch", tmp_path)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * 2)


def test_what_the_dialect_cannot_take_is_refused_by_name(tmp_path):
    with pytest.raises(
        compiler.UnsupportedError,
        match=r"fft_rfft \(as aten\._fft_r2c\.default\) x1 in 1 \(test_torch_dialect.py:\d+\)",
    ):
        compiler.convert(nn.Sequential(nn.ReLU(), Spectrum()), (torch.randn(2, 8),), target="torch", out_dir=tmp_path)
    bags = Function(lambda weight, ids: F.embedding_bag(ids, weight, mode="max"))
    with pytest.raises(compiler.UnsupportedError, match=r"embedding_bag \(as aten\.index_reduce"):
        compiler.convert(bags, (torch.randn(4, 8), torch.randint(4, (2, 3))), target="torch", out_dir=tmp_path)
