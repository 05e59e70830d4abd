"""Language models with int8-integer and `kv_cache`."""

import numpy as np
import pytest
import torch

from compiler.common.agreement import sqnr
from tests import tiny
from tests.runtime.bundles import bundle_of

KEYS = {"quantize": "int8-integer", "target": "tosa", "sequence_length": (6,), "kv_cache": 16, "max_loss": None}
U85 = "ethos-u85-256"
CASES = {
    "rotary": ("llama", {"npu": U85}, "int8"),
    "widened": ("llama", {"npu": U85, "keep_float": ("*",)}, "int16"),
    "learned_positions": ("gpt2", {"npu": U85}, "int8"),
    "no_device": ("llama", {}, "int8"),
}


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c == "rotary" else pytest.mark.slow) for c in CASES])
def test_prefill_and_decode_share_an_integer_cache(case, tmp_path):
    model_type, keys, dtype = CASES[case]
    model = tiny.build("AutoModelForCausalLM", model_type, tiny.DECODER)
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, **KEYS, **keys)
    programs = bundle.manifest["programs"]
    assert (bundle.status, bundle.manifest["tosa"]["profiles"]) == ("verified", ["pro_int"])
    assert all(("npu" in program) == ("npu" in keys) for program in programs)
    ends = [spec for p in programs for spec in (*p["inputs"], *p["outputs"]) if spec["name"].endswith(".0.key")]
    assert len(ends) == 4
    assert {(spec["dtype"], spec["scale"], spec["zero_point"]) for spec in ends} == {
        (dtype, ends[0]["scale"], ends[0]["zero_point"])
    }

    ids, positions = np.array([[5, 17, 9, 40, 33, 8, 71, 12, 90]]), np.arange(9)[None]
    past = {spec["name"]: np.zeros(spec["shape"], dtype) for spec in programs[0]["inputs"][2:]}
    logits = []
    for name, part in [("prefill", slice(0, 6)), *(("decode", slice(at, at + 1)) for at in range(6, 9))]:
        outputs = bundle.program(name)(input_ids=ids[:, part], position_ids=positions[:, part], **past)
        past = {key: outputs[key.replace("past", "present")] for key in past}
        logits.append(outputs["logits"])
    with torch.no_grad():
        expected = model(torch.tensor(ids)).logits.numpy()
    assert sqnr(expected[:, 6:], np.concatenate(logits[1:], 1)) > (28 if dtype == "int16" else 18)
    assert len(bundle.generate([5, 17, 9], max_new_tokens=4)) <= 4
