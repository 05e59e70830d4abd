"""Seeded random chains of ops, run on inputs that the trace never saw: zeros, ties, and the ends of each type."""

import random

import pytest
import torch

import compiler
from compiler.graph.torch_internals import quantized
from tests.lowering.harness import Case, assert_all_pass
from tests.support import TARGETS, Function

INT32 = torch.iinfo(torch.int32)
SHAPE = (4, 6)
# Each takes two float tensors and two int32 ones. The floats stay exact, so that ties and casts agree to the bit.
FLOAT_OPS = [
    lambda x, y, i, j: torch.where(i > j, x, y),
    lambda x, y, i, j: torch.maximum(x, -y),
    lambda x, y, i, j: (x + y).clamp(-1e6, 1e6),
    lambda x, y, i, j: x.sort(1).values,
    lambda x, y, i, j: x.gather(1, (i % 6).long()),
    lambda x, y, i, j: torch.where(x > 0, (x.log2() + 0.01).floor(), y),
    lambda x, y, i, j: torch.where(y != 0, (x / y).sign(), x),
    lambda x, y, i, j: x.cummax(0).values,
    lambda x, y, i, j: (i % 1024).float(),
    lambda x, y, i, j: y.masked_scatter(i > j, x),
    lambda x, y, i, j: y.index_put((x > 0,), -x[x > 0].flip(0)),
]
INTEGER_OPS = [
    lambda x, y, i, j: i + j,
    lambda x, y, i, j: i - j,
    lambda x, y, i, j: i * j,
    lambda x, y, i, j: 7 - i,
    lambda x, y, i, j: -i,
    lambda x, y, i, j: i.abs(),
    lambda x, y, i, j: i.sum(1, keepdim=True, dtype=torch.int32).expand(SHAPE),
    lambda x, y, i, j: i.cumsum(1, dtype=torch.int32),
    lambda x, y, i, j: i // (j | 1).clamp(min=1),
    lambda x, y, i, j: i % (j | 1).clamp(min=1),
    lambda x, y, i, j: i << (j & 63),
    lambda x, y, i, j: i.scatter_add(1, (j % 6).long(), j),
    lambda x, y, i, j: (i @ j.T)[:, :1].expand(SHAPE),
    lambda x, y, i, j: torch.where(x > 0, (x.log2() + 0.01).floor().int() - 1, j),
    lambda x, y, i, j: torch.where(x.abs() < 1e5, x.int(), i),
    lambda x, y, i, j: torch.where((x >= 0) & (x < 1e5), (x.sqrt() + 0.01).int(), j),
    lambda x, y, i, j: (x.argmax(1, keepdim=True) + (x == y)).int(),
    lambda x, y, i, j: i.to(torch.uint8).clamp(-100, 200).int(),
    lambda x, y, i, j: (x > 0).masked_fill(i > j, float("-inf")).int(),
]


def random_graph(seed, length=5):
    steps = random.Random(seed).choices(FLOAT_OPS + INTEGER_OPS, k=length)

    def graph(x, y, i, j):
        for step in steps:
            result = step(x, y, i, j)
            x, y, i, j = (result, x, i, j) if result.is_floating_point() else (x, y, result, i)
        return x, y, i, j

    return graph


def awkward_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    floats = torch.tensor([0, 0, 1, 1, -1, 0.5, -2.5, 3, 1024, -65536, 2.0**31, -(2.0**40), 2.0**100])
    integers = torch.tensor([0, 0, 1, -1, 5, 5, -7, 2**30, -(2**30), INT32.max, INT32.min, INT32.max - 1]).int()
    pools = (floats, floats, integers, integers)
    return tuple(pool[torch.randint(len(pool), SHAPE, generator=generator)] for pool in pools)


def case(name, graph, seed):
    tame = (torch.ones(SHAPE), torch.full(SHAPE, 2.0), *(torch.full(SHAPE, n, dtype=torch.int32) for n in (1, 2)))
    return Case(name, graph, awkward_inputs(seed), example=tame, of_largest=0)


@pytest.mark.slow
def test_each_op_is_defined_on_awkward_inputs():
    assert_all_pass([case(f"op {index}", op, index) for index, op in enumerate(FLOAT_OPS + INTEGER_OPS)])


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 200, 10))])
def test_random_graphs_match(first):
    assert_all_pass([case(f"seed {seed}", random_graph(seed), seed) for seed in range(first, first + 10)])


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_is_quantized_as_zero(target, tmp_path):
    model = Function(lambda x: quantized.quantize_per_tensor(x, 0.5, -100, -128, 127, torch.int8))
    bundle = compiler.convert(model, torch.randn(3), target=target, out_dir=tmp_path / "b", verify=False)
    assert bundle.run(args_0=[torch.nan, torch.inf, 1.0])["output_0"].tolist() == [-100, 127, -98]
