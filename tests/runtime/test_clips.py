"""A clip that is shorter than its program, against the extractor's own padding of a batch."""

import numpy as np
import pytest
import transformers

from compiler.common.clips import clip_features
from compiler.data.media import synthetic_audio
from compiler.data.modalities import AudioSource
from compiler.errors import InputError
from tests import tiny

EXTRACTORS = [
    transformers.Speech2TextFeatureExtractor(feature_size=16, num_mel_bins=16),
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True),
    transformers.SeamlessM4TFeatureExtractor(feature_size=16, num_mel_bins=16),
    transformers.ASTFeatureExtractor(num_mel_bins=16, max_length=100),
    tiny.whisper_extractor(),
]


@pytest.mark.parametrize("extractor", EXTRACTORS, ids=lambda each: type(each).__name__)
def test_a_short_clip_has_the_features_that_it_has_in_a_batch(extractor):
    short, full = synthetic_audio(1, 5040, 16000), synthetic_audio(2, 16000, 16000)
    padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
    batch = extractor([short, full], sampling_rate=16000, return_tensors="np", **padding)
    found = AudioSource(extractor, 1.0).features(short)
    assert list(found) == list(batch)
    for name, rows in batch.items():
        np.testing.assert_allclose(found[name], rows[:1], atol=1e-5)


def test_a_click_is_refused_as_a_prompt_and_taken_for_calibration():
    source, click = AudioSource(EXTRACTORS[0], 1.0), synthetic_audio(1, 16000, 16000)[:50]
    assert source.features(click)["input_features"].shape == (1, 98, 16)
    with pytest.raises(InputError, match="50 samples is too short"):
        clip_features(EXTRACTORS[0], click, {"input_features": (98, 16)})
