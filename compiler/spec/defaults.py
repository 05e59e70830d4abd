"""What an entry gets when it leaves its sizes out, and what its programs then lack of the model."""

from compiler.spec.manifest import Manifest
from compiler.spec.variant import Shapes

# For a model that generates: the most tokens of its cache, and the most that its encoder takes.
DEFAULT_CACHE_LENGTH = 2048
DEFAULT_ENCODER_LENGTH = 512
DEFAULT_SPEECH_SECONDS = 30.0


def leaves_programs_open(shapes: Shapes) -> bool:
    """Whether an entry has none of the keys that describe one forward pass, nor a cache."""
    keys = (shapes.sequence_length, shapes.batch_size, shapes.outputs, shapes.dynamic_axes, shapes.components)
    return all(key is None for key in (*keys, shapes.kv_cache))


def limits_of(manifest: Manifest) -> list[str]:
    """In a few words each, what the model can do and the bundle's programs cannot."""
    facts, rules = manifest.model, manifest.model.generation
    limits = ["cannot generate"] if facts.generates and rules is None else []
    lengths = [
        size if isinstance(size, int) else program.symbols[size].max
        for program in manifest.programs
        if program.role not in ("prefill", "decode")
        for x in program.inputs
        if x.name.endswith("input_ids")
        for size in x.shape[1:2]
    ]
    longest = max(lengths, default=rules.cache_length if rules else None)
    if longest and facts.max_tokens and longest < facts.max_tokens:
        limits.append(f"takes {longest:,} of {facts.max_tokens:,} tokens")
    return limits
