"""The benchmark's faults, in a tiny BERT: a quick slice, and all of them among the slow tests."""

from functools import cache

import pytest

from benchmarks.faults import Trials, bert_places, float_faults, integer_faults
from compiler.spec.recipes import INTEGER, RECIPES
from compiler.spec.variant import Variant
from tests import tiny
from tests.subjects import subject_from_transformers

PLACES = bert_places(0)
QUICK = {
    "fp16": ["dropped bias"],
    "int8-dynamic": ["zero point off by one", "GELU by sigmoid"],
    "int8-static": ["truncation", "ignored mask"],
    INTEGER.name: ["dropped bias", "zero point off by one", "truncation", "GELU by sigmoid", "ignored mask"],
}
FOUR_BITS = [
    (recipe, target, fault)
    for recipe, target, own in [
        ("mxfp4-weight", "stablehlo", "swapped heads"),
        ("w4a8-dynamic", "tosa", "zero point off by one"),
        ("w4a8-integer", "tosa", "truncation"),
    ]
    for fault in (None, "dropped bias", "scale 5% off", "zeroed channel", own)
]
# In this model they change the result by less than a float program may differ.
TOO_SMALL = ("GELU by tanh", "epsilon 1e-5")


@cache
def trials(recipe):
    variant = Variant.of(quantize=recipe, max_loss=None, sequence_length=(12,))
    # Shorter rows would be stored in int8.
    sizes = tiny.TEXT if recipe in QUICK else tiny.TEXT | {"hidden_size": 32, "intermediate_size": 64}
    subject = subject_from_transformers(tiny.build("AutoModel", "bert", sizes), tiny.tokenizer(), variant)
    return Trials(subject, variant, PLACES, explains=True)


def cases():
    yield from (pytest.param(*case, marks=pytest.mark.slow) for case in FOUR_BITS)
    for recipe, quick in QUICK.items():
        faults = integer_faults(PLACES) if RECIPES[recipe].integer_only else float_faults(PLACES, RECIPES[recipe])
        for target in ["tosa"] if RECIPES[recipe].integer_only else ["tosa", "stablehlo"]:
            for fault in [None, *(fault for fault in faults if fault not in TOO_SMALL)]:
                is_quick = target == "tosa" and fault in quick
                yield pytest.param(recipe, target, fault, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("recipe", "target", "fault"), list(cases()))
def test_only_the_sound_program_is_verified(recipe, target, fault):
    error = trials(recipe).outcome(target, fault)
    assert error is None if fault is None else "PyTorch" in error
    if RECIPES[recipe].activations:  # the trials leave out the search for a fault in a float program
        assert fault is None or "encoder.layer.0" in error
