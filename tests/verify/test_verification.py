"""Verification has to be able to fail, and to say where."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import compiler
from compiler import conversion, stages
from compiler.common.agreement import shortfall, sqnr
from compiler.frontend.modules.wrapping import subject_from_module
from compiler.graph.torch_internals import aten, quantized
from compiler.lowering.registry import RULES
from compiler.primitives.primitive import Primitive
from compiler.runtime.runners import open_program
from compiler.spec.manifest import Source
from compiler.spec.variant import Variant
from compiler.targets.programs import write_programs
from compiler.targets.tosa.builder import TosaBuilder
from compiler.verify import programs, references
from compiler.verify.outputs import slice_shortfall
from tests import tiny
from tests.runtime.bundles import bundle_of
from tests.support import TARGETS, Function, disturbed


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 80)

    def forward(self, x):
        return self.last(self.gate(self.first(x)))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return disturbed(Net()), (torch.randn(8, 32),)


def break_rule(monkeypatch, op, spoil):
    right = RULES[op]
    monkeypatch.setitem(
        RULES, op, replace(right, lower=lambda b, *args, **keys: spoil(b, right.lower(b, *args, **keys)))
    )


def verify_with_edited_weight(net, variant, folder, edit):
    subject = subject_from_module(*net, None, variant)
    exported = conversion.export(subject, conversion.quantize(subject, variant))
    graph = exported.graphs["main"]
    weight = next(ref for node in graph.nodes for ref in node.operands if ref.name == "last.weight")
    right = weight.data
    weight.data = edit(right.clone())
    lowered = write_programs(exported.graphs, variant, folder)
    weight.data = right
    conversion.verify(exported, lowered, folder, variant, folder / "reproducer")


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_rule_is_found_and_named(target, net, tmp_path, monkeypatch):
    break_rule(monkeypatch, aten.tanh.default, lambda b, y: y * 1.001)
    with pytest.raises(
        compiler.VerificationError, match=r"first op that diverges is aten\.tanh\.default in gate"
    ) as error:
        compiler.convert(*net, target=target, out_dir=tmp_path / "bundle")
    assert "test_verification.py:" in str(error.value)
    assert list(tmp_path.iterdir()) == []

    reproducer = Path(re.search(r"is in (\S+)$", str(error.value))[1])
    np.testing.assert_allclose(np.tanh(np.load(reproducer / "input_0.npy")), np.load(reproducer / "output_0.npy"), 1e-5)
    assert "tanh" in (reproducer / "main.mlir").read_text()
    shutil.rmtree(reproducer)


@pytest.mark.parametrize("target", TARGETS)
def test_a_perturbed_weight_fails(target, net, tmp_path):
    def nudge(weight):
        weight[3, 5] += 0.05
        return weight

    with pytest.raises(compiler.VerificationError, match=r"needs 70\.\nEach op is right"):
        verify_with_edited_weight(net, Variant.of(target=target), tmp_path, nudge)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_in_the_program_fails(target, net, tmp_path):
    def spoil(weight):
        weight[0, 0] = math.nan
        return weight

    with pytest.raises(compiler.VerificationError, match="holds NaN"):
        verify_with_edited_weight(net, Variant.of(target=target), tmp_path, spoil)


def test_a_nan_in_the_model_fails(net, tmp_path):
    net[0].last.bias.data[0] = math.nan
    with pytest.raises(compiler.VerificationError, match="PyTorch itself gives NaN"):
        compiler.convert(*net, target="stablehlo", out_dir=tmp_path)


@pytest.mark.parametrize("recipe", ["int8-dynamic", "fp16"])
def test_rounding_does_not_excuse_a_wrong_weight(recipe, net, tmp_path):
    def swap_columns(weight):
        return weight[:, [1, 0, *range(2, 64)]]

    with pytest.raises(compiler.VerificationError, match="agrees with PyTorch to"):
        verify_with_edited_weight(net, Variant.of(target="tosa", quantize=recipe), tmp_path, swap_columns)


def test_coarser_rounding_than_the_recipe_fails(net, tmp_path, monkeypatch):
    break_rule(monkeypatch, quantized.choose_qparams_per_token.default, lambda b, pair: (pair[0] * 4, pair[1]))
    with pytest.raises(compiler.VerificationError, match="choose_qparams_per_token") as error:
        compiler.convert(*net, target="stablehlo", out_dir=tmp_path, quantize="int8-dynamic")
    shutil.rmtree(re.search(r"is in (\S+)$", str(error.value))[1])


def test_an_illegal_program_fails(tmp_path, monkeypatch):
    monkeypatch.delitem(TosaBuilder.handlers, Primitive.CAST)  # leaves a cast from bool to float
    with pytest.raises(compiler.VerificationError, match="validator rejects"):
        compiler.convert(Function(lambda x: (x > 0).float()), torch.randn(4), target="tosa", out_dir=tmp_path)


def test_a_value_that_was_baked_in_by_tracing_fails(tmp_path):
    class Counting(nn.Module):
        def forward(self, x):
            return x * next(calls)

    calls = iter(range(1, 100))
    with pytest.raises(compiler.VerificationError, match="state, randomness"):
        compiler.convert(Counting(), torch.randn(4), target="stablehlo", out_dir=tmp_path)


def test_an_op_on_complex_numbers_is_tried_alone_and_blamed_only_if_it_is_wrong(tmp_path, monkeypatch):
    model = Function(lambda x: torch.fft.irfft(torch.polar(x.abs(), x) * 2).tanh())
    break_rule(monkeypatch, aten.tanh.default, lambda b, y: y * 1.001)
    with pytest.raises(compiler.VerificationError, match=r"diverges is aten\.tanh") as error:
        compiler.convert(model, torch.randn(4, 9), target="stablehlo", out_dir=tmp_path)
    shutil.rmtree(re.search(r"is in (\S+)$", str(error.value))[1])

    break_rule(monkeypatch, aten.sin.default, lambda b, y: y * 1.01)
    with pytest.raises(compiler.VerificationError, match=r"diverges is aten\.polar") as error:
        compiler.convert(model, torch.randn(4, 9), target="stablehlo", out_dir=tmp_path)
    shutil.rmtree(re.search(r"is in (\S+)$", str(error.value))[1])


def near_ties(x):
    return (x.exp().log() - x + 0.5).round() + x.tanh()


def exact_ties(x):
    return x.gather(1, x.clamp(-0.1, 0.1).topk(3).indices).tanh()


@pytest.mark.parametrize(("model", "op"), [(near_ties, "round"), (exact_ties, "topk")])
def test_a_tie_that_goes_the_other_way_fails_and_is_named(model, op, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(compiler.VerificationError, match=rf"decides a tie otherwise than PyTorch, first at aten\.{op}"):
        compiler.convert(Function(model), torch.randn(8, 40), target="stablehlo", out_dir=tmp_path)


@pytest.mark.parametrize(
    ("op", "spoil"),
    [(aten.tanh.default, 0.01), (aten.round.default, 1.0), (aten.exp.default, 0.01)],
    ids=["beside the tie", "in the choice", "before it"],
)
def test_a_tie_is_no_excuse_for_a_wrong_rule(op, spoil, tmp_path, monkeypatch):
    torch.manual_seed(0)
    break_rule(monkeypatch, op, lambda b, y: y + spoil)
    with pytest.raises(compiler.VerificationError, match=f"first op that diverges is {op}") as error:
        compiler.convert(Function(near_ties), torch.randn(8, 40), target="stablehlo", out_dir=tmp_path)
    shutil.rmtree(re.search(r"is in (\S+)$", str(error.value))[1])


def test_an_output_that_never_changes_gets_a_warning(tmp_path):
    model = Function(lambda x: (x + 1, torch.ones(2)))
    bundle = compiler.convert(model, torch.randn(4), target="stablehlo", out_dir=tmp_path)
    assert bundle.manifest["warnings"] == ["no sample changed the output output_1 of main, so its check is weak"]


def test_a_mask_value_hides_no_error():
    lowest = np.finfo(np.float32).min
    assert shortfall(np.array([lowest, 1.0]), np.array([lowest, 1.0]), 70) is None
    assert "20.0 dB" in shortfall(np.array([lowest, 1.0]), np.array([lowest, 1.1]), 70)
    assert shortfall(np.array([-np.inf, 1.0]), np.array([0.0, 1.0]), 70)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(0.5, 1e6), min_size=1, max_size=20), st.integers(1, 5))
def test_sqnr_is_the_relative_error(values, digits):
    signal = np.array(values)
    assert sqnr(signal, signal * (1 + 10.0**-digits)) == pytest.approx(20 * digits, abs=1e-3)


def margins_of_correct_programs(directions, seed):
    """How far above the floor differently rounded runs are, for one vector that has so many directions to err in."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(512, directions), Function(lambda y: (y + 3).expand(-1, 512)))
    variant = Variant.of(quantize="int8-dynamic", max_loss=None)
    subject = subject_from_module(model, torch.randn(1, 512), None, variant)
    exported = conversion.export(subject, conversion.quantize(subject, variant))
    graph, (tolerance,) = exported.graphs["main"], exported.tolerances["main"].values()
    rounding, generator = set(references.rounding_nodes(graph)), torch.Generator().manual_seed(1)
    for sample in exported.samples["main"] * 10:
        (actual,) = references._disturbed(graph, [*sample.inputs.values()], rounding, generator).values()
        (expected,) = sample.expected.values()
        yield sqnr(expected.numpy(), actual.numpy()) - tolerance.to_expected


