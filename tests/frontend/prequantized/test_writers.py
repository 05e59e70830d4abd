"""Checkpoints that each format's own library wrote, against what that library computes. Needs the extra `writers`."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests import tiny
from tests.frontend.checkpoints import assert_converts, edit_json, float_checkpoint, float_model
from tests.support import TARGETS, op_counts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def layers_of(model):
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds) and name != "lm_head"}


def saved(folder, model, **quantization):
    tiny.saved(folder, model.config, tiny.tokenizer(causal=True))
    edit_json(folder / "config.json", quantization_config=quantization, architectures=[type(model).__name__])
    save_file({name: x.clone().contiguous() for name, x in model.state_dict().items()}, folder / "model.safetensors")
    return folder


def grids(layer, bits, group):
    weight = layer.weight.detach() if isinstance(layer, torch.nn.Linear) else layer.weight.detach().T
    groups = weight.unflatten(1, (-1, group if group > 0 else weight.shape[1]))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    return weight.shape, scales, (-groups.amin(2) / scales).round()


@pytest.mark.parametrize(
    ("model_type", "bits", "group", "version", "ordered"),
    [
        ("llama", 4, 32, "gptq", False),
        ("llama", 4, 32, "gptq", True),
        ("llama", 4, -1, "gptq_v2", False),
        ("llama", 8, 32, "gptq", True),
        ("llama", 8, -1, "gptq", False),
        ("llama", 8, 32, "gptq_v2", False),
        ("gpt2", 4, 32, "gptq", True),
    ],
)
@pytest.mark.parametrize("target", TARGETS)
def test_gptq(tmp_path, target, model_type, bits, group, version, ordered):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = float_model(model_type)
    for name, layer in layers_of(model).items():
        (rows, columns), scales, zeros = grids(layer, bits, group)
        kernel = qlinear_torch_zp if version == "gptq" else qlinear_torch
        shuffled = ordered and rows <= columns  # the library's kernel fails on the others
        packed = kernel.QuantLinear(bits, group, columns, rows, layer.bias is not None, g_idx=shuffled)
        packed.device = "cpu"
        packed.pack(layer, scales, zeros, device="cpu")
        if shuffled:
            packed.g_idx = packed.g_idx[torch.randperm(columns)]
        model.set_submodule(name, packed)
    saved(tmp_path, model, quant_method="gptq", bits=bits, group_size=group, checkpoint_format=version, sym=False)
    assert_converts(tmp_path, model.float(), target)


@pytest.mark.parametrize("target", TARGETS)
def test_awq(tmp_path, target):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM

    model = float_model(attention_bias=True)
    for name, layer in layers_of(model).items():
        _, scales, zeros = grids(layer, 4, 32)
        packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        model.set_submodule(name, packed)
    saved(tmp_path, model, quant_method="awq", bits=4, group_size=32, version="gemm")
    assert_converts(tmp_path, model, target, floor=55)  # its kernel computes in float16


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"type": "float"}
TOKENS = {"strategy": "token", "dynamic": True}
COMPRESSED = {
    "int4": (INT4, None),
    "int4-asymmetric": ({**INT4, "symmetric": False}, None),
    "int4-rows": ({"num_bits": 4, "strategy": "channel"}, None),
    "int8-asymmetric": ({"strategy": "channel", "symmetric": False}, None),
    "w8a8-static": ({"strategy": "channel"}, {"strategy": "tensor"}),
    "w8a8-static-asymmetric": ({"strategy": "tensor"}, {"strategy": "tensor", "symmetric": False}),
    "w8a8-dynamic": ({"strategy": "channel"}, TOKENS),
    "w8a8-dynamic-asymmetric": ({"strategy": "channel"}, {**TOKENS, "symmetric": False}),
    "fp8-static": (FP8, FP8),
    "fp8-dynamic": ({**FP8, "strategy": "channel"}, FP8 | TOKENS),
    "fp8-blocks": (
        {**FP8, "strategy": "block", "block_structure": [64, 32]},
        {**FP8, "strategy": "group", "group_size": 32, "dynamic": True},
    ),
    "mxfp4": ("MXFP4A16", None),
    "nvfp4": ("NVFP4A16", None),
}


def compressed(folder, model, weights, inputs):
    """Calibrated by the extremes of the weights, and of the inputs on one text."""
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    scheme = library.preset_name_to_scheme(weights, ["Linear"]) if isinstance(weights, str) else scheme
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for layer in layers_of(model).values():
        scheme, weight = layer.quantization_scheme, layer.weight.detach()
        rows, columns = scheme.weights.block_structure or (1, scheme.weights.group_size or weight.shape[1])
        rows = len(weight) if scheme.weights.strategy == "tensor" else rows
        pooled = [sign * torch.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0] for sign in (-1, 1)]
        if (overall := getattr(layer, "weight_global_scale", None)) is not None:
            overall.data = generate_gparam(weight.min(), weight.max())
        found = {"weight": calculate_qparams(*pooled, scheme.weights, overall)}
        if inputs and not inputs.get("dynamic"):
            found["input"] = calculate_qparams(torch.tensor(-2.0), torch.tensor(3.0), scheme.input_activations)
        for role, (scale, zero_point) in found.items():
            for name, value in {f"{role}_scale": scale, f"{role}_zero_point": zero_point}.items():
                if (parameter := getattr(layer, name, None)) is not None:
                    parameter.data = value.reshape(parameter.shape).to(parameter.dtype)
    reference = copy.deepcopy(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    saved(folder, model)
    compressor.update_config(folder)
    return reference


@pytest.mark.parametrize("name", COMPRESSED)
@pytest.mark.parametrize("target", TARGETS)
def test_compressed_tensors(tmp_path, target, name):
    weights, inputs = COMPRESSED[name]
    reference = compressed(tmp_path, float_model(), weights, inputs)
    # Where the program rounds activations, the last bit of a sum can move one by a step.
    counts = op_counts(assert_converts(tmp_path, reference, target, floor=35 if inputs else 100))
    assert counts["tosa.matmul", "i8"] + counts["stablehlo.dot_general", "i8"] == 7 * name.startswith("w8a8")


@pytest.mark.parametrize(
    ("model_type", "kind", "nested", "storage"),
    [("llama", "nf4", True, "uint8"), ("llama", "fp4", False, "bfloat16"), ("gpt2", "nf4", True, "uint8")],
)
@pytest.mark.parametrize("target", TARGETS)
def test_bitsandbytes(tmp_path, target, model_type, kind, nested, storage):
    from bitsandbytes.functional import dequantize_4bit

    settings = {"quant_type": kind, "use_double_quant": nested, "quant_storage": storage}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in settings.items()})
    source = float_checkpoint(tmp_path, model_type)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    folder = tiny.saved(tmp_path / "quantized", model, tiny.tokenizer(causal=True))
    # On AVX-512 its layers compute in bfloat16, and misread a block that spans two rows. So it decodes one long row.
    for name, layer in layers_of(model).items():
        state, plain = layer.weight.quant_state, torch.nn.Linear(layer.in_features, layer.out_features, False)
        state.shape = torch.Size([1, plain.weight.numel()])
        plain.weight.data, plain.bias = dequantize_4bit(layer.weight.data, state).reshape_as(plain.weight), layer.bias
        model.set_submodule(name, plain)
    assert_converts(folder, model, target)
