"""Checkpoints whose sizes depend on the data: text to speech, and BART's classifier."""

import json

import numpy as np
import pytest
import torch
import transformers

from compiler import conversion, load_bundle
from compiler.bundle.writing import complete_bundle
from compiler.common.agreement import sqnr
from compiler.errors import InputError
from compiler.loading import load_subject
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from tests import tiny
from tests.support import TARGETS

FASTSPEECH = {
    "hidden_size": 16,
    "num_mel_bins": 6,
    "speech_decoder_postnet_layers": 2,
    "speech_decoder_postnet_units": 8,
}
for _side in ("encoder", "decoder"):
    FASTSPEECH |= {f"{_side}_layers": 1, f"{_side}_linear_units": 16}
for _kind in ("duration", "energy", "pitch"):
    FASTSPEECH |= {f"{_kind}_predictor_layers": 1, f"{_kind}_predictor_channels": 8}
VITS = {
    "hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 8, "spectrogram_bins": 9,
    "upsample_initial_channel": 16, "upsample_rates": [2, 2], "upsample_kernel_sizes": [4, 4],
    "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]], "prior_encoder_num_flows": 1,
    "prior_encoder_num_wavenet_layers": 1, "posterior_encoder_num_wavenet_layers": 1,
    "duration_predictor_num_flows": 2, "depth_separable_num_layers": 1,
}  # fmt: skip


def fastspeech():
    model = tiny.build("AutoModel", "fastspeech2_conformer", FASTSPEECH, 0.05)
    with torch.no_grad():  # a few frames for each token
        model.duration_predictor.linear.weight.normal_(0, 0.1)
        model.duration_predictor.linear.bias.fill_(1.3)
    return model


def bundles(checkpoint, folder, targets=TARGETS, **keys):
    variant = Variant.of(**keys)
    exported = conversion.export(load_subject(checkpoint, variant), None)
    for target in targets:
        (out := folder / target).mkdir()
        lowered = write_programs(exported.graphs, variant.but(target=target), out)
        verified = conversion.verify(exported, lowered, out, variant.but(target=target), folder / "mismatch")
        complete_bundle(out, exported, lowered, verified, variant.but(target=target), Source(class_name="speech"))
        yield load_bundle(out)


def padded_tokens(count, length=12):
    mask = (torch.arange(length) < count).long()[None]
    return {"input_ids": torch.randint(4, 30, (1, length)) * mask, "attention_mask": mask}


@pytest.mark.slow
def test_fastspeech_matches_at_three_lengths(tmp_path):
    model = fastspeech()
    checkpoint = tiny.saved(tmp_path / "checkpoint", model)
    for bundle in bundles(checkpoint, tmp_path, sequence_length=(12,), size_bound=64):
        assert bundle.manifest["model"]["task"] == "text-to-speech"
        lengths = set()
        for inputs in map(padded_tokens, (2, 7, 12)):
            expected, actual = model(**inputs).spectrogram.detach().numpy(), bundle.run(**inputs)["spectrogram"]
            assert actual.shape == expected.shape
            assert sqnr(expected, actual) >= 70
            lengths.add(actual.shape[1])
        assert len(lengths) == 3


@pytest.mark.slow
def test_vits_takes_its_noise_as_inputs(tmp_path):
    checkpoint = tiny.saved(tmp_path / "checkpoint", tiny.build("AutoModel", "vits", VITS, 0.05))
    for bundle in bundles(checkpoint, tmp_path, sequence_length=(12,), size_bound=96):
        inputs = bundle.manifest["programs"][0]["inputs"]
        assert [(x["shape"], x["noise"]) for x in inputs[2:]] == [([1, 2, 12], "normal"), ([1, 8, 96], "normal")]
        bundle.reset(seed=0)  # other noise may give a waveform beyond the bound
        outputs = bundle.run(**padded_tokens(5))
        assert outputs["waveform"].shape == (1, outputs["sequence_lengths"][0])


def test_a_tokenizer_that_needs_a_phonemizer_does_not_stop_a_conversion(tmp_path):
    checkpoint = tiny.saved(tmp_path, fastspeech())
    (checkpoint / "vocab.json").write_text(json.dumps({"<blank>": 0, "<unk>": 1, "<sos/eos>": 2}))
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "FastSpeech2ConformerTokenizer"}))
    subject = load_subject(checkpoint, Variant.of(sequence_length=(8,)))
    assert subject.facts.task == "text-to-speech"
    assert transformers.utils.is_g2p_en_available() or "g2p" in " ".join(subject.warnings)


@pytest.mark.slow
def test_bart_classifies_at_the_last_end_token(tmp_path):
    model = tiny.build("AutoModelForSequenceClassification", "bart", tiny.SEQ2SEQ, max_position_embeddings=24)
    checkpoint = tiny.saved(tmp_path / "checkpoint", model)
    keys = {"batch_size": "dynamic", "sequence_length": "dynamic", "outputs": ("logits",)}
    (bundle,) = bundles(checkpoint, tmp_path, ["stablehlo"], **keys)
    ids = torch.tensor([[2, 9, 3, 3, 8, 3, 0], [2, 7, 8, 3, 3, 9, 3]])
    expected = model(ids, (ids != 0).long()).logits.detach()
    np.testing.assert_allclose(bundle.run(input_ids=ids, attention_mask=ids != 0)["logits"], expected, atol=1e-4)


def test_a_dynamic_length_for_audio_is_not_ignored(tmp_path):
    checkpoint = tiny.saved(tmp_path, tiny.build("AutoModel", "wav2vec2", tiny.WAV2VEC2))
    with pytest.raises(InputError, match="For audio of any length"):
        load_subject(checkpoint, Variant.of(sequence_length="dynamic", audio_seconds=0.1))
    variant = Variant.of(dynamic_axes={"input_values": {0: "clips", 1: "samples"}}, audio_seconds=0.1)
    assert load_subject(checkpoint, variant).programs[0].bounds["samples"][:2] == (66, 6400)
