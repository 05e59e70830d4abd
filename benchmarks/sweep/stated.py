"""For the model types whose default config does not build or run: settings such as a real checkpoint states."""

from typing import Any


def _part(name: str, **settings: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in settings.items()}


_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [22, 22, 20]}}}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 4}
_QWEN4 = {f"indexer_{name}": value for name, value in _INDEXER.items()}
_HYBRID = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "n_mamba_heads": 2}
_SMALL_VIT = {"embed_dim": 48, "depth": 1, "img_size": [64, 64], "ref_feat_shape": [4, 4], "global_pool": ""}
_MINICPM = {"image_token_id": 200, "insert_layer_id": 0}

# Given to the config's constructor.
BEFORE_SHRINKING: dict[str, dict[str, Any]] = {
    "chameleon": {"vocabulary_map": {"<image>": 255} | {f"IMGIMG{x}Z": 200 + n for n, x in enumerate("ABCD")}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"d_model": 64, "n_heads": 2, "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "perception_lm": {"vision_config": {"architecture": "vit_pe_core_tiny_patch16_384", "model_args": _SMALL_VIT}},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "step3p7": {"text_config": {"sliding_window": 8}},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
}
_THREE_LAYERS = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_SMALL_CODEC = _part("vq_config", base_channels=32, channel_multiplier=[1, 1], num_res_blocks=1)
# By their paths in the shrunken config. A function gives the value from the width of the text.
AFTER_SHRINKING: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "chameleon": _SMALL_CODEC | _part("vq_config", num_embeddings=4, resolution=8),
    "deepseek_vl_hybrid": _part("high_res_vision_config", global_attn_indexes=[0], image_size=64),
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "emu3": _SMALL_CODEC | {"vq_config.attn_resolutions": []},
    "fast_vlm": _part("vision_config", architecture="fastvit_t8", hidden_size=768, image_size=64),
    "gemma3n": _part("vision_config", model_args={"channel_multiplier": 0.1}),
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 2, "num_hidden_layers": 3},
    "janus": _SMALL_CODEC,
    "kolibri1_1": {"num_hidden_layers": 2, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "layoutlmv3": {"coordinate_size": 16, "shape_size": 32},
    "llama4": _part("vision_config", intermediate_size=384, projector_input_dim=32, projector_output_dim=32)
    | {"vision_config.vision_output_dim": 32},
    "minimax_m3_vl": {"merged_hidden_size": lambda width: 4 * width},
    "moshi": {"num_codebooks": 4, "sliding_window": 3000},
    "muse_glimmer": {"out_hidden_size": 768},
    "muse_spark": {"out_hidden_size": 768},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 7},
    "qwen2_vl": _part("vision_config", hidden_size=lambda width: width, embed_dim=32),
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 7},
    "rwkv": {"num_hidden_layers": 2},
    "step3p7": _part("vision_config", mlp_ratio=1.0, intermediate_size=192),
    "zamba": _THREE_LAYERS,
    "zamba2": _THREE_LAYERS | {"hybrid_layer_ids": [1, 2]},
}
