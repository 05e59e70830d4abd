"""An integer program equals its simulation whatever its rules are, so each rule is checked against PyTorch's op."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from compiler.graph.torch_internals import aten
from compiler.lowering.integer import fixed as real
from compiler.lowering.integer.walker import IntegerWalker
from compiler.lowering.registry import INTEGER_RULES
from compiler.primitives.builder import Builder
from compiler.quantize.integer import planner
from tests.lowering.integer.support import convert


def calls(*shape, count=1):
    torch.manual_seed(0)
    return [tuple(torch.randn(shape) for _ in range(count)) for _ in range(8)]


@pytest.fixture(autouse=True)
def without_the_check_of_whole_outputs(monkeypatch):
    monkeypatch.setattr(planner, "require_near_float", lambda *args: {})


def spoil(monkeypatch, op, wrong):
    right = INTEGER_RULES[op]
    monkeypatch.setitem(INTEGER_RULES, op, lambda b, *args, **keys: wrong(b, right(b, *args, **keys)))


def test_the_manifest_gives_the_worst_op_of_each_kind(tmp_path):
    bundle = convert(lambda x: F.layer_norm(x, (64,)).softmax(-1), calls(8, 64), tmp_path)
    (rules,) = bundle.spec.verification.integer_rules.values()
    assert (rules.ops, rules.samples, list(rules.sqnr_db)) == (2, 2, ["layer_norm", "softmax"])
    assert min(rules.sqnr_db.values()) > 55


@pytest.mark.parametrize(
    ("op", "function"),
    [
        (aten.layer_norm, lambda x: F.layer_norm(x, (64,))),
        (aten.softmax, lambda x: x.softmax(-1)),
        (aten.matmul, lambda x: x @ x.T),
        pytest.param(aten.mean, lambda x: (x + 1).mean(0), marks=pytest.mark.slow),
        pytest.param(aten.avg_pool2d, lambda x: F.avg_pool2d(x[None], 2), marks=pytest.mark.slow),
    ],
)
def test_a_rule_that_is_one_percent_off_is_named(op, function, tmp_path, monkeypatch):
    spoil(monkeypatch, op, lambda b, y: real.times(b, y, 1.01))
    with pytest.raises(compiler.VerificationError, match=f"integer form of {op}"):
        convert(function, calls(32, 64), tmp_path)


def test_a_wrong_comparison_is_named(tmp_path, monkeypatch):
    spoil(monkeypatch, aten.gt, lambda b, y: ~y)
    with pytest.raises(compiler.VerificationError, match=r"integer form of aten\.gt"):
        convert(lambda x, y: x > y, calls(4, 8, count=2), tmp_path)


def test_an_output_on_another_grid_than_the_manifest_says_is_found(tmp_path, monkeypatch):
    def misdescribed(walker, name, ref):
        value = right(walker, name, ref)
        walker.all_qparams[name] = walker.all_qparams[name].but(scale=walker.all_qparams[name].scale * 1.01)
        return value

    right = IntegerWalker.output
    monkeypatch.setattr(IntegerWalker, "output", misdescribed)
    with pytest.raises(compiler.VerificationError, match="the output output_0 is wrong"):
        convert(lambda x: x + 1, calls(4, 8), tmp_path)


def test_what_rules_do_not_promise_is_no_fault(tmp_path):
    """They saturate beyond the calibrated range, and give a row that is masked throughout any weights."""

    def function(x):
        mask = torch.ones(8, 8, dtype=torch.bool).tril(-1)
        return F.scaled_dot_product_attention(x, x, x, mask), (x * 3).exp(), F.max_pool2d(x, 2), 1 / (x.abs() + 0.1)

    data = calls(1, 2, 8, 8)
    bundle = convert(function, [(data[0][0] * 20,)], tmp_path, calibration=data)
    assert bundle.spec.verification.integer_rules["main"].ops


def test_a_layer_that_reads_an_8_bit_table_is_checked_against_that_table(tmp_path, monkeypatch):
    """Such a table rounds its operand first, which the 16-bit one that is checked as the op's own result does not."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Flatten(2), nn.Conv1d(16, 8, 3))
    data = [(torch.rand(1, 3, 16, 16),) for _ in range(4)]
    convert(model, data, tmp_path / "sound", npu="ethos-u85-256")

    def one_step_high(b, x, table):
        return lookup(b, x, (table.short() + 1).clamp(max=127).to(table.dtype) if len(table) == 256 else table)

    lookup = Builder.lookup
    monkeypatch.setattr(Builder, "lookup", one_step_high)
    with pytest.raises(compiler.VerificationError, match="the rounding of its operand 0"):
        convert(model, data, tmp_path / "wrong", npu="ethos-u85-256")
