"""A few architectures of different kinds, made and judged as the sweep does it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.sweep import generating, report, tiny, trial
from compiler.graph.torch_internals import aten
from compiler.lowering.registry import RULES, Rule
from compiler.runtime.decoder import Decoder
from tests.support import converts


def outcome(model_type):
    return list(trial.outcomes(model_type))[-1]


@pytest.mark.parametrize("model_type", ["deberta-v2", "gemma2", "qwen3_moe", "t5", "segformer"])
def test_verified_on_both_targets(model_type):
    found = outcome(model_type)
    assert found.status == trial.VERIFIED, found.reason
    assert min(found.sqnr_db[target] for target in trial.TARGETS) >= 70
    assert not found.device_miss


def test_the_sweep_notices_a_norm_that_drops_its_bias(monkeypatch):
    right = RULES[aten.layer_norm.default].lower
    forgetful = Rule(lambda b, x, shape, weight, bias, *rest: right(b, x, shape, weight, None, *rest), moves=False)
    monkeypatch.setitem(RULES, aten.layer_norm.default, forgetful)
    found = outcome("distilbert")
    assert found.status == trial.FAILED
    assert "| `distilbert` | not verified | " in report.page({"distilbert": found})


@pytest.mark.slow
def test_a_language_model_is_scored_by_its_tokens(monkeypatch):
    task = generating.TASKS["text"]
    right = list(task.outcomes("gpt2"))[-1]
    monkeypatch.setattr(Decoder, "_decode", lambda self, rows: np.arange(256.0)[None])
    wrong = list(task.outcomes("gpt2"))[-1]
    assert (right.status, wrong.cause) == (trial.VERIFIED, "other tokens")
    page = report.updated(report.updated("# Kept\n", task, {"gpt2": right}), task, {"gpt2": wrong})
    assert page.startswith("# Kept") and page.count("## Causal") == 1 and "| `gpt2` | failed | after 3" in page


@pytest.mark.slow
def test_a_decoder_that_reads_its_encoders_pooled_output_sees_the_picture():
    found = list(generating.TASKS["picture"].outcomes("pp_formulanet"))[-1]
    assert found.status == trial.VERIFIED, found.reason


@pytest.mark.slow
def test_a_crash_is_told_from_a_time_limit():
    script = """
import os, signal
from benchmarks.sweep import trial
from benchmarks.sweep.__main__ import run_isolated

def dying(name):
    yield trial.Outcome(name, trial.FAILED)
    os.kill(os.getpid(), signal.Signals[name])

print(*(run_isolated(name, dying).cause for name in ("SIGSEGV", "SIGXCPU")), sep=", ")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "crash (SIGSEGV), time limit\n"


def test_experts_convert_in_their_own_routing(tmp_path):
    """A model that is passed as a plain module sorts its tokens by expert, where a checkpoint's are made dense."""
    model = tiny.random_model(next(tiny.candidates("mixtral")))
    model.config.use_cache = False
    converts(model, (torch.randint(3, 200, (2, 7)),), "tosa", tmp_path)
