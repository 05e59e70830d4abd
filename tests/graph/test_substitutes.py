"""Sparse tensors, and gradients inside `forward`."""

import pytest
import torch
from torch import nn

import compiler
from compiler.errors import UnsupportedError
from tests.support import Function, assert_matches, converts


class Graph(nn.Module):
    def __init__(self, function):
        super().__init__()
        dense = torch.rand(5, 5).round() * torch.rand(5, 5)
        self.function, self.rows = function, dense.to_sparse_csr()
        self.register_buffer("adjacency", dense.T.to_sparse())

    def forward(self, x, edges):
        return self.function(self, x, edges)


def products(model, x, edges):
    built = torch.sparse_coo_tensor(edges, x[edges[0], 0], (5, 5)).coalesce()
    spread = torch.sparse.mm(model.adjacency, x) + model.rows @ x + torch.spmm(built, x)
    return torch.sparse.addmm(spread, model.adjacency.t(), x), torch.sparse.sum(built, 1).to_dense()


def graph_inputs():
    return torch.randn(5, 3), torch.randint(5, (2, 12))


def test_sparse_tensors_are_held_dense(tmp_path):
    model = Graph(products)
    assert_matches(converts(model, graph_inputs(), "tosa", tmp_path), model, graph_inputs())
    assert model.adjacency.is_sparse


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda model, x, edges: torch.sparse.softmax(model.adjacency, 1) @ x, "which entries a sparse tensor stores"),
        (lambda model, x, edges: model.adjacency.values().sum() * x, "which entries a sparse tensor stores"),
        (lambda model, x, edges: torch.sparse_coo_tensor(edges, edges[0], (10**5, 10**5)).sum(), "sparse.*too large"),
        (lambda model, x, edges: x.to_sparse(), "sparse.*to_dense"),
    ],
)
def test_what_a_dense_tensor_cannot_stand_for_is_refused(function, words, tmp_path):
    with pytest.raises(UnsupportedError, match=words):
        compiler.convert(Graph(function), graph_inputs(), target="tosa", out_dir=tmp_path / "b")


def test_a_sparse_argument_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"args_0 is a sparse tensor.*to_dense"):
        compiler.convert(Function(torch.sum), torch.eye(3).to_sparse(), target="tosa", out_dir=tmp_path / "b")


class Forces(nn.Module):
    def __init__(self, gradient):
        super().__init__()
        self.gradient, self.net = gradient, nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1), nn.Tanh())

    def forward(self, places):
        with torch.enable_grad():
            return -self.gradient(lambda x: self.net(x).sum(), places.detach().requires_grad_())


def by_backward(energy, x):
    energy(x).backward()
    return x.grad


GRADIENTS = [lambda f, x: torch.autograd.grad(f(x), x)[0], lambda f, x: torch.func.grad(f)(x).detach()]


@pytest.mark.parametrize("gradient", GRADIENTS)
def test_a_gradient_inside_forward(gradient, tmp_path):
    model = Forces(gradient)
    bundle = compiler.convert(model, torch.randn(4, 3), target="tosa", out_dir=tmp_path / "b")
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_matches(bundle, model, [torch.randn(4, 3)])


@pytest.mark.parametrize(
    ("gradient", "keys", "words"),
    [(GRADIENTS[0], {"batch_size": "dynamic"}, "needs fixed sizes"), (by_backward, {}, "Use torch.autograd.grad")],
)
def test_other_gradients_are_refused(gradient, keys, words, tmp_path):
    model = Forces(gradient)
    with pytest.raises(UnsupportedError, match=words):
        compiler.convert(model, torch.randn(4, 3), target="stablehlo", out_dir=tmp_path / "b", **keys)
    assert all(parameter.grad is None for parameter in model.parameters())
