"""The rules of decoding and the tokenizer, against transformers' own."""

import inspect
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, decoders, models
from tokenizers import Tokenizer as Backend

from compiler.common import generation_settings
from compiler.common.generation_settings import decoder_prompt
from compiler.errors import InputError
from compiler.generation.decoding_rules import decoding_rules
from compiler.runtime.decoding import Row, Sampler, next_scores
from compiler.runtime.tokenizer import Tokenizer
from tests import tiny

TOKENS = st.lists(st.integers(0, 4), min_size=1, max_size=6)
SETTINGS = {
    "repetition_penalty": st.just(1.7),
    "encoder_repetition_penalty": st.just(1.3),
    "no_repeat_ngram_size": st.integers(1, 3),
    "encoder_no_repeat_ngram_size": st.integers(1, 3),
    "bad_words_ids": st.lists(TOKENS.map(lambda word: word[:2]), min_size=1, max_size=3),
    "sequence_bias": st.just([[[1], 0.5], [[2, 4], -2.0]]),
    "min_length": st.integers(1, 8),
    "forced_bos_token_id": st.just(5),
    "forced_eos_token_id": st.just(6),
    "exponential_decay_length_penalty": st.just((1, 1.5)),
    "suppress_tokens": st.just([0]),
    "begin_suppress_tokens": st.just([1]),
}
CUT_OFFS = {
    "temperature": st.floats(0.1, 3),
    "top_p": st.floats(0.05, 1),
    "min_p": st.floats(0.001, 0.5),
    "typical_p": st.floats(0.05, 0.99),
    "epsilon_cutoff": st.floats(0.001, 0.3),
    "eta_cutoff": st.floats(0.001, 0.3),
}


def rules_of(warnings=None, **stated):
    model = SimpleNamespace(generation_config=transformers.GenerationConfig(**stated))
    return decoding_rules(model, 99, None, [] if warnings is None else warnings)


@pytest.fixture(scope="module")
def whisper():
    return tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(TOKENS, TOKENS, st.integers(0, 3), st.fixed_dictionaries({}, optional=SETTINGS), st.integers(0, 99))
def test_each_rule_is_that_of_transformers(whisper, prompt, source, count, stated, seed):
    random, config = np.random.default_rng(seed), transformers.GenerationConfig(eos_token_id=7, **stated)
    logits, tokens = random.standard_normal(8, np.float32), prompt + random.integers(0, 5, count).tolist()
    config.max_length, config._eos_token_tensor = len(prompt) + 4, torch.tensor([7])
    processors = whisper._get_logits_processor(config, len(prompt), torch.tensor([source]), device="cpu")
    expected = processors(torch.tensor([tokens]), torch.tensor(logits)[None])[0].nan_to_num(-np.inf, neginf=-np.inf)
    found = next_scores(logits, Row(tokens, source, 4, count), rules_of(eos_token_id=7, **stated))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.fixed_dictionaries({"top_k": st.integers(0, 25)}, optional=CUT_OFFS), st.integers(0, 99))
def test_sampling_has_the_probabilities_of_transformers(whisper, stated, seed):
    logits = np.random.default_rng(seed).standard_normal(20, np.float32)
    config = transformers.GenerationConfig(do_sample=True, **stated)
    config._eos_token_tensor = None
    warpers = whisper._get_logits_processor(config, 1, None, device="cpu")
    expected = warpers(None, torch.tensor(logits).double()[None]).softmax(-1)[0]
    sampler = Sampler(rules_of(do_sample=True, **stated))
    np.testing.assert_allclose(sampler.probabilities(logits), expected, atol=1e-7)


