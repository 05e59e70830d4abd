"""Checkpoints that sentence-transformers wrote, against its own `encode`."""

import json

import pytest
import sentencepiece
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from compiler.data.records import passages
from compiler.errors import UnsupportedError
from tests import tiny
from tests.frontend.checkpoints import edit_json, load

TEXTS = ["The River is in the North of the city", "It was"]
LENGTH = 16


def cased_tokenizer(**settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", "query", *" ".join(TEXTS).lower().split()]
    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(words))}
    return transformers.BertTokenizer(vocabulary, do_lower_case=False, **settings)


def written(folder, *layers, model_type="bert", side="right", **settings):
    # With rotary positions, the amount of padding on the left changes nothing.
    model = tiny.build("AutoModel", model_type, tiny.T5 if model_type == "t5" else tiny.DECODER)
    tiny.saved(folder / "plain", model, cased_tokenizer(padding_side=side))
    layers = [modules.Transformer(str(folder / "plain")), *map(tiny.disturbed, layers)]
    SentenceTransformer(modules=layers, **settings).save(str(folder / "st"), create_model_card=False)
    return folder / "st"


def assert_encodes(folder, **truncation):
    """The saved tokenizer and the program together give the library's embeddings."""
    subject = load(folder, LENGTH, batch_size=(2,))
    subject.save_files(folder.parent / "bundle")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.parent / "bundle")
    inputs = tokenizer.pad(tokenizer(TEXTS, truncation=True), "max_length", LENGTH, return_tensors="pt")
    actual = tiny.run(subject.calibration_program, [inputs[name] for name in subject.calibration_program.input_names])[
        "sentence_embedding"
    ]
    torch.testing.assert_close(actual, SentenceTransformer(str(folder)).encode(TEXTS, convert_to_tensor=True))
    return subject.warnings


@pytest.mark.parametrize(("model_type", "side"), [("bert", "right"), ("llama", "left"), ("t5", "right")])
def test_every_pooling_mode(tmp_path, model_type, side):
    pooling = modules.Pooling(16, modules.Pooling.POOLING_MODES)
    assert not assert_encodes(written(tmp_path, pooling, model_type=model_type, side=side))


def test_the_layers_after_the_pooling(tmp_path):
    dense = [modules.Dense(16, 16, use_residual=True), modules.Dense(16, 6, False, None, use_residual=True)]
    layers = modules.Pooling(16), *dense, modules.Dropout(), modules.LayerNorm(6), modules.Normalize()
    assert_encodes(written(tmp_path, *layers, truncate_dim=4))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_tokenizer_lowers_and_adds_the_default_prompt(tmp_path, include_prompt):
    pooling = modules.Pooling(16, modules.Pooling.POOLING_MODES, include_prompt)
    folder = written(tmp_path, pooling, prompts={"query": "Query: "}, default_prompt_name="query")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    (warning,) = assert_encodes(folder)
    assert "starts each text with the checkpoint's default prompt, 'Query: '" in warning


def test_max_seq_length_reaches_the_tokenizer_and_a_longer_program_is_a_warning(tmp_path):
    folder = written(tmp_path, modules.Pooling(16))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=6)
    (warning,) = assert_encodes(folder)
    assert "max_seq_length, 6 tokens" in warning and not load(folder, 6).warnings


def test_the_model_may_be_in_its_modules_folder(tmp_path):
    folder = written(tmp_path, modules.Pooling(16))
    (folder / "0_Transformer").mkdir()
    for pattern in ("config.json", "model.safetensors", "token*", "sentence_bert*"):
        for file in folder.glob(pattern):
            file.rename(folder / "0_Transformer" / file.name)
    steps = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([{**steps[0], "path": "0_Transformer"}, steps[1]]))
    assert_encodes(folder)


def test_what_is_not_honoured_is_refused_by_name(tmp_path):
    folder = written(tmp_path, modules.Pooling(16), modules.Dense(16, 4))
    for name, key, value in [
        ("sentence_bert_config.json", "processing_kwargs", {"text": {"add_special_tokens": False}}),
        ("sentence_bert_config.json", "model_args", {"add_pooling_layer": False}),
        ("config_sentence_transformers.json", "a_later_invention", 1),
        ("1_Pooling/config.json", "a_later_invention", 1),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
    ]:
        before = (folder / name).read_text()
        edit_json(folder / name, **{key: value})
        with pytest.raises(UnsupportedError, match=f"setting {key.replace('_args', '_kwargs')}"):
            load(folder)
        (folder / name).write_text(before)
    steps = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([{**steps[0], "type": "own.Transformer"}, steps[1]]))
    with pytest.raises(UnsupportedError, match=r"layer own\.Transformer"):
        load(folder)
    assert not load(folder, outputs=("last_hidden_state",)).warnings
    (folder / "modules.json").write_text(json.dumps([steps[0], steps[2]]))
    with pytest.raises(UnsupportedError, match="would go on with Dense"):
        load(folder)
    assert load(folder, task="feature-extraction").facts.architecture == "BertModel"


def test_a_tokenizer_that_is_only_a_sentencepiece_file(tmp_path):
    tiny.saved(tmp_path, tiny.build("AutoModel", "deberta-v2", tiny.TEXT))
    pieces = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "pad_piece": "[PAD]", "unk_piece": "[UNK]"}
    pieces |= {"bos_piece": "[CLS]", "eos_piece": "[SEP]", "vocab_size": 150, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages()), model_prefix=tmp_path / "spm", **pieces
    )
    load(tmp_path).save_files(tmp_path / "bundle")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "bundle").encode(TEXTS[0], add_special_tokens=False)
    assert ids == sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model")).encode(TEXTS[0])
