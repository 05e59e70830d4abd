"""StableHLO with `!quant.uniform` types."""

import re

import pytest
import torch
from torch import nn

import compiler
from compiler.runtime import mlir
from tests.frontend.prequantized.models import Stubbed, mnist_net, statically_quantized, tiny_bert
from tests.support import assert_matches, disturbed

TYPED = {"target": "stablehlo", "stablehlo": {"quantized_types": True}}


def program_text(bundle, *passes):
    module = mlir.deserialize((bundle.path / "main.mlirbc").read_bytes())
    mlir.run_passes(module, passes)
    return module.operation.get_asm(large_elements_limit=4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(80, 32), nn.Linear(32, 32)

    def forward(self, ids):
        return nn.functional.linear(self.inner(self.table(ids)), self.table.weight)


@pytest.mark.parametrize("weights", ["embedded", "external"])
def test_weights_have_quantized_types_from_the_start(weights, tmp_path):
    model, x = mnist_net(), torch.rand(4, 1, 28, 28)
    bundle = compiler.convert(model, (x,), out_dir=tmp_path, weights=weights, **TYPED)
    assert_matches(bundle, model, (x,), 35)
    text = program_text(bundle)
    source = r"stablehlo.constant\(\).* -> " if weights == "embedded" else r"%arg\d+: "
    assert len(re.findall(source + r"tensor<[\dx]+!quant.uniform<i8:f32:\d", text)) == 4
    assert "bitcast_convert" not in text


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 6, 3, bias=False), nn.Linear(8, 6, bias=False)], ids=type)
def test_stablehlos_own_pass_fuses_a_layer(layer, tmp_path):
    args = (torch.randn(2, 4, 8, 8),)
    model = statically_quantized(Stubbed(lambda m, x: m.layer(x), layer=layer), args)
    bundle = compiler.convert(model, args, out_dir=tmp_path, **TYPED)
    text = program_text(bundle, "func.func(stablehlo-legalize-qdq-to-quantized-op)")
    (product,) = re.findall(r"stablehlo.(?:convolution|dot_general).*", text)
    assert product.count("!quant.uniform") == 3


@pytest.mark.parametrize("weights", ["embedded", "external"])
@pytest.mark.parametrize("recipe", ["int8-weight", "int8-static"])
def test_recipes_with_fixed_scales(recipe, weights, tmp_path):
    model, args = tiny_bert() if weights == "embedded" else (disturbed(Tied()), (torch.randint(0, 80, (2, 9)),))
    keys = {"quantize": recipe, "calibration": [args], "max_loss": None, "weights": weights}
    bundle = compiler.convert(model, args, out_dir=tmp_path, **keys, **TYPED)
    assert_matches(bundle, model, args, 20)
    text = program_text(bundle)
    assert "uniform_dequantize" in text
    assert ("uniform_quantize" in text) == (recipe == "int8-static")
    assert "bitcast_convert" not in text


@pytest.mark.parametrize(("recipe", "reason"), [("int8-dynamic", "found at run time"), ("int4-weight", "each group")])
def test_recipes_that_have_no_such_types_are_refused(recipe, reason, tmp_path):
    with pytest.raises(compiler.ConversionError, match=f"{reason}.*quantized_types"):
        compiler.convert(
            nn.Linear(64, 64), torch.randn(2, 64), quantize=recipe, max_loss=None, out_dir=tmp_path, **TYPED
        )


def test_a_recipes_weights_declare_their_narrow_range(tmp_path):
    keys = {"quantize": "int8-weight", "max_loss": None, "verify": False}
    bundle = compiler.convert(nn.Linear(8, 6), torch.randn(2, 8), out_dir=tmp_path, **keys, **TYPED)
    assert "!quant.uniform<i8<-127:127>" in program_text(bundle)
