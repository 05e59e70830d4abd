"""transformers' `generate` on a bundle, against the same call on the model."""

import copy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import compiler
from compiler.data.media import synthetic_audio, synthetic_image
from compiler.errors import InputError
from tests import tiny
from tests.runtime import multimodal
from tests.runtime.bundles import bundle_of

PADDED = {
    "input_ids": torch.tensor([[0, 0, 0, 5, 17, 9], [40, 33, 8, 71, 12, 90]]),
    "attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6]),
}
PROMPT = [40, 33, 8, 71, 12, 90]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """Its checkpoint asks for beams."""
    model = tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER, 0.5, num_hidden_layers=1)
    model.generation_config.num_beams = 3
    keys = {"sequence_length": (4,), "kv_cache": 16, "verify": False}
    return model, bundle_of(model, tiny.tokenizer(causal=True), tmp_path_factory.mktemp("chat"), **keys)


def seeded(call, *args, **options):
    torch.manual_seed(1)
    return call(*args, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 2, "repetition_penalty": 1.3},
        {"num_beams": 1, "use_cache": False},
        {"num_beams": 1, "do_sample": True, "temperature": 2.0, "num_return_sequences": 2},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor(range(10, 150))]},
        {"num_beams": 1, "guidance_scale": 2.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_padded_batch_gets_the_models_tokens(chat, options):
    models = chat[0], chat[1].as_transformers()
    expected, found = (seeded(each.generate, **PADDED, max_new_tokens=6, **options) for each in models)
    assert found.tolist() == expected.tolist()


@torch.no_grad()
def test_forward_gives_every_logit_and_a_cache_to_go_on_from(chat):
    model, adapted, ids = chat[0], chat[1].as_transformers(), torch.tensor([PROMPT])
    expected, first = model(ids).logits, adapted(ids[:, :4])
    torch.testing.assert_close(first.logits, expected[:, :4], atol=1e-4, rtol=1e-4)
    adapted(torch.tensor([[7, 7]]), cache=copy.deepcopy(first.cache))
    torch.testing.assert_close(adapted(ids[:, 4:], cache=first.cache).logits, expected[:, 4:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 20, "min_new_tokens": 20}, "past the cache of 16"),
        ({"output_attentions": True}, "give no attentions"),
        ({"prompt_lookup_num_tokens": 2}, "Leave it out"),
        ({"inputs_embeds": torch.zeros(2, 6, 16)}, "Give input_ids"),
        ({"pixel_values": torch.zeros(2, 3, 4, 4)}, "takes only input_ids"),
        ({"position_ids": torch.arange(6).repeat(2, 1) + 1}, "position_ids"),
    ],
)
def test_what_the_programs_cannot_do_is_refused(chat, options, message):
    with pytest.raises(InputError, match=message):
        chat[1].as_transformers().generate(**PADDED, **options)


def test_generate_and_stream_follow_the_checkpoints_beams(chat):
    model, bundle = chat

    def expected(**options):
        return model.generate(torch.tensor([PROMPT]), max_new_tokens=8, **options)[0, len(PROMPT) :].tolist()

    assert expected() != expected(num_beams=1)
    assert bundle.generate([PROMPT] * 2, max_new_tokens=8) == [expected()] * 2
    assert list(bundle.stream(PROMPT, max_new_tokens=8, repetition_penalty=2.0)) == expected(repetition_penalty=2.0)
    assert bundle.generate(PROMPT, max_new_tokens=8, num_beams=1) == expected(num_beams=1)
    assert "".join(bundle.stream("the river")) == bundle.generate("the river")


def test_beams_without_torch_say_what_to_install(chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "compiler.adapter.search", None)
    monkeypatch.delattr("compiler.adapter.search", raising=False)
    with pytest.raises(InputError, match=r"num_beams needs transformers and torch.*num_beams=1"):
        compiler.load_bundle(chat[1].path).generate(PROMPT)