def test_a_floor_allows_for_an_error_that_lies_along_one_direction():
    assert all(min(margins_of_correct_programs(1, seed)) > 0 for seed in range(10))


def test_a_floor_stays_close_where_the_error_is_steady():
    assert 4 < min(margins_of_correct_programs(512, 0)) < 8


def test_a_pooled_output_leaves_the_floor_of_a_large_one_alone():
    def floor(outputs):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 300), Function(outputs))
        variant = Variant.of(quantize="int8-dynamic", max_loss=None)
        subject = subject_from_module(model, torch.randn(1, 16, 64), None, variant)
        return conversion.export(subject, conversion.quantize(subject, variant)).tolerances["main"]["tokens"]

    assert floor(lambda y: {"tokens": y, "pooled": y.mean(1)}) == floor(lambda y: {"tokens": y})


def test_a_slow_verification_is_announced_and_can_be_left_out(net, tmp_path, monkeypatch, caplog):
    variant = Variant.of(target="tosa")
    exported = conversion.export(subject_from_module(*net, None, variant), None)
    assert exported.multiplications == {"main": 8 * (32 * 64 + 64 * 80)}
    exported.multiplications["main"] = 10**12
    folders = [tmp_path / name for name in ("exported", "lowered", "verified", "bundle")]
    for folder in folders:
        folder.mkdir()
    exported.save(folders[0])
    stages.lower(folders[0], variant, folders[1])
    stages.verify(*folders[:2], variant, folders[2], tmp_path / "reproducer")
    assert "will take about 83 minutes on one core. `verify: false`" in caplog.text

    monkeypatch.setattr(programs, "open_program", None)
    stages.verify(*folders[:2], variant.but(verify=False), folders[2], tmp_path / "reproducer")
    stages.bundle(*folders[:3], variant, Source(), folders[3])
    assert compiler.load_bundle(folders[3]).status == "unverified"


