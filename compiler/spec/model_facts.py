"""The "model" section of a manifest: what a bundle's reader needs to know of the model itself."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from compiler.spec.generation import GenerationRules

# Of a checkpoint's config and generation config. Beside the tokenizer's files, they would change how those are loaded.
CONFIG_FOLDER = "model_config"


# The symbol that is padded with copies of the last row.
BATCH = "batch"


class Buckets(Struct, frozen=True, omit_defaults=True):
    """How a call is padded to the nearest program of fixed sizes, or to round values of symbolic ones."""

    # For each input and output, the symbol that each of its axes follows. Outputs have only the `padded` symbols.
    axes: dict[str, dict[int, str]]
    # The symbols along which padding leaves the results as they are, with the side to pad on.
    padded: dict[str, Literal["left", "right"]]
    # The value to pad an input with, where it is not 0.
    padding: dict[str, int]
    # Whether `padded` comes from a proof. Earlier releases tried one example.
    proved: bool = False
    # The least and the greatest size for which each proof holds, and their step.
    sizes: dict[str, tuple[int, ...]] = {}
    # Inputs that may be padded only if no row has the padding's value at its other end.
    masks: list[str] = []
    # Why each other symbol must have exactly the size of a bucket.
    exact: dict[str, str] = {}

    def padded_sizes(self, symbol: str) -> range:
        least, greatest, step = self.sizes.get(symbol, (1, 2**31, 1))
        return range(least, greatest + 1, step)


class TextRules(Struct, frozen=True, omit_defaults=True):
    """How `predict` makes a program's rows from texts, and each text's outputs from the rows."""

    # The side on which padding leaves a text's outputs as they are. None where it changes them on both.
    padding_side: Literal["left", "right"] | None = None
    # For each output that has a value for every token, the axes that follow the tokens.
    sequence_axes: dict[str, list[int]] = {}
    # The rest is what a sentence-transformers checkpoint states. That library cuts a text at `max_tokens`.
    max_tokens: int | None = None
    takes_pairs: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    tokenizer_adds_prompt: bool = False
    pools_prompt: bool = True

    @property
    def prompt_to_add(self) -> str:
        """What a caller of the bundle's tokenizer must put before each text."""
        return "" if self.tokenizer_adds_prompt else self.default_prompt


class ClipRules(Struct, frozen=True):
    """How the outputs follow a clip's length, for a model whose mask hides the padding after a short clip."""

    # For each output that has a value for every frame, the axes that follow the frames.
    frame_axes: dict[str, list[int]]
    # An input of n steps gives (n + offset) // stride frames.
    stride: int
    offset: int

    def frames(self, steps: int) -> int:
        return (steps + self.offset) // self.stride


class ModelFacts(Struct, kw_only=True, omit_defaults=True):
    """A plain PyTorch module has none of the facts of a checkpoint, and its manifest leaves them out."""

    module: str | None = None  # the sub-module, in an extract
    task: str | None = None
    architecture: str | None = None
    license: str | UnsetType | None = UNSET  # None for a checkpoint that states no licence
    parameters: int | None = None
    seeded_weights: Sequence[str] = ()
    notes: Sequence[str] = ()
    max_tokens: int | None = None  # the longest text that the model itself takes, where it states one
    generates: bool = False  # whether the model itself does; `generation` says whether the programs do
    pad_token_id: int | None = None
    image_size: Sequence[int] | None = None
    sampling_rate: int | None = None
    audio_seconds: float | None = None
    text: TextRules | None = None
    clips: ClipRules | None = None
    generation: GenerationRules | None = None
    buckets: Buckets | None = None
