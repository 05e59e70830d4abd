import copy
import random

import pytest
import torch
from safetensors.torch import save_file

from compiler.graph.storage import TensorStore
from compiler.graph.torch_internals import aten
from compiler.graph.weights import deferred, identity, is_lazy, loaded, mapped_weights

STEPS = [
    lambda x: x.float(),
    lambda x: x.half(),
    lambda x: x.t(),
    lambda x: x[1:],
    lambda x: x[:, ::2],
    lambda x: x.reshape(len(x), 1, -1)[:, 0],
    lambda x: x.t().reshape(x.shape),
    lambda x: x[:1].expand(x.shape),
    lambda x: x * 3 - x,
    lambda x: torch.cat([x, x.flip(0)], 1),
    lambda x: ((x * 4).int() >> 1 & 15).float(),
    lambda x: x.contiguous(),
    lambda x: deferred(aten.mul.Tensor, x, torch.arange(x.shape[1])) if is_lazy(x) else x * torch.arange(x.shape[1]),
]


@pytest.fixture
def pair(tmp_path):
    plain = torch.randn(12, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_file({"before": torch.ones(3), "w": plain}, tmp_path / "model.safetensors")
    return mapped_weights(tmp_path / "model.safetensors")["w"], plain


@pytest.mark.parametrize("seed", range(30))
def test_a_weight_stays_lazy_and_equals_the_tensor_also_after_the_disk(pair, tmp_path, seed):
    weight, plain = pair
    for step in random.Random(seed).choices(STEPS, k=5):
        weight, plain = step(weight), step(plain)
    store = TensorStore()
    reference = store.add(weight)
    store.save(tmp_path / "store.safetensors")
    again = TensorStore.load(tmp_path / "store.safetensors").get(*reference)
    assert is_lazy(weight) and again.id == weight.id and torch.equal(again, weight)
    torch.testing.assert_close(weight.load(), plain, rtol=0, atol=0)
    torch.testing.assert_close(again.load(), plain, rtol=0, atol=0)


def test_identity_tells_views_apart_and_survives_reopening(pair, tmp_path):
    weight, _ = pair
    assert identity(weight.t().t()) == identity(mapped_weights(tmp_path / "model.safetensors")["w"])
    assert len({identity(each) for each in (weight, weight.t(), weight[1:], weight[:-1], weight.float())}) == 5


def test_writing_reaches_views_but_neither_copies_nor_the_file(pair, tmp_path):
    stored, plain = pair
    weight = stored.float()
    view, doubled, twin = weight[0], weight * 2, copy.deepcopy(weight)
    weight[0].add_(1)
    assert torch.equal(view, plain[0].float() + 1)
    assert torch.equal(doubled, plain.float() * 2) and torch.equal(twin, plain.float()) and torch.equal(stored, plain)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.half(),
        lambda layer: setattr(layer.weight, "data", torch.arange(200.0).reshape(10, 20)[2:, 1::2]),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.t() * 2),
        lambda layer: layer.weight.data.mul_(3),
        lambda layer: layer.weight.t_().unsqueeze_(0),
        lambda layer: layer.load_state_dict({"weight": torch.ones(12, 40)}),
        lambda layer: setattr(layer.weight, "data", layer.weight[:, ::2].double().view(-1)),
    ],
)
def test_a_module_edits_a_weight_as_it_does_a_tensor(pair, edit):
    layers = [torch.nn.Linear(40, 12, bias=False) for _ in pair]
    for layer, tensor in zip(layers, pair, strict=True):
        layer.weight = torch.nn.Parameter(tensor.float())
        with torch.no_grad():
            edit(layer)
    torch.testing.assert_close(loaded(layers[0].weight.detach()), layers[1].weight.detach(), rtol=0, atol=0)
