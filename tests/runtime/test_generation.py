import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from msgspec.structs import replace

from compiler.data import media
from compiler.errors import InputError, UnsupportedError
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.subjects import subject_from_transformers
from tests.tiny import build, run

CACHED = {"sequence_length": (5,), "kv_cache": 18}
PROMPT = [5, 17, 9, 40, 33, 8, 71, 12, 90, 55, 6, 21, 64, 30, 11, 99]


def language_model(model_type, sizes=tiny.DECODER, **more):
    model = build("AutoModelForCausalLM", model_type, sizes, strength=0.5, **more)
    model.generation_config.eos_token_id = None
    return model


def greedy(model, ids, count):
    ids = torch.tensor([ids])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return found[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def chat_tokenizer():
    tokenizer = tiny.tokenizer(causal=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}"
        "{% generation %}{{ m.role + ' ' + m.content + eos_token }}{% endgeneration %}{% endfor %}"
        "{{ 'and' if add_generation_prompt }}"
    )
    return tokenizer


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Rotary positions, grouped queries and a sliding window, two rows at a time."""
    model, folder = language_model("mistral", sliding_window=4), tmp_path_factory.mktemp("windowed")
    return model, bundle_of(model, chat_tokenizer(), folder, batch_size=(2,), **CACHED)


def test_the_signature(windowed):
    prefill, decode = windowed[1].manifest["programs"]
    caches = ["0.key", "0.value", "1.key", "1.value"]
    for program, name, count in ((prefill, "prefill", 5), (decode, "decode", 1)):
        assert program["name"] == name
        assert [(spec["name"], spec["shape"]) for spec in program["inputs"]] == [
            ("input_ids", [2, count]),
            ("position_ids", [2, count]),
            *((f"past.{cache}", [2, 2, 4 + 5 - 1, 4]) for cache in caches),  # the window and one prefill
        ]
        assert [spec["name"] for spec in program["outputs"]] == ["logits", *(f"present.{cache}" for cache in caches)]
    assert windowed[1].manifest["verification"]["generation"]["steps"] == 3


@pytest.mark.parametrize("length", [1, 5, 7, 16])
def test_tokens_match_transformers_up_to_a_full_cache(windowed, length):
    model, bundle = windowed
    assert bundle.generate(PROMPT[:length], max_new_tokens=19 - length) == greedy(model, PROMPT[:length], 19 - length)


def test_a_batch_of_unequal_prompts(windowed):
    model, bundle = windowed
    prompts = [PROMPT[:2], PROMPT[3:14], PROMPT[5:9]]
    assert bundle.generate(prompts, max_new_tokens=6) == [greedy(model, prompt, 6) for prompt in prompts]


def test_text_gives_text(windowed):
    (model, bundle), tokenizer = windowed, tiny.tokenizer(causal=True)
    expected = greedy(model, tokenizer("the river is").input_ids, 5)
    assert bundle.generate("the river is", max_new_tokens=5, return_ids=True) == expected
    assert bundle.generate("the river is", max_new_tokens=5).strip() == tokenizer.decode(expected, True)


def test_max_new_tokens_is_only_an_upper_limit(windowed):
    model, bundle = windowed
    expected = greedy(model, PROMPT, 2)
    found = bundle.generate(PROMPT, max_new_tokens=1000, eos_token_id=expected[-1])
    assert found == expected[: expected.index(expected[-1]) + 1]


def test_a_checkpoint_that_samples_is_followed(windowed, monkeypatch):
    (model, bundle), prompt = windowed, PROMPT[:3]
    monkeypatch.setattr(bundle._generator, "rules", replace(bundle._generator.rules, do_sample=True, temperature=50.0))
    drawn = {bundle.generate(prompt, max_new_tokens=1, seed=seed)[0] for seed in range(30)}
    assert len(drawn) > 10 and drawn <= set(model(torch.tensor([prompt])).logits[0, -1].topk(50).indices.tolist())
    for greedily in ({"do_sample": False}, {"temperature": 0}):
        assert bundle.generate(prompt, max_new_tokens=4, **greedily) == greedy(model, prompt, 4)


def test_running_past_the_cache_and_bad_prompts_are_errors(windowed):
    bundle = windowed[1]
    assert len(bundle.generate(PROMPT)) == 3
    with pytest.raises(InputError, match="would run past the cache of 18"):
        bundle.generate(PROMPT, max_new_tokens=4)
    with pytest.raises(InputError, match="prompt of 32 tokens"):
        bundle.generate(PROMPT * 2)
    with pytest.raises(InputError, match="empty"):
        bundle.generate("")
    with pytest.raises(InputError, match="input_ids holds 999"):
        bundle.generate([999])


def test_positions_may_come_in_any_order_and_differ_between_rows(windowed):
    model, bundle = windowed
    past = {s["name"]: np.zeros(s["shape"], np.float32) for s in bundle.manifest["programs"][0]["inputs"][2:]}
    positions = np.array([[3, 0, 4, 1, 2], [0, 1, 2, 4, 3]])
    logits = bundle.program("prefill")(input_ids=np.resize(PROMPT, 18)[positions], position_ids=positions, **past)
    expected = model(torch.tensor([PROMPT[:5]])).logits[0].detach().numpy()
    np.testing.assert_allclose(logits["logits"][0], expected[positions[0]], atol=1e-4)
    np.testing.assert_allclose(logits["logits"][1, :3], expected[:3], atol=1e-4)


def test_learned_positions_on_tosa_with_each_weight_stored_once(tmp_path):
    model = language_model("gpt2", tiny.TEXT)
    bundle = bundle_of(model, None, tmp_path, target="tosa", weights="external", **CACHED)
    assert bundle.generate(PROMPT[:7], max_new_tokens=12) == greedy(model, PROMPT[:7], 12)
    assert (tmp_path / "weights.safetensors").stat().st_size < 1.3 * 4 * model.num_parameters()


@pytest.mark.parametrize(
    ("recipe", "target"), [("int4-weight", "tosa"), ("int8-dynamic", "stablehlo"), ("int8-static", "tosa")]
)
def test_one_quantization_serves_both_programs(tmp_path, recipe, target):
    model = build("AutoModelForCausalLM", "llama", tiny.DECODER, hidden_size=32, num_hidden_layers=1)
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, quantize=recipe, target=target, **CACHED)
    assert bundle.status == "verified" and bundle.manifest["verification"]["generation"]["steps"] == 3
    for program in bundle.manifest["programs"]:
        assert any(op["type"] in ("i8", "ui8") for op in program["ops"])


@pytest.mark.parametrize(
    ("model_type", "sizes", "target"), [("t5", tiny.T5, "tosa"), ("bart", tiny.SEQ2SEQ, "stablehlo")]
)
def test_encoder_decoder_text(tmp_path, model_type, sizes, target):
    model = build("AutoModelForSeq2SeqLM", model_type, sizes, strength=0.5)
    model.generation_config.update(no_repeat_ngram_size=2, encoder_no_repeat_ngram_size=1)
    bundle = bundle_of(model, None, tmp_path, target=target, sequence_length=(8,), kv_cache=12)
    assert bundle.generate(PROMPT[:6], max_new_tokens=12) == greedy(model, PROMPT[:6], 12)
    encode, decode = bundle.manifest["programs"]
    assert [spec["name"] for spec in encode["outputs"]] == ["cross.0.key", "cross.0.value"]
    assert [spec["name"] for spec in decode["inputs"]][2:5] == ["attention_mask", "cross.0.key", "cross.0.value"]
    with pytest.raises(InputError, match="16 tokens, but the encoder takes 8"):
        bundle.generate(PROMPT)


def test_speech_with_a_detected_or_a_named_language(tmp_path):
    model, extractor = build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER, 0.5), tiny.whisper_extractor()
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": 2, "eos_token_id": 3, "pad_token_id": 0, "is_multilingual": True},
        lang_to_id={"<|en|>": 150, "<|fr|>": 151, "<|de|>": 152},
        task_to_id={"transcribe": 153, "translate": 154},
        forced_decoder_ids=[[1, None], [2, 153]],
        no_timestamps_token_id=159,
        suppress_tokens=list(range(20, 90)),
        begin_suppress_tokens=[3],
    )
    (tmp_path / "bundle").mkdir()
    processor = SimpleNamespace(feature_extractor=extractor, tokenizer=tiny.tokenizer())
    bundle = bundle_of(model, processor, tmp_path / "bundle", sequence_length=(4,), kv_cache=12)
    wave = media.synthetic_audio(7, 12000, 16000)
    soundfile.write(tmp_path / "a.wav", wave, 16000, "FLOAT")
    features = extractor(wave, sampling_rate=16000, return_tensors="pt").input_features
    for audio, choice in ((tmp_path / "a.wav", {}), (wave, {"language": "French"}), (wave, {"task": "translate"})):
        expected = model.generate(features, max_new_tokens=6, **choice)[0].tolist()
        assert bundle.generate(audio, max_new_tokens=6, return_ids=True, **choice) == expected
    with pytest.raises(InputError, match=r"lasts 1.5 s, but the encoder takes 1 s"):
        bundle.generate(np.tile(wave, 2))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [("gemma2", {**tiny.DECODER, "sliding_window": 3}), ("opt", {**tiny.TEXT, "ffn_dim": 8}), ("bloom", tiny.TEXT)],
)
def test_decode_samples_are_successive_steps_of_the_plain_model(model_type, sizes):
    model = language_model(model_type, sizes)
    prefill, decode = subject_from_transformers(model, None, Variant.of(**CACHED)).programs
    prompt = prefill.samples()[0][0][0, :4].tolist()
    fed = [int(sample[0]) for sample in decode.samples()]
    assert fed == greedy(model, prompt, 3)
    expected = model(torch.tensor([prompt + fed])).logits[:, -1:]
    torch.testing.assert_close(run(decode, decode.samples()[-1])["logits"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "more", "keys", "error", "message"),
    [
        ("gpt2", {}, {"kv_cache": 41}, InputError, "more than the positions"),
        ("gpt2", {}, {"kv_cache": 4}, InputError, "shorter than sequence_length"),
        ("gpt2", {}, {"batch_size": (1, 2)}, InputError, "must be one number"),
        ("openai-gpt", {}, {}, UnsupportedError, "keeps no cache"),
        ("gpt_neo", {"attention_types": [[["local"], 1]], "window_size": 3}, {}, UnsupportedError, "other logits"),
    ],
)
def test_what_a_fixed_cache_cannot_do_is_refused(model_type, more, keys, error, message):
    with pytest.raises(error, match=message):
        subject_from_transformers(language_model(model_type, tiny.TEXT, **more), None, Variant.of(**CACHED | keys))


@pytest.mark.parametrize(
    ("dtype", "target", "rows"),
    [
        ("int8", "stablehlo", 1),
        pytest.param("bfloat16", "stablehlo", 2, marks=pytest.mark.slow),
        pytest.param("float16", "tosa", 1, marks=pytest.mark.slow),
        pytest.param("int8", "tosa", 2, marks=pytest.mark.slow),
        pytest.param("bfloat16", "linalg", 1, marks=pytest.mark.slow),
    ],
)
def test_a_narrow_cache_and_the_last_logits(tmp_path, dtype, target, rows):
    model = language_model("llama", num_hidden_layers=1, head_dim=16)
    keys = {"cache_dtype": dtype, "cache_logits": "last", "target": target, "batch_size": (rows,)}
    bundle = bundle_of(model, tiny.tokenizer(causal=True), tmp_path, **CACHED, **keys)
    prefill = bundle.manifest["programs"][0]
    scales = [("past.0.key_scale", "float32", 1), ("past.0.value_scale", "float32", 1)] * (dtype == "int8")
    found = [(spec["name"], spec["dtype"], spec["shape"][-1]) for spec in prefill["inputs"][2:]]
    assert found == [("past.0.key", dtype, 16), ("past.0.value", dtype, 16), *scales]
    assert prefill["outputs"][0]["shape"] == [rows, 1, tiny.VOCABULARY]
    quality = bundle.manifest["model"]["generation"]["cache_quality"]
    assert quality["metric"] == "perplexity" and 0 < abs(quality["loss"]) < 0.02
    prompts = [PROMPT[:7], PROMPT[:3], PROMPT[:10]]
    assert bundle.generate(prompts, max_new_tokens=3) == [greedy(model, prompt, 3) for prompt in prompts]


@pytest.mark.slow
def test_a_narrow_cache_in_a_quantized_encoder_decoder(tmp_path):
    model = build("AutoModelForSeq2SeqLM", "bart", tiny.SEQ2SEQ)
    keys = {"sequence_length": (8,), "kv_cache": 12, "cache_dtype": "int8", "quantize": "int8-weight"}
    bundle = bundle_of(model, tiny.tokenizer(), tmp_path, **keys)
    assert bundle.status == "verified" and bundle.manifest["model"]["generation"]["cache_quality"]["loss"] < 0.02
    assert bundle.generate(PROMPT[:6], max_new_tokens=2) == greedy(model, PROMPT[:6], 2)


@pytest.mark.slow
def test_the_last_logits_of_a_model_that_counts_positions_itself(tmp_path):
    model = language_model("bloom", tiny.TEXT)
    bundle = bundle_of(model, None, tmp_path, cache_logits="last", **CACHED)
    assert bundle.generate(PROMPT[:7], max_new_tokens=4) == greedy(model, PROMPT[:7], 4)


def test_a_conversation_is_sampled_and_streamed(windowed):
    (model, bundle), tokenizer = windowed, chat_tokenizer()
    conversation = [{"role": "the", "content": "river"}, {"role": "a", "content": [{"type": "text", "text": "it is"}]}]
    ids = tokenizer.apply_chat_template(
        [conversation[0], {"role": "a", "content": "it is"}], add_generation_prompt=True
    )
    assert bundle.generate(conversation, max_new_tokens=5, return_ids=True) == greedy(model, ids["input_ids"], 5)
    options = {"max_new_tokens": 8, "temperature": 3.0, "top_p": 0.9}
    texts = [bundle.generate(conversation, seed=seed, **options) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    pieces = list(bundle.stream(conversation, seed=1, **options))
    assert len(pieces) > 1 and "".join(pieces) == texts[0]
    assert list(bundle.stream(PROMPT[:3], max_new_tokens=4, temperature=5, top_k=1)) == greedy(model, PROMPT[:3], 4)


def test_a_bare_prompt_that_ends_at_once_gets_a_hint(windowed, monkeypatch, caplog):
    bundle = windowed[1]
    first = bundle.generate("the river", max_new_tokens=1, return_ids=True)
    monkeypatch.setattr(bundle._generator, "rules", replace(bundle._generator.rules, end_token_ids=first))
    assert bundle.generate("the river", return_ids=True) == first
    assert "give it a conversation" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": 1, "top_p": 0}, "top_p must be"),
        ("a", {"temperature": 1, "top_k": 1.5}, "top_k must be"),
        ("a", {"beams": 2}, "no option beams"),
        ("a", {"num_beams": 0}, "num_beams must be"),
        ("a", {"forced_eos_token_id": 999}, "favours the token 999"),
        ("a", {"suppress_tokens": "a"}, "not valid.*suppress_tokens"),
        ("a", {"penalty_alpha": 0.5}, "does not have penalty_alpha"),
        ("a", {"language": "fr"}, "no language 'fr'"),
        ("a\ud800", {}, "not valid Unicode"),
        ([{"content": "a"}], {}, "needs a role"),
        ([{"role": "tool", "content": "a"}], {}, "refuses this conversation: no tools"),
        ([{"role": "a", "content": [{"type": "image", "image": media.synthetic_image(0)}]}], {}, "takes no images"),
        (["a", "b"], {}, "stream takes one prompt"),
    ],
)
def test_bad_options_and_conversations_are_errors_before_the_first_piece(windowed, prompt, options, message):
    with pytest.raises(InputError, match=message):
        windowed[1].stream(prompt, **options)


def test_text_generation_needs_no_torch_transformers_or_mlir(windowed):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'torch_mlir', 'PIL']))\n"
        "import compiler\n"
        "print(compiler.load_bundle(sys.argv[1]).generate([{'role': 'a', 'content': 'river'}], max_new_tokens=3))"
    )
    done = subprocess.run([sys.executable, "-c", script, windowed[1].path], capture_output=True, text=True, check=False)
    expected = windowed[1].generate([{"role": "a", "content": "river"}], max_new_tokens=3)
    assert done.stdout == f"{expected}\n", done.stderr
