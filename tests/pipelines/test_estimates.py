"""What the memory estimate follows. How close it comes is for benchmarks/estimates.py to say."""

import json

import pytest

from compiler.errors import ConversionError
from compiler.spec.variant import Variant
from pipelines.cache.checkpoint import Checkpoint
from pipelines.execution import estimates

GIB = 1 << 30
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip


@pytest.fixture
def sized(tmp_path):
    def sized(stored=LLAMA_8B, **keys):
        (tmp_path / "config.json").write_text(json.dumps(stored))
        variant = Variant.of(id="acme/net", **keys)
        return variant, estimates.footprint(variant, Checkpoint("acme/net", str(tmp_path), weight_bytes=32 * 10**9))

    return sized


def test_a_streamed_model_is_admitted_though_its_weights_exceed_the_limit(sized):
    variant, size = sized(quantize="int4-weight", weights="external")
    assert size.largest == 4 * 128256 * 4096
    for stage in ("quantize", "export", "lower", "verify"):
        estimates.require_fit(stage, variant, size, 12 * GIB)
    with pytest.raises(ConversionError, match=r"its verify stage needs about .* `weights: external`"):
        estimates.require_fit("verify", *sized(quantize="int8-weight", weights="embedded"), 12 * GIB)


def test_config_and_shapes_change_the_footprint(sized):
    (_, whole), (_, half) = sized(), sized(config={"num_hidden_layers": 16})
    assert half.program - half.largest == pytest.approx((whole.program - whole.largest) / 2)
    assert sized(config={"hidden_act": "relu"})[1] == whole
    assert sized({"text_config": LLAMA_8B, "architectures": ["LlavaForConditionalGeneration"]})[1] == whole
    assert sized(batch_size=(1, 4))[1].outputs == 4 * whole.outputs == 4 * 4 * 128 * 128256
    assert sized(sequence_length=(128,))[1].kv_cache == 0
    assert whole.kv_cache == 2 * sized(kv_cache=1024)[1].kv_cache == 4 * 2 * 32 * 1024 * 2048


def test_a_vision_language_model_has_a_cache_unless_its_images_are_left_out(sized):
    stored = {"text_config": LLAMA_8B, "image_token_index": 9}
    assert sized(stored)[1].kv_cache == sized(kv_cache=2048)[1].kv_cache
    assert sized(stored, task="text-generation", batch_size=(1,))[1].kv_cache == 0


@pytest.mark.parametrize("stored", [{}, [], {"hidden_size": "wide", "vocab_size": None, "text_config": 3, "dim": [1]}])
def test_an_odd_config_leaves_the_checkpoints_size_to_go_by(sized, stored):
    assert sized(stored)[1].program == 32 * 10**9
