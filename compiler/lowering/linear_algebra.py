"""Factorizations and solves of small matrices, in batches. Each step of an elimination is written out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler.graph.ir import Size
from compiler.graph.refusals import Refusal
from compiler.graph.torch_internals import aten
from compiler.lowering.registry import rule
from compiler.lowering.shapes import transpose
from compiler.primitives.builder import Builder
from compiler.primitives.primitive import P
from compiler.primitives.value import Value

# A program grows by about 30 ops for each row.
_MAX_ROWS = 64


def _steps(size: Size) -> range:
    if not isinstance(size, int) or size > _MAX_ROWS:
        raise Refusal(f"linear algebra needs matrices of a fixed size, of at most {_MAX_ROWS} rows")
    return range(size)


def _rows(b: Builder, x: Value) -> Value:
    return b.iota(x.shape[-2], x.rank - 2, x.rank)


def _columns(b: Builder, x: Value) -> Value:
    return b.iota(x.shape[-1], x.rank - 1, x.rank)


def _row(b: Builder, x: Value, index: int) -> Value:
    return b.slice(x, -2, index, 1)


def _column(b: Builder, x: Value, index: int) -> Value:
    return b.slice(x, -1, index, 1)


def _on_diagonal(b: Builder, x: Value) -> Value:
    return b.equal(_rows(b, x), _columns(b, x))


def _diagonal(b: Builder, x: Value) -> Value:
    """The diagonal of each matrix, as a column."""
    return b.reduce("sum", b.select(_on_diagonal(b, x), x, 0), [-1])


def _identity(b: Builder, like: Value) -> Value:
    return b.broadcast(b.cast(_on_diagonal(b, like), like.dtype), like.shape)


def _swapped(b: Builder, x: Value, first: int, second: Value) -> Value:
    """`x` with the rows `first` and `second` exchanged. `second` has one index for each matrix."""
    is_second = b.equal(_rows(b, x), second)
    chosen = b.reduce("sum", b.select(is_second, x, 0), [-2])
    return b.select(b.equal(_rows(b, x), first), chosen, b.select(is_second, _row(b, x, first), x))


def _first_place(b: Builder, failed: Value) -> Value:
    """LAPACK's `info`: the first row of a column that is true, counted from 1, or 0."""
    return b.select(b.reduce("max", failed, [-2]), b.argmax(b.cast(failed, torch.int32), -2) + 1, 0)


def _substituted(b: Builder, triangle: Value, right: Value, upper: bool, has_unit_diagonal: bool = False) -> Value:
    """The solution of `triangle @ x = right`. The other half of `triangle` is not read."""
    rows = _rows(b, right)
    for step in _steps(triangle.shape[-1])[:: -1 if upper else 1]:
        column, solved = _column(b, triangle, step), _row(b, right, step)
        solved = solved if has_unit_diagonal else solved / _row(b, column, step)
        is_open = rows < step if upper else rows > step
        right = b.select(b.equal(rows, step), solved, b.select(is_open, right - column * solved, right))
    return right


@dataclass
class _LU:
    """An LU factorization: both triangles in one matrix, and the pivot row of each step."""

    factors: Value
    pivots: Sequence[Value]

    @staticmethod
    def of(b: Builder, x: Value) -> "_LU":
        """Factors `x` with partial pivoting."""
        rows, columns, pivots = _rows(b, x), _columns(b, x), []
        for step in range(min(len(_steps(size)) for size in x.shape[-2:])):
            pivots.append(b.argmax(b.select(rows >= step, b.abs(_column(b, x, step)), -1), -2))
            x = _swapped(b, x, step, pivots[-1])
            column = _column(b, x, step)
            pivot = _row(b, column, step)
            ratios = column / b.select(b.equal(pivot, 0), 1, pivot)
            below = b.select(columns > step, x - ratios * _row(b, x, step), ratios)
            x = b.select((rows > step) & (columns >= step), below, x)
        return _LU(x, pivots)

    def solve(self, b: Builder, right: Value, transposed: bool = False) -> Value:
        swaps = list(enumerate(self.pivots))
        for step, pivot in () if transposed else swaps:
            right = _swapped(b, right, step, pivot)
        factors = transpose(b, self.factors, -2, -1) if transposed else self.factors
        right = _substituted(b, factors, right, upper=False, has_unit_diagonal=not transposed)
        right = _substituted(b, factors, right, upper=True, has_unit_diagonal=transposed)
        for step, pivot in swaps[::-1] if transposed else ():
            right = _swapped(b, right, step, pivot)
        return right

    def parity(self, b: Builder) -> Value:
        sign = b.scalar(1, self.factors.dtype)
        for step, pivot in enumerate(self.pivots):
            sign = b.select(b.equal(pivot, step), sign, -sign)
        return sign

    def stored(self, b: Builder) -> list[Value]:
        """The factors and the pivots as PyTorch gives them, with pivots counted from 1."""
        return [self.factors, b.concat(self.pivots, -1) + 1]

    def info(self, b: Builder) -> Value:
        return _first_place(b, b.equal(b.slice(_diagonal(b, self.factors), -2, 0, len(self.pivots)), 0))


