"""The forms of products that StableHLO programs take, each against PyTorch."""

import re

import pytest
import torch
from jax.extend.backend import get_backend
from jaxlib.xla_client import CompileOptions
from torch import nn

import compiler
from compiler.targets.stablehlo import weight_forms
from tests.runtime.bundles import bundle_of
from tests.tiny import DECODER, build, disturbed


class TiedNet(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(448, width), nn.Linear(width, 448, bias=False)
        self.layers = nn.Sequential(nn.Linear(width, 384), nn.Tanh(), nn.Linear(384, width))
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.layers(self.table(ids)))


def converted(model, args, folder, target="stablehlo", **keys):
    bundle = compiler.convert(disturbed(model, 0.02), args, target=target, out_dir=folder, **keys)
    assert bundle.status == "verified"
    return bundle, (folder / "main.mlir").read_text()


def compiled(bundle, name="main"):
    cpu = get_backend("cpu")
    return cpu.compile_and_load(
        (bundle.path / f"{name}.mlirbc").read_bytes(), cpu.local_devices()[:1], CompileOptions()
    )


@pytest.mark.parametrize(
    ("recipe", "rows", "width"),
    [
        ("int8-weight", 1, 72),
        ("int4-weight", 3, 96),
        ("mxfp4-weight", 2, 96),
        pytest.param("bf16", 1, 96, marks=pytest.mark.slow),
    ],
)
def test_a_few_rows_read_only_the_stored_weight(tmp_path, monkeypatch, recipe, rows, width):
    monkeypatch.setattr(weight_forms, "_WIDE_COPY_LIMIT", 0)
    ids = torch.arange(7, 7 + rows)[None]
    bundle, text = converted(TiedNet(width), (ids,), tmp_path, quantize=recipe, max_loss=None)
    assert "dot_general" not in text and text.count("optimization_barrier") == 3
    executable = compiled(bundle)
    assert executable.get_compiled_memory_stats().temp_size_in_bytes < 4 * width * 384
    assert f"f32[{width},384]" not in executable.hlo_modules()[0].to_string().partition("ENTRY")[2]


@pytest.mark.slow
def test_the_same_form_is_legal_linalg(tmp_path):
    pytest.importorskip("iree.compiler")
    converted(TiedNet(), (torch.tensor([[5]]),), tmp_path, "linalg", quantize="int4-weight", weights="external")


def test_one_row_of_int8_stays_an_int8_product(tmp_path):
    bundle, _ = converted(TiedNet(), (torch.tensor([[5]]),), tmp_path, quantize="int8-dynamic", max_loss=None)
    assert {"op": "stablehlo.dot_general", "type": "i8", "count": 3} in bundle.manifest["programs"][0]["ops"]
    assert "s32[96,384]" not in compiled(bundle).hlo_modules()[0].to_string()


def test_external_weights_are_widened_one_at_a_time(tmp_path):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6)))
    keys = {"quantize": "int8-weight", "max_loss": None, "weights": "external"}
    bundle, _ = converted(model, (torch.randn(8, 256),), tmp_path, **keys)
    assert compiled(bundle).get_compiled_memory_stats().temp_size_in_bytes < 2 * 4 * 256 * 256


def test_a_tied_table_is_stored_once_as_its_product_needs_it(tmp_path):
    bundle, text = converted(TiedNet(), (torch.tensor([[1, 2, 3], [9, 8, 447]]),), tmp_path)
    assert "tensor<96x448xf32>" in text and "tensor<448x96xf32>" not in text
    assert bundle.manifest["programs"][0]["bytes"] < 1.1 * 4 * sum(map(torch.numel, TiedNet().parameters()))


def test_a_large_integer_depthwise_convolution_is_a_sum_of_taps(tmp_path):
    model, image = nn.Conv2d(16, 16, (3, 2), (2, 1), (2, 1), (1, 3), groups=16), torch.rand(2, 16, 24, 24)
    _, text = converted(model, (image,), tmp_path, quantize="int8-static", calibration=[(image,)], max_loss=None)
    assert "stablehlo.convolution" not in text


class GroupedAttention(nn.Module):
    def forward(self, query, key, value):
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def test_grouped_queries_do_not_copy_or_transpose_their_keys(tmp_path):
    args = torch.randn(2, 6, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    _, text = converted(GroupedAttention(), args, tmp_path)
    assert "tensor<2x6x5x8xf32>" not in text and "stablehlo.transpose" not in text


def test_float32_products_ask_for_all_their_bits(tmp_path):
    _, text = converted(nn.Sequential(nn.Conv2d(2, 3, 3), nn.Linear(4, 5)), (torch.randn(1, 2, 6, 6),), tmp_path)
    products = [line for line in text.splitlines() if "dot_general" in line or "stablehlo.convolution" in line]
    assert len(products) == 2 and all(line.count("HIGHEST") == 2 for line in products)


@pytest.mark.parametrize("recipe", ["int4-weight", pytest.param("int8-dynamic", marks=pytest.mark.slow)])
def test_prefill_and_decode_share_one_layout_and_write_the_cache_in_place(tmp_path, recipe):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 320, "num_hidden_layers": 1}
    model = build("AutoModelForCausalLM", "llama", DECODER, 0.02, **sizes, tie_word_embeddings=True)
    bundle = bundle_of(model, None, tmp_path, quantize=recipe, weights="external", kv_cache=40, sequence_length=(6,))
    assert bundle.status == "verified"
    bytes_each = 0.5 + 3 / 32 if recipe == "int4-weight" else 1
    assert (tmp_path / "weights.safetensors").stat().st_size < 1.2 * bytes_each * model.num_parameters()
    assert [spec.get("from") for spec in bundle.manifest["programs"][1]["inputs"][2:]] == [
        "present.0.key",
        "present.0.value",
    ]
    executable = compiled(bundle, "decode")
    assert executable.get_compiled_memory_stats().alias_size_in_bytes == 2 * 4 * 2 * 40 * 4
    assert not re.search(r"f32\[(1,2,40|2,40|1,80),4\]\S* copy", executable.hlo_modules()[0].to_string())
