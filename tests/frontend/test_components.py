import numpy as np
import pytest

from compiler.data.media import synthetic_image
from compiler.errors import InputError
from compiler.spec.variant import Variant
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.runtime.multimodal import clip
from tests.subjects import subject_from_transformers

TOWERS = {"components": ("text", "image"), "sequence_length": (8,)}


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"target": "tosa", "batch_size": (2,)}, 1e-5),
        pytest.param({"batch_size": "dynamic", "quantize": "int8-weight"}, 0.05, marks=pytest.mark.slow),
    ],
)
def test_each_tower_gives_the_embedding_of_the_whole_model(tmp_path, keys, tolerance):
    model, processor = clip()
    bundle = bundle_of(model, processor, tmp_path, **TOWERS, **keys)
    pictures, padding = [synthetic_image(1), synthetic_image(2)], {"padding": "max_length", "max_length": 8}
    inputs = processor(text=["the river", "it is old"], images=pictures, return_tensors="pt", **padding)
    expected = model(**inputs)
    text = bundle.program("text")(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask)
    found = text | bundle.program("image")(pixel_values=inputs.pixel_values)
    assert list(found) == ["text_embeds", "image_embeds"]
    for name, embedding in found.items():
        np.testing.assert_allclose(embedding, expected[name].detach(), atol=tolerance)
    assert "vision_model" not in (tmp_path / "text.mlir").read_text()
    assert "text_model" not in (tmp_path / "image.mlir").read_text()
    assert f"logit_scale is {model.logit_scale.item():.7g}" in bundle.manifest["model"]["notes"][-1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"components": ("audio",)}, "audio_embeds"), ({"batch_size": (1, 2)}, "one number"), ({"kv_cache": 8}, "Remove")],
)
def test_what_towers_cannot_be_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        subject_from_transformers(*clip(), Variant.of(**TOWERS | keys))


def test_a_model_of_one_tower_has_no_components():
    with pytest.raises(InputError, match="text_embeds"):
        subject_from_transformers(tiny.build("AutoModel", "bert", tiny.TEXT), None, Variant.of(**TOWERS))
