"""A back end replaces a composite by its own kernel, so the name and attributes must say what it computes."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import activations
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import compiler
from compiler.common.agreement import sqnr
from compiler.runtime import mlir
from compiler.runtime.runners import IREE, open_program
from compiler.runtime.samples import replay, stored_samples
from compiler.verify.check.slicing import ProgramOps, write_part
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.support import converts, disturbed

KEYS = {"stablehlo": {"composites": True}}


def composites_of(bundle, program=0):
    steps = ProgramOps(mlir.read(bundle.path / bundle.spec.programs[program].file, bundle.spec))
    return steps, [step for step in steps.steps if step.op.name == "stablehlo.composite"]


def names_in(bundle, program=0):
    return Counter(step.op.attributes["name"].value.removeprefix("aten.") for step in composites_of(bundle, program)[1])


def plain(attribute):
    return [each.value for each in attribute] if isinstance(attribute, mlir.ir.ArrayAttr) else attribute.value


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.pointwise = nn.ModuleList([nn.GELU(), activations.NewGELUActivation(), nn.SiLU(), nn.LeakyReLU(0.3)])
        norms = [nn.LayerNorm(8, bias=False), nn.GroupNorm(2, 4), nn.RMSNorm(8), LlamaRMSNorm(8), GemmaRMSNorm(8, 1e-3)]
        self.norms = nn.ModuleList(norms)

    def forward(self, x, mask):
        causal = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
        masked = F.scaled_dot_product_attention(x, x, causal, mask, scale=0.5)
        return [masked, x.softmax(1), *(layer(x) for layer in (*self.pointwise, *self.norms))]


def test_each_composite_is_the_pytorch_op_that_it_names(tmp_path):
    args = (torch.randn(1, 4, 5, 8), torch.rand(5, 5) + torch.eye(5) > 0.5)
    bundle = converts(disturbed(Block()), args, "stablehlo", tmp_path, **KEYS)
    once = dict.fromkeys(["softmax", "silu", "leaky_relu", "layer_norm", "group_norm"], 1)
    assert names_in(bundle) == {"scaled_dot_product_attention": 2, "gelu": 2, "rms_norm": 3, **once}

    steps, composites = composites_of(bundle)
    part = steps.part(composites, [step.results[0] for step in composites], chained=False)
    program, generator = write_part(part, bundle.spec, tmp_path), np.random.default_rng(0)
    arrays = [generator.standard_normal(x.shape).astype(x.dtype) for x in program.inputs]
    given = dict(zip(part.inputs, map(torch.from_numpy, arrays), strict=True))
    for step, actual in zip(composites, open_program(tmp_path, bundle.spec, program)(arrays), strict=True):
        options = {each.name: plain(each.attr) for each in step.op.attributes["composite_attributes"]}
        for name, value in zip(options.pop("operands"), step.op.operands, strict=True):
            constant = None if value in given else torch.from_numpy(np.array(value.owner.attributes["value"]))
            options[name] = given.get(value, constant)
        name = step.op.attributes["name"].value.removeprefix("aten.")
        assert sqnr(getattr(F, name)(**options).numpy(), actual) > 100, name


def test_what_only_resembles_an_activation_keeps_its_ops(tmp_path):
    class Clipped(nn.Module):
        def forward(self, x):
            return (x * x.sigmoid()).clamp(max=10)

    model = nn.Sequential(activations.QuickGELUActivation(), Clipped())
    assert not names_in(converts(model, (torch.randn(2, 8),), "stablehlo", tmp_path, **KEYS))


def test_symbolic_sizes_are_refused(tmp_path):
    with pytest.raises(compiler.UnsupportedError, match=r"stablehlo\.composites"):
        compiler.convert(
            nn.GELU(), (torch.randn(2, 8),), target="stablehlo", out_dir=tmp_path, batch_size="dynamic", **KEYS
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{}, {"quantize": "bf16"}, {"quantize": "int8-dynamic"}, {"quantize": "int8-weight", "quantized_types": True}],
)
def test_a_decoder_generates_through_its_decompositions(tmp_path, keys):
    model = tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER)
    sizes = {"sequence_length": (8,), "kv_cache": 16, "target": "stablehlo", "max_loss": 10}
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, composites=True, **sizes, **keys)
    assert bundle.status == "verified"
    assert names_in(bundle, 1) == {"rms_norm": 5, "silu": 2, "scaled_dot_product_attention": 2}
    assert (bundle.path / "decode.mlir").read_text().count("func.func private @rms_norm") == 1
    if not keys:
        pytest.importorskip("iree.compiler")
        decode = bundle.specs["decode"]
        runtime = open_program(bundle.path, bundle.spec, decode, IREE)
        assert not any(call.miss() for call in replay(runtime, decode, stored_samples(bundle.path, decode)))
