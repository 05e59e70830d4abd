import numpy as np
import pytest
import torch
import transformers

from compiler.data.media import synthetic_image
from compiler.errors import InputError, UnsupportedError
from compiler.generation.image_encoders import encoder_for
from compiler.generation.picture_check import as_prompt, in_pytorch
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime import multimodal
from tests.runtime.bundles import bundle_of
from tests.subjects import subject_from_transformers

SIZES = {"sequence_length": (8,), "kv_cache": 96}
WIDE, SQUARE = synthetic_image(5, (20, 70)), synthetic_image(6, (50, 50))


def asking(*parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return [{"role": "user", "content": content}]


def processed(processor, conversation):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(conversation, **options)


def greedy(model, processor, conversation, count=6):
    inputs = processed(processor, conversation)
    return model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    model, processor = multimodal.idefics3()
    return model, processor, bundle_of(model, processor, tmp_path_factory.mktemp("tiled"), **SIZES)


def test_any_number_of_pictures_and_tiles(tiled, tmp_path):
    model, processor, bundle = tiled
    assert [program["name"] for program in bundle.manifest["programs"]] == ["vision", "prefill", "decode"]
    conversations = [
        asking(WIDE, "the river"),
        asking(SQUARE, "the river"),
        asking("a", WIDE, "or", SQUARE),
        asking("a"),
    ]
    expected = [greedy(model, processor, conversation) for conversation in conversations]
    assert bundle.generate(conversations, max_new_tokens=6, return_ids=True) == expected
    assert expected[0] != expected[1]
    assert bundle.generate(processed(processor, conversations[2]), max_new_tokens=6) == expected[2]
    WIDE.save(tmp_path / "wide.png")
    from_file = asking(tmp_path / "wide.png", "the river")
    assert bundle.generate(from_file, max_new_tokens=6, return_ids=True) == expected[0]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("the <image> river", "1 image tokens, but its pictures fill 0"),
        ([{"role": "user", "content": [{"type": "image", "image": "missing.jpg"}]}], "cannot read the image"),
        (
            [{"role": "user", "content": [{"type": "image", "url": "https://example.invalid/a.jpg"}]}],
            "downloads nothing",
        ),
        ([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], "cannot be of the type video"),
        ({"input_ids": [5], "pixel_values": np.zeros((3, 8, 8))}, r"tiles of the shape \[1, 1, 3, 16, 16\]"),
    ],
)
def test_bad_prompts_are_errors(tiled, prompt, message):
    with pytest.raises(InputError, match=message):
        tiled[2].generate(prompt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (multimodal.qwen2_5_vl, {"target": "tosa"}),
        (multimodal.qwen3_vl, {"batch_size": (2,), "cache_logits": "last"}),
        (multimodal.mistral3, {}),
        (multimodal.llava_next, {"kv_cache": 256}),
        (multimodal.gemma4, {"kv_cache": 256, "sequence_length": (80,)}),
    ],
)
def test_the_count_of_image_tokens_follows_the_pictures_shape(make, keys, tmp_path):
    model, processor = make()
    bundle = bundle_of(model, processor, tmp_path, **SIZES | {"sequence_length": (32,)} | keys)
    tall = synthetic_image(7, (45, 9))
    conversations = [asking(WIDE, "the river"), asking("a", tall, "or", SQUARE), asking("the river")]
    expected = [greedy(model, processor, conversation) for conversation in conversations]
    assert bundle.generate(conversations, max_new_tokens=6, return_ids=True) == expected
    assert bundle.status == "verified" and not bundle.manifest["warnings"]


@pytest.mark.slow
def test_an_encoder_that_must_know_the_size_gets_a_program_for_each(tmp_path):
    model, processor = multimodal.paddleocr_vl()
    bundle = bundle_of(model, processor, tmp_path, picture_sizes=((20, 70), (70, 20), (19, 71)), **SIZES)
    assert [program.name for program in bundle.with_role("vision")] == ["vision", "vision_70x20"]
    conversations = [asking(WIDE, "the river"), asking(synthetic_image(7, (70, 20)), "the river"), asking("the river")]
    expected = [greedy(model, processor, conversation) for conversation in conversations]
    assert bundle.generate(conversations, max_new_tokens=6, return_ids=True) == expected
    assert expected[0] != expected[1] and bundle.status == "verified"
    for others in ([SQUARE], [WIDE, WIDE]):
        with pytest.raises(InputError, match=r"one picture .* picture_sizes: \[20, 70\], \[70, 20\]"):
            bundle.generate(asking(*others))


def test_the_default_picture_size_is_stated():
    subject = subject_from_transformers(*multimodal.paddleocr_vl(), Variant.of(**SIZES))
    assert "[448, 448]" in subject.warnings[0] and "`picture_sizes`" in subject.warnings[0]


@pytest.mark.slow
def test_a_picture_beyond_the_capacity_is_an_error_also_when_quantized(tmp_path):
    model, processor = multimodal.qwen2_5_vl()
    bundle = bundle_of(model, processor, tmp_path, image_tokens=20, quantize="int8-weight", **SIZES)
    assert len(bundle.generate(asking(WIDE), max_new_tokens=2, return_ids=True)) == 2
    with pytest.raises(InputError, match=r"has 36 tokens, and this bundle takes 20\. .* larger image_tokens"):
        bundle.generate(asking(SQUARE))


