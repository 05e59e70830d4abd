"""Whole models for a named NPU: signatures, Vela's figures, the search, the host's program and integer caches."""

import numpy as np
import pytest
import torch
from torch import nn

import compiler
from compiler.common.agreement import sqnr
from compiler.devices.ethos_u import vela
from compiler.lowering.integer import storage
from tests.frontend.prequantized.models import mnist_net, tiny_bert
from tests.lowering.integer.support import convert, distance
from tests.recipes.test_integer import INTEGER, padded_texts, random_calls
from tests.support import Function, op_counts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
U55, U85 = "ethos-u55-128", "ethos-u85-256"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.MaxPool2d(2))
        self.wide, self.narrow = nn.Conv2d(16, 256, 3, padding=1), nn.Conv2d(256, 16, 1)

    def forward(self, x):
        x = self.stem(x)
        return (x + self.narrow(nn.functional.hardswish(self.wide(x)))).relu().mean((2, 3))


def test_a_convolutional_net_is_int8_and_channels_last_throughout(tmp_path):
    model, data = Residual().eval(), random_calls(1, 3, 32, 32)
    bundle = convert(model, data, tmp_path, npu=U55)
    (program,) = bundle.manifest["programs"]
    (image,), npu, ops = program["inputs"], program["npu"], op_counts(bundle)
    assert (image["dtype"], image["shape"], image["layout"]) == ("int8", [1, 32, 32, 3], "NHWC")
    assert distance(bundle, model, data[0]) > 30
    assert [ops[f"tosa.{op}"] for op in ("transpose", "pad", "max_pool2d", "table", "add", "mul")] == [0, 0, 1, 1, 1, 0]
    assert (bundle.manifest["tosa"]["extensions"], npu["device"], npu["costliest"][0]["module"]) == ([], U55, "wide")
    multiplications = 8 * 8 * 256 * 16 * 10
    assert multiplications / 128 < npu["cycles"] < 4 * multiplications / 128
    assert npu["sram_bytes"] >= 8 * 8 * 256
    assert 256 * 16 * 10 / 2 < npu["flash_bytes"] < (bundle.path / npu["file"]).stat().st_size
    assert npu["file"] in bundle.manifest["files"]


def test_the_search_widens_a_tensor_rather_than_a_layer(tmp_path):
    # One large channel leaves the others few steps, and only they reach the output.
    offset = torch.zeros(32).index_fill(0, torch.tensor(0), 300)
    model = nn.Sequential(nn.Linear(32, 32), Function(lambda x: x + offset), Function(lambda x: x[:, 1:16] + x[:, 17:]))
    data = random_calls(16, 32, count=16)
    narrow = convert(model, data, tmp_path / "a", npu=U85)
    searched = convert(model, data, tmp_path / "b", npu=U85, max_loss=0.005)
    raised = searched.manifest["quantization"]["raised"]
    assert {layer["precision"] for layer in raised} == {"int16"}
    assert distance(narrow, model, data[0]) < 15 < 30 < distance(searched, model, data[0])


@pytest.mark.parametrize(
    ("norm", "device"),
    [
        ("layer_norm", U85),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("rms_norm", U85), ("rms_norm", U55)]),
        *(pytest.param("layer_norm", device, marks=pytest.mark.slow) for device in (U55, None)),
    ],
)
def test_a_norm_keeps_the_bits_of_a_residual_stream_with_one_huge_value(tmp_path, monkeypatch, norm, device):
    planned = storage.planned_bits

    def with_wide_sums(graph, *rest):
        return planned(graph, *rest) | {node.results[0]: 32 for node in graph.nodes if "add" in str(node.op)}

    monkeypatch.setattr(storage, "planned_bits", with_wide_sums)
    # As a language model's first token has.
    offset = torch.zeros(8, 576)
    offset[0, 0] = 27000
    model, data = Function(lambda x: getattr(nn.functional, norm)(x + offset, [576])), random_calls(8, 576, count=8)
    bundle = convert(model, data, tmp_path, npu=device)
    assert bundle.manifest["verification"]["integer_rules"]["main"]["sqnr_db"][norm] > 55


@pytest.mark.slow
def test_a_text_model_leaves_its_lookups_and_masks_to_the_host_of_an_ethos_u55(tmp_path):
    model, data = tiny_bert()[0], padded_texts()
    bundle = convert(model, data, tmp_path, npu=U55)
    host, main = bundle.manifest["programs"]
    assert (host["name"], "npu" in host, main["npu"]["device"]) == ("host", False, U55)
    assert {spec["from"] for spec in main["inputs"]} == {spec["name"] for spec in host["outputs"]}
    assert not any("initial" in spec for spec in main["inputs"])
    assert not {"tosa.conv2d", "tosa.matmul"} & {row["op"] for row in host["ops"]}
    for ids, mask in (data[3], data[6]):
        actual = bundle.run(**dict(zip((spec["name"] for spec in host["inputs"]), (ids, mask), strict=True)))
        with torch.no_grad():
            expected = torch.utils._pytree.tree_leaves(model(ids, mask))
        assert sqnr(expected[0].numpy(), next(iter(actual.values()))) > 20


def test_what_the_device_lacks_is_refused_with_its_module(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), Function(lambda x: torch.where(x > x.flip(0), x, -x)))
    with pytest.raises(compiler.UnsupportedError, match=rf"(?s)cannot run on {U55}.*tosa.greater\) x1 in 1 "):
        convert(model, random_calls(4, 8), tmp_path, npu=U55)


def test_a_program_that_vela_declines_gives_no_bundle(tmp_path):
    model = Function(lambda x: x.flip(-1).cumsum(-1).flip(-1))  # an Ethos-U55 cannot reverse int32
    with pytest.raises(compiler.UnsupportedError, match=f"Vela cannot compile main.tosa for {U55}"):
        convert(model, random_calls(4, 8), tmp_path, npu=U55)
    assert not (tmp_path / "bundle").exists()


def test_without_vela_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(vela, "find_spec", lambda name: None)
    with pytest.raises(compiler.InputError, match=r"pip install ethos-u-vela"):
        convert(nn.Linear(8, 8), random_calls(4, 8), tmp_path, npu=U55)


@pytest.mark.slow
def test_a_model_that_arrives_quantized_keeps_its_scales(tmp_path):
    model, x = mnist_net(), torch.rand(4, 1, 28, 28)
    bundle = compiler.convert(model, (x,), out_dir=tmp_path, npu=U55, **INTEGER)
    (program,) = bundle.manifest["programs"]
    (actual,) = bundle.run(**{program["inputs"][0]["name"]: x}).values()
    assert np.abs(actual - model(x).numpy()).max() < 1.01 * program["outputs"][0]["scale"]