@pytest.mark.parametrize("forced", [None, [[1, None], [2, 154]], [[1, 151], [2, 153], [3, 159]]])
def test_whisper_opens_as_in_transformers(whisper, forced, monkeypatch):
    monkeypatch.setattr(whisper, "detect_language", lambda **_: torch.tensor([-1]))
    tokens = {"lang_to_id": {"<|en|>": 150, "<|hi|>": 151}, "task_to_id": {"transcribe": 153, "translate": 154}}
    tokens |= {"decoder_start_token_id": 2, "no_timestamps_token_id": 159, "forced_decoder_ids": forced}
    choices = list(itertools.product([None, "hindi", "<|en|>", "HI"], [None, "translate"]))
    for (language, task), (asked_language, asked_task) in itertools.product(choices, choices):
        whisper.generation_config = config = transformers.GenerationConfig(**tokens, language=language, task=task)
        found = decoder_prompt(decoding_rules(whisper, 9, 2, []), asked_language, asked_task)
        config.language, config.task, config.return_timestamps = asked_language or language, asked_task or task, False
        expected = whisper._retrieve_init_tokens(None, 1, config, whisper.config, 0, {})[0].tolist()
        assert [-1 if token is None else token for token in found] == expected


def test_every_setting_of_transformers_is_sorted():
    names = [name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")]
    source = inspect.getsource(inspect.getmodule(decoding_rules))
    assert [name for name in names if f'"{name}"' not in source and name not in generation_settings.SETTINGS] == []


def test_settings_that_are_not_followed_are_named():
    warnings = []
    rules = rules_of(warnings, num_beams=4, penalty_alpha=0.5, own_idea=1, use_cache=True, typical_p=1.0)
    assert (rules.search, rules.unsupported) == (["num_beams"], ["penalty_alpha"])
    assert [text.split(",")[0].removeprefix("the generation config has ") for text in warnings] == [
        "penalty_alpha",
        "own_idea",
    ]
    with pytest.raises(InputError, match="repetition_penalty"):
        rules_of(repetition_penalty="much")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Two of bytes, whose characters come in pieces, and one of words, whose spaces are cleaned up."""
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["it's the old river"], vocab_size=270, min_frequency=1, show_progress=False)
    words = tiny.tokenizer()
    words.add_tokens(["'", "s", "n't"])
    words.clean_up_tokenization_spaces = words.init_kwargs["clean_up_tokenization_spaces"] = True
    vocabulary = {token: at for at, token in enumerate(["i", "t", " ", *(f"<0x{byte:02X}>" for byte in range(256))])}
    fallback = Backend(models.BPE(vocabulary, [], byte_fallback=True))
    fallback.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    of_bytes = [transformers.PreTrainedTokenizerFast(tokenizer_object=each) for each in (backend._tokenizer, fallback)]
    originals = [*of_bytes, words]
    return [(each, Tokenizer(tiny.saved(tmp_path_factory.mktemp("tokenizer"), each))) for each in originals]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(["it", " ", "'", "s", " n't", ".", ",", "é", "🙂", " the"]), max_size=9).map("".join))
def test_the_tokenizer_is_that_of_transformers_and_never_takes_back_settled_text(tokenizers, text):
    for original, tokenizer in tokenizers:
        ids = tokenizer.encode(text)
        whole = tokenizer.decode(ids)
        assert ids == original(text).input_ids and whole == original.decode(ids, skip_special_tokens=True)
        assert all(whole.startswith(tokenizer.settled(tokenizer.decode(ids[:end]))) for end in range(len(ids)))


def test_a_cut_character_takes_no_other_with_it(tokenizers):
    for _, tokenizer in tokenizers[:2]:
        ids = tokenizer.encode("é🙂🙂")
        assert tokenizer.decode(ids[:-1]) == "é🙂\N{REPLACEMENT CHARACTER}"
        assert tokenizer.decode(ids[1:]) == "\N{REPLACEMENT CHARACTER}🙂🙂"


def test_a_tokenizer_that_was_saved_cutting_cuts_nothing(tmp_path):
    backend = Backend.from_file(str(tiny.saved(tmp_path, tiny.tokenizer(causal=True)) / "tokenizer.json"))
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer(tmp_path).encode("the old river")) == 3
