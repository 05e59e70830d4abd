"""How many tokens a model takes."""

from compiler.data.modalities import setting
from compiler.frontend.checkpoints.checkpoint import Checkpoint
from compiler.spec.readers import MAX_SEQUENCE_LENGTH

_SETTINGS = ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "n_positions")


def model_positions(checkpoint: Checkpoint) -> int | None:
    """The most tokens that the model, or its decoder, has positions for. None where its config states no limit."""
    model = checkpoint.model
    limit = setting(model.config.get_text_config(), *_SETTINGS)
    if not isinstance(limit, int) or limit <= 0:
        return None
    for path, table in model.named_modules():
        # RoBERTa and its kind count their positions from after the padding token's row.
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None):
            return min(limit, len(table.weight) - table.padding_idx - 1)
    return limit


def longest_text(checkpoint: Checkpoint) -> int | None:
    """The most tokens that the model takes: its positions, or fewer where the tokenizer states fewer."""
    stated = getattr(checkpoint.preprocessors.tokenizer, "model_max_length", None)
    # transformers' stand-in for no limit is 1e30.
    limits = [model_positions(checkpoint), stated if stated and stated <= MAX_SEQUENCE_LENGTH else None]
    return min(filter(None, limits), default=None)
