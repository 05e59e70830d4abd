"""What a bundle's manifest says about generation, under `model.generation`."""

from msgspec import Struct

from compiler.spec.quality import Quality

# The default `image_tokens`, unless the cache or the processor allows fewer.
IMAGE_TOKENS = 1024
# The default `picture_sizes`.
DEFAULT_PICTURE_SIZES = ((448, 448),)
# The default `max_loss` of a float model whose cache is narrower than float32.
CACHE_MAX_LOSS = 0.02

# The inputs that only some models' programs have, between position_ids and the cache.
IMAGE_FEATURES = "image_features"
TOKEN_TYPES = "token_type_ids"
ROTARY_POSITIONS = "rotary_positions"
VALID_TOKENS = "valid_tokens"
PROMPT_LENGTH = "prompt_length"
# The output of `vision` that says how many rows of its features stand for the picture.
VALID_FEATURES = "valid_features"


class PictureBucket(Struct, frozen=True):
    """A program that takes the processor's float arrays for one picture of this size."""

    program: str
    # Height and width.
    size: tuple[int, int]
    # The names of the processor's arrays that the image encoder reads.
    arrays: list[str]
    # Of their shapes, and of the values of those that are not floats, which the program has built in.
    layout_sha256: str


class ImageRules(Struct, frozen=True, omit_defaults=True):
    """How a vision-language model's prompt takes in what the program `vision` makes of each tile or picture."""

    # The token that holds the place of one row of `image_features`.
    token_id: int
    # The program that takes `image_features`.
    prefill: str
    # Where that also takes `token_type_ids`: the type of a token that sees only those before it. A run of tokens of
    # another type see each other, so one call must hold the run's end together with the rest.
    causal_token_type: int | None = None
    # Where `vision` takes a whole picture as a list of patches: the side of the square of them that makes one token.
    patches_merged: int | None = None
    # Where tiles are put together by the picture's shape: the grids, as (rows, columns), that a picture may be cut in.
    tile_grids: list[tuple[int, int]] | None = None
    # Where the processor gives a whole picture in its own size: the side, in pixels, of the square for one token.
    # `vision` takes those squares as its patches.
    token_side: int | None = None
    # Where the image encoder must know a picture's size ahead.
    buckets: list[PictureBucket] | None = None
    # Whether prefill and decode take `rotary_positions`, which have an axis each for time, line and column.
    has_rotary_axes: bool = False


class GenerationRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Settings that transformers' generation config also has keep its names. None means not stated."""

    cache_length: int
    # What a cache that is not float32 costs.
    cache_quality: Quality | None = None
    begin_suppress_tokens: list[int] | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] | None = None
    repetition_penalty: float | None = None
    encoder_repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    encoder_no_repeat_ngram_size: int | None = None
    bad_words_ids: list[list[int]] | None = None
    sequence_bias: list[tuple[list[int], float]] | None = None
    exponential_decay_length_penalty: tuple[int, float] | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    stop_strings: list[str] | None = None
    do_sample: bool | None = None
    # These apply when it samples.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    end_token_ids: list[int]
    suppress_tokens: list[int]
    # Settings, such as num_beams, for which `generate` goes through transformers.
    search: list[str] | None = None
    # Settings that would change the tokens, and that `generate` does not have. It refuses to run without them.
    unsupported: list[str] | None = None
    # Whisper's token for each language code and task, the codes by name, and what the checkpoint chose.
    languages: dict[str, int] | None = None
    language_names: dict[str, str] | None = None
    tasks: dict[str, int] | None = None
    language: str | None = None
    task: str | None = None
    no_timestamps_token_id: int | None = None
    # Of an encoder-decoder. None stands for the language, which the model detects unless the caller names it.
    decoder_prompt: list[int | None] | None = None
    # Of a decoder-only model: whether its rows may be at different positions.
    any_positions: bool | None = None
    # The length past which the model rotates its keys otherwise, if the cache is longer than that.
    rotary_limit: int | None = None
    # Whether a text that grows past that length is read again from its start, as Phi-3 does in transformers.
    refills_cache: bool = False
    images: ImageRules | None = None
