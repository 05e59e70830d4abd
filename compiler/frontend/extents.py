"""The values that a symbolic size may take: those that a saved program declares, or that the model accepts."""

import bisect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from compiler.errors import UnsupportedError
from compiler.graph.torch_internals import dim_name, finite_range, size_expression

MAX_DYNAMIC_BATCH = 64
LONGEST_SEQUENCE = 512
_LONGEST_WAVEFORM = 4096
_STEPS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 28, 32, 64, 128, 160, 256, 320, 512)

# Input name -> axis -> symbol.
Axes = dict[str, dict[int, str]]


@dataclass(frozen=True)
class Extent:
    sizes: range
    # The size to trace with, a usual one, and the largest that is worth a sample.
    traced: int
    usual: int
    longest: int

    def near(self, size: int) -> int:
        return self.sizes[min(bisect.bisect_left(self.sizes, size), len(self.sizes) - 1)]

    @staticmethod
    def around(sizes: range, usual: int, longest: int) -> "Extent":
        """Traced well above the example, since export takes a size of 1 anywhere inside the model for a constant."""
        near = Extent(sizes, usual, usual, longest).near
        return Extent(sizes, near(max(2 * usual, 3)), near(max(usual, 2)), near(longest))


def longest_guess(example: torch.Tensor, axis: int) -> int:
    """The largest size to try on this axis, where nothing states a bound."""
    size = example.shape[axis]
    if axis == 0:
        return max(MAX_DYNAMIC_BATCH, 4 * size)
    if example.ndim == 2 and example.is_floating_point():
        return max(_LONGEST_WAVEFORM, 4 * size)
    return max(LONGEST_SEQUENCE, (2 if example.ndim > 3 else 4) * size)


def accepted_sizes(symbol: str, accepts: Callable[[int], bool], usual: int, longest: int) -> range:
    """Found by running the model. A convolution has a least size, and a U-Net takes only multiples."""
    step = next((d for d in (*_STEPS, usual) if accepts(usual + d) or (usual > d and accepts(usual - d))), None)
    if step is None:
        raise UnsupportedError(
            f"the model fixes a size that was asked to be dynamic: it runs only where {symbol} is {usual}.\n"
            "Leave that size as it is, or name the axes that do vary in `dynamic_axes`."
        )
    below = range((usual - 1) % step + 1, usual + 1, step)
    least = below[0] if accepts(below[0]) else below[bisect.bisect_left(below, True, 1, len(below) - 1, key=accepts)]
    while longest > usual and not accepts(longest - (longest - usual) % step):
        longest //= 2
    return range(least, max(longest, usual) + 1, step)


def declared_axes(
    exported: torch.export.ExportedProgram, inputs: Mapping[str, torch.Tensor]
) -> tuple[Axes, dict[str, range]]:
    """A program's own symbolic sizes, with the values of those that it restricts."""
    given = set(exported.graph_signature.user_inputs)
    examples = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder") if node.name in given]
    axes: Axes = {}
    labels, ranges = dict[object, str](), {}
    for name, example in zip(inputs, (x for x in examples if isinstance(x, torch.Tensor)), strict=True):
        for axis, size in enumerate(example.shape):
            if (expression := size_expression(size)).is_number:
                continue
            if expression not in labels:
                stem = re.sub(r"\W|^(?=\d)", "_", name)
                wanted = (dim_name(size), "batch" if axis == 0 else "", f"{stem}_{axis}")
                labels[expression] = next(x for x in wanted if x.isidentifier() and x not in labels.values())
                low, high = finite_range(exported.range_constraints.get(expression))
                step = int(expression.diff(*expression.free_symbols))
                if high is not None or step > 1 or (low or 0) > 2:  # export itself gives every size a minimum of 2
                    high = high or longest_guess(inputs[name], axis)
                    ranges[labels[expression]] = range(low or step, high + 1, step)
            axes.setdefault(name, {})[axis] = labels[expression]
    return axes, ranges
