import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

from compiler.conversion import capture_program
from compiler.data import media
from compiler.errors import InputError, UnsupportedError
from compiler.graph import interpreter
from compiler.hub import checkpoint_files
from compiler.loading import load_subject
from compiler.spec.variant import Variant
from tests import tiny
from tests.frontend.checkpoints import edit_json
from tests.subjects import subject_from_transformers
from tests.tiny import build, run, saved

BERT_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}
DETR = {**tiny.SEQ2SEQ, "num_queries": 3, "backbone_config": {"model_type": "resnet", **RESNET}}
SEGFORMER = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [3]}
SEGFORMER |= {"strides": [2], "num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 8}
CAPTIONER = {
    "encoder": {"model_type": "vit", **tiny.VIT},
    "decoder": {"model_type": "gpt2", **tiny.TEXT, "add_cross_attention": True},
}
DIFFUSERS_NETWORK = ["config.json", "diffusion_pytorch_model.safetensors"]
OWN_CODE = """
import transformers

class Config(transformers.BertConfig):
    model_type = "own"

class Model(transformers.BertModel):
    config_class = Config

    def forward(self, input_ids, attention_mask, **kwargs):
        return {"doubled": 2 * super().forward(input_ids, attention_mask).last_hidden_state}
"""


def load(folder, length=16, **keys):
    return load_subject(folder, Variant.of(sequence_length=(length,) if isinstance(length, int) else length, **keys))


def self_quality(subject, batches=None):
    data = subject.data()
    summaries = [
        data.metric.summarize(run(subject.calibration_program, b.inputs), b) for b in batches or data.evaluation
    ]
    return data.metric.compare(summaries, summaries)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("bert"), build("AutoModelForMaskedLM", "bert", tiny.TEXT), tiny.tokenizer())


def words():
    return [tiny.tokenizer()]


def pictures():
    return [tiny.image_processor()]


def waves():
    return [transformers.Wav2Vec2FeatureExtractor()]