def test_tiles_are_stitched_as_the_model_does_it_for_any_shape():
    model, processor = multimodal.llava_next()
    sizes = np.random.default_rng(0).integers(3, 90, (25, 2)).tolist()
    prompts = [processed(processor, asking(synthetic_image(0, size))) for size in sizes]
    encoder = encoder_for(model, prompts[0])
    rules = encoder.rules(model.config.image_token_id)
    pictures = in_pytorch(model, encoder, rules, encoder.shapes(prompts[0]), 16)
    for prompt in prompts:
        (expected,) = model.get_image_features(prompt["pixel_values"], prompt["image_sizes"]).pooler_output
        found = pictures.columns(as_prompt(prompt))["image_features"][prompt["input_ids"][0] == rules.token_id]
        np.testing.assert_allclose(found, expected.detach(), atol=1e-3)


@pytest.mark.slow
def test_image_tokens_that_attend_to_each_other_stay_in_one_chunk(tmp_path):
    model, processor = multimodal.gemma3()
    bundle = bundle_of(model, processor, tmp_path, **SIZES | {"sequence_length": (5,)})
    prefill, *_ = programs = bundle.manifest["programs"]
    assert [program["name"] for program in programs] == ["prefill", "vision", "prefill_images", "decode"]
    assert [spec["name"] for spec in prefill["inputs"][:3]] == ["input_ids", "position_ids", "past.0.key"]
    for words in range(5):
        conversation = asking("the " * words, WIDE, "and", SQUARE)
        assert bundle.generate(conversation, max_new_tokens=6, return_ids=True) == greedy(
            model, processor, conversation
        )
    with pytest.raises(InputError, match="Raise sequence_length to at least 4"):
        subject_from_transformers(model, processor, Variant.of(**SIZES | {"sequence_length": (3,)}))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["stablehlo", "tosa"])
@pytest.mark.parametrize("make", [multimodal.llava, multimodal.idefics3, multimodal.gemma3])
def test_each_kind_on_both_targets(make, target, tmp_path):
    model, processor = make()
    bundle = bundle_of(model, processor, tmp_path, target=target, batch_size=(2,), cache_logits="last", **SIZES)
    conversations = [asking(WIDE, "the river"), asking("it is the old", SQUARE, "a")]
    expected = [greedy(model, processor, conversation) for conversation in conversations]
    assert bundle.generate(conversations, max_new_tokens=6, return_ids=True) == expected


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp16", "int8-weight", "int4-weight", "int8-dynamic", "int8-static"])
def test_a_recipe_covers_both_halves(recipe, tmp_path):
    (pictures := tmp_path / "pictures").mkdir()
    for seed in range(8):
        synthetic_image(seed).save(pictures / f"{seed}.png")
    (folder := tmp_path / "bundle").mkdir()
    bundle = bundle_of(*multimodal.idefics3(), folder, quantize=recipe, calibration=pictures, **SIZES)
    assert bundle.status == "verified" and bundle.manifest["quantization"]["quality"]["metric"] == "perplexity"
    for program in bundle.manifest["programs"]:
        assert any(op["type"] in ("i8", "f16") for op in program["ops"])


@pytest.mark.slow
def test_a_base_model_whose_prompt_is_a_prefix(tmp_path):
    model, processor = multimodal.paligemma()
    bundle = bundle_of(model, processor, tmp_path, kv_cache=64)
    inputs = processor(text="<image>the river", images=WIDE, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=6)[0, -6:].tolist()
    assert bundle.generate(asking(WIDE, "the river"), max_new_tokens=6, return_ids=True) == expected


def test_without_a_key_or_a_processor_there_is_still_a_cache():
    subject = subject_from_transformers(multimodal.llava()[0], None, Variant())
    assert [program.name for program in subject.programs] == ["vision", "prefill", "decode"]
    assert subject.facts.generation.cache_length == 128


def test_a_model_that_does_more_with_its_features_is_refused(monkeypatch):
    model, processor = multimodal.llava()
    merge = torch.Tensor.masked_scatter
    monkeypatch.setattr(torch.Tensor, "masked_scatter", lambda x, mask, features: merge(x, mask, 2 * features))
    with pytest.raises(UnsupportedError, match="does more with a picture"):
        subject_from_transformers(model, processor, Variant.of(**SIZES))
    language_model = subject_from_transformers(*multimodal.gemma3(), Variant.of(**SIZES))
    assert [program.name for program in language_model.programs] == ["prefill", "decode"]
    assert "take only text, because" in language_model.warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"use_learned_position_embeddings": False, "cross_attention_hidden_size": 8}])
def test_trocr(tmp_path, settings):
    decoder = transformers.TrOCRConfig(**tiny.SEQ2SEQ, **settings, use_cache=False)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**{**tiny.VIT, "hidden_size": 8, "num_hidden_layers": 2}),
        decoder,
        decoder_start_token_id=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model, images = tiny.disturbed(transformers.VisionEncoderDecoderModel(config), 0.5), tiny.image_processor()
    bundle = bundle_of(model, transformers.TrOCRProcessor(images, tiny.tokenizer()), tmp_path, **SIZES)
    expected = model.generate(images(WIDE, return_tensors="pt").pixel_values, max_new_tokens=6)[0, 1:].tolist()
    assert bundle.generate(WIDE, max_new_tokens=6, return_ids=True) == expected
