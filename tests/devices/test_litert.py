"""The .tflite of `deploy: litert`, on LiteRT's own interpreter."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import compiler
from compiler.common.agreement import sqnr
from compiler.devices.litert import emitter
from compiler.devices.litert.products import ProductBuilder
from compiler.frontend.prequantized.weights import install, integer_weight
from compiler.primitives.value import Function as Lowered
from compiler.spec.recipes import INT4_GROUPS
from tests import tiny
from tests.lowering import table
from tests.lowering.harness import Case, assert_all_pass
from tests.lowering.samples import cases_of
from tests.runtime.bundles import bundle_of
from tests.support import Function, assert_matches, disturbed
from tests.targets.test_weight_forms import TiedNet

PRODUCTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1, groups=16))
        self.mix, self.up, self.down = nn.Conv2d(16, 32, 1), nn.Linear(32, 1024), nn.Linear(1024, 32)
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 10)

    def forward(self, image):
        x = self.mix(self.stem(image)).flatten(2).mT
        return self.head(self.norm(x + self.down(F.gelu(self.up(x))))).softmax(-1)


def deployed(folder, recipe):
    model, calls = disturbed(Net(), 0.05), [(torch.randn(2, 3, 8, 8),) for _ in range(8)]
    model.stem[0].weight.data[2] *= 1e-12  # a dead channel, whose bias dwarfs its products
    keys = {"quantize": recipe, "calibration": calls, "max_loss": None} if recipe != "none" else {}
    bundle = compiler.convert(model, calls[0], target="stablehlo", out_dir=folder, deploy="litert", **keys)
    assert bundle.manifest["programs"][0]["deployed"]["litert"]["status"] == "verified"
    return model, bundle, Interpreter(str(folder / "main.tflite"))


def products(interpreter):
    """How many products take each pair of an input's type and a weight's."""
    types = {tensor["index"]: tensor["dtype"].__name__ for tensor in interpreter.get_tensor_details()}
    ops = [op for op in interpreter._get_ops_details() if op["op_name"] in PRODUCTS]
    return Counter(tuple(types[index] for index in op["inputs"][:2]) for op in ops)


def test_a_float_file_has_our_names_and_fused_ops_and_runs_without_us(tmp_path):
    model, _, interpreter = deployed(tmp_path, "none")
    image = torch.randn(2, 3, 8, 8)
    got = interpreter.get_signature_runner("main")(image=image.numpy())
    assert sqnr(model(image).detach().numpy(), got["output_0"]) > 100
    assert {"GELU", "SOFTMAX"} <= {op["op_name"] for op in interpreter._get_ops_details()}
    assert_matches(compiler.load_bundle(tmp_path, deployed="litert"), model, (image,))
    with pytest.raises(compiler.InputError, match="no file for 'iree', only litert"):
        compiler.load_bundle(tmp_path, deployed="iree")


def test_static_products_take_int8_and_each_layer_is_checked(tmp_path):
    model, bundle, interpreter = deployed(tmp_path, "int8-static")
    assert products(interpreter) == {("int8", "int8"): 5, ("float32", "int8"): 1}  # the last layer gives floats
    assert bundle.manifest["programs"][0]["deployed"]["litert"]["layers"]["roundings"] > 6
    assert_matches(compiler.load_bundle(tmp_path, deployed="litert"), model, (torch.randn(2, 3, 8, 8),), 20)


def test_dynamic_products_sum_the_integers_that_the_program_does(tmp_path):
    _, bundle, interpreter = deployed(tmp_path, "int8-dynamic")
    assert products(interpreter)["float32", "int8"] == 5
    assert bundle.manifest["programs"][0]["deployed"]["litert"]["layers"]["outputs_sqnr_db"] > 100


def blockwise_kernels(folder):
    model = schema.ModelT.InitFromPackedBuf((folder / "main.tflite").read_bytes())
    return sum(tensor.type == schema.TensorType.INT4 for tensor in model.subgraphs[0].tensors)


@pytest.mark.parametrize("recipe", ["int4-weight", "w4a8-dynamic"])
def test_int4_products_take_the_blockwise_kernel_and_a_tied_table_is_stored_once(tmp_path, recipe):
    keys = {"target": "stablehlo", "deploy": "litert", "quantize": recipe, "max_loss": None}
    bundle = compiler.convert(disturbed(TiedNet(256), 0.02), torch.tensor([[5, 447, 9]]), out_dir=tmp_path, **keys)
    (program,) = bundle.manifest["programs"]
    assert program["deployed"]["litert"]["status"] == "verified" and blockwise_kernels(tmp_path) == 3
    assert (tmp_path / "main.tflite").stat().st_size < 0.8 * sum(map(torch.numel, TiedNet(256).parameters()))


@pytest.mark.parametrize("group", [32, 128])
def test_the_blockwise_kernel_is_as_exact_as_float_for_any_scales_and_rows(tmp_path, group):
    torch.manual_seed(group)
    codes, zeros = (torch.randint(-8, 8, (24, count), dtype=torch.int8) for count in (256, 256 // group))
    scales = (torch.randn(zeros.shape) * torch.logspace(-7, 3, 24)[:, None]).half().float()
    scales[3] = 0
    weight = integer_weight(INT4_GROUPS.with_group(group), codes, scales, zeros)
    x = torch.randn(7, 256) * torch.logspace(-12, 12, 7)[:, None]
    x[0], x[1], x[2], x[3, 17], x[4] = 0, x[1].abs(), -x[2].abs(), 300, 5
    model = nn.Linear(256, 24, bias=False)
    install(model, "weight", weight)
    compiler.convert(model, torch.randn(7, 256), target="stablehlo", out_dir=tmp_path, deploy="litert")
    assert blockwise_kernels(tmp_path) == 2
    (got,) = compiler.load_bundle(tmp_path, deployed="litert").runtime("main")([x.numpy()])
    real = weight.dequantized().double()
    sizes = x.double().abs().amax(1, keepdim=True) * (real.abs().sum(1) + 2**-16)
    errors = (torch.tensor(got) - x.double() @ real.T).abs()
    assert (errors <= 2e-7 * sizes).all()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp16", "bf16", "int8-weight", "fp8-weight", "int4-weight", "mxfp4-weight"])
def test_narrow_weights_keep_their_size(tmp_path, recipe):
    _, bundle, _ = deployed(tmp_path, recipe)
    tables = 24_000
    assert (tmp_path / "main.tflite").stat().st_size < bundle.manifest["programs"][0]["bytes"] + tables


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["none", "int8-weight"])
def test_a_model_generates_through_its_files(tmp_path, recipe):
    model = tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER, eos_token_id=None)
    keys = {"kv_cache": 24, "sequence_length": (4,), "deploy": ("litert",), "quantize": recipe}
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, **keys)
    prompt = [5, 9, 31, 7, 64, 12]
    tokens = compiler.load_bundle(tmp_path, deployed="litert").generate(prompt, max_new_tokens=8)
    assert list(tokens) == list(bundle.generate(prompt, max_new_tokens=8))
    if recipe == "none":
        assert list(tokens) == model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()


def test_what_litert_lacks_is_refused_with_its_module(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x.to(torch.float8_e4m3fn).float()))
    with pytest.raises(compiler.UnsupportedError, match=r"(?s)LiteRT.*in 1\b.*8-bit floats"):
        compiler.convert(model, torch.randn(2, 4), target="stablehlo", out_dir=tmp_path, deploy="litert", verify=False)


def test_a_long_chain_of_ops_on_constants_is_written(tmp_path):
    b = ProductBuilder()
    chain, x = (
        b.cast(b.const(torch.ones(40, 40, dtype=torch.float16)), torch.float32),
        b.input("x", (40,), torch.float32),
    )
    for _ in range(600):
        chain = chain + 1
    emitter.write(Lowered({"x": x}, {"y": x * chain}), "main", tmp_path / "main.tflite")
    run = Interpreter(str(tmp_path / "main.tflite")).get_signature_runner()
    assert (run(x=torch.full((40,), 2.0).numpy())["y"] == 1202).all()


def test_forms_that_litert_has_no_single_op_for():
    x, hidden = torch.randn(2, 3, 5, 4), torch.tensor([[0, 0, 0, 0, 0], [1, 0, 1, 1, 0]]).bool()[:, None, None]
    high, numbers = torch.randn(2, 1, 2, 3, 1, 2, 3), torch.tensor([-7, 0, 9, 2**20])

    def count_down(x):
        return torch.while_loop(lambda n, y: n > 0, lambda n, y: (n - 1, y * 2 + x), (torch.tensor(3), x.clone()))

    cases = [
        Case("queries that see no key", lambda x, m: F.scaled_dot_product_attention(x, x, x, m), (x, hidden)),
        Case("causal", lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (x,)),
        Case("padded pools", lambda x: (F.avg_pool2d(x, 3, 2, 1, False, False), F.max_pool2d(x, 3, 2, 1)), (x,)),
        Case("rank 7", lambda x: F.gelu(x @ x.mT).softmax(3) > x[..., :2], (high,)),
        Case("bits", lambda n: (n & 7, n & n.flip(0), n | 12, ~n, n << 3, n >> 2), (numbers,)),
        Case("rsqrt of zero", torch.rsqrt, (torch.tensor([0.0, 4.0]),)),
        Case("an input and a constant as outputs", lambda x: (x, torch.ones(3), x.sort(-1)), (x,)),
        Case("loop", count_down, (x,)),
    ]
    assert_all_pass(cases, ["litert", "litert stored"])


@pytest.mark.slow
def test_one_sample_of_every_core_op():
    # XNNPACK's sine and cosine are right to float32's last bits of 1, which a quotient near a pole magnifies.
    names = [name for name in table.CORE_ENTRIES if name != "tan"]
    cases = [case for name in names for case in cases_of(name, {torch.float32: 1}) or cases_of(name, {torch.int64: 1})]
    assert_all_pass(cases, ["litert", "litert stored"])
