"""int64 arithmetic in programs of 32 bits: proved to fit, limited, computed in limbs, checked or refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import compiler
from compiler.conversion import capture_program
from compiler.errors import InputError, UnsupportedError
from compiler.graph.interpreter import call, run
from compiler.graph.program import Program
from tests.support import TARGETS, Function, assert_matches, run_by_position

SMALL = torch.tensor([0, 1, 2, 3, 5, 8])
EXTREME = torch.tensor([2**31 - 1, -(2**31), 50000, -1, 0, 123456789])
TABLE = torch.arange(50000.0)[:, None]
POWERS = 31 ** torch.arange(6) * 1000003

# Each result fits in 32 bits, and the numbers on the way to it do not.
HASHES = {
    "small modulus": lambda i, j: (i * 50257 + j) % 1009,
    "low bits": lambda i, j: ((i ^ j * 2654435761 ^ i * 805459861) & 255) + (i * j).int() % 4 + i * j % 1024,
    "high bits": lambda i, j: ((i * 2654435761 >> 20) & 1023) + ((i << 32) >> 40) + (i * 7**22 >> 60),
    "polynomial": lambda i, j: (i * POWERS).sum(0) % 97 + (j * POWERS).cumsum(0) % 89,
    "moved": lambda i, j: torch.cat([torch.where(i > j, i * j, 2**40), F.pad(i * i, (1, 0), value=-(2**35))]) % 13,
    "compared": lambda i, j: torch.stack([i * j > 2**40, i * j <= j * j, i * i == j * j, (i * j * 2**30).bool()]),
    "ordered": lambda i, j: ((i * j).clamp(-(2**40), 2**45).abs() - torch.maximum(i * 2**31, j).amax()) % 1001,
    "table": lambda i, j: torch.tensor([1, -(2**62), 2**40])[i % 3] % 7 + ~(j**3) % 11,
    "large modulus": lambda i, j: (i * 1103515245 + j) % (2**31 - 1),
    "wide modulus": lambda i, j: (i * (2**31 + 11) + j) % (2**61 - 1) % 2**32 // 4,
    "any divisor": lambda i, j: i * j * 3 // (j | 1) % 1000 + torch.fmod(i * j, 1000),
    "truncated": lambda i, j: torch.div(i * j, -77, rounding_mode="trunc") % 1000,
    "any shift": lambda i, j: ((i << j % 70) >> j % 37) % 251,
    "from floats": lambda i, j: ((i.float() * -1000.5).long() & 1023) + (j.float() * 4096).long() * 3 % 7,
}  # fmt: skip
QUICK = ("small modulus", "low bits")


def captured(function, *example):
    names = [f"x{index}" for index in range(len(example))]
    return capture_program(Program("main", Function(lambda *x: {"y": function(*x)}), names, example, list))


def in_32_bits(node, args, kwargs):
    return [x.int().long() if x.dtype == torch.int64 else x for x in call(node, args, kwargs)]


@pytest.mark.parametrize("name", HASHES)
def test_a_result_that_fits_is_exact_on_every_input(name):
    graph, generator = captured(HASHES[name], SMALL, SMALL + 1), torch.Generator().manual_seed(0)
    if name not in ("compared", "ordered", "any divisor"):  # which a limit on the inputs also proves
        assert list(graph.outputs) == ["y"]
        assert not graph.annotations
    for i, j in [
        (EXTREME, EXTREME),
        (EXTREME, EXTREME.flip(0)),
        *torch.randint(-(2**31), 2**31, (3, 2, 6), generator=generator),
    ]:
        i, j = (x.clamp(*graph.annotation(name).range or (-(2**31), 2**31)) for name, x in (("x0", i), ("x1", j)))
        assert torch.equal(run(graph, (i, j), in_32_bits)["y"], HASHES[name](i, j))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(("high bits", "polynomial", "moved", "from floats"), marks=pytest.mark.slow)]
)
def test_targets_compute_in_limbs(names, target, tmp_path):
    model = Function(lambda i, j: [HASHES[name](i, j) for name in names])
    bundle = compiler.convert(model, (EXTREME, SMALL), target=target, out_dir=tmp_path / "b")
    assert_matches(bundle, model, (EXTREME.flip(0), EXTREME if names == QUICK else SMALL * 99))


def test_ordinary_index_arithmetic_is_proved():
    def positions(ids):
        real = (ids != 1).long()
        return (
            F.embedding(ids, TABLE) + F.embedding(real.cumsum(0) * real + 1, TABLE) + ((ids + 1) * 40009 % 7)[:, None]
        )

    graph = captured(positions, SMALL)
    assert {name: x.range for name, x in graph.annotations.items()} == {"x0": (0, 49999)}
    assert len(graph.nodes) < 15


def test_a_sum_of_an_input_limits_that_input(tmp_path):
    model = Function(lambda mask, x: x / mask.sum())
    bundle = compiler.convert(model, (SMALL, torch.ones(2)), target="stablehlo", out_dir=tmp_path / "b")
    (program,) = bundle.manifest["programs"]
    assert (program["inputs"][0]["range"], len(program["outputs"])) == ([-(2**28), 2**28], 1)
    assert_matches(bundle, model, (torch.full((6,), 2**28), torch.ones(2)))
    with pytest.raises(InputError, match="args_0"):
        run_by_position(bundle, (torch.full((6,), 2**30), torch.ones(2)))


def test_a_cast_limits_a_float_input():
    assert captured(lambda x: (x * 1000).round().long(), torch.rand(3)).annotation("x0").range == (-(2**21), 2**21)


@pytest.mark.parametrize(
    "function",
    [
        lambda i: i * i * i * i,
        lambda i: i.prod(),
        lambda i: (i * 2**24).sort().values,
        lambda i: torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (torch.tensor(0), i))[1],
    ],
)
def test_what_no_limit_proves_is_checked(function):
    graph = captured(function, SMALL + 1)
    assert "support.py:" in graph.annotation("fits_32_bits").check
    for x, fits in ((SMALL + 3, True), (SMALL + 2**29, False)):
        outputs = run(graph, [x], in_32_bits)
        assert bool(outputs["fits_32_bits"]) == fits
        assert not fits or np.array_equal(outputs["y"], function(x))


def test_a_loop_counter_needs_no_check():
    def halved(x):
        return torch.while_loop(lambda n, x: x.sum() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))[0]

    assert list(captured(halved, torch.ones(4)).outputs) == ["y"]


@pytest.mark.parametrize(
    "function", [lambda i: i.masked_fill(i > 1, torch.iinfo(torch.int64).min), lambda i: i * 2654435761]
)
def test_an_example_whose_result_does_not_fit_is_refused(function):
    with pytest.raises(UnsupportedError, match=r"does not fit in 32 bits, in the top module \(support.py:"):
        captured(function, SMALL)
