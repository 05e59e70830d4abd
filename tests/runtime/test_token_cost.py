"""A token reads its own experts and the filled part of its cache."""

import re

import numpy as np
import pytest
import torch

from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.runtime.test_generation import PROMPT, greedy, language_model

EXPERTS = {**tiny.DECODER, "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
EXPERTS |= {"num_local_experts": 7, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("recipe", "target"),
    [
        ("none", "stablehlo"),
        ("int4-weight", "stablehlo"),
        pytest.param("int8-weight", "stablehlo", marks=pytest.mark.slow),
        pytest.param("mxfp4-weight", "stablehlo", marks=pytest.mark.slow),
        pytest.param("int8-weight", "tosa", marks=pytest.mark.slow),
        pytest.param("none", "tosa", marks=pytest.mark.slow),
    ],
)
def test_a_step_computes_only_with_its_own_experts(tmp_path, recipe, target):
    model = tiny.build("AutoModelForCausalLM", "mixtral", EXPERTS, strength=0.05, eos_token_id=None)
    keys = {"quantize": recipe, "target": target, "weights": "external", "sequence_length": (4,), "kv_cache": 12}
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, **keys)
    assert bundle.status == "verified"
    lines = (tmp_path / "decode.mlir").read_text().splitlines()
    computed = [line for line in lines if re.match(r"\s*%\w+ = \"?\w+\.(?!reshape|const)", line)]
    # An op's result is the last type of its line.
    largest = max(np.prod([*map(int, re.findall(r"(\d+)x", line.rpartition("tensor<")[2]))]) for line in computed)
    assert largest <= 2 * 256 * 128
    bytes_each = {"none": 4, "int8-weight": 1, "int4-weight": 0.6, "mxfp4-weight": 0.6}[recipe]
    assert (tmp_path / "weights.safetensors").stat().st_size < 1.3 * bytes_each * model.num_parameters()
    if recipe != "none" and target == "stablehlo":  # no chosen expert is widened as a whole
        assert not [line for line in computed if re.search(r"[<x]128x(128|256)xf32", line)]
    if recipe == "none":
        assert bundle.generate(PROMPT[:6], max_new_tokens=6) == greedy(model, PROMPT[:6], 6)


@pytest.mark.parametrize(
    "keys", [{}, pytest.param({"cache_dtype": "int8", "batch_size": (2,)}, marks=pytest.mark.slow)]
)
def test_attention_stops_after_the_filled_slots(tmp_path, keys):
    model = language_model("llama", num_hidden_layers=1, head_dim=16, max_position_embeddings=768)
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, sequence_length=(64,), kv_cache=768, **keys)
    ids = np.random.default_rng(0).integers(5, 99, 766).tolist()
    for length in (3, 254, 766) if not keys else (254,):
        assert bundle.generate(ids[:length], max_new_tokens=3) == greedy(model, ids[:length], 3)

    (decode,) = bundle.with_role("decode")
    past = {x.name: np.zeros(x.shape, x.dtype) for x in decode.inputs[2:]}
    for array in (x for x in past.values() if x.dtype == np.float32):
        array[:, :, 256:] = np.nan  # would spoil a product, even with a weight of zero
    rows = decode.inputs[0].shape[0]
    logits = bundle.program("decode")(input_ids=[[7]] * rows, position_ids=[[0]] * rows, **past)["logits"]
    np.testing.assert_allclose(logits[:1], model(torch.tensor([[7]])).logits.detach(), atol=0.1 if keys else 1e-4)