def _as_left_system(b: Builder, matrix: Value, right: Value, left: bool) -> tuple[Value, Value]:
    """`matrix` in the result's rank, and `right` in its shape. `x @ A = B` has the transpose of `B` on its right."""
    right = b.broadcast(b.with_rank(right, len(b.out.shape)), b.out.shape)
    return b.with_rank(matrix, right.rank), right if left else transpose(b, right, -2, -1)


@rule(aten.linalg_lu_factor_ex.default)
def lu_factor(b: Builder, x: Value, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    lu = _LU.of(b, x)
    return [*lu.stored(b), lu.info(b)]


@rule(aten.linalg_lu_solve.default)
def lu_solve(
    b: Builder, factors: Value, pivots: Value, right: Value, left: bool = True, adjoint: bool = False
) -> Value:
    factors, right = _as_left_system(b, factors, right, left)
    indices = b.reshape(pivots - 1, (*factors.shape[:-1], 1))
    lu = _LU(factors, [_row(b, indices, step) for step in _steps(factors.shape[-1])])
    solved = lu.solve(b, right, transposed=adjoint == left)
    return solved if left else transpose(b, solved, -2, -1)


@rule(aten._linalg_solve_ex.default)
def solve(b: Builder, matrix: Value, right: Value, left: bool = True, check_errors: bool = False) -> list[Any]:
    if right.rank == 1 or right.shape == matrix.shape[:-1]:  # vectors
        wide, right = (
            matrix,
            b.broadcast(b.with_rank(b.reshape(right, (*right.shape, 1)), matrix.rank), (*b.out.shape, 1)),
        )
    else:
        wide, right = _as_left_system(b, matrix, right, left)
    lu = _LU.of(b, wide)
    solved = lu.solve(b, right, transposed=not left)
    private = Refusal("PyTorch does not say which factors it gives here")
    return [solved if left else transpose(b, solved, -2, -1), private, private, lu.info(b)]


@rule(aten.linalg_inv_ex.default)
def inverse(b: Builder, x: Value, check_errors: bool = False) -> list[Value]:
    lu = _LU.of(b, x)
    return [lu.solve(b, _identity(b, x)), lu.info(b)]


@rule(aten._linalg_det.default)
def determinant(b: Builder, x: Value) -> list[Value]:
    lu = _LU.of(b, x)
    return [b.reduce("prod", _diagonal(b, lu.factors), [-2]) * lu.parity(b), *lu.stored(b)]


@rule(aten._linalg_slogdet.default)
def log_determinant(b: Builder, x: Value) -> list[Value]:
    lu = _LU.of(b, x)
    diagonal = _diagonal(b, lu.factors)
    signs = b.select(diagonal > 0, 1, b.select(diagonal < 0, -1, diagonal))
    logarithm = b.reduce("sum", b.unary(P.LOG, b.abs(diagonal)), [-2])
    return [b.reduce("prod", signs, [-2]) * lu.parity(b), logarithm, *lu.stored(b)]


@rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    b: Builder, triangle: Value, right: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    triangle, right = _as_left_system(b, triangle, right, left)
    solved = _substituted(b, triangle if left else transpose(b, triangle, -2, -1), right, upper == left, unitriangular)
    return solved if left else transpose(b, solved, -2, -1)


@rule(aten.triangular_solve.default)
def triangular_solve(
    b: Builder, right: Value, triangle: Value, upper: bool, transposed: bool, unitriangular: bool
) -> list[Value]:
    used = transpose(b, triangle, -2, -1) if transposed else triangle
    copy = b.broadcast(b.with_rank(triangle, len(b.out.shape)), b.results[1].shape)
    return [solve_triangular(b, used, right, upper != transposed, True, unitriangular), copy]


@rule(aten.linalg_cholesky_ex.default)
def cholesky_with_info(b: Builder, x: Value, upper: bool = False, check_errors: bool = False) -> list[Value]:
    x = transpose(b, x, -2, -1) if upper else x
    rows, columns = _rows(b, x), _columns(b, x)
    for step in _steps(x.shape[-1]):
        column = _column(b, x, step)
        column = column / b.unary(P.SQRT, _row(b, column, step))
        rest = b.select(columns > step, x - column * transpose(b, column, -2, -1), x)
        x = b.select(b.equal(columns, step), column, rest)
    lower = b.select(rows >= columns, x, 0)
    return [transpose(b, lower, -2, -1) if upper else lower, _first_place(b, ~(_diagonal(b, lower) > 0))]


@rule(aten.cholesky.default)
def cholesky(b: Builder, x: Value, upper: bool) -> Value:
    return cholesky_with_info(b, x, upper)[0]


@rule(aten.cholesky_solve.default)
def cholesky_solve(b: Builder, right: Value, factor: Value, upper: bool) -> Value:
    factor, right = _as_left_system(b, factor, right, left=True)
    first, second = (factor, transpose(b, factor, -2, -1))[:: -1 if upper else 1]
    return _substituted(b, second, _substituted(b, first, right, upper=False), upper=True)


@rule(aten.cholesky_inverse.default)
def cholesky_inverse(b: Builder, factor: Value, upper: bool) -> Value:
    return cholesky_solve(b, _identity(b, factor), factor, upper)
