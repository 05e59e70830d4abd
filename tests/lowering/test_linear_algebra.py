"""Solves and factorizations of small matrices."""

import pytest
import torch
from torch import linalg

import compiler
from compiler.errors import InputError, UnsupportedError
from tests.lowering.harness import Case, assert_all_pass
from tests.support import Function, assert_matches, converts

torch.manual_seed(0)
# No step can do without exchanging rows.
MATRICES = torch.eye(3).roll(1, 0) * 4 + torch.rand(2, 3, 3).triu(1) + torch.rand(2, 3, 3).tril(-2)
POSITIVE, RIGHT = MATRICES @ MATRICES.mT, torch.randn(4, 1, 3, 3)

FUNCTIONS = {
    "inverse": (lambda a, b: (linalg.inv(a), a[0].inverse()), MATRICES),
    "solve": (lambda a, b: (linalg.solve(a, b), linalg.solve(a, b, left=False), linalg.solve(a, b[0, 0, 0])), MATRICES),
    "determinant": (lambda a, b: (linalg.det(a[:, 1:, 1:]), *linalg.slogdet(a), linalg.det(a * 0)), MATRICES),
    "factors": (lambda a, b: (*(lu := linalg.lu_factor(a)), linalg.lu_solve(*lu, b, adjoint=True)), MATRICES),
    "cholesky": (lambda a, b: (torch.cholesky_solve(b, linalg.cholesky(a)), linalg.cholesky(a, upper=True)), POSITIVE),
    "triangle": (lambda a, b: linalg.solve_triangular(a, b, upper=True, left=False), POSITIVE),
    "info": (lambda a, b: (linalg.inv_ex(a * a[0, 0, 0] * 0).info, linalg.cholesky_ex(-a).info), POSITIVE),
}


@pytest.mark.slow
def test_batches_with_pivoting_match_pytorch():
    assert_all_pass([Case(name, function, (a, RIGHT)) for name, (function, a) in FUNCTIONS.items()])


def test_a_singular_matrix_fails_the_call_as_it_does_in_pytorch(tmp_path):
    model = Function(linalg.inv)
    bundle = converts(model, (MATRICES,), "stablehlo", tmp_path, batch_size="dynamic")
    assert_matches(bundle, model, (MATRICES[:1].mT,))
    with pytest.raises(InputError, match="a matrix has an inverse"):
        bundle.run(args_0=torch.ones(1, 3, 3))


def test_a_large_matrix_is_refused_with_the_limit(tmp_path):
    with pytest.raises(UnsupportedError, match="at most 64 rows"):
        compiler.convert(Function(linalg.det), torch.eye(65), target="tosa", out_dir=tmp_path / "b")
