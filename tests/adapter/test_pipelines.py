"""Each task's pipeline on a bundle, against transformers' pipeline on the checkpoint."""

import json
from collections.abc import Mapping

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import compiler
from compiler.data.media import synthetic_audio, synthetic_image
from compiler.errors import InputError
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from tests import tiny
from tests.bundle.stored import FORMAT_1
from tests.frontend.test_checkpoints import CAPTIONER, DETR, SEGFORMER
from tests.frontend.test_speech import VITS
from tests.runtime.bundles import written

TEXTS = ["the river", "it is a [MASK] of the old water .", "a"]
PICTURES = [synthetic_image(1, (20, 30)), synthetic_image(2, (16, 16))]
CLIPS = [synthetic_audio(seed, 1600, 16000) for seed in (1, 2)]
SQUARE = {"size": {"height": 32, "width": 32}}
DEPTH = {**SEGFORMER, "decoder_hidden_size": 8}


def letters(folder, kind, **settings):
    (folder / "vocab.json").write_text(json.dumps({x: at for at, x in enumerate(["<pad>", "<unk>", *"| abcdeghirtv"])}))
    return kind(str(folder / "vocab.json"), **settings)


def converted(folder, model, *parts, **keys):
    variant = Variant.of(**{"verify": False, "sequence_length": (12,), **keys})
    (folder / "bundle").mkdir()
    return written(load_subject(tiny.saved(folder / "model", model, *parts), variant), variant, folder / "bundle")


def assert_same(found, expected):
    if isinstance(expected, Mapping):
        assert found.keys() == expected.keys()
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        assert len(found) == len(expected) > 0
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, Image.Image):
        assert np.abs(np.asarray(found, int) - np.asarray(expected, int)).max() <= 1
    elif expected is None or isinstance(expected, str):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, atol=2e-4, rtol=2e-4)


def words(_):
    return [tiny.tokenizer()]


def pictures(_):
    return [tiny.image_processor()]


