"""Modules after torchao's `quantize_`, and the checkpoints that transformers saves of them."""

import pytest
import torch
import transformers
from torch import nn
from torchao import quantization as ao
from torchao.float8.inference import Float8MMConfig
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

import compiler
from tests.frontend.checkpoints import assert_computes, float_checkpoint, on_targets
from tests.support import assert_matches, op_counts

ASYMMETRIC = ao.MappingType.ASYMMETRIC
# Each with the most bytes that a weight may take, and whether its products are in integers.
CONFIGS = {
    "int4": (lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ASYMMETRIC), 0.8, False),
    "int8": (ao.Int8WeightOnlyConfig, 1.2, False),
    "int8-groups": (lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), 1.25, False),
    "8da4w": (lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 0.8, False),
    "8da4w-rows": (lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0)), 0.8, True),
    "int8-dynamic": (ao.Int8DynamicActivationInt8WeightConfig, 1.2, True),
    "int8-asymmetric": (lambda: ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC), 1.25, True),
    "int8-tensor": (lambda: ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()), 1.2, True),
    "float8": (ao.Float8WeightOnlyConfig, 1.2, False),
}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).eval()


@pytest.mark.parametrize(("name", "target"), on_targets(CONFIGS, quick=["8da4w", "int8-dynamic"]))
def test_a_module_keeps_its_own_numbers(tmp_path, target, name):
    (config, size, in_integers), model, x = CONFIGS[name], net(), torch.randn(2, 3, 256)
    ao.quantize_(model, config())
    kind = type(model[0].weight)
    bundle = compiler.convert(model, (x,), target=target, out_dir=tmp_path / "bundle")
    assert bundle.status == "verified" and type(model[0].weight) is kind
    assert_matches(bundle, model, (x,), floor=45 if "Dynamic" in type(config()).__name__ else 100)
    assert target == "tosa" or (bundle.path / bundle.manifest["programs"][0]["file"]).stat().st_size < size * 2 * 256**2
    counts = op_counts(bundle)
    assert counts["tosa.matmul", "i8"] + counts["stablehlo.dot_general", "i8"] == 2 * in_integers


@pytest.mark.parametrize("granularity", [ao.PerTensor(), ao.PerRow()], ids=["tensor", "row"])
def test_float8_activations(tmp_path, granularity):
    # `quantize_` asks for a GPU to make these, though they run on a CPU.
    model, x = net()[:1], torch.randn(4, 256)
    settings = {"granularity": granularity, "mm_config": Float8MMConfig()}
    inputs = QuantizeTensorToFloat8Kwargs(**settings)
    model[0].weight = nn.Parameter(ao.Float8Tensor.from_hp(model[0].weight, act_quant_kwargs=inputs, **settings), False)
    bundle = compiler.convert(model, (x,), target="tosa", out_dir=tmp_path / "bundle")
    assert_matches(bundle, model, (x,), floor=45)


@pytest.mark.slow
def test_a_quantized_embedding_in_a_bfloat16_model(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 8)).bfloat16(), torch.arange(12)[None]
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), lambda m, _: hasattr(m, "weight"))
    bundle = compiler.convert(model, (ids,), target="stablehlo", out_dir=tmp_path / "bundle")
    assert_matches(bundle, model, (ids,), floor=40)


def test_another_subclass_is_refused_by_name(tmp_path):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    model = net()
    model[0].weight = nn.Parameter(to_nf4(model[0].weight), requires_grad=False)
    with pytest.raises(compiler.UnsupportedError, match=r"0\.weight is quantized with torchao's NF4Tensor"):
        compiler.convert(model, (torch.randn(1, 256),), target="stablehlo", out_dir=tmp_path / "bundle")


@pytest.mark.parametrize("name", ["int4", "8da4w", "int8-dynamic", "int8-tensor", "float8"])
def test_a_saved_checkpoint_computes_what_torchao_does(tmp_path, name):
    config = transformers.TorchAoConfig(CONFIGS[name][0]())
    model = transformers.AutoModelForCausalLM.from_pretrained(float_checkpoint(tmp_path), quantization_config=config)
    model.save_pretrained(tmp_path / "quantized")
    assert_computes(tmp_path / "quantized", model, floor=40 if "Dynamic" in type(config.quant_type).__name__ else 100)
