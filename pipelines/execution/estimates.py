"""The memory and the disk that a stage is expected to need, from what is known of a model before its download.

A checkpoint's weights are mapped and read one at a time, so most stages follow its largest tensor and not its total.
The factors are fitted to the peaks that the index records; `benchmarks/estimates.py` sets the two side by side.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from compiler import files
from compiler.errors import ConversionError
from compiler.spec.defaults import DEFAULT_CACHE_LENGTH, leaves_programs_open
from compiler.spec.manifest import Json
from compiler.spec.recipes import RECIPES, Dtype
from compiler.spec.variant import Variant
from pipelines.cache.checkpoint import Checkpoint

MIB = 1 << 20
_LIBRARIES = 390 * MIB
_XLA = 130 * MIB
_EMBEDDED_LIMIT = 2048 * MIB
_TOLERANCE = 0.25  # a model is refused only if it would not fit even with its estimate this much too high
_BYTES_PER_WEIGHT: dict[str, float] = {Dtype.FP16: 2, Dtype.BF16: 2, Dtype.INT8: 1, Dtype.FP8: 1}
_BYTES_PER_WEIGHT |= dict.fromkeys((Dtype.INT4, Dtype.NESTED_INT4, Dtype.FP4), 0.6)
# How configs spell each size.
_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"),
    "width": ("hidden_size", "n_embd", "d_model", "dim"),
    "inner": ("intermediate_size", "n_inner", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "vocabulary": ("vocab_size",),
    "positions": ("max_target_positions", "max_position_embeddings", "n_positions"),
}
_IMAGE_TOKENS = {"image_token_id", "image_token_index"}
_GIVES_LOGITS = ("CausalLM", "LMHead", "MaskedLM", "ConditionalGeneration")
_TASKS_WITH_LOGITS = ("text-generation", "fill-mask", "text2text-generation", "image-text-to-text")


@dataclass(frozen=True)
class Footprint:
    """The sizes, in bytes, from which a model's memory is estimated.

    What is not known, such as all about a factory, is 0.
    """

    resident: float = 0  # weights that cannot be mapped
    largest: float = 0  # tensor, as float32
    program: float = 0  # with its weights
    outputs: float = 0  # of one call, without the KV cache
    kv_cache: float = 0
    activations: float = 0  # of the widest layer
    hessian: float = 0  # of the widest layer's input


def footprint(variant: Variant, checkpoint: Checkpoint) -> Footprint:
    model = checkpoint.base or checkpoint
    stored = files.read_object(Path(model.path, "config.json")) if model.path else {}
    was, now = _sizes(stored), _sizes(stored, dict(variant.source.config or {}))
    embedding = 4 * now["vocabulary"] * now["width"]
    # `config` may cut the model down, or blow it up.
    ratios = [now[size] / was[size] if was[size] else 1 for size in ("layers", "width", "width")]
    weights = max(model.weight_bytes - 4 * was["vocabulary"] * was["width"], 0) * math.prod(ratios) + embedding

    scheme, shapes = RECIPES[variant.recipe.name].weights, variant.shapes
    is_packed = "quantization_config" in stored
    per_weight = _BYTES_PER_WEIGHT.get(scheme.dtype, 1) if scheme else 0.6 if is_packed else 4
    batch, length = (max(sizes) if sizes != "dynamic" else 1 for sizes in (shapes.batches, shapes.lengths))
    has_logits = any(kind in str(stored.get("architectures")) for kind in _GIVES_LOGITS)
    has_logits = variant.source.task in _TASKS_WITH_LOGITS if variant.source.task else has_logits
    logits = (1 if shapes.cache_logits == "last" else length) * now["vocabulary" if has_logits else "width"]
    kv_width = now["width"] * (now["kv_heads"] or now["heads"]) // (now["heads"] or 1)
    takes_images = not _IMAGE_TOKENS.isdisjoint(stored) and variant.source.task != "text-generation"
    generates = has_logits and variant.source.task != "fill-mask" and "MaskedLM" not in str(stored.get("architectures"))
    gets_cache = takes_images or (generates and leaves_programs_open(shapes))
    slots = shapes.kv_cache or gets_cache * min(now["positions"] or DEFAULT_CACHE_LENGTH, DEFAULT_CACHE_LENGTH)
    inner = now["inner"] or 4 * now["width"]
    return Footprint(
        resident=0 if variant.source.is_checkpoint else weights,
        largest=max(embedding, 4 * inner * now["width"]) or weights / 10,
        program=weights / 4 * per_weight,
        outputs=4 * batch * logits,
        kv_cache=4 * batch * 2 * now["layers"] * kv_width * slots,
        activations=4 * batch * length * max(now["heads"] * length, inner),
        hessian=4 * inner**2,
    )


def footprint_of_export(folder: Path) -> Footprint:
    """The footprint of a factory or a sub-module, whose size shows only once it is exported."""
    size = files.size_of(folder)
    return Footprint(largest=size / 10, program=size)


def memory(stage: str, variant: Variant, size: Footprint) -> int:
    recipe, target = RECIPES[variant.recipe.name], variant.target
    is_external = size.program >= _EMBEDDED_LIMIT or (target.name == "stablehlo" and size.kv_cache > 0)
    is_embedded = target.weights == "embedded" or (target.weights is None and not is_external)
    embedded, running = size.program * is_embedded, 4 * size.outputs + 3 * size.kv_cache + 3 * size.activations
    match stage:
        case "quantize" if recipe.quantizes:
            is_calibrated = recipe.needs_calibration or variant.data.calibration is not None
            # A budget is judged on many samples, which run together.
            judging = 8 * size.outputs if variant.recipe.max_loss is None else min(40 * size.outputs, 768 * MIB)
            own = size.resident + 120 * MIB + 2.5 * size.largest + 5 * size.kv_cache + judging
            own += is_calibrated * (150 * MIB + 3 * size.hessian)
        case "export" | "extract":
            samples = 4 * size.outputs + 10 * size.kv_cache
            own = size.resident + running + samples + (2.2 if recipe.quantizes else 1) * size.largest
        case "lower":
            own = 0.6 * size.largest + (0 if target.name == "stablehlo" else embedded)
        case "verify" if target.verify and target.name == "tosa":
            own = 60 * MIB + min(3.7 * size.program, max(300 * MIB, 6 * size.largest)) + running
        case "verify" if target.verify:
            own = _XLA + (3.7 * embedded + 150 * MIB * recipe.quantizes if embedded else size.largest) + running
        case _ if stage.startswith("deploy"):  # not fitted: a device's compiler holds a copy or two of the weights
            own = 2 * size.program + running
        case _:
            own = 0
    return int(_LIBRARIES + own)


def disk(stage: str, size: Footprint) -> int:
    """A lower bound, so that nothing is refused that would have fitted."""
    return int(size.program / 2) if stage == "lower" else 0


def require_fit(stage: str, variant: Variant, size: Footprint, available: int) -> None:
    needed = memory(stage, variant, size)
    if needed * (1 - _TOLERANCE) > available:
        remedies = ["a larger machine or --memory-gib", "smaller shapes"]
        if stage in ("lower", "verify"):
            remedies += ["`weights: external`"] * (variant.target.weights != "external")
        raise ConversionError(
            f"the model does not fit in memory: its {stage} stage needs about {files.readable_size(needed)}, and the "
            f"limit is {files.readable_size(available)}; use {', or '.join(remedies)}"
        )


def _sizes(*configs: Json) -> dict[str, int]:
    """The model's sizes from its configs: the language model's, where there are several towers.

    A later config overrides an earlier one.
    """
    sizes = dict.fromkeys(_SPELLINGS, 0)
    for section in (section for config in configs for section in (config, config.get("text_config"))):
        for size, spellings in _SPELLINGS.items():
            values = [section.get(name) for name in spellings] if isinstance(section, dict) else []
            sizes[size] = next((value for value in values if isinstance(value, int) and value > 0), sizes[size])
    return sizes
