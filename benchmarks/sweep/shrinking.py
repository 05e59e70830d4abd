"""Making a config small. Settings are recognized by name, never by architecture."""

import re
from bisect import bisect_right
from typing import Any

import numpy as np

VOCABULARY, EXPERTS = 256, 4
_NARROW, _HEADS, _QUERIES = 64, 2, 8

_DEPTH = re.compile(r"(^|_)(n|num)_\w*(layers?|blocks|layers_per_stack)$|coder_layers$|^(depth|layers)$")
_NOT_DEPTH = re.compile(r"conv|feat_extract|shared|dense|nextn|window|mtp")
_LEADING_LAYERS = re.compile(r"first_k_dense|num_dense_layers|layer_start_index|_layer_offset$")
_LAYER_PERIOD = re.compile(
    r"_layer_period$|attention_interval$|every_n_layers$|sparse_step$|layer_step$|layer_interval$"
)
_LAYER_CHOICE = re.compile(r"feature_layer$|select_layer$")
_HEAD_COUNT = re.compile(r"(^|_)(n|num)_\w*heads?$|attention_heads$")
_HIDDEN = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "hidden_dim", "emb_dim")
_STAGE_WIDTHS = ("hidden_sizes", "embed_dims", "embed_dim", "embedding_size", "hidden_size")
_WIDTH = re.compile(r"size|dim|width|channels|^d_|embd")
_NOT_WIDTH = re.compile(r"image|patch|vocab|window|chunk|kernel|block|head_|_head|codebook|position|d_kv|state")
_FEED_FORWARD = re.compile(r"intermediate|ffn_(hidden_size|dim)|^d_ff$|^dff$|_inner$|mlp_dim|feedforward|ff_dim")
_TOKEN = re.compile(r"token_(id|index)$|^(pad|padding|bos|eos|unk|mask)_(index|idx)$")


def _numbers(config: Any, pattern: re.Pattern[str] | str) -> dict[str, int]:
    return {key: value for key, value in vars(config).items() if type(value) is int and re.search(pattern, key)}


def _cap(config: Any, pattern: re.Pattern[str] | str, limit: int) -> None:
    vars(config).update({key: min(value, limit) for key, value in _numbers(config, pattern).items()})


def fewer_layers(config: Any, keeps_last: bool) -> None:
    """One layer of each kind that the config names."""
    settings = vars(config)
    overrides = {int(layer): own for layer, own in (config.to_dict().get("per_layer_config") or {}).items()}
    mixed = any(_numbers(config, _LEADING_LAYERS).values()) or any(
        period > 1 for period in _numbers(config, _LAYER_PERIOD).values()
    )
    _cap(config, _LEADING_LAYERS, 1)
    _cap(config, _LAYER_PERIOD, 2)
    _cap(config, "kv_shared_layers", 0)
    settings.update(dict.fromkeys(_numbers(config, _LAYER_CHOICE), -1))
    staged = [key for key in ("depths", "num_block_repeats") if isinstance(settings.get(key), list | tuple)]
    for key in staged:
        settings[key] = [
            min(n, 1 if stage else 2) if isinstance(n, int) else n for stage, n in enumerate(settings[key])
        ]
    tapped = any(isinstance(settings.get(key), list) for key in ("_out_indices", "backbone_out_indices"))
    depths = {key: n for key, n in _numbers(config, _DEPTH).items() if not (_NOT_DEPTH.search(key) or staged or tapped)}
    for depth in set(depths.values()):
        per_layer = {key: v for key, v in settings.items() if isinstance(v, list | tuple) and len(v) == depth > 2}
        per_layer = {key: values for key, values in per_layer.items() if not key.startswith("conv_")}
        kinds = [str([v[i] for v in per_layer.values() if isinstance(v[i], str)]) for i in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds} | ({depth - 1} if mixed or keeps_last else set()))
        settings.update({key: [values[i] for i in kept] for key, values in per_layer.items()})
        settings.update({key: len(kept) for key in depths if depths[key] == depth})
        for key, values in per_layer.items():
            if key.endswith("_layers") and depth - 1 in values:  # numbers of layers
                settings[key] = [bisect_right(kept, values[i]) - 1 for i in kept]
        if overrides and depth == depths.get("num_hidden_layers"):
            config.per_layer_config = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}


