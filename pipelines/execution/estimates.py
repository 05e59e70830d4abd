"""The memory and the disk that a stage is expected to need."""

from compiler.errors import ConversionError
from compiler.files import readable_size
from compiler.spec.recipes import RECIPES
from compiler.spec.variant import Variant
from pipelines.cache.checkpoint import Checkpoint
from pipelines.execution.memory import GIB

_BASE_BYTES = GIB // 2
# A stage's peak, in multiples of the weights that it reads.
_COPIES = {"quantize": 4, "export": 3, "extract": 3, "lower": 5, "verify": 5, "bundle": 0}
_FEWEST_COPIES = 2


def memory(stage: str, variant: Variant, checkpoint: Checkpoint) -> int:
    return _BASE_BYTES + _COPIES[stage] * _weight_bytes(variant, checkpoint)


def disk(stage: str, variant: Variant, checkpoint: Checkpoint) -> int:
    """A lower bound, so that nothing is refused that would have fitted."""
    share = 16 if RECIPES[variant.recipe.name].quantizes else 2
    return _weight_bytes(variant, checkpoint) // share if stage == "lower" else 0


def require_fit(variant: Variant, checkpoint: Checkpoint, available: int) -> None:
    weight_bytes = _weight_bytes(variant, checkpoint)
    needed = _BASE_BYTES + _FEWEST_COPIES * weight_bytes
    if needed > available:
        raise ConversionError(
            f"the model does not fit in memory: its float32 weights are {readable_size(weight_bytes)}, "
            f"converting them needs at least {readable_size(needed)}, and the limit is "
            f"{readable_size(available)}; use a larger machine, fewer layers through `config`, or --memory-gib"
        )


def _weight_bytes(variant: Variant, checkpoint: Checkpoint) -> int:
    return 0 if variant.source.config else sum(part.weight_bytes for part in checkpoint.parts)
