"""What a bundle's manifest says about generation, under `model.generation`."""

from msgspec import Struct


class GenerationRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Settings that transformers' generation config also has keep its names. None means not stated."""

    cache_length: int
    begin_suppress_tokens: list[int] | None = None
    forced_bos_token_id: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    end_token_ids: list[int]
    suppress_tokens: list[int]
    # Whisper's token for each language code.
    languages: dict[str, int] | None = None
    # Of an encoder-decoder. None stands for the language, which the model detects unless the caller names it.
    decoder_prompt: list[int | None] | None = None
    # Of a decoder-only model: whether its rows may be at different positions.
    any_positions: bool | None = None
