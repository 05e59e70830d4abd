"""Calls of many shapes on one symbolic program: rounding, the shapes that are kept, and the cache on disk."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import compiler
from compiler.runtime import xla_cache
from compiler.runtime.buckets import round_size
from compiler.runtime.runners import open_program
from compiler.spec.model_facts import Buckets
from tests.support import Function

DYNAMIC = {"target": "stablehlo", "sequence_length": "dynamic", "verify": False}


@pytest.fixture
def compilations(monkeypatch):
    """The size of each program that is compiled, or read from the cache."""
    sizes, compiled = [], xla_cache.compiled
    monkeypatch.setattr(xla_cache, "compiled", lambda *args: sizes.append(len(args[0])) or compiled(*args))
    return sizes


@pytest.fixture(scope="module")
def layer():
    return nn.Linear(128, 128).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(layer, tmp_path_factory):
    return compiler.convert(layer, torch.randn(1, 5, 128), out_dir=tmp_path_factory.mktemp("b") / "b", **DYNAMIC).path


def assert_right(bundle, layer, length):
    x = torch.randn(1, length, 128)
    np.testing.assert_allclose(bundle.run(input=x)["output_0"], layer(x), atol=1e-5)


def test_many_lengths_share_few_shapes_and_one_copy_of_the_weights(layer, folder, compilations):
    bundle = compiler.load_bundle(folder)
    for length in [*range(1, 33), 7, 20]:
        assert_right(bundle, layer, length)
    assert len(compilations) == 3 and max(compilations) < layer.weight.nbytes / 10


def test_a_length_that_padding_would_change_is_run_as_it_is(tmp_path, compilations):
    bundle = compiler.convert(Function(lambda x: x.mean(1)), torch.randn(1, 5, 2), out_dir=tmp_path / "b", **DYNAMIC)
    for x in [torch.randn(1, length, 2) for length in (3, 4, 3)]:
        np.testing.assert_allclose(bundle.run(args_0=x)["output_0"], x.mean(1), atol=1e-6)
    assert len(compilations) == 2


@settings(derandomize=True, max_examples=100)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 8), st.data())
def test_a_round_size_is_valid_and_near(least, count, step, data):
    valid = range(least, least + count * step, step)
    size = data.draw(st.sampled_from(valid))
    rounded = round_size(Buckets({}, {"n": "right"}, {}, sizes={"n": (least, valid[-1], step)}), "n", size)
    assert rounded in valid and size <= rounded < max(1.5 * size, 16) + step


def test_the_cache_on_disk_serves_the_next_load_and_survives_damage(layer, folder, tmp_path, monkeypatch):
    monkeypatch.setenv(xla_cache.FOLDER_VARIABLE, str(cache := tmp_path / "cache"))
    monkeypatch.setattr(xla_cache, "_LEAST_SECONDS", 0)
    assert_right(compiler.load_bundle(folder), layer, 3)
    (file,) = cache.iterdir()
    written = file.stat().st_ino
    assert_right(compiler.load_bundle(folder), layer, 4)
    assert [each.stat().st_ino for each in cache.iterdir()] == [written]

    file.write_bytes(damaged := file.read_bytes()[:-100])
    assert_right(compiler.load_bundle(folder), layer, 3)
    assert len(file.read_bytes()) > len(damaged)

    monkeypatch.setattr(xla_cache, "_MOST_BYTES", 1.5 * file.stat().st_size)
    assert_right(compiler.load_bundle(folder), layer, 20)
    assert not file.exists() and len(list(cache.iterdir())) == 1

    cache.chmod(0o777)  # anyone could put code there
    assert_right(compiler.load_bundle(folder), layer, 3)
    assert not file.exists()


def test_unsigned_products_give_the_same_integers(layer, tmp_path, monkeypatch):
    x = torch.randn(1, 24, 128)
    bundle = compiler.convert(layer, x, out_dir=tmp_path / "b", quantize="int8-dynamic", max_loss=None, **DYNAMIC)
    artifacts, compiled, results = set(), xla_cache.compiled, []
    monkeypatch.setattr(xla_cache, "compiled", lambda *args: artifacts.add(args[0]) or compiled(*args))
    for features in ({"avx512_vnni"}, set()):
        monkeypatch.setattr(xla_cache, "cpu_features", lambda features=features: features)
        results += open_program(bundle.path, bundle.spec, bundle.spec.programs[0])([x.numpy()])
    assert len(artifacts) == 2
    np.testing.assert_allclose(*results, atol=1e-6)
