"""The recipes, and the number formats that they are made of."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self


class Dtype(StrEnum):
    """The names of the built-in number formats."""

    FP16 = "fp16"
    BF16 = "bf16"
    INT16 = "int16"
    INT8 = "int8"
    INT7 = "int7"  # one to a byte, which an NPU's compiler compresses
    INT4 = "int4"
    NESTED_INT4 = "nested-int4"  # with integer scales for its groups, so that it widens to int8
    FP8 = "fp8"  # E4M3
    FP8_E5M2 = "fp8-e5m2"
    FP4 = "fp4"  # E2M1
    NF4 = "nf4"


class Granularity(StrEnum):
    """Which values share a scale. For activations, a channel is a token or an image."""

    TENSOR = "tensor"
    CHANNEL = "channel"
    GROUP = "group"
    BLOCK = "block"  # a group of input channels, for a group of output channels


@dataclass(frozen=True)
class Scheme:
    """How a tensor is quantized. Without a granularity it has no scales, and is only cast."""

    dtype: str  # a `Dtype`, or the name of a format that was registered
    granularity: Granularity | None = None
    group: int | None = None  # input channels for each scale
    symmetric: bool = True
    dynamic: bool = False  # the program finds the scales from each input
    block_rows: int = 1  # output channels for each scale, where the granularity is BLOCK

    def with_group(self, size: int) -> Self:
        return replace(self, group=size)

    @property
    def is_cast(self) -> bool:
        return self.granularity is None

    @property
    def is_static(self) -> bool:
        return not self.is_cast and not self.dynamic


FP16, BF16 = Scheme(Dtype.FP16), Scheme(Dtype.BF16)
INT8_CHANNELS = Scheme(Dtype.INT8, Granularity.CHANNEL)
INT7_CHANNELS = Scheme(Dtype.INT7, Granularity.CHANNEL)
FP8_CHANNELS = Scheme(Dtype.FP8, Granularity.CHANNEL)
INT4_GROUPS = Scheme(Dtype.INT4, Granularity.GROUP, group=32, symmetric=False)
INT4_CHANNELS = Scheme(Dtype.INT4, Granularity.CHANNEL)
NESTED_INT4 = Scheme(Dtype.NESTED_INT4, Granularity.GROUP, group=32)
MXFP4 = Scheme(Dtype.FP4, Granularity.GROUP, group=32)
INT8_DYNAMIC = Scheme(Dtype.INT8, Granularity.CHANNEL, dynamic=True)
INT8_STATIC = Scheme(Dtype.INT8, Granularity.TENSOR, symmetric=False)
INT16_STATIC = Scheme(Dtype.INT16, Granularity.TENSOR)


@dataclass(frozen=True)
class Recipe:
    """A scheme of None leaves those tensors as they are."""

    name: str
    weights: Scheme | None = None
    activations: Scheme | None = None
    max_loss: float | None = None  # the default budget
    integer_only: bool = False  # no float tensor is left between the layers either
    rotates: bool = False  # it folds rotations into the weights, and adds some at run time, where they pay

    @property
    def quantizes(self) -> bool:
        return self.weights is not None

    @property
    def needs_calibration(self) -> bool:
        return self.activations is not None and self.activations.is_static


RECIPES: dict[str, Recipe] = {}


def register(recipe: Recipe) -> Recipe:
    """Make the recipe a value of the key `quantize`."""
    if RECIPES.setdefault(recipe.name, recipe) != recipe:
        raise ValueError(f"there already is a recipe named {recipe.name!r}")
    return recipe


NONE = register(Recipe("none"))
register(Recipe("fp16", FP16, FP16, max_loss=0.01))
register(Recipe("bf16", BF16, BF16, max_loss=0.01))
register(Recipe("int8-weight", INT8_CHANNELS, max_loss=0.02))
register(Recipe("fp8-weight", FP8_CHANNELS, max_loss=0.03))
register(Recipe("int4-weight", INT4_GROUPS, max_loss=0.15))
register(Recipe("mxfp4-weight", MXFP4, max_loss=0.15))
register(Recipe("w4a8-dynamic", NESTED_INT4, INT8_DYNAMIC, max_loss=0.12))
register(Recipe("int8-dynamic", INT8_CHANNELS, INT8_DYNAMIC, max_loss=0.02))
register(Recipe("int8-static", INT8_CHANNELS, INT8_STATIC, max_loss=0.03, rotates=True))
INTEGER = register(Recipe("int8-integer", INT8_CHANNELS, INT8_STATIC, max_loss=0.03, integer_only=True))
register(Recipe("w4a8-integer", INT4_CHANNELS, INT8_STATIC, max_loss=0.2, integer_only=True, rotates=True))
