"""What a session carries and hands over, and the roles that tell it."""

import copy
import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import compiler
from compiler.runtime.arguments import checked_arguments
from compiler.runtime.manifests import checked_manifest
from compiler.runtime.samples import replay, stored_samples
from compiler.runtime.session import Session
from compiler.spec.manifest import Input
from tests import tiny
from tests.bundle.stored import FORMAT_1, editing
from tests.runtime.bundles import bundle_of


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total += x
        return self.total * 2


@pytest.fixture(scope="module")
def total(tmp_path_factory):
    return compiler.convert(Total(), (torch.ones(2),), target="stablehlo", out_dir=tmp_path_factory.mktemp("total"))


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    keys = {"kv_cache": 8, "sequence_length": (8,), "target": "tosa", "verify": False}
    return bundle_of(
        tiny.build("AutoModelForSeq2SeqLM", "t5", tiny.T5), tiny.tokenizer(), tmp_path_factory.mktemp("t5"), **keys
    )


@pytest.mark.parametrize("on_device", [False, True])
def test_a_fork_goes_on_by_itself(total, on_device):
    session = Session(total, on_device=on_device)
    first = session.call("main", {"x": [1.0, 2.0]})
    assert len(first) == (1 if on_device else 2)
    twin = session.fork()
    assert session.call("main", {"x": [1.0, 1.0]})["output_0"].tolist() == [4, 6]
    assert twin.call("main", {"x": [5.0, 5.0]})["output_0"].tolist() == [12, 14]


def test_what_an_encoder_hands_over_is_never_made_up(translator):
    encode, decode = translator.manifest["programs"]
    assert (encode["role"], decode["role"]) == ("encode", "decode")
    assert {x["name"][:5] for x in decode["inputs"] if x.get("handed_by") == "encode"} == {"cross"}
    step = {"input_ids": [[0]], "position_ids": [[0]], "attention_mask": np.ones((1, 8), int)}
    with pytest.raises(compiler.InputError, match="Call encode first"):
        Session(translator).call("decode", step)


def test_a_bundle_without_roles_gets_those_that_it_would_be_written_with(translator):
    stored = copy.deepcopy(translator.manifest)
    for program in stored["programs"]:
        del program["role"]
        for x in program["inputs"]:
            x.pop("handed_by", None), x.pop("from", None)
    assert checked_manifest(translator.path, stored) == translator.spec


@pytest.mark.parametrize(
    ("names", "roles"),
    [(["host"], ["forward"]), (["host", "main"], ["host", "forward"]), (["text", "image"], ["component"] * 2)],
)
def test_other_stored_bundles_get_their_roles(names, roles):
    bundle = compiler.load_bundle(FORMAT_1 / "stored/net/none/tosa")
    stored = bundle.manifest | {"programs": [bundle.manifest["programs"][0] | {"name": name} for name in names]}
    assert [program.role for program in checked_manifest(bundle.path, stored).programs] == roles


def test_the_decoder_honours_checks(tmp_path):
    keys = {"kv_cache": 8, "sequence_length": (4,), "target": "tosa", "verify": False}
    bundle = bundle_of(
        tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER), tiny.tokenizer(True), tmp_path, **keys
    )
    with editing(tmp_path) as manifest:  # an empty slot of the cache holds zeros, which count as false
        manifest["programs"][1]["outputs"][-1]["check"] = "it is too long"
    assert len(bundle.generate([5, 6], max_new_tokens=2)) == 2
    with pytest.raises(compiler.InputError, match="it is too long"):
        compiler.load_bundle(tmp_path).generate([5, 6], max_new_tokens=2)


def test_a_replayed_sample_keeps_to_the_limits(translator):
    encode = translator.specs["encode"]
    sample = next(stored_samples(translator.path, encode))
    with pytest.raises(compiler.InputError, match="input_ids holds"):
        list(replay(translator.runtime("encode"), encode, [{**sample, "input_ids": sample["input_ids"] + 10**6}]))


@pytest.mark.parametrize(("target", "keys"), [("tosa", {}), ("stablehlo", {"batch_size": "dynamic"})])
def test_a_loaded_bundle_keeps_its_model_or_fails(tmp_path, target, keys):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    used = compiler.convert(model, (x,), target=target, out_dir=tmp_path, verify=False, **keys)
    unused = compiler.load_bundle(tmp_path)
    used.run(input=x)
    compiler.convert(torch.nn.Linear(4, 4), (x,), target=target, out_dir=tmp_path, verify=False, **keys)
    x = torch.randn(40, 4) if keys else x  # another size is compiled anew
    np.testing.assert_allclose(used.run(input=x)["output_0"], model(x).detach(), atol=1e-5)
    with pytest.raises(compiler.InputError, match=r"converted again.*Load it again"):
        unused.run(input=x)


def test_tosa_prints_nothing_hides_nothing_and_leaves_no_file(capfd):
    bundle, x = compiler.load_bundle(FORMAT_1 / "stored/net/none/tosa"), np.ones((3, 6), np.float32)

    def call(_):
        os.write(1, b"x")
        return bundle.run(input=x)["output_0"].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(call, range(200)))) == 1
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "x" * 200
    assert not list(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{os.getpid()}_*"))


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        ({"dtype": "float32", "range": (-4, 4)}, [np.nan, 4.5], "holds 4.5"),
        ({"dtype": "float32"}, [np.inf, 1e300], "too large"),
        ({"dtype": "int8", "scale": 0.5, "zero_point": 0, "range": (0, 4)}, [-1.0, 0.0], "holds -1.0"),
    ],
)
def test_floats_keep_to_their_limits(total, annotation, value, message):
    program = total.specs["main"].but(inputs=[Input(name="x", shape=[2], **annotation)])
    assert checked_arguments(program, {"x": [0.0, 4.0]})
    with pytest.raises(compiler.InputError, match=message):
        checked_arguments(program, {"x": value})
