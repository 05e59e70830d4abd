"""A clip that is shorter than the encoder gets the transcript that it gets alone."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from compiler.data.media import synthetic_audio
from tests import tiny
from tests.runtime.bundles import bundle_of

MOONSHINE = {"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "tie_word_embeddings": False}
for _side in ("encoder", "decoder"):
    MOONSHINE |= {f"{_side}_num_hidden_layers": 1, f"{_side}_num_attention_heads": 2}
SPEECH_TO_TEXT = {**tiny.SEQ2SEQ, "conv_channels": 8, "input_feat_per_channel": 8, "tie_word_embeddings": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes", "extractor", "target"),
    [
        ("moonshine", MOONSHINE, transformers.Wav2Vec2FeatureExtractor(do_normalize=False), "tosa"),
        ("speech_to_text", SPEECH_TO_TEXT, transformers.Speech2TextFeatureExtractor(8, num_mel_bins=8), "stablehlo"),
    ],
    ids=["moonshine", "speech_to_text"],
)
@torch.no_grad()
def test_clips_of_any_length_up_to_the_programs(tmp_path, model_type, sizes, extractor, target):
    model = tiny.build("AutoModelForSpeechSeq2Seq", model_type, sizes, 0.5)
    processor = SimpleNamespace(feature_extractor=extractor, tokenizer=tiny.tokenizer())
    keys = {"sequence_length": (4,), "kv_cache": 12, "audio_seconds": 0.5, "target": target}
    bundle = bundle_of(model, processor, tmp_path, **keys)
    assert bundle.status == "verified" and not any("padding" in text for text in bundle.spec.warnings)
    start = {"decoder_input_ids": torch.tensor([[2, 9]])}
    for wave in (synthetic_audio(count, count, 16000) for count in (1300, 3000, 3391, 7999, 8000)):
        alone = extractor(wave, sampling_rate=16000, return_tensors="pt")
        found = bundle.as_transformers()(**alone, **start).logits
        torch.testing.assert_close(found, model(**alone, **start).logits, atol=2e-4, rtol=2e-4)
        expected = model.generate(**alone, max_new_tokens=5)[0, 1:].tolist()
        assert bundle.generate(wave, max_new_tokens=5, return_ids=True) == expected
    own = transformers.pipeline("automatic-speech-recognition", model, **vars(processor))
    assert bundle.pipeline()(wave[:3000], max_new_tokens=5) == own(wave[:3000], max_new_tokens=5)
