"""The check from a raw input to the answer agrees with each owner, and fails where the bundle's own steps are wrong."""

import json

import pytest
import timm
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from compiler.data.questions import near_best
from compiler.errors import VerificationError
from compiler.frontend.checkpoints import sentence_layers, sentence_settings
from compiler.runtime import prompts, text_rows
from tests import tiny
from tests.frontend.checkpoints import converted

slow = pytest.mark.slow


def embedder(folder):
    tiny.saved(folder / "plain", tiny.build("AutoModel", "bert", tiny.TEXT), tiny.tokenizer())
    layers = [modules.Transformer(str(folder / "plain")), modules.Pooling(16)]
    SentenceTransformer(modules=layers, prompts={"query": "he "}, default_prompt_name="query").save(str(folder), False)
    return "sentence-transformers", ["sentence_embedding"]


def ranker(folder):
    model = tiny.build("AutoModelForSequenceClassification", "bert", tiny.TEXT, num_labels=1)
    CrossEncoder(str(tiny.saved(folder / "plain", model, tiny.tokenizer()))).save(str(folder), create_model_card=False)
    return "sentence-transformers", ["scores"]


def classifier(folder):
    model = tiny.build("AutoModelForImageClassification", "vit", tiny.VIT, id2label={0: "cat", 1: "dog", 2: "owl"})
    tiny.saved(folder, model, tiny.image_processor())
    return "transformers", ["logits"]


def chat_model(folder):
    tokenizer = tiny.tokenizer(causal=True)
    tokenizer.chat_template = "he {% for m in messages %}{{ m.content }}{% endfor %} it is"
    tiny.saved(folder, tiny.build("AutoModelForCausalLM", "llama", tiny.DECODER, num_hidden_layers=1), tokenizer)
    return "transformers", []


def timm_classifier(folder):
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.9}
    timm.models.save_for_hf(timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings), folder)
    return "timm", ["logits"]


def translator(folder):
    tiny.saved(folder, tiny.build("AutoModelForSeq2SeqLM", "t5", tiny.T5), tiny.tokenizer())
    return "transformers", []


def transcriber(folder):
    model = tiny.build("AutoModelForSpeechSeq2Seq", "whisper", tiny.WHISPER, begin_suppress_tokens=None)
    tiny.saved(folder, model, tiny.whisper_extractor(), tiny.tokenizer())
    return "transformers", []


def speller(folder):
    model = tiny.build("AutoModelForCTC", "wav2vec2", tiny.WAV2VEC2, feat_extract_norm="layer")
    tiny.saved(folder, model, transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True))
    return "transformers", ["logits"]


def detector(folder):
    backbone = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}
    model = tiny.build("AutoModelForObjectDetection", "detr", tiny.SEQ2SEQ, num_queries=3, backbone_config=backbone)
    tiny.saved(folder, model, transformers.DetrImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 30}))
    return "transformers", ["logits", "pred_boxes"]


KEYS = {chat_model: {"kv_cache": 24}, translator: {"kv_cache": 8}, transcriber: {"kv_cache": 8}}
KEYS[speller] = {"audio_seconds": 0.05}


def convert(build, folder, **keys):
    return build(folder), converted(folder, "tosa", 16, **KEYS.get(build, {}), **keys)


@pytest.mark.parametrize(
    "build",
    [
        classifier,
        *(pytest.param(build, marks=slow) for build in (embedder, ranker, chat_model, timm_classifier, translator)),
        *(pytest.param(build, marks=slow) for build in (transcriber, speller, detector)),
    ],
)
def test_the_manifest_records_the_owners_agreement(tmp_path, build):
    (library, outputs), bundle = convert(build, tmp_path)
    answer = bundle.manifest["verification"]["answer"]
    assert (answer["status"], answer["library"].split()[0]) == ("same", library), answer
    assert set(outputs) <= set(answer.get("outputs", ())) and (outputs or isinstance(answer["answer"], str))
    assert build is not classifier or answer["answer"] in ("cat", "dog", "owl")
    assert answer["input"].startswith("a chat") == (build is chat_model)


def wrong_pooling(monkeypatch):
    monkeypatch.setattr(sentence_layers.Pooling, "forward", lambda self, tokens, mask: tokens.mean(1))


def missing_prompt(monkeypatch):
    monkeypatch.setattr(text_rows.TextRows, "_prompt", lambda self, name: "")


def lost_activation(monkeypatch):
    monkeypatch.setattr(sentence_settings, "activation", lambda path, where: torch.nn.Identity())


def swapped_channels(monkeypatch):
    right = prompts.Prompts.picture_inputs
    swapped = lambda *given, **named: {"pixel_values": right(*given, **named)["pixel_values"][:, ::-1]}  # noqa: E731
    monkeypatch.setattr(prompts.Prompts, "picture_inputs", swapped)


def shifted_labels(monkeypatch):
    def save(config, folder):
        (folder / "labels.json").write_text(json.dumps({(at + 1) % 3: name for at, name in config.id2label.items()}))

    monkeypatch.setattr("compiler.frontend.pretrained.save_labels", save)


def another_template(monkeypatch):
    right = transformers.PreTrainedTokenizerBase.save_pretrained

    def save(self, folder, **options):
        right(self, folder, **options)
        if not (folder / "model.safetensors").exists():
            (folder / "chat_template.jinja").write_text("{{ messages[0].content }} it is")

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", save)


@pytest.mark.parametrize(
    ("build", "fault", "message"),
    [
        (embedder, wrong_pooling, "sentence-transformers.*sentence_embedding agrees"),
        (classifier, swapped_channels, "transformers.*logits agrees"),
        pytest.param(embedder, missing_prompt, "sentence_embedding agrees", marks=slow),
        pytest.param(ranker, lost_activation, "logits agrees", marks=slow),
        pytest.param(classifier, shifted_labels, "its class is", marks=slow),
        pytest.param(chat_model, another_template, "its prompt has the tokens", marks=slow),
    ],
)
def test_a_fault_outside_the_programs_fails(tmp_path, monkeypatch, build, fault, message):
    fault(monkeypatch)
    with pytest.raises(VerificationError, match=f"the programs match PyTorch, but .*{message}"):
        convert(build, tmp_path)


@slow
def test_a_quantized_bundles_difference_is_recorded(tmp_path):
    _, bundle = convert(classifier, tmp_path, quantize="int8-dynamic")
    answer = bundle.manifest["verification"]["answer"]
    assert bundle.status == "verified" and answer["status"] == "different" and 15 < answer["sqnr_db"] < 50


@slow
def test_an_owner_that_fails_leaves_the_answer_unchecked_and_says_so(tmp_path, monkeypatch):
    embedder(tmp_path)
    monkeypatch.delattr(SentenceTransformer, "encode")
    bundle = converted(tmp_path, "tosa", 16)
    assert bundle.manifest["verification"]["answer"]["status"] == "unchecked"
    assert "was not compared" in bundle.manifest["warnings"][-1]


def test_a_near_tie_is_no_difference():
    assert near_best(torch.tensor([0, 9.995, -torch.inf, 10, 9.9]).numpy()) == (3, 1)