CASES = {
    "feature-extraction": ("", "bert", tiny.TEXT, words, TEXTS, {}),
    "fill-mask": ("ForMaskedLM", "bert", tiny.TEXT, words, TEXTS[1], {}),
    "token-classification": ("ForTokenClassification", "bert", tiny.TEXT, words, TEXTS, {}),
    "image-classification": ("ForImageClassification", "vit", tiny.VIT, pictures, PICTURES, {"batch_size": 2}),
    "image-feature-extraction": ("", "vit", tiny.VIT, pictures, PICTURES, {"pool": True}),
    "object-detection": (
        *("ForObjectDetection", "detr", DETR, lambda _: [transformers.DetrImageProcessorPil(**SQUARE)]),
        *(PICTURES, {"threshold": 0.0}),
    ),
    "image-segmentation": (
        *("ForSemanticSegmentation", "segformer", SEGFORMER),
        *(lambda _: [transformers.SegformerImageProcessorPil(**SQUARE)], PICTURES, {}),
    ),
    "depth-estimation": (
        *("ForDepthEstimation", "glpn", DEPTH, lambda _: [transformers.DPTImageProcessorPil(**SQUARE)]),
        *(PICTURES, {}),
    ),
    "audio-classification": (
        *("ForAudioClassification", "wav2vec2", tiny.WAV2VEC2, lambda _: [transformers.Wav2Vec2FeatureExtractor()]),
        *(CLIPS, {}),
    ),
    "automatic-speech-recognition": (
        *("ForCTC", "wav2vec2", {**tiny.WAV2VEC2, "vocab_size": 15}),
        lambda folder: [transformers.Wav2Vec2FeatureExtractor(), letters(folder, transformers.Wav2Vec2CTCTokenizer)],
        *(CLIPS, {"return_timestamps": "char"}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", CASES)
def test_each_task_gives_its_pipelines_answer(tmp_path, task):
    head, model_type, sizes, parts, inputs, options = CASES[task]
    keys = {"audio_seconds": 0.1} if inputs is CLIPS else {}
    bundle = converted(tmp_path, tiny.build(f"AutoModel{head}", model_type, sizes), *parts(tmp_path), **keys)
    own = {"image_processor": parts(tmp_path)[0]} if inputs is PICTURES else {}
    expected = transformers.pipeline(task, str(tmp_path / "model"), **own)(inputs, **options)
    assert_same(bundle.pipeline()(inputs, **options), expected)
    if inputs is CLIPS:
        with pytest.raises(InputError, match=r"takes 0\.1 s.*dynamic_axes"):
            bundle.pipeline()(CLIPS[0][:800])


@pytest.mark.slow
def test_text_to_speech(tmp_path):
    model = tiny.build("AutoModel", "vits", VITS, 0.05, noise_scale=1e-6, noise_scale_duration=0.0)
    tokenizer = letters(tmp_path, transformers.VitsTokenizer, phonemize=False)
    bundle = converted(tmp_path, model, tokenizer, sequence_length=(11,), size_bound=96)
    assert_same(bundle.pipeline()("river"), transformers.pipeline("text-to-speech", str(tmp_path / "model"))("river"))


@pytest.mark.slow
def test_a_captioner(tmp_path):
    model = tiny.build("AutoModelForImageTextToText", "vision-encoder-decoder", CAPTIONER, 0.5)
    model.generation_config.update(decoder_start_token_id=2, pad_token_id=0)
    bundle = converted(tmp_path, model, tiny.image_processor(), tiny.tokenizer(), kv_cache=12)
    given = {**tiny.image_processor()(PICTURES, return_tensors="pt"), "num_beams": 2, "max_new_tokens": 5}
    assert bundle.as_transformers().generate(**given).tolist() == model.generate(**given).tolist()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    labels = dict(enumerate(["contradiction", "neutral", "entailment"]))
    model = tiny.build("AutoModelForSequenceClassification", "bert", tiny.TEXT, id2label=labels)
    model.config.label2id = {name: at for at, name in labels.items()}
    folder = tmp_path_factory.mktemp("classifier")
    keys = {"sequence_length": (24,), "batch_size": (2,), "outputs": ("logits", "hidden_states"), "target": "tosa"}
    return model, converted(folder, model, tiny.tokenizer(), **keys)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("text-classification", {"batch_size": 3, "top_k": None}),
        ("zero-shot-classification", {"candidate_labels": "a,it"}),
    ],
)
def test_a_classifier_in_two_pipelines(classifier, task, options):
    model, bundle = classifier
    expected = transformers.pipeline(task, model, tokenizer=tiny.tokenizer())(TEXTS, **options)
    assert_same(bundle.pipeline(task=task)(TEXTS, **options), expected)


@torch.no_grad()
def test_forward_takes_any_rows_and_lengths_and_cuts_nothing(classifier):
    (model, bundle), ids = classifier, torch.randint(5, 99, (3, 7))
    expected, found = (each(ids, output_hidden_states=True) for each in (model, bundle.as_transformers()))
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match=r"32 tokens, and the bundle takes 24.*sequence_length"):
        bundle.pipeline()("the " * 30)
    with pytest.raises(InputError, match="were given input_ids, position_ids"):
        bundle.as_transformers()(ids, position_ids=ids)


def test_the_config_names_no_path_of_the_machine(classifier):
    bundle = classifier[1]
    assert str(bundle.path.parent) not in (bundle.path / "model_config/config.json").read_text()


def test_a_plain_module_is_no_transformers_model():
    with pytest.raises(InputError, match="Give its tensors to `run`"):
        compiler.load_bundle(FORMAT_1 / "stored/net/none/tosa").as_transformers()


@pytest.mark.slow
@torch.no_grad()
def test_an_encoder_decoder_in_one_pass_takes_texts_of_two_lengths(tmp_path):
    model = tiny.build("AutoModelForSeq2SeqLM", "t5", tiny.T5)
    adapted = converted(tmp_path, model, tiny.tokenizer(), target="tosa").as_transformers()
    given = {"input_ids": torch.randint(5, 99, (2, 6)), "decoder_input_ids": torch.randint(5, 99, (2, 3))}
    torch.testing.assert_close(dict(adapted(**given)), dict(model(**given, use_cache=False)), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="kv_cache"):
        adapted.generate(given["input_ids"])


def test_a_bundle_without_its_config_says_so(classifier):
    manifest = classifier[1].manifest
    files = {name: digest for name, digest in manifest["files"].items() if "model_config" not in name}
    with pytest.raises(InputError, match="earlier release"):
        compiler.Bundle(classifier[1].path, manifest | {"files": files}).pipeline()
