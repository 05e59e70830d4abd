"""Sorting and writing by index, from comparisons and lookups alone, for targets that have no op for them."""

import torch

from compiler.graph.ir import Size, numel
from compiler.primitives.builder import COMBINING, Builder, compares_all_pairs, highest, identity_of, lowest
from compiler.primitives.dag import constant_data
from compiler.primitives.primitive import P, handles
from compiler.primitives.value import Value

# Up to this many of the first elements are picked one at a time.
_FEW = 16
# A key, and a number that breaks its ties.
Pair = tuple[Value, Value]


class ComparingBuilder(Builder):
    """A target's builder inherits these rewrites by listing this class first among its bases."""

    @handles(P.PUT)
    def _put(self, value: Value, x: Value, indices: Value, rows: Value, combine: str | None) -> Value:
        length, (lists, count) = x.shape[1], indices.shape
        if combine is None:
            last = self.last_writes(indices, length)
            written = self.reshape(last >= 0, (lists, length, 1))
            return self.select(written, self.take_each(rows, self.maximum(last, 0)), x)
        if not compares_all_pairs(numel(x.shape) * count):
            return self._combine_in_order(x, indices, rows, combine)
        hits = self.equal(self.reshape(indices, (lists, 1, count, 1)), self.iota(length, 1, 4))
        spread = self.select(hits, self.reshape(rows, (x.shape[0], 1, *rows.shape[1:])), identity_of(combine, x.dtype))
        return self.binary(COMBINING[combine], x, self.reshape(self.reduce(combine, spread, [2]), x.shape))

    def _combine_in_order(self, x: Value, indices: Value, rows: Value, combine: str) -> Value:
        """Sort the writes, total each run of equal indices, and look up where each index's run ends."""
        kind, count, order = COMBINING[combine], indices.shape[1], self.argsort(indices)
        targets, rows = self.take_each(self.reshape(indices, (*indices.shape, 1)), order), self.take_each(rows, order)

        def earlier(v: Value, shift: int, fill: float) -> Value:
            return self.pad(v, [(0, 0), (shift, -shift), (0, 0)], fill)

        for shift in (1 << step for step in range((count - 1).bit_length())):
            same = self.equal(targets, earlier(targets, shift, -1))
            rows = self.binary(kind, rows, self.select(same, earlier(rows, shift, 0), identity_of(combine, x.dtype)))
        places = self.iota(x.shape[1], 1, 2)
        last = self.maximum(self.count_below(self.reshape(targets, indices.shape), places, inclusive=True) - 1, 0)
        written = self.equal(self.take_each(targets, last), self.along(places, 1, 3))
        return self.select(written, self.binary(kind, x, self.take_each(rows, last)), x)

    @handles(P.ARGSORT)
    def _argsort(self, value: Value, x: Value, descending: bool) -> Value:
        (lists, length), count = x.shape, value.shape[1]
        span = 1 << (length - 1).bit_length() if isinstance(length, int) else 1 << 29
        keys, ties = (-x if x.is_float else ~x) if descending else x, self.iota(length, 1, 2)
        if x.is_float:  # a NaN sorts as an infinity that loses, or wins, every tie
            real = self.equal(x, x)
            keys = self.select(real, keys, lowest(x.dtype) if descending else highest(x.dtype))
            ties = self.select(real, ties, ties + (-span if descending else span))
        pair = keys, self.broadcast(ties, x.shape)
        if compares_all_pairs(lists * length * length):
            return self._order_by_ranking(pair, count)
        ties = self._order_by_picking(pair, count) if count <= _FEW else self._order_by_network(pair, span)
        return self.slice(ties, 1, 0, count) & (span - 1)

    def _precedes(self, a: Pair, b: Pair) -> Value:
        return (a[0] < b[0]) | (self.equal(a[0], b[0]) & (a[1] < b[1]))

    def _order_by_ranking(self, pair: Pair, count: Size) -> Value:
        lists, length = pair[0].shape
        others, own = (self._reshaped(pair, shape) for shape in ((lists, length, 1), (lists, 1, length)))
        ranks = self.reduce("sum", self.cast(self._precedes(others, own), torch.int32), [1])
        found = self.select(self.equal(ranks, self.iota(count, 1, 3)), self.iota(length, 2, 3), 0)
        return self.reshape(self.reduce("sum", found, [2]), (lists, count))

    def _order_by_picking(self, pair: Pair, count: int) -> Value:
        (keys, ties), picks, never = pair, [], highest(torch.int32)
        for _ in range(count):
            least = self.equal(keys, self.reduce("min", keys, [1]))
            picks.append(self.reduce("min", self.select(least, ties, never), [1]))
            picked = self.equal(ties, picks[-1])
            keys, ties = self.select(picked, highest(keys.dtype), keys), self.select(picked, never, ties)
        return self.concat(picks, 1)

    def _order_by_network(self, pair: Pair, span: int) -> Value:
        """A bitonic sort, over lists padded to `span`, a power of two."""
        lists, length = pair[0].shape
        keys, ties = (self.pad(v, [(0, 0), (0, span - length)], highest(v.dtype)) for v in pair)
        for level in range(span.bit_length() - 1):
            for step in range(level, -1, -1):
                blocks = self._reshaped((keys, ties), (lists * span >> step + 1, 2 << step))
                low, high = ([self.slice(v, 1, start, 1 << step) for v in blocks] for start in (0, 1 << step))
                if step == level:  # two sorted halves: one must run the other way
                    high = [self.reverse(v, 1) for v in high]
                swap = self._precedes((high[0], high[1]), (low[0], low[1]))
                keys, ties = (
                    self.concat([self.select(swap, b, a), self.select(swap, a, b)], 1)
                    for a, b in zip(low, high, strict=True)
                )
        return self.reshape(ties, (lists, span))

    def _reshaped(self, pair: Pair, shape: tuple[Size, ...]) -> Pair:
        return self.reshape(pair[0], shape), self.reshape(pair[1], shape)


def are_distinct(indices: Value) -> bool:
    """Whether no list of [N, W] indices can hold a repeat."""
    data = constant_data(indices)
    return indices.shape[1] == 1 or (data is not None and bool(data.sort().values.diff().all()))
