"""The builder reorders transposes, slices and broadcasts. Whatever it makes of a chain must mean the same."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.primitives.builder import Builder
from compiler.primitives.dag import settle_views
from compiler.primitives.evaluate import evaluate
from compiler.primitives.layout import replaced
from compiler.primitives.value import in_order


def step(draw, b, x, t):
    """One random op, on a value and on the tensor that it stands for."""
    axis = draw(st.integers(0, t.dim() - 1))
    size = t.shape[axis]
    kind = draw(
        st.sampled_from(["transpose"] * 4 + ["slice", "grow", "merge", "pad", "take", "join", "sum", "add", "flip"])
    )
    if kind == "transpose":
        order = draw(st.permutations(range(t.dim())))
        return b.transpose(x, order), t.permute(order)
    if kind == "slice":
        start, stride = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
        picked = torch.arange(start, size, stride)[: draw(st.integers(1, size))]
        return b.slice(x, axis, start, len(picked), stride), t.index_select(axis, picked)
    if kind == "grow":
        shape = replaced(t.shape, axis, draw(st.integers(1, 2)), size)
        return b.broadcast(b.reshape(x, replaced(t.shape, axis, 1, size)), shape), t.unsqueeze(axis).expand(shape)
    if kind == "merge":
        merged = t.flatten(max(axis - 1, 0), axis)
        return b.reshape(x, merged.shape), merged
    if kind == "pad":
        amounts = draw(st.integers(1 - size, 2)), draw(st.integers(0, 2))
        padded = F.pad(t, [0, 0] * (t.dim() - 1 - axis) + list(amounts), value=7)
        return b.pad(x, replaced([(0, 0)] * t.dim(), axis, amounts), 7), padded
    if kind == "take":
        picked = torch.tensor(draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=3)), dtype=torch.int32)
        return b.take(x, b.const(picked), axis), t.index_select(axis, picked)
    if kind == "join":
        return b.concat([x, b.slice(x, axis, 0, 1) * 2], axis), torch.cat([t, t.narrow(axis, 0, 1) * 2], axis)
    if kind == "sum":
        return x - b.reduce("sum", x, [axis]), t - t.sum(axis, keepdim=True, dtype=t.dtype)
    if kind == "add":
        other = torch.arange(t.shape[axis:].numel(), dtype=t.dtype).reshape(t.shape[axis:][::-1])
        other = other.permute(*reversed(range(other.dim())))
        return x + b.const(other), t + other
    return b.reverse(x, axis), t.flip(axis)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.data(),
    st.lists(st.sampled_from([1, 2, 3, 11]), min_size=1, max_size=4),
    st.sampled_from(["input", "weight", "int8"]),
)
def test_chains_of_layout_ops_match_pytorch(data, shape, source):
    b, start = Builder(), torch.randint(-100, 100, shape, generator=torch.Generator().manual_seed(0)).int()
    if source == "input":
        x = b.input("x", shape, torch.int32)
    else:  # large constants are viewed lazily, and views move in front of a widening cast
        x = b.cast(b.const(start.to(torch.int8) if source == "int8" else start), torch.int32)
    expected = start
    for _ in range(data.draw(st.integers(1, 8))):
        x, expected = step(data.draw, b, x, expected)
    settle_views([x])
    tensors = {}
    for value in in_order([x]):
        known = start if value.kind == "input" else value.data
        tensors[value] = evaluate(value, *map(tensors.get, value.operands)) if known is None else known
        assert tensors[value].shape == value.shape
    assert torch.equal(tensors[x], expected)
