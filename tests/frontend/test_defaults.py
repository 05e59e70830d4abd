"""An id alone gives programs that do the model's task, and the run's table says where they do less."""

import pytest
import torch
import transformers

from compiler.loading import load_subject
from compiler.spec.defaults import limits_of
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of, written

LLAMA = tiny.DECODER | {"num_hidden_layers": 1}


def shapes(folder, model, *processors, **keys):
    subject = load_subject(tiny.saved(folder, model, *processors), Variant.of(**keys))
    rules = subject.facts.generation
    return {each.name: each.example[0].shape[-1] for each in subject.programs}, rules and rules.cache_length


@pytest.mark.parametrize(
    ("positions", "keys", "expected"),
    [
        (4096, {}, ({"prefill": 128, "decode": 1}, 2048)),
        (40, {}, ({"prefill": 40, "decode": 1}, 40)),
        (4096, {"kv_cache": 20}, ({"prefill": 20, "decode": 1}, 20)),
        (4096, {"sequence_length": (128,)}, ({"main": 128}, None)),
        (4096, {"batch_size": (1,)}, ({"main": 128}, None)),
        (40, {"outputs": ("logits",)}, ({"main": 40}, None)),
    ],
    ids=str,
)
def test_a_decoder(tmp_path, positions, keys, expected):
    model = tiny.build("AutoModelForCausalLM", "llama", LLAMA, max_position_embeddings=positions)
    assert shapes(tmp_path, model, **keys) == expected


def test_encoder_decoders_and_encoders(tmp_path):
    bart = tiny.build("AutoModelForSeq2SeqLM", "bart", tiny.SEQ2SEQ, max_position_embeddings=600)
    assert shapes(tmp_path / "bart", bart) == ({"encode": 512, "decode": 1}, 600)
    whisper = tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER)
    assert shapes(tmp_path / "whisper", whisper, tiny.whisper_extractor()) == ({"encode": 100, "decode": 1}, 40)
    roberta = tiny.build("AutoModel", "roberta", tiny.TEXT, pad_token_id=1)
    assert shapes(tmp_path / "roberta", roberta) == ({"main": 38}, None)


def test_a_model_that_cannot_have_a_cache_gets_one_pass_and_says_why(tmp_path):
    tiny.saved(tmp_path, tiny.build("AutoModelForSeq2SeqLM", "t5", tiny.T5))
    subject = load_subject(tmp_path, Variant.of(quantize="int8-integer"))
    assert [program.name for program in subject.programs] == ["main"]
    assert "cannot generate. With a cache: " in subject.warnings[0]


@pytest.mark.slow
def test_an_id_alone_generates_with_its_weights_stored_once(tmp_path):
    folder = tiny.saved(tmp_path / "model", tiny.build("AutoModelForCausalLM", "llama", LLAMA), tiny.tokenizer(True))
    bundles = {}
    for weights in (None, "embedded"):
        variant = Variant.of(weights=weights)
        (tmp_path / str(weights)).mkdir()
        bundles[weights] = written(load_subject(folder, variant), variant, tmp_path / str(weights))
        assert [program.weights is None for program in bundles[weights].spec.programs] == [weights == "embedded"] * 2
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([[9, 8]]), max_new_tokens=5
    )
    assert bundles[None].generate([9, 8], max_new_tokens=5) == expected[0, 2:].tolist()
    assert limits_of(bundles[None].spec) == []


def test_the_limits_of_one_short_pass(tmp_path):
    model = tiny.build("AutoModelForCausalLM", "llama", LLAMA)
    bundle = bundle_of(model, None, tmp_path, target="tosa", sequence_length=(8,))
    assert limits_of(bundle.spec) == ["cannot generate", "takes 8 of 40 tokens"]
