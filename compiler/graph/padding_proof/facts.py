"""How a tensor of a padded call relates to the same tensor of the unpadded call.

Each axis whose size depends on the symbol has a valid part and padding. A `Fact` about a tensor says that its elements
that are valid along all such axes are equal in both calls. It also bounds the values of each region.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from compiler.graph.ir import Size
from compiler.graph.padding_proof.spans import Span, join

# Axes count from the end, as broadcasting does. Rules label the axes that they sum over with numbers from 0.
Axis = int
# The axes along which the elements of a region lie in the padding.
Region = frozenset[Axis]
VALID: Region = frozenset()


class Reached(Exception):
    """The padding, or the padded size, may change the valid part of a result."""


class Layout(NamedTuple):
    # An axis that was merged with those before it has this many blocks, each with its own padding.
    blocks: Size = 1
    # This many of the unpadded call's own elements, next to the padding, count as padding too.
    spoiled: int = 0


PLAIN = Layout()


@dataclass(frozen=True)
class Fact:
    layouts: Mapping[Axis, Layout]
    spans: Mapping[Region, Span]
    # The constant whose start this tensor is, such as a stored causal mask.
    table: torch.Tensor | None = field(default=None, compare=False)

    @staticmethod
    def uniform(span: Span, table: torch.Tensor | None = None) -> "Fact":
        return Fact({}, {VALID: span}, table)

    @staticmethod
    def by_region(layouts: Mapping[Axis, Layout], span: Callable[[Region], Span]) -> "Fact":
        subsets = (itertools.combinations(layouts, count) for count in range(len(layouts) + 1))
        return Fact(layouts, {region: span(region) for region in map(frozenset, itertools.chain(*subsets))})

    def __getitem__(self, region: Iterable[Axis]) -> Span:
        return self.spans[frozenset(axis for axis in region if axis in self.layouts)]

    def mapped(self, function: Callable[[Span], Span]) -> "Fact":
        return Fact(self.layouts, {region: function(span) for region, span in self.spans.items()})

    def moved(self, new_axis: Callable[[Axis], Axis]) -> "Fact":
        layouts = {new_axis(axis): layout for axis, layout in self.layouts.items()}
        return Fact(layouts, {frozenset(map(new_axis, region)): span for region, span in self.spans.items()})

    def along(self, axis: Axis, layout: Layout, spans: Callable[[Span, Span], tuple[Span, Span]]) -> "Fact":
        """This fact with a new layout of one axis.

        `spans` maps those of its valid part and its padding to the new ones.
        """
        return Fact.by_region(
            {**self.layouts, axis: layout},
            lambda region: spans(self[region - {axis}], self[region | {axis}])[axis in region],
        )

    def reduced(
        self, axis: Axis, is_neutral: Callable[[Span, Span], bool], span: Callable[[Span, Span], Span]
    ) -> "Fact":
        """This fact after a reduction over the axis.

        Both functions take the spans of its valid part and of its padding.
        """
        if axis in self.layouts and (self.layouts[axis].spoiled or not is_neutral(self[VALID], self[{axis}])):
            raise Reached
        others = {other: layout for other, layout in self.layouts.items() if other != axis}
        return Fact.by_region(others, lambda region: span(self[region], self[region | {axis}]))

    def beside(self, axes: Iterable[Axis]) -> "Fact":
        """The fact itself, for an op that mixes the elements along these axes."""
        if any(axis in self.layouts for axis in axes):
            raise Reached
        return self


def combined(span: Callable[..., Span], *facts: Fact) -> Fact:
    """The fact about the result of an op that broadcasts its operands against each other."""
    layouts: dict[Axis, Layout] = {}
    for axis, layout in itertools.chain(*(fact.layouts.items() for fact in facts)):
        if layouts.setdefault(axis, layout) != layout:
            raise Reached
    return Fact.by_region(layouts, lambda region: span(*(fact[region] for fact in facts)))


def joined(*facts: Fact) -> Fact:
    return combined(join, *facts)