def fewer_tokens_and_experts(config: Any) -> None:
    _cap(config, "vocab_size", VOCABULARY)
    for key, token in _numbers(config, _TOKEN).items():
        vars(config)[key] = token if token < VOCABULARY else VOCABULARY - 1 - token % 61
    for key, tokens in vars(config).items():
        if _TOKEN.search(key) and isinstance(tokens, list):
            vars(config)[key] = [token % VOCABULARY for token in tokens]
    _cap(config, r"(num|n)_(local_|routed_)?experts$", EXPERTS)
    _cap(config, r"experts_per_tok|moe_top_?k|^moe_k$|top_k_experts|selected_experts", 2)
    _cap(config, r"^(n_group|num_(expert_)?group|topk_group)$|^(mamba_)?n_groups$", 1)
    _cap(config, "^num_quantizers$|self_attends_per_block", EXPERTS)
    _cap(config, r"num_queries$|^two_stage_num_proposals$", _QUERIES)
    _cap(config, "sinkhorn_iters$", 2)
    _cap(config, "group_vocab$|^codebook_size$", VOCABULARY)
    _cap(config, r"max_position_embeddings|^n_positions$|max_seq_len", 4096)


def narrower(configs: list[Any]) -> None:
    """Two heads of the original size, so that what depends on that size still fits. Equal widths stay equal."""
    widths: dict[int, int] = {}
    # A backbone's widths must stay if another list repeats them.
    repeated = any(
        key.endswith("in_channels") and isinstance(v, list | tuple) for c in configs for key, v in vars(c).items()
    )
    for config in configs:
        settings = vars(config)
        hidden = next((settings[key] for key in _HIDDEN if type(settings.get(key)) is int), 0)
        heads = max(_numbers(config, _HEAD_COUNT).values(), default=0)
        stated_width = settings.get("mamba_d_ssm")
        if any(isinstance(settings.get(key), list | tuple) for key in ("depths", "hidden_sizes")):
            stages = {key: np.array(settings[key]) for key in _STAGE_WIDTHS if settings.get(key)}
            if not repeated and not any((sizes % 16).any() for sizes in stages.values()):
                settings.update({key: (sizes // 4).tolist() for key, sizes in stages.items()})
        elif hidden > 2 * _NARROW:
            widths.setdefault(hidden, _HEADS * (hidden // heads) if heads and hidden % (2 * heads) == 0 else _NARROW)
            # Heads whose product with their size is stated, as a state-space layer's are, must stay.
            counts = {k: n for k, n in _numbers(config, _HEAD_COUNT).items() if not ("mamba" in k and stated_width)}
            settings.update(
                {
                    key: min(n, 1 if n < heads and re.search("key_value|kv", key) else _HEADS)
                    for key, n in counts.items()
                }
            )
            if per_layer := settings.get("num_key_value_heads_per_layer"):
                settings["num_key_value_heads_per_layer"] = [_HEADS if n == heads else 1 for n in per_layer]
    for config in configs:
        sizes = {key: size for key, size in _numbers(config, _WIDTH).items() if not _NOT_WIDTH.search(key)}
        vars(config).update({key: min(widths.get(size, size), size) for key, size in sizes.items()})
        _cap(config, _FEED_FORWARD, _NARROW)
        if "upsample_groups" in vars(config):  # one for each channel
            _cap(config, "^upsample_groups$", config.hidden_size)
        _cap(config, "upsample_initial_channel", _NARROW)
        if isinstance(channels := vars(config).get("conv_dim"), list | tuple):
            vars(config)["conv_dim"] = [min(count, _NARROW) for count in channels]
        if any(key.endswith("sampling_ratios") for key in vars(config)):  # a codec, whose width doubles at each stage
            _cap(config, "^num_filters$", 4)
            _cap(config, "^decoder_(hidden_size|dim)$", _NARROW)


def smaller_inputs(config: Any) -> None:
    """And windows that are short enough to matter on so few tokens."""
    patch = getattr(config, "patch_size", None)
    _cap(config, "^image_size$", 4 * patch if isinstance(patch, int) and patch > 7 else 64)
    settings = vars(config)
    if isinstance(size := settings.get("image_size"), list | tuple):
        settings["image_size"] = [min(edge, 64) for edge in size]
    if features := settings.get("backbone_feature_sizes"):
        settings["backbone_feature_sizes"] = (4 * np.array(features) // np.min(features)).tolist()
    if grids := settings.get("image_grid_pinpoints"):
        side = min(config.vision_config.image_size, 4 * config.vision_config.patch_size)
        grids[:] = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]
    _cap(config, "^(num_frames|frames_per_clip)$", 4)
    _cap(config, "^max_source_positions$", 50)
    _cap(config, "^(sliding_window|local_attention)$|chunk_size$", 8)
