"""`predict` gives what the model's own library gives for each input alone, or says why it cannot."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import compiler
from compiler.data import media
from compiler.errors import InputError
from compiler.loading import load_subject
from compiler.runtime.timm_transform import TimmTransform
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of, written

slow = pytest.mark.slow
TEXTS = ["it was", "the river is in the north of the city", "she is in the water", "a", "he was in the north"]
PAIRS = [(text, other) for text, other in zip(TEXTS, TEXTS[2:], strict=False)]


def converted(folder, target="tosa", **keys):
    variant, out = Variant.of(id=str(folder), target=target, **keys), folder.with_name("bundle")
    out.mkdir()
    return written(load_subject(folder, variant), variant, out)


def assert_each_alone(predictions, model, inputs):
    for number, given_alone in enumerate(inputs):
        for name, expected in model(**given_alone).items():
            if name in predictions:
                np.testing.assert_allclose(predictions[name][number], expected[0].detach(), atol=2e-5, rtol=1e-4)
    assert {len(values) for values in predictions.values()} == {len(inputs)}


def assert_predicts_texts(bundle, model, tokenizer, texts):
    alone = [tokenizer(*([text] if isinstance(text, str) else text), return_tensors="pt") for text in texts]
    assert_each_alone(bundle.predict(texts), model, alone)


@pytest.fixture(scope="module")
def encoder():
    return tiny.build("AutoModel", "bert", tiny.TEXT)


@pytest.fixture(scope="module")
def buckets(encoder, tmp_path_factory):
    # The hidden size is 16 too, so the pooled output has an axis that only looks like the sequence.
    sizes = {"batch_size": (2,), "sequence_length": (6, 16)}
    return bundle_of(encoder, tiny.tokenizer(), tmp_path_factory.mktemp("buckets"), target="tosa", **sizes)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*TEXTS, PAIRS[0], list(PAIRS[2])]), min_size=1, max_size=7))
def test_texts_and_pairs_in_any_order(buckets, encoder, texts):
    assert_predicts_texts(buckets, encoder, tiny.tokenizer(), texts)


def test_values_of_one_shape_are_stacked(buckets):
    found = buckets.predict(iter(TEXTS[:1] * 3))
    assert found["pooler_output"].shape == (3, 16) and isinstance(found["last_hidden_state"], list)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("it was", "takes a list of inputs, not a str"),
        ([], "list of inputs is empty"),
        (["it was", " "], "input 1 has an empty text"),
        (["it", None], "input 1 is a NoneType"),
        ([("a", "b", "c")], "input 0 is a tuple"),
        (["it", "it " * 15], "input 1 has 17 tokens, and the bundle takes 16.*sequence_length"),
        (["it " * 10**6], "3000000 characters.*sequence_length"),
        (["\ud800"], "input 0 is not valid Unicode"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_inputs_are_named(buckets, inputs, message):
    with pytest.raises(InputError, match=message):
        buckets.predict(inputs)


def test_a_bundle_that_does_not_say_how_to_pad_is_not_guessed_at(buckets):
    old = compiler.Bundle(buckets.path, {**buckets.manifest, "model": {**buckets.manifest["model"], "text": None}})
    with pytest.raises(InputError, match="Convert the model again"):
        old.predict(TEXTS)


@slow
@pytest.mark.parametrize(
    ("head", "model_type", "keys"),
    [
        ("ForQuestionAnswering", "bert", {"batch_size": "dynamic", "sequence_length": "dynamic"}),
        ("ForSequenceClassification", "xlnet", {"sequence_length": (16,)}),
        ("ForSequenceClassification", "llama", {"batch_size": (3,), "sequence_length": (16,)}),
    ],
)
def test_other_heads_and_sizes(tmp_path, head, model_type, keys):
    sizes = {"vocab_size": tiny.VOCABULARY, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24, "d_head": 8}
    sizes = {"xlnet": sizes, "llama": tiny.DECODER | {"pad_token_id": None}}.get(model_type, tiny.TEXT)
    model, tokenizer = tiny.build(f"AutoModel{head}", model_type, sizes), tiny.tokenizer(causal=model_type == "llama")
    assert_predicts_texts(bundle_of(model, tokenizer, tmp_path, **keys), model, tokenizer, TEXTS)


def test_a_model_that_padding_changes_takes_only_its_own_length(tmp_path):
    model, tokenizer = tiny.build("AutoModel", "convbert", tiny.TEXT, embedding_size=16), tiny.tokenizer()
    bundle = bundle_of(model, tokenizer, tmp_path, target="tosa", sequence_length=(11,))
    assert_predicts_texts(bundle, model, tokenizer, TEXTS[1:2])
    with pytest.raises(InputError, match=r"input 0 has 4 tokens.*padding changes.*sequence_length: dynamic"):
        bundle.predict(TEXTS)


def test_a_cross_encoder_has_its_activation_and_its_limit(tmp_path):
    model = tiny.build("AutoModelForSequenceClassification", "bert", tiny.TEXT, num_labels=1)
    tiny.saved(tmp_path / "plain", model, tiny.tokenizer())
    owner = CrossEncoder(str(tmp_path / "plain"), activation_fn=torch.nn.Tanh(), max_length=14)
    owner.save_pretrained(str(tmp_path / "ranker"), create_model_card=False)
    bundle = converted(tmp_path / "ranker", sequence_length=(16,))
    found = bundle.predict(PAIRS)
    assert list(found) == ["logits", "scores"]
    np.testing.assert_allclose(found["scores"][:, 0], owner.predict(PAIRS), atol=1e-5)
    with pytest.raises(InputError, match="input 0 is a str, and this model takes a list of pairs"):
        bundle.predict(PAIRS[0])
    with pytest.raises(InputError, match="16 tokens, and sentence-transformers would cut it at 14"):
        bundle.predict([(TEXTS[1], "she is in the")])


def test_an_embedders_prompts(tmp_path):
    tiny.saved(tmp_path / "plain", tiny.build("AutoModel", "bert", tiny.TEXT), tiny.tokenizer())
    layers = [modules.Transformer(str(tmp_path / "plain")), modules.Pooling(16), modules.Normalize()]
    owner = SentenceTransformer(modules=layers, prompts={"query": "he ", "place": "in "}, default_prompt_name="query")
    owner.save(str(tmp_path / "embedder"), create_model_card=False)
    bundle, texts = converted(tmp_path / "embedder", sequence_length=(16,)), [*TEXTS[:2], "it [SEP] was"]
    for name in (None, "place"):
        found = bundle.predict(texts, prompt_name=name)["sentence_embedding"]
        np.testing.assert_allclose(found, owner.encode(texts, prompt_name=name), atol=1e-5)
    with pytest.raises(InputError, match=r"no prompt 'passage'.*place"):
        bundle.predict(texts, prompt_name="passage")


def test_pictures_of_any_size_as_files_and_in_memory(tmp_path):
    model, processor = tiny.build("AutoModelForImageClassification", "vit", tiny.VIT), tiny.image_processor()
    pictures = [media.synthetic_image(seed, (20 + 9 * seed, 31)) for seed in range(3)]
    pictures[0].save(file := tmp_path / "a.png")
    (tmp_path / "bundle").mkdir()
    bundle = bundle_of(model, processor, tmp_path / "bundle", target="tosa", batch_size=(2,))
    alone = [processor(picture, return_tensors="pt") for picture in pictures]
    assert_each_alone(bundle.predict([str(file), *pictures[1:]]), model, alone)
    with pytest.raises(InputError, match="input 1: cannot read the image"):
        bundle.predict([file, "the river"])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 16, 16), (3, 12, 21), (1, 16, 16)])
def test_timms_transform_without_torch(mode, size):
    config = {"input_size": size, "interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": mode}
    config |= {"mean": (0.4, 0.5, 0.6)[: size[0]], "std": (0.2, 0.3, 0.25)[: size[0]]}
    for seed, sides in enumerate([(37, 50), (64, 23), (9, 9), (101, 102)]):
        picture = media.synthetic_image(seed, sides).convert("RGB" if size[0] == 3 else "L")
        expected = timm.data.create_transform(**config)(picture)
        np.testing.assert_allclose(TimmTransform(config)(picture)["pixel_values"][0], expected, atol=1e-5)


@pytest.mark.parametrize("has_mask", [True, pytest.param(False, marks=slow)])
def test_a_short_clip_is_padded_only_behind_a_mask(tmp_path, has_mask):
    norms = {"feat_extract_norm": "layer", "do_stable_layer_norm": True} if has_mask else {}
    model = tiny.build("AutoModelForCTC", "wav2vec2", tiny.WAV2VEC2, **norms)
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask)
    bundle = bundle_of(model, extractor, tmp_path, target="tosa", audio_seconds=0.05)
    clips = [media.synthetic_audio(count, count, 16000) for count in ([800, 450, 449, 66] if has_mask else [800])]
    alone = [extractor(clip, sampling_rate=16000, return_tensors="pt") for clip in clips]
    assert_each_alone(bundle.predict(clips), model, alone)
    with pytest.raises(InputError, match=r"input 0: the clip lasts 0\.1 s.*audio_seconds.*dynamic_axes"):
        bundle.predict([np.ones(1600, np.float32)])
    with pytest.raises(InputError, match="less than one frame" if has_mask else "Padding would change"):
        bundle.predict([clips[0][:40]])


@slow
def test_an_extractors_window_pads_a_clip_and_never_cuts_one(tmp_path):
    model, extractor = tiny.build("AutoModelForAudioClassification", "whisper", tiny.WHISPER), tiny.whisper_extractor()
    bundle, clip = bundle_of(model, extractor, tmp_path, target="tosa"), media.synthetic_audio(0, 9000, 16000)
    assert_each_alone(bundle.predict([clip]), model, [extractor(clip, sampling_rate=16000, return_tensors="pt")])
    with pytest.raises(InputError, match="feature extractor would cut it"):
        bundle.predict([clip], sampling_rate=8000)


@slow
def test_it_needs_no_torch(buckets, tmp_path):
    model = tiny.build("AutoModelForImageClassification", "vit", tiny.VIT)
    pictures = bundle_of(model, tiny.image_processor(), tmp_path, target="tosa")
    script = f"""
import sys; sys.modules["torch"] = None
import compiler, PIL.Image
print(compiler.load_bundle({str(buckets.path)!r}).predict(["it was"])["pooler_output"][0, 0])
print(compiler.load_bundle({str(tmp_path)!r}).predict([PIL.Image.radial_gradient("L")])["logits"][0, 0])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    expected = buckets.predict(["it was"])["pooler_output"], pictures.predict([Image.radial_gradient("L")])["logits"]
    assert list(map(float, printed)) == pytest.approx([values[0, 0] for values in expected])