@pytest.mark.parametrize(
    ("task", "head", "model_type", "sizes", "processors", "inputs", "metric"),
    [
        ("feature-extraction", "", "bert", tiny.TEXT, words, BERT_INPUTS, "cosine"),
        ("fill-mask", "ForMaskedLM", "bert", tiny.TEXT, words, BERT_INPUTS, "masked perplexity"),
        ("text-generation", "ForCausalLM", "llama", tiny.DECODER, words, BERT_INPUTS[:2], "perplexity"),
        ("text-classification", "ForSequenceClassification", "bert", tiny.TEXT, words, BERT_INPUTS, "agreement"),
        (
            "text-classification",
            "ForSequenceClassification",
            "bert",
            {**tiny.TEXT, "num_labels": 1},
            words,
            BERT_INPUTS,
            "correlation",
        ),
        ("token-classification", "ForTokenClassification", "bert", tiny.TEXT, words, BERT_INPUTS, "agreement"),
        ("question-answering", "ForQuestionAnswering", "bert", tiny.TEXT, words, BERT_INPUTS, "agreement"),
        (
            "text2text-generation",
            "ForSeq2SeqLM",
            "bart",
            tiny.SEQ2SEQ,
            words,
            [*BERT_INPUTS[:2], "decoder_input_ids"],
            "agreement",
        ),
        ("image-feature-extraction", "", "vit", tiny.VIT, pictures, ["pixel_values"], "cosine"),
        ("image-classification", "ForImageClassification", "resnet", RESNET, pictures, ["pixel_values"], "agreement"),
        ("object-detection", "ForObjectDetection", "detr", DETR, pictures, ["pixel_values"], "variance"),
        (
            "image-segmentation",
            "ForSemanticSegmentation",
            "segformer",
            SEGFORMER,
            pictures,
            ["pixel_values"],
            "agreement",
        ),
        (
            "image-to-text",
            "ForImageTextToText",
            "vision-encoder-decoder",
            CAPTIONER,
            lambda: pictures() + words(),
            ["pixel_values", "decoder_input_ids"],
            "agreement",
        ),
        (
            "audio-classification",
            "ForAudioClassification",
            "wav2vec2",
            tiny.WAV2VEC2,
            waves,
            ["input_values"],
            "agreement",
        ),
        ("automatic-speech-recognition", "ForCTC", "wav2vec2", tiny.WAV2VEC2, waves, ["input_values"], "agreement"),
        (
            "automatic-speech-recognition",
            "ForSpeechSeq2Seq",
            "whisper",
            tiny.WHISPER,
            lambda: [tiny.whisper_extractor(), *words()],
            ["input_features", "decoder_input_ids"],
            "agreement",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("preprocessed", [True, False], ids=["processor", "bare"])
def test_each_task(tmp_path, task, head, model_type, sizes, processors, inputs, metric, preprocessed):
    model = build(f"AutoModel{head}", model_type, sizes)
    saved(tmp_path, model, *(processors() if preprocessed else ()))
    subject = load(tmp_path, batch_size=(3,), audio_seconds=0.1, image_size=(16, 16))
    program = subject.calibration_program
    assert (subject.facts.task, program.input_names) == (task, inputs)

    first, second = program.samples()
    assert not torch.equal(first[0], second[0]) and not torch.equal(first[0], program.example[0])
    name, actual = next(iter(run(program, first).items()))
    torch.testing.assert_close(actual, model(**dict(zip(inputs, first, strict=True)))[name])

    data = subject.data()
    real_text = preprocessed and inputs[0] == "input_ids"
    assert data.evaluation_source == ("built-in" if real_text else "synthetic")
    quality = self_quality(subject)
    assert quality.loss == 0 and quality.samples == (64 if real_text else 8)
    assert quality.metric.endswith(metric) or (task == "fill-mask" and not preprocessed)


@pytest.mark.parametrize("length", [14, 40])
def test_one_sample_is_padded_and_one_is_a_pair(bert, length):
    (_, padded_mask, _), (_, pair_mask, segments) = load(bert, length).calibration_program.samples()
    assert 2 < padded_mask.sum() < length and pair_mask.all() and segments.unique().tolist() == [0, 1]


def test_perplexity_is_the_models_own_loss(tmp_path):
    model, tokenizer = build("AutoModelForCausalLM", "gpt2", tiny.TEXT), tiny.tokenizer(causal=True)
    (tmp_path / "e.txt").write_text("the river is in the north of the city")
    subject = load(saved(tmp_path, model, tokenizer), evaluation=tmp_path / "e.txt", batch_size=(2,))
    ids = tokenizer("the river is in the north of the city", return_tensors="pt").input_ids
    assert self_quality(subject).value == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-5)


def test_missing_weights_are_named_or_seeded(tmp_path):
    saved(tmp_path, build("AutoModelForCausalLM", "gpt2", tiny.TEXT, pad_token_id=None), tiny.tokenizer(causal=True))
    with pytest.raises(InputError, match=r"score\.weight.*allow_missing_weights"):
        load(tmp_path, task="text-classification")
    first, second = (load(tmp_path, task="text-classification", allow_missing_weights=True) for _ in range(2))
    assert first.facts.seeded_weights == ["score.weight"]
    assert torch.equal(
        first.calibration_program.module.model.score.weight, second.calibration_program.module.model.score.weight
    )

    # The head must read the last real token.
    assert "pads with its end token" in first.facts.notes[0]
    ids, mask = first.calibration_program.samples()[0]
    unpadded = (ids[:, : mask.sum()], mask[:, : mask.sum()])
    torch.testing.assert_close(run(first.calibration_program, (ids, mask)), run(first.calibration_program, unpadded))


def test_missing_weights_that_no_output_needs_are_no_error(bert):
    with pytest.raises(InputError, match=r"pooler.*outputs: \[last_hidden_state\]"):
        load(bert, task="feature-extraction")
    assert load(bert, task="feature-extraction", outputs=("last_hidden_state",)).facts.seeded_weights == []


def test_config_overrides_reach_the_model_and_typos_do_not_pass(tmp_path):
    saved(tmp_path, build("AutoModelForCausalLM", "gemma2", tiny.DECODER))
    subject = load(tmp_path, config={"num_hidden_layers": "1"}, outputs=("hidden_states",))
    assert list(run(subject.calibration_program, subject.calibration_program.example)) == [
        "hidden_states.0",
        "hidden_states.1",
    ]
    with pytest.raises(InputError, match="Did you mean num_hidden_layers"):
        load(tmp_path, config={"num_hiden_layers": 1})


def test_sharded_half_precision_and_bin_checkpoints_load_as_float32(tmp_path):
    model = build("AutoModel", "bert", tiny.TEXT).half()
    sharded = saved(tmp_path / "sharded", model, max_shard_size="4KB")
    pickled = saved(tmp_path / "bin", model.config)
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")
    assert len(list(sharded.glob("*.safetensors"))) > 1
    for folder in (sharded, pickled):
        torch.testing.assert_close(
            load(folder).calibration_program.module.model.state_dict(), model.float().state_dict()
        )


def test_code_in_a_checkpoint_is_not_run_unasked(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="trust_remote_code: true"):
        load(tmp_path)
    torch.save({"weight": Variant()}, saved(tmp_path, transformers.BertConfig(**tiny.TEXT)) / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickle that would run code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_impossible_requests_are_explained(bert):
    with pytest.raises(InputError, match=r"sequence_length 41 is more.*40 positions"):
        load(bert, 41)
    with pytest.raises(InputError, match=r"no image-classification model.*fill-mask"):
        load(bert, task="image-classification")
    with pytest.raises(InputError, match="not this fill-mask model"):
        load(bert, kv_cache=32)


def test_the_licence_and_a_clean_tokenizer_are_kept(tmp_path, bert):
    (bert / "README.md").write_bytes(b"---\r\ntags: [a]\r\nlicense: mit\r\n---\r\nlicense: other\r\n")
    subject = load(bert)
    subject.save_files(tmp_path)
    assert subject.facts.license == "mit"
    assert json.loads((tmp_path / "tokenizer.json").read_text())["truncation"] is None
    assert not any(str(bert) in file.read_text() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}),
        lambda: transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16}),
        lambda: transformers.DetrImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 30}),
    ],
)
def test_the_saved_image_processor_gives_the_programs_size(tmp_path, processor):
    model = build("AutoModelForImageClassification", "vit", tiny.VIT)
    subject = subject_from_transformers(model, processor(), Variant.of(image_size=(24, 32)))
    subject.save_files(tmp_path)
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(media.synthetic_image(0, (90, 50))).pixel_values
    assert np.shape(pixels) == subject.calibration_program.example[0].shape == (1, 3, 24, 32)


