"""Tiny checkpoints that are wide enough to quantize, and the comparison with the library that wrote one."""

import json

import pytest
import torch

from compiler.common.agreement import sqnr
from compiler.conversion import capture_program
from compiler.graph.interpreter import run
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import written
from tests.support import TARGETS

WIDE = {**tiny.DECODER, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 1}


def on_targets(names, quick):
    """Each case on each target. Only the `quick` ones are in `make test`, on one target each."""
    fast = {(name, TARGETS[index % 2]) for index, name in enumerate(quick)}
    cases = [(name, target) for name in names for target in TARGETS]
    return [pytest.param(*case, marks=() if case in fast else pytest.mark.slow) for case in cases]


def float_model(model_type="llama", **sizes):
    return tiny.build("AutoModelForCausalLM", model_type, WIDE, strength=0.05, **sizes)


def float_checkpoint(folder, model_type="llama", **sizes):
    return tiny.saved(folder / "float", float_model(model_type, **sizes), tiny.tokenizer(causal=True))


def load(folder, length=8, **keys):
    return load_subject(folder, Variant.of(id=str(folder), sequence_length=(length,), **keys))


def converted(folder, target, length=8, **keys):
    variant = Variant.of(id=str(folder), sequence_length=(length,), target=target, **keys)
    (folder / "bundle").mkdir()
    return written(load_subject(folder, variant), variant, folder / "bundle")


def edit_json(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def assert_computes(folder, model, floor=100, captured=False, **keys):
    """The checkpoint gives the model's logits: as it is loaded or, which takes longer, as it is captured."""
    subject = load(folder, **keys)
    program = subject.calibration_program
    with torch.no_grad():
        expected = model.eval()(**dict(zip(program.input_names, program.example, strict=True))).logits
        actual = run(capture_program(program), program.example) if captured else program.module(*program.example)
    assert sqnr(expected.float().numpy(), actual["logits"].numpy()) >= floor
    return subject


def assert_converts(folder, model, target, floor=100, **keys):
    """The checkpoint becomes a verified bundle that gives the model's logits."""
    bundle = converted(folder, target, **keys)
    ids = torch.randint(5, tiny.VOCABULARY, (1, 8), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = model.eval()(input_ids=ids).logits
    actual = bundle.run(input_ids=ids, attention_mask=torch.ones_like(ids))["logits"]
    assert bundle.status == "verified" and sqnr(expected.float().numpy(), actual) >= floor
    return bundle
