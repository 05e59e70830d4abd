"""Settings that a default config needs before its model runs."""

import functools
from typing import Any

from benchmarks.sweep.shrinking import EXPERTS, VOCABULARY

_WIDTHS_OF_TEXT = ("out_hidden_size", "text_hidden_size", "projection_dim")
# From the name of an image processor's setting to those that a vision config may have for it.
_SHARED = {
    "patch_size": ("patch_size",),
    "temporal_patch_size": ("temporal_patch_size", "patch_temporal"),
    "merge_size": ("spatial_merge_size", "merge_size"),
}
# Of a processor: its least sizes, and the sizes of its tiles where the encoder takes any.
_SMALL = {"min_image_tokens": 1, "max_image_tokens": 16, "max_soft_tokens": 70, "scale_resolution": 128, "max_tiles": 2}


def state(config: Any, settings: dict[str, Any]) -> None:
    for path, value in settings.items():
        *owners, name = path.split(".")
        stated = value(config.get_text_config().hidden_size) if callable(value) else value
        setattr(functools.reduce(getattr, owners, config), name, stated)


def fit_processor(processor: Any, config: Any) -> None:
    """Has a default image processor give what the shrunken encoder takes, and keep a small picture small."""
    own, vision = vars(processor), vars(getattr(config, "vision_config", None) or config)
    own.update({name: value for name, value in _SMALL.items() if name in own})
    for name, spellings in _SHARED.items():
        found = next((vision[each] for each in spellings if each in vision), None)
        if found and name in own and (not isinstance(own[name], int) or own[name] < 100):
            side = found * getattr(config, "spatial_merge_size", 1)  # as Pixtral's whole processor tells this part
            own[name] = found if isinstance(own[name], int) else {"height": side, "width": side}
    if "high_res_size" in own:
        own["high_res_size"] = dict.fromkeys(("height", "width"), config.high_res_vision_config.image_size)
    size, side = dict(own.get("size") or {}), vision.get("image_size")
    if codec := getattr(config, "vq_config", None):
        own["crop_size"] = dict.fromkeys(("height", "width"), getattr(codec, "resolution", 8))
    if "max_num_tiles" in own:
        own.update(max_num_tiles=2, tile_size=config.vision_config.model_args["img_size"][0])
    if size.keys() == {"shortest_edge", "longest_edge"} and "merge_size" in own:  # these count pixels
        own["size"] = size | {"shortest_edge": 1024}
    elif size.keys() == {"height", "width"} and isinstance(side, int):
        own["size"] = {"height": side, "width": side}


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
    vars(vision).update(dict.fromkeys(vars(vision).keys() & _WIDTHS_OF_TEXT, text.hidden_size))
    if hasattr(config, "mm_tokens_per_image"):
        config.mm_tokens_per_image = min(config.mm_tokens_per_image, (vision.image_size // vision.patch_size) ** 2)
