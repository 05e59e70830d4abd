"""Settings that a default config needs before its model runs."""

from typing import Any

from benchmarks.sweep.shrinking import EXPERTS, VOCABULARY


def complete(config: Any) -> None:
    """Settings that real checkpoints state, and that some default configs leave out."""
    settings = vars(config)
    hidden, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if isinstance(hidden, int) and isinstance(heads, int):
        usual = {"head_dim": hidden // heads, "num_key_value_heads": heads}
        settings.update({key: value for key, value in usual.items() if settings.get(key, 0) is None})
    for key, kind in (("layer_types", "full_attention"), ("mlp_layer_types", "dense")):
        if settings.get(key, 0) is None and "num_hidden_layers" in settings:
            settings[key] = [kind] * settings["num_hidden_layers"]
    if settings.get("vocab_size", 0) is None:
        settings.update(vocab_size=VOCABULARY, pad_token_id=settings.get("pad_token_id") or 0)
    if "n_routed_experts" in settings:
        routing = {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2}
        settings.update({key: value for key, value in routing.items() if settings.get(key, 0) is None})
    if settings.get("vocabulary_map", 0) is None:
        settings["vocabulary_map"] = {"<image>": VOCABULARY - 1}
    if settings.get("languages") and settings.get("default_language", 0) is None:
        settings["default_language"] = settings["languages"][0]


def share_rotary_pairs(config: Any) -> None:
    """How a head's rotary pairs are shared among time, height and width. The default is for one size of head."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in rope and "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ()):
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
        rope.setdefault("mrope_section", [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)])


def fit_pictures_to_text(config: Any) -> None:
    """An image encoder's output must be as wide as the text's embeddings, and fill no more tokens than it has."""
    vision, text = getattr(config, "vision_config", None), getattr(config, "text_config", None)
    if vision is None or text is None:
        return
    if hasattr(vision, "out_hidden_size"):
        vision.out_hidden_size = text.hidden_size
    if hasattr(config, "mm_tokens_per_image"):
        config.mm_tokens_per_image = min(config.mm_tokens_per_image, (vision.image_size // vision.patch_size) ** 2)
