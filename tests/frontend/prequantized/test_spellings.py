"""Checkpoints whose writers name or mean the same tensors in other ways."""

import pytest
import torch
import transformers

from compiler.errors import UnsupportedError
from tests.frontend.checkpoints import assert_computes, float_checkpoint, load
from tests.frontend.prequantized.test_formats import block_fp8, dequantized_by_transformers, rewritten

BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}


@pytest.mark.parametrize(
    ("scale", "settings"), [("scale", {"fmt": "e4m3"}), ("qscale_weight", {"fmt": "float8_e4m3fn"})]
)
def test_other_names_of_fp8_scales_and_the_scales_of_a_cache(tmp_path, scale, settings):
    def quantize(name, weight):
        layer, (values, scales) = name.removesuffix("weight"), block_fp8(name, weight).values()
        parts = {name: values, layer + scale: scales}
        if "k_proj" in name:
            parts |= {f"{layer}k_scale": torch.tensor(0.1), layer.replace("k_proj.", "v_scale"): torch.tensor(0.1)}
        return parts

    folder = rewritten(float_checkpoint(tmp_path), quantize, **BLOCKS, **settings)
    assert_computes(folder, dequantized_by_transformers(folder))


@pytest.mark.parametrize(
    ("method", "semantics", "dtype"),
    [
        ("block", "inverse", "e4m3fn"),
        ("row", "inverse", "e5m2"),
        ("tensor", "inverse", "e4m3fn"),
        ("row", "multiplier", "e4m3fn"),
    ],
)
def test_fp8_scales_divide_where_the_config_says_so(tmp_path, method, semantics, dtype):
    folder = float_checkpoint(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def quantize(name, weight):
        shape = {"block": [size // 32 for size in weight.shape], "row": weight.shape[:1], "tensor": ()}[method]
        scales = 100 + 100 * torch.rand(shape)
        spread = torch.kron(scales, torch.ones(32, 32)) if method == "block" else scales[..., None]
        values = (weight * spread).to(getattr(torch, f"float8_{dtype}"))
        model.get_parameter(name).data = values.float() / spread
        return {name: values, f"{name}_scale_inv": scales if semantics == "inverse" else 1 / scales}

    settings = {"format": f"float8_{dtype}", "weight_scale_method": method, "weight_scale_semantics": semantics}
    rewritten(folder, quantize, **(BLOCKS if method == "block" else {"quant_method": "fp8"}), **settings)
    assert_computes(folder, model)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"weight_scale_semantics": "log"}, "weight_scale_semantics is log"),
        ({"weight_scale_method": "block"}, "weight_scale_semantics is unstated"),
        ({"format": "float8_e4m3fnuz"}, "e4m3fnuz"),
        ({"expert_dtype": "fp4"}, "experts in fp4"),
    ],
)
def test_fp8_settings_of_unknown_meaning_are_refused(tmp_path, settings, named):
    with pytest.raises(UnsupportedError, match=named):
        load(rewritten(float_checkpoint(tmp_path), block_fp8, **BLOCKS, **settings))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_first_version_of_gptq_carries_into_the_next_zero_point(tmp_path, bits):
    """Its writer subtracts from the whole word, so a zero point of 0 borrows from its neighbour."""
    folder = float_checkpoint(tmp_path)
    model, shifts = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.arange(0, 32, bits)

    def words(fields):
        return (fields.unflatten(1, (-1, len(shifts))) << shifts).sum(2)

    def quantize(name, weight):
        values, zeros = torch.randint(2**bits, weight.shape), torch.randint(3, (len(weight), weight.shape[1] // 32))
        scales, layer = (torch.rand(zeros.shape) / 2**bits / 8).half(), name.removesuffix("weight")
        real = (values.unflatten(1, (-1, 32)) - zeros[..., None]) * scales[..., None].float()
        model.get_parameter(name).data = real.flatten(1)
        parts = {"qweight": words(values).t().int(), "qzeros": (words(zeros.t()) - (1 << shifts).sum()).int()}
        return {layer + part: x.contiguous() for part, x in (parts | {"scales": scales.t()}).items()}

    assert_computes(rewritten(folder, quantize, quant_method="gptq", bits=bits, group_size=32, sym=False), model)
