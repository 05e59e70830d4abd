"""What a number format is, and the list of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from compiler.spec.recipes import INT8_CHANNELS, Scheme

Tensor = torch.Tensor
# A scale, and a zero point unless the scheme is symmetric, for each group of each row: [rows, groups].
Parameters = tuple[Tensor, Tensor | None]

_OTHER_GROUP_SIZES = (32, 24, 16, 40, 48, 20, 28, 36, 12, 8)


@dataclass(eq=False)
class QuantizedTensor:
    """Stored values and their quantization parameters. Output channels, or an embedding's rows, are the first axis."""

    scheme: Scheme
    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    # Where scales have two levels: the integer by which each group multiplies its channel's scale.
    multipliers: Tensor | None = field(default=None, kw_only=True)
    # Whether the type's lowest value is known to be unused, which some kernels need of a weight.
    is_narrow_range: bool = field(default=False, kw_only=True)


class Format(ABC):
    """A number format, in both directions. A real value is a *level* times its group's scale.

    A subclass chooses the scales and says which levels exist. The other methods suit levels that are small integers.
    """

    dtype: str  # as in `Scheme.dtype`
    bits: int
    # What mixed precision gives a weight that loses too much. None stands for float32.
    wider: Scheme | None = INT8_CHANNELS

    @abstractmethod
    def parameters(self, groups: Tensor, scheme: Scheme, importance: Tensor) -> Parameters:
        """The scales and zero points for weights of [rows, groups, size].

        `importance`, of [groups, size], weighs each column's squared error.
        """

    @abstractmethod
    def nearest(self, steps: Tensor, zeros: Tensor | None) -> Tensor:
        """The nearest level to each real value that was divided by its scale, as a float."""

    def can_quantize(self, scheme: Scheme) -> bool:
        """Whether a recipe may ask for the scheme. Checkpoints arrive in more schemes than that."""
        return True

    def for_columns(self, scheme: Scheme, columns: int) -> Scheme:
        """The scheme for rows of this length: int8, where they do not divide into groups that would save bits."""
        if scheme.group is None:
            return scheme
        size = next((size for size in (scheme.group, *_OTHER_GROUP_SIZES) if columns % size == 0), None)
        return INT8_CHANNELS if size is None else scheme.with_group(size)

    def encode(self, levels: Tensor, zeros: Tensor | None) -> Tensor:
        """One code for each level."""
        return (levels if zeros is None else levels + zeros).to(torch.int8)

    def pack(self, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedTensor:
        """A whole weight as a plan stores it. `codes` has the weight's shape."""
        return QuantizedTensor(scheme, codes.flatten(1), scales, zeros)

    def unpack(self, stored: QuantizedTensor) -> QuantizedTensor:
        """The form that `dequantize` takes, where a plan's file holds a denser one."""
        return stored

    def dequantize(self, x: QuantizedTensor) -> Tensor:
        """The real values, in row-major order. The PyTorch ops that this calls become part of the program."""
        assert x.scales is not None
        levels = x.values.reshape(*x.scales.shape, -1).float()
        return (levels if x.zeros is None else levels - x.zeros[..., None].float()) * x.scales[..., None].float()

    def parameter_bits(self, stored: QuantizedTensor) -> int:
        """The size of its quantization parameters in a program."""
        return 8 * sum(part.nbytes for part in (stored.scales, stored.zeros, stored.multipliers) if part is not None)

    def squared_errors(self, rows: Tensor, scheme: Scheme) -> Tensor:
        """What quantizing the rows costs: the mean squared error of each of some equal runs of columns."""
        groups = in_groups(rows, scheme)
        scales, zeros = self.parameters(groups, scheme, torch.ones(groups.shape[1:]))
        levels = self.nearest(groups / scales[..., None], None if zeros is None else zeros[..., None])
        return (groups - levels * scales[..., None]).square().flatten(1)

    @property
    def is_coarse(self) -> bool:
        """Whether its errors are large enough for GPTQ and rotations to pay."""
        return self.bits < 8

    def least_error(
        self, groups: Tensor, importance: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> Parameters:
        """For each group, the best of some candidate parameters, which are [candidates, rows, groups]."""
        # A group's values go along the first axis, since PyTorch is slow on short rows.
        groups = groups.movedim(-1, 0).contiguous()
        importance, errors = importance.t()[:, None].expand_as(groups).contiguous(), torch.empty_like(scales)
        for index, scale in enumerate(scales):
            steps = groups / scale
            misses = self.nearest(steps, None if zeros is None else zeros[index]).sub_(steps)
            torch.sum(misses.square_().mul_(importance), 0, out=errors[index])
        best = (errors * scales.square()).min(0, keepdim=True).indices
        return scales.gather(0, best)[0], None if zeros is None else zeros.gather(0, best)[0]


FORMATS: dict[str, Format] = {}


def register_format(format: Format) -> None:
    """Make its `dtype` one that a `Scheme` may have."""
    if FORMATS.setdefault(format.dtype, format) is not format:
        raise ValueError(f"there already is a format named {format.dtype!r}")


def format_of(scheme: Scheme) -> Format:
    return FORMATS[scheme.dtype]


def in_groups(rows: Tensor, scheme: Scheme) -> Tensor:
    """A matrix as [rows, groups, size]. Without groups, a row is one."""
    return rows.reshape(len(rows), -1, scheme.group or rows.shape[1])


def peak_scales(groups: Tensor, largest_level: float) -> Tensor:
    """The scales that put each group's largest magnitude on the largest level."""
    return (groups.abs().amax(-1) / largest_level).clamp(min=1e-20)


def by_channel(scheme: Scheme, codes: Tensor, scales: Tensor, largest_level: float) -> QuantizedTensor:
    """A quantized tensor with one scale for each output channel.

    A row of zeros takes the largest scale, so that its bias still fits.
    """
    scales = scales.flatten()
    fallback = scales.max().clamp(min=torch.tensor(1e-8) / largest_level)
    return QuantizedTensor(scheme, codes, torch.where(scales > 1e-20, scales, fallback))


def nibble_table(codebook: Tensor, high_first: bool) -> Tensor:
    """The two values that each of the 256 bytes stands for, where a nibble is an index into the codebook."""
    byte = torch.arange(256)
    pairs = torch.stack([codebook[byte & 15], codebook[byte >> 4]], 1).float()
    return pairs.flip(1) if high_first else pairs


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """`x` with zeros after its last two axes, up to multiples of `rows` and `columns`."""
    below, beside = -x.shape[-2] % rows, -x.shape[-1] % columns
    return F.pad(x, (0, beside, 0, below)) if below or beside else x


def cropped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else x[tuple(map(slice, shape))]
