"""The proof that padding is harmless must hold where it is given, and must be given for ordinary models."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from compiler.conversion import capture_program
from compiler.graph.padding_proof import Reached, prove_padding
from compiler.graph.program import Program
from compiler.spec.variant import Variant
from tests import tiny
from tests.subjects import subject_from_transformers

WIDTH, LONGEST = 4, 12
torch.manual_seed(0)
CONV, TABLE, GRU = nn.Conv1d(WIDTH, WIDTH, 3), torch.randn(LONGEST + 4, WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=True)
ATTENTION = nn.MultiheadAttention(WIDTH, 2, batch_first=True).eval()
LOWER_TRIANGLE = torch.ones(LONGEST + 4, LONGEST + 4).tril()


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList([CONV, GRU, ATTENTION])

    def forward(self, x, mask):
        return {"y": self.function(x, mask)}


def conv(x, before, after):
    return CONV(F.pad(x.mT, (before, after))).mT


def scores(x):
    return x @ x.mT / 2


def positions(x):
    return torch.arange(x.shape[1])


def hidden(x, m, fill=0.0):
    return x.masked_fill(m[..., None] == 0, fill)


# From [batch, steps, WIDTH] and a mask to the same shape. The side on which steps may be padded, if any.
STEPS = {
    "pointwise": (lambda x, m: F.gelu(x) + 1, "right"),
    "norm": (lambda x, m: F.layer_norm(x, [WIDTH]), "right"),
    "flattened": (lambda x, m: (x.flatten(0, 1) @ TABLE[:WIDTH]).view(x.shape), "right"),
    "positions": (lambda x, m: x + TABLE[: x.shape[1]], "right"),
    "running sum": (lambda x, m: (x + 1).cumsum(1), "right"),
    "causal convolution": (lambda x, m: conv(x + 1, 2, 0), "right"),
    "trimmed convolution": (lambda x, m: conv(x + 1, 2, 2)[:, : x.shape[1]], "right"),
    "masked convolution": (lambda x, m: conv(hidden(x + 1, m), 1, 1), "right"),
    "shift": (lambda x, m: torch.cat([torch.ones_like(x[:, :1]), x], 1)[:, :-1], "right"),
    "causal attention": (lambda x, m: F.scaled_dot_product_attention(x, x, x + 1, is_causal=True), "right"),
    "stored causal mask": (
        lambda x, m: scores(x).masked_fill(LOWER_TRIANGLE[: x.shape[1], : x.shape[1]] == 0, -torch.inf).softmax(-1) @ x,
        "right",
    ),
    "made causal mask": (lambda x, m: (scores(x) + torch.full_like(scores(x), -1e9).triu(1)).softmax(-1) @ x, "right"),
    "additive mask": (lambda x, m: (scores(x) + (1.0 - m[:, None]) * -1e4).softmax(-1) @ (x + 1), "right"),
    "key padding mask": (lambda x, m: ATTENTION(x, x, x, key_padding_mask=m == 0)[0], "right"),
    "masked mean": (lambda x, m: x - hidden(x + 1, m).sum(1, True) / m.sum(1)[:, None, None], "right"),
    "masked maximum": (lambda x, m: x - hidden(x, m, -torch.inf).amax(1, True), "right"),
    "first step": (lambda x, m: x * x[:, :1], "right"),
    "recurrent": (lambda x, m: GRU(x)[0], "right"),
    "last step": (lambda x, m: x * x[:, -1, None], "left"),
    "convolution ahead": (lambda x, m: conv(x + 1, 0, 2), "left"),
    "last state": (lambda x, m: x * GRU(x)[1].transpose(0, 1), None),
    "convolution": (lambda x, m: conv(x + 1, 1, 1), None),
    "maximum": (lambda x, m: x - x.amax(1, True), None),
    "sum": (lambda x, m: x + (x + 1).sum(1, True), None),
    "mean": (lambda x, m: x - hidden(x, m).mean(1, True), None),
    "length": (lambda x, m: x / x.shape[1], None),
    "reversed": (lambda x, m: x.flip(1), None),
    "both ends": (lambda x, m: x * x[:, :1] * x[:, -1:], None),
    "end of a table": (lambda x, m: x + TABLE[-x.shape[1] :] * positions(x)[:, None], None),
    "unmasked attention": (lambda x, m: F.scaled_dot_product_attention(x, x, x), None),
    "weak mask": (lambda x, m: (scores(x) + (1.0 - m[:, None]) * -5).softmax(-1) @ x, None),
    "one step ahead": (
        lambda x, m: F.scaled_dot_product_attention(x, x, x, positions(x) <= positions(x)[:, None] + 1),
        None,
    ),
    "masked too late": (lambda x, m: x + (x / x.abs().sum(-1, True) * m[..., None]).sum(1, True), None),
    "folded": (lambda x, m: x.mT.reshape(x.shape), None),
    "index from the end": (lambda x, m: x * x[:, torch.tensor([0, -1])].prod(1, True), None),
}
MIXING_ROWS = {
    "batch mean": lambda x, m: x - x.mean(0),
    "batch statistics": lambda x, m: F.batch_norm(x.mT, None, None, training=True).mT,
    "rows by rows": lambda x, m: x[:, 0] @ x[:, 0].T @ x[:, 0],
    "last row": lambda x, m: x - x[-1],
}


def graph_of(function):
    axes = {name: {0: "batch", 1: "steps"} for name in ("x", "mask")}
    example = (torch.randn(3, 7, WIDTH), torch.ones(3, 7, dtype=torch.int64))
    bounds = {"batch": (1, 5), "steps": (1, LONGEST)}
    return capture_program(Program("main", Net(function), ["x", "mask"], example, list, axes, bounds))


def is_proved(graph, label, on_left=False, fills=None):
    try:
        prove_padding(graph, label, on_left, fills or {})
    except Reached:
        return False
    return True


def proved_sides(graph):
    return [side for side in ("right", "left") if is_proved(graph, "steps", side == "left", {"x": 0, "mask": 0})]


def assert_harmless(function, side):
    for steps in (1, 2, 5, LONGEST - 1):
        x, mask, count = torch.randn(2, steps, WIDTH) * 3, torch.ones(2, steps, dtype=torch.int64), LONGEST - steps
        ends, kept = ((0, count), slice(steps)) if side == "right" else ((count, 0), slice(count, None))
        with torch.no_grad():
            padded = function(F.pad(x, (0, 0, *ends)), F.pad(mask, ends))
            torch.testing.assert_close(padded[:, kept], function(x, mask), rtol=1e-3, atol=1e-3)


QUICK = ("trimmed convolution", "additive mask", "last step", "maximum", "masked too late")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in STEPS]
)
def test_steps_are_padded_exactly_where_that_is_harmless(name):
    function, side = STEPS[name]
    graph = graph_of(function)
    sides = proved_sides(graph)
    assert next(iter(sides), None) == side
    for each in sides:
        assert_harmless(function, each)
    assert is_proved(graph, "batch")


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXING_ROWS)
def test_rows_that_mix_are_not_padded(name):
    assert not is_proved(graph_of(MIXING_ROWS[name]), "batch")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_whatever_is_proved_of_a_random_chain_holds(seed):
    simple = [function for name, (function, side) in STEPS.items() if side and name != "recurrent"]
    chain = random.Random(seed).sample(simple, 3)

    def function(x, mask):
        for step in chain:
            x = step(x, mask)
        return x

    for side in proved_sides(graph_of(function)):
        assert_harmless(function, side)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("auto_class", "kind", "attention"),
    [("AutoModel", "roberta", "eager"), ("AutoModelForSequenceClassification", "llama", "sdpa")],
)
def test_transformers_keep_their_padding(auto_class, kind, attention):
    model = tiny.build(auto_class, kind, tiny.TEXT | {"num_hidden_layers": 1}, attn_implementation=attention)
    variant = Variant.of(batch_size="dynamic", sequence_length="dynamic")
    subject = subject_from_transformers(model, tiny.tokenizer(causal=kind == "llama"), variant)
    graph = capture_program(subject.programs[0])
    fills = dict.fromkeys(graph.inputs, 0) | {"input_ids": subject.facts.pad_token_id}
    assert is_proved(graph, "batch") and is_proved(graph, "sequence", fills=fills)