def test_pictures_and_the_saved_processor_do_not_depend_on_torchvision(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, resample=3)
    folder = saved(tmp_path / "model", build("AutoModelForImageClassification", "vit", tiny.VIT), processor)
    subject = load(folder)
    subject.save_files(tmp_path)
    assert torch.equal(
        subject.calibration_program.example[0], processor(media.synthetic_image(0), return_tensors="pt").pixel_values
    )
    assert (tmp_path / "preprocessor_config.json").read_text() == (folder / "preprocessor_config.json").read_text()


def test_labelled_files_give_accuracy_and_stay_out_of_calibration(tmp_path):
    model = build("AutoModelForSequenceClassification", "bert", tiny.TEXT, id2label={0: "no", 1: "yes"})
    tokenizer, texts = tiny.tokenizer(), ["the river", "a city", "it was", "in the north", "she is"]
    hits = [int(model(**tokenizer(text, return_tensors="pt")).logits.argmax()) for text in texts]
    labels = [*hits[:3], ["No", "Yes"][hits[3]], 1 - hits[4]]
    (tmp_path / "e.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in zip(texts, labels, strict=True)))
    (tmp_path / "c.txt").write_text("the river\nhe was\n")
    files = {"calibration": tmp_path / "c.txt", "evaluation": tmp_path / "e.csv"}
    subject = subject_from_transformers(model, tokenizer, Variant.of(sequence_length=(8,), batch_size=(2,), **files))
    quality = self_quality(subject)
    assert (quality.metric, quality.value, quality.samples) == ("accuracy", 0.8, 5)
    (batch,) = subject.data().calibration
    assert tokenizer.decode(batch.inputs[0][batch.masks[0]], skip_special_tokens=True) == "he was"


def test_audio_files_go_through_the_feature_extractor(tmp_path):
    wave = media.synthetic_audio(0, 1600, 16000)
    soundfile.write(tmp_path / "a.wav", wave, 16000, "FLOAT")
    model, (extractor,) = build("AutoModelForCTC", "wav2vec2", tiny.WAV2VEC2), waves()
    data = subject_from_transformers(model, extractor, Variant.of(audio_seconds=0.1, calibration=tmp_path)).data()
    expected = extractor(wave, sampling_rate=16000, return_tensors="pt").input_values
    torch.testing.assert_close(data.calibration[0].inputs[0], expected)
    assert (data.calibration_source, data.evaluation_source) == ("user", "synthetic")


@pytest.mark.parametrize("extractor", [tiny.whisper_extractor(), None], ids=["extractor", "noise"])
def test_an_audio_mask_is_given_under_the_models_own_name(extractor):
    sizes = {"num_mel_bins": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_source_positions": 50}
    model = build("AutoModel", "audioflamingo3_encoder", sizes, hidden_size=16, intermediate_size=16)
    program = subject_from_transformers(model, extractor, Variant()).calibration_program
    assert list(program.input_names) == ["input_features", "input_features_mask"]
    assert program.example[1].tolist() == [[1] * 100]


@pytest.mark.slow
def test_python_may_need_a_value_after_a_loop_over_streamed_weights(tmp_path):
    """EnCodec computes its padding from tensors, on both sides of an LSTM."""
    sizes = {"num_filters": 16, "upsampling_ratios": [4, 2], "num_lstm_layers": 1, "target_bandwidths": [24.0]}
    model = build("AutoModel", "encodec", sizes, codebook_size=16)
    program = load_subject(saved(tmp_path, model), Variant.of(audio_seconds=0.004)).calibration_program
    sample = program.samples()[1]
    actual = interpreter.run(capture_program(program), sample)["audio_values"]
    torch.testing.assert_close(actual, model(*sample).audio_values, rtol=1e-3, atol=1e-3)


def test_a_video_model_takes_clips_and_says_that_they_are_random():
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1, "crop_size": 32, "image_size": 32}
    predictor = {f"pred_{key}": sizes[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")}
    subject = subject_from_transformers(
        build("AutoModel", "vjepa2", sizes | predictor, frames_per_clip=2), None, Variant()
    )
    assert [list(clip.shape) for clip in subject.calibration_program.example] == [[1, 2, 3, 32, 32]]
    assert "its samples are random" in subject.facts.notes[0]


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_static_experts_match_the_models_own_routing_and_leave_it_unchanged(model_type):
    model = build("AutoModelForCausalLM", model_type, tiny.DECODER, num_local_experts=4, num_experts_per_tok=2)
    before = model.config._experts_implementation
    program = subject_from_transformers(model, None, Variant.of(sequence_length=(8,))).calibration_program
    assert model.config._experts_implementation == before
    exported = torch.export.export(program.module, program.example).module()
    assert program.module.model.model.layers[0].mlp.experts.config._experts_implementation == "static"
    sample = program.samples()[1]
    torch.testing.assert_close(exported(*sample)["logits"], model(*sample).logits)


def test_named_chat_templates_are_fetched_and_kept(tmp_path):
    tokenizer = tiny.tokenizer(causal=True)
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    folder = saved(tmp_path / "model", build("AutoModelForCausalLM", "gpt2", tiny.TEXT), tokenizer)
    assert "additional_chat_templates/tool_use.jinja" in checkpoint_files.names_in(folder)
    load(folder).save_files(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == tokenizer.chat_template


def test_trusted_code_may_be_in_another_repository(tmp_path, monkeypatch):
    model = build("AutoModel", "bert", tiny.TEXT)
    folder, repository = saved(tmp_path / "model", model), tmp_path / "hub/models--owner--code"
    classes = {"AutoConfig": "owner/code--own.Config", "AutoModel": "owner/code--own.Model"}
    edit_json(folder / "config.json", model_type="own", architectures=["Model"], auto_map=classes)
    assert checkpoint_files.code_repositories(folder) == ["owner/code"]
    for name, text in {"refs/main": "1" * 40, f"snapshots/{'1' * 40}/own.py": OWN_CODE}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(InputError, match="trust_remote_code: true"):
        load(folder)
    program = load(folder, trust_remote_code=True).calibration_program
    expected = 2 * model(**dict(zip(program.input_names, program.example, strict=True))).last_hidden_state
    torch.testing.assert_close(run(program, program.example)["doubled"], expected)


@pytest.mark.parametrize("listing", [["model_index.json", "unet/config.json"], DIFFUSERS_NETWORK])
def test_a_diffusers_folder_points_to_factories(listing):
    with pytest.raises(UnsupportedError, match=r"diffusers checkpoint.*`factory`"):
        checkpoint_files.require_model(checkpoint_files.needed(listing, with_code=False), "it")


def test_a_model_with_inputs_of_another_kind_points_to_factories():
    model = build("AutoModel", "patchtst", {"d_model": 8, "num_attention_heads": 1, "num_hidden_layers": 1})
    with pytest.raises(UnsupportedError, match=r"past_values.*factory"):
        subject_from_transformers(model, None, Variant())