def test_the_text_generation_pipeline_streams(chat, capsys):
    model, bundle, tokenizer = *chat, tiny.tokenizer(causal=True)
    options = {"max_new_tokens": 5, "do_sample": False, "num_beams": 1}
    expected = transformers.pipeline("text-generation", model, tokenizer=tokenizer)("the old", **options)
    assert bundle.pipeline()("the old", streamer=transformers.TextStreamer(tokenizer), **options) == expected
    assert capsys.readouterr().out.split()[-1] == expected[0]["generated_text"].split()[-1]


@pytest.mark.slow
def test_an_encoder_decoder_with_beams_and_padding(tmp_path):
    model = tiny.build("AutoModelForSeq2SeqLM", "bart", tiny.SEQ2SEQ, 0.5)
    model.generation_config.update(num_beams=3, encoder_no_repeat_ngram_size=2, length_penalty=2.0, max_length=9)
    keys = {"sequence_length": (8,), "kv_cache": 12, "batch_size": (2,), "verify": False}
    bundle, given = bundle_of(model, tiny.tokenizer(), tmp_path, **keys), {n: x.flip(1) for n, x in PADDED.items()}
    assert bundle.as_transformers().generate(**given).tolist() == model.generate(**given).tolist()
    assert bundle.generate(PROMPT) == model.generate(torch.tensor([PROMPT]))[0, 1:].tolist()
    given["decoder_input_ids"] = torch.tensor([[2, 7, 8]] * 2)
    torch.testing.assert_close(bundle.as_transformers()(**given).logits, model(**given).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="no pipeline for text2text-generation"):
        bundle.pipeline()


@pytest.mark.slow
def test_long_speech_with_timestamps(tmp_path):
    model = tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER, 0.5, vocab_size=211)
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": 2, "eos_token_id": 3, "pad_token_id": 3, "is_multilingual": True},
        lang_to_id={"<|en|>": 150, "<|fr|>": 151},
        task_to_id={"transcribe": 153, "translate": 154},
        no_timestamps_token_id=159,
        max_length=16,
    )
    extractor = tiny.whisper_extractor()
    processor = SimpleNamespace(feature_extractor=extractor, tokenizer=tiny.tokenizer())
    bundle, wave = (
        bundle_of(model, processor, tmp_path, sequence_length=(4,), kv_cache=40, verify=False),
        synthetic_audio(7, 40000, 16000),
    )
    options = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
    given = {**extractor([wave, wave[:24000]], sampling_rate=16000, **options), "return_timestamps": True}
    for more in ({"num_beams": 2}, {"no_speech_threshold": 0.9, "logprob_threshold": -9.0, "temperature": 0.0}):
        assert bundle.as_transformers().generate(**given, **more).tolist() == model.generate(**given, **more).tolist()
    short = extractor(wave[:9000], sampling_rate=16000, return_tensors="pt").input_features
    found = bundle.generate(wave[:9000], num_beams=2, language="fr", return_ids=True)
    assert found == model.generate(short, num_beams=2, language="fr")[0].tolist()
    assert bundle.as_transformers().generate(short, return_dict_in_generate=True).sequences.shape[0] == 1
    with pytest.raises(InputError, match="times of segments"):
        bundle.as_transformers().generate(short, return_token_timestamps=True)


@pytest.mark.slow
@pytest.mark.parametrize("build", [multimodal.llava, multimodal.gemma3])
def test_pictures_with_beams_and_in_their_pipeline(tmp_path, build):
    model, processor = build()
    bundle = bundle_of(model, processor, tmp_path, sequence_length=(16,), kv_cache=48, verify=False)

    def asking(text, *seeds):
        pictures = [{"type": "image", "image": synthetic_image(seed, (20, 30))} for seed in seeds]
        return [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}]

    processor.tokenizer.padding_side = "left"
    form = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template([asking("a", 1), asking("the old river", 2)], padding=True, **form)
    options = {"max_new_tokens": 4, "num_beams": 2}
    assert np.array_equal(bundle.as_transformers().generate(**batch, **options), model.generate(**batch, **options))
    two = asking("a", 1, 2)
    expected = transformers.pipeline("image-text-to-text", model, processor=processor)(text=two, max_new_tokens=4)
    found = bundle.pipeline(task="image-text-to-text")(text=two, max_new_tokens=4)
    assert found[0]["generated_text"][-1] == expected[0]["generated_text"][-1]