def test_a_cache_that_is_not_carried_on_fails(tmp_path, monkeypatch):
    def forgetful(folder, lowered, program, *rest):
        def run(arrays):
            logits, *present = runtime(arrays)
            calls.append(program.name)
            # The samples themselves pass. Only the generation that follows them loses its cache.
            return [logits, *(arrays[2:] if "decode" in calls[:-1] and program.name == "prefill" else present)]

        runtime = open_program(folder, lowered, program, *rest)
        return run

    calls = []
    monkeypatch.setattr(programs, "open_program", forgetful)
    model = tiny.build("AutoModelForCausalLM", "gpt2", tiny.TEXT, strength=0.5)
    with pytest.raises(compiler.VerificationError, match="generation step 1"):
        bundle_of(model, None, tmp_path, target="tosa", sequence_length=(5,), kv_cache=18)


def test_boxes_do_not_hide_wrong_scores(tmp_path, monkeypatch):
    model = Function(lambda x: torch.cat([x[:, :4] * 600, (x[:, 4:] - 4).sigmoid()], 1))
    break_rule(monkeypatch, aten.sigmoid.default, lambda b, y: y * 1.2)
    with pytest.raises(compiler.VerificationError, match=r"(?s)beside larger ones.*aten\.sigmoid") as error:
        compiler.convert(model, torch.randn(50, 24), target="tosa", out_dir=tmp_path)
    shutil.rmtree(re.search(r"is in (\S+)$", str(error.value))[1])


def test_a_slice_that_holds_only_rounding_noise_is_no_fault():
    generator = np.random.default_rng(0)
    spectrum = generator.normal(size=(64, 2)) * [1, 1e-7]
    assert slice_shortfall(spectrum, spectrum + generator.normal(size=(64, 2)) * [1e-4, 1e-6]) is None
