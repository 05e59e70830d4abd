"""Quantized checkpoints without their libraries: the formats that transformers itself reads, and every refusal.

The layouts of the others are checked against their own libraries in test_writers.py.
"""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from compiler import conversion
from compiler.errors import InputError, UnsupportedError
from compiler.frontend.prequantized.checkpoints import _view
from compiler.graph.weights import is_lazy
from compiler.hub import checkpoint_files
from compiler.lowering.walker import Walker
from compiler.primitives.value import in_order
from compiler.targets.tosa.builder import TosaBuilder
from tests import tiny
from tests.frontend.checkpoints import assert_computes, assert_converts, converted, edit_json, float_checkpoint, load
from tests.support import TARGETS

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
Q = "model.layers.0.self_attn.q_proj"
slow = pytest.mark.slow


def rewritten(folder, quantize, **settings):
    """`quantize` gives the tensors that take the place of a weight, by the endings of their names."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name, x in tensors.items() if "layers" in name and x.dim() > 1]:
        if (parts := quantize(name, tensors[name])) is not None:
            del tensors[name]
            tensors |= parts
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def block_fp8(name, weight):
    if ".gate." in name:
        return None
    scales = torch.rand(-(-len(weight) // 32), -(-weight.shape[1] // 32)) / 100
    return {name: (10 * torch.randn_like(weight)).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def mxfp4(name, weight):
    if weight.dim() != 3:
        return None
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    codes, exponents = torch.randint(256, (*shape, 16)), torch.randint(118, 123, shape)
    return {f"{name}_blocks": codes.to(torch.uint8), f"{name}_scales": exponents.to(torch.uint8)}


def gptq(name, weight):
    (rows, columns), layer = weight.shape, name.removesuffix("weight")
    words = {"qweight": (columns // 8, rows), "qzeros": (columns // 32, rows // 8)}
    parts = {part: torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for part, shape in words.items()}
    parts |= {"scales": torch.rand(columns // 32, rows).half() / 50, "g_idx": torch.randperm(columns).int() // 32}
    return {layer + part: tensor for part, tensor in parts.items()}


@pytest.fixture
def folder(tmp_path):
    return rewritten(float_checkpoint(tmp_path), gptq, quant_method="gptq", bits=4, group_size=32, desc_act=True)


def dequantized_by_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()


@pytest.mark.parametrize("target", [pytest.param("tosa", marks=slow), "stablehlo"])
def test_block_fp8_with_experts_that_loading_stacks(tmp_path, target):
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
    folder = rewritten(float_checkpoint(tmp_path, "mixtral", **EXPERTS), block_fp8, **settings)
    bundle = assert_converts(folder, dequantized_by_transformers(folder), target)
    assert "activations stay float32" in bundle.manifest["warnings"][0]
    assert_as_small(bundle, folder)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    folder = rewritten(float_checkpoint(tmp_path, "gpt_oss", **EXPERTS), mxfp4, quant_method="mxfp4")
    assert_computes(folder, dequantized_by_transformers(folder))


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_mxfp4(tmp_path, target):
    folder = rewritten(float_checkpoint(tmp_path, "gpt_oss", **EXPERTS), mxfp4, quant_method="mxfp4")
    assert_as_small(assert_converts(folder, dequantized_by_transformers(folder), target), folder)


@pytest.mark.parametrize(
    ("target", "dtype", "is_tied"), [("stablehlo", torch.bfloat16, True), ("tosa", torch.float16, False)]
)
def test_layers_that_are_not_quantized_stay_in_16_bits(tmp_path, target, dtype, is_tied):
    folder = float_checkpoint(tmp_path, vocab_size=2048, tie_word_embeddings=is_tied)
    tensors = {name: x.to(dtype) for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    rewritten(folder, block_fp8, quant_method="fp8", weight_block_size=[32, 32], activation_scheme="dynamic")
    bundle = assert_converts(folder, dequantized_by_transformers(folder), target)
    size = (bundle.path / bundle.manifest["programs"][0]["file"]).stat().st_size
    assert size < 1.25 * (folder / "model.safetensors").stat().st_size


def assert_as_small(bundle, folder):
    if bundle.manifest["target"] == "stablehlo":  # TOSA's names and shapes take as much room as such tiny weights
        size = (bundle.path / bundle.manifest["programs"][0]["file"]).stat().st_size
        assert size < 1.25 * (folder / "model.safetensors").stat().st_size


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_it_generates_with_a_cache(folder, target):
    bundle = converted(folder, target, kv_cache=16)
    assert bundle.status == "verified" and bundle.manifest["verification"]["generation"]["steps"]
    assert bundle.manifest["model"]["parameters"] == load(float_checkpoint(folder / "again")).facts.parameters


def test_another_task_finds_the_weights_under_its_own_names(folder):
    whole, trunk = load(folder).calibration_program, load(folder, task="feature-extraction").calibration_program
    with torch.no_grad():
        logits = whole.module.model.lm_head(trunk.module(*whole.example)["last_hidden_state"])
        torch.testing.assert_close(logits, whole.module(*whole.example)["logits"])


def as_compressed_tensors(tensors, layer):
    words = {part: tensors.pop(layer + part) for part in ("qweight", "qzeros", "scales", "g_idx")}
    shape = torch.tensor([words["scales"].shape[1], len(words["g_idx"])])
    parts = {"packed": words["qweight"].T, "zero_point": words["qzeros"].T, "scale": words["scales"].T}
    return {f"{layer}weight_{part}": x for part, x in (parts | {"g_idx": words["g_idx"], "shape": shape}).items()}


def as_awq(tensors, layer):
    def nibbles(words):
        return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)

    def packed(values):
        return (values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]] << torch.arange(0, 32, 4)).sum(2).int()

    del tensors[f"{layer}g_idx"]
    values, zeros = nibbles(tensors[f"{layer}qweight"].T).T, nibbles(tensors[f"{layer}qzeros"])
    return {f"{layer}qweight": packed(values), f"{layer}qzeros": packed(zeros)}


def awq(name, weight):
    parts = gptq(name, weight)
    parts |= as_awq(parts, name.removesuffix("weight"))
    return parts


@pytest.mark.parametrize("method", ["compressed-tensors", "awq"])
def test_the_same_integers_in_another_layout_give_the_same_logits(folder, method):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    if method == "awq":  # it has no activation order
        tensors = {name: x.sort().values if name.endswith("g_idx") else x for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "gptq", "group_size": 32, "format": "gptq_v2"}
    )
    expected = logits_of(folder)
    for layer in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        tensors |= (as_awq if method == "awq" else as_compressed_tensors)(tensors, layer)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    settings = compressed({"num_bits": 4, "group_size": 32, "symmetric": False}) | {"group_size": 32}
    edit_json(folder / "config.json", quantization_config=settings | {"quant_method": method, "version": "gemm"})
    assert torch.equal(logits_of(folder), expected)


def logits_of(folder):
    program = load(folder).calibration_program
    return tiny.run(program, program.example)["logits"]


def test_awq_divides_an_activation_by_the_scales_that_the_next_layer_has_taken(tmp_path):
    folder, layer = float_checkpoint(tmp_path, "gpt_neox"), "gpt_neox.layers.0.mlp."
    rewritten(folder, awq)
    edit_json(folder / "config.json", quantization_config={"quant_method": "awq", "group_size": 32})
    expected, tensors = logits_of(folder), {k: x.clone() for k, x in load_file(folder / "model.safetensors").items()}
    tensors[f"{layer}act.scales"] = torch.tensor([2.0, 4.0, 0.5]).repeat_interleave(32)
    tensors[f"{layer}dense_4h_to_h.scales"] *= torch.tensor([[2.0], [4.0], [0.5]])
    save_file(tensors, folder / "model.safetensors")
    torch.testing.assert_close(logits_of(folder), expected, rtol=1e-3, atol=1e-3)


def test_large_weights_are_neither_held_nor_copied(tmp_path):
    folder = float_checkpoint(tmp_path, hidden_size=512, intermediate_size=4096)
    rewritten(folder, gptq, quant_method="gptq", group_size=32)
    exported = conversion.export(load(folder), None, thorough=False)
    function = Walker(TosaBuilder()).lower(exported.graphs["main"])
    constants = [value.data for value in in_order(function.outputs.values()) if value.data is not None]
    assert sum(x.numel() * x.element_size() for x in constants if is_lazy(x)) > 3 * 2**20
    assert sum(x.numel() * x.element_size() for x in constants if not is_lazy(x)) < 2**20
    (tmp_path / "cache").mkdir()
    exported.save(tmp_path / "cache")
    assert sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*")) < 2**20


def test_a_view_of_a_weight_needs_no_indices():
    whole, generator = torch.arange(4 * 6 * 5).reshape(4, 6, 5), torch.Generator().manual_seed(0)
    for _ in range(200):
        view = whole.permute(*torch.randperm(3, generator=generator))
        for axis, size in enumerate(view.shape):
            start, stop = sorted(torch.randperm(size + 1, generator=generator)[:2].tolist())
            view = view.narrow(axis, start, stop - start)
        assert torch.equal(_view(whole, view.shape, view.stride(), view.storage_offset()), view)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 64}, r"_proj\.scales has the shape \[\d, \d+\] where \[\d, \d+\] is expected"),
        ({"bits": 8}, r"_proj\.scales has the shape"),
        ({"quant_method": "awq"}, r"_proj\.scales has the shape"),
        ({"quant_method": "fp8"}, r"tensor .*_proj\.qweight, which its quantization_config \(fp8\) does not"),
        ({"dynamic": {"-:.*q_proj": {}}}, rf"{Q}\.q\w+ belongs to a layer that is said to be in float"),
        (None, r"_proj\.qweight, which is quantized, but no quantization_config"),
    ],
)
def test_a_config_that_disagrees_names_the_tensor(folder, settings, message):
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings and stated | settings)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.scales": None}, rf"{Q}\.scales is missing"),
        ({f"{Q}.qweight": None}, rf"{Q}\.qweight is missing"),
        ({f"{Q}.qzeros": torch.zeros(2, 8)}, rf"{Q}\.qzeros is float32 where int32 is expected"),
        ({f"{Q}.g_idx": torch.zeros(64).int()}, rf"{Q}\.g_idx does not make groups of 32"),
        ({"model.layers.0.mlp.act_fn.scales": torch.ones(96)}, r"mlp\.act_fn\.scales, which is no part of a format"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises((InputError, UnsupportedError), match=message):
        load(folder)


def test_a_truncated_file_names_the_tensor(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated.*v_proj\.scales; copy"):
        load(folder)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=r"header of model\.safetensors"):
        load(folder)


def test_float_tensors_under_a_quantization_config(tmp_path):
    with pytest.raises(InputError, match=r"says awq, but no tensor is in that format: \S+weight"):
        load(rewritten(float_checkpoint(tmp_path), lambda *_: None, quant_method="awq"))


def test_without_a_config_float8_weights_load_only_if_they_have_no_scales(tmp_path):
    folder = rewritten(float_checkpoint(tmp_path), lambda name, x: {name: x.to(torch.float8_e4m3fn)})
    edit_json(folder / "config.json", quantization_config=None)
    assert_computes(folder, dequantized_by_transformers(folder))
    edit_json(rewritten(float_checkpoint(tmp_path / "scaled"), block_fp8) / "config.json", quantization_config=None)
    with pytest.raises(InputError, match=r"float8_e4m3fn tensor \S+weight, which is quantized, but no"):
        load(tmp_path / "scaled/float")


def test_a_recipe_does_not_round_it_again(folder):
    with pytest.raises(UnsupportedError, match="already quantized, with gptq"):
        load(folder, quantize="int8-weight")


def compressed(weights=None, **group):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, **(weights or {})}, **group}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4, "group_size": 64}, "an unnamed format"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ at 3 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}, "GPTQ at 2 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"load_in_8bit": True}, r"LLM\.int8"),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "Int4WeightOnlyConfig"}}}, "Int4WeightOnly"),
        (compressed({"num_bits": 3}), "int3 weights"),
        (compressed(input_activations={"num_bits": 4, "type": "float"}), "float4 activations"),
        (compressed(output_activations={}), "output_activations"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "gptq"}, "stored as a pickle"),
    ],
)
def test_other_variants_are_refused_from_the_config_alone(tmp_path, settings, named):
    edit_json(tmp_path / "config.json", text_config={"quantization_config": settings})
    with pytest.raises(UnsupportedError, match=named):
        checkpoint_files.refuse_unsupported(tmp_path, "it", ["pytorch_model.bin"])


MLX = {"group_size": 64, "bits": 4, "mode": "affine"}


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        ("config.json", {"quantization": MLX}, "MLX"),
        ("config.json", {"quantization": MLX, "quantization_config": MLX}, "MLX"),
        ("config.json", {"quantization": MLX, "quantization_config": {"quant_method": "mxfp4"}}, "MLX"),
        ("config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "ModelOpt"),
        ("config.json", {"quantization_config": {"quant_algo": "FP8", "config_groups": {}}}, "ModelOpt"),
        ("hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}, "ModelOpt"),
    ],
)
def test_mlx_and_modelopt_are_refused_by_their_names(tmp_path, file, settings, named):
    edit_json(tmp_path / file, **settings)
    with pytest.raises(
        UnsupportedError, match=f"is quantized with .*{named}, which is not supported; convert the float"
    ):
        checkpoint_files.refuse_unsupported(tmp_path, "it", [])
