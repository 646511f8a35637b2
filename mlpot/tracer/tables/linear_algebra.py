"""Products, norms, distances and matrix decompositions."""

import math
from collections import namedtuple
from functools import reduce
from typing import Any

import numpy as np
import scipy.linalg
import scipy.spatial
import torch
from scipy.spatial import distance
from torch import Tensor

from mlpot.compiler.values import applied, can_guard, has_values, is_recording, saved_primals, values_of
from mlpot.tracer.array import common
from mlpot.tracer.tables.elementwise import ARITHMETIC, Operation, sqrt
from mlpot.tracer.tables.reductions import largest, smallest, total

_Eigen = namedtuple("_Eigen", "eigenvalues eigenvectors")
_Singular = namedtuple("_Singular", "U S Vh")
_SignAndLogarithm = namedtuple("_SignAndLogarithm", "sign logabsdet")
_power = ARITHMETIC["power"]


def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    of_vectors = isinstance(axis, int) or (axis is None and x.ndim == 1)
    if ord in (None, "fro") or (ord == 2 and of_vectors):
        return sqrt(total((x * x.conj()).real, axis, keepdims=keepdims))
    if not of_vectors:
        return torch.linalg.norm(x, ord, axis, keepdims)
    if abs(ord) == math.inf:
        return (largest if ord > 0 else smallest)(x.abs(), axis, keepdims=keepdims)
    return _power(total(_power(x.abs(), ord), axis, keepdims=keepdims), 1 / ord)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    a, b = common(a, b)
    if a.ndim == b.ndim == 1:
        return (a * b).sum().to(a.dtype)
    return torch.tensordot(a, b, dims=([a.ndim - 1], [max(b.ndim - 2, 0)]))


def _tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Tensor:
    a, b = common(a, b)
    pairs = axes if isinstance(axes, int) else [np.atleast_1d(side).tolist() for side in axes]
    return torch.tensordot(a, b, pairs)


def _einsum(subscripts: Any, *operands: Tensor, optimize: Any = False) -> Tensor:
    if not isinstance(subscripts, str):
        raise NotImplementedError
    return torch.einsum(subscripts, *common(*operands))


def _cross(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    a, b = torch.broadcast_tensors(*(x.movedim(axis, -1) for x in common(a, b)))
    if a.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return torch.linalg.cross(a, b).movedim(-1, axis)


def _pivots(a: Tensor) -> Tensor:
    """Their product is the determinant. torch's own has wrong second derivatives in forward mode."""
    permutation, _, upper = torch.linalg.lu(a)
    return torch.cat([upper.diagonal(0, -2, -1), permutation.detach().det()[..., None]], -1)


def _determinant(a: Tensor) -> Tensor:
    # Small ones by formula, which also has derivatives where three points are in a line.
    if a.shape[-1] == 2:
        return _cross(a[..., 0, :], a[..., 1, :])
    if a.shape[-1] == 3:
        return (a[..., 0, :] * _cross(a[..., 1, :], a[..., 2, :])).sum(-1)
    return _pivots(a).prod(-1)


def _log_determinant(a: Tensor) -> _SignAndLogarithm:
    pivots = _pivots(a)
    return _SignAndLogarithm(pivots.sgn().prod(-1), pivots.abs().log().sum(-1))


def _solve(a: Tensor, b: Tensor) -> Tensor:
    a, b = common(a, b)
    if can_guard(a) and can_guard(b) or is_recording() and has_values(a):
        # A scalar graph has an inverse, and a kernel that of a constant such as the cell. Not factors.
        return torch.linalg.inv(a) @ b
    # Through the factors, since second derivatives of torch's own solve are wrong in forward mode.
    columns = b[:, None] if b.ndim == 1 else b
    solution = torch.linalg.lu_solve(*torch.linalg.lu_factor(a), columns)
    return solution[..., 0] if b.ndim == 1 else solution


def _pseudoinverse(a: Tensor, rcond: float = 1e-15) -> Tensor:
    """ASE inverts a cell by it, and a scalar graph has only the plain inverse."""
    may_invert = can_guard(a) and a.shape == (3, 3) and rcond < 1e-8
    if may_invert and values_of(_determinant(a) ** 2 > 1e-12 * (a * a).sum() ** 3):
        return torch.linalg.inv(a)
    return torch.linalg.pinv(a, rtol=rcond)


def _scipy_solve(a: Tensor, b: Tensor, lower: bool = False, *, assume_a: str | None = None) -> Tensor:
    if assume_a not in (None, "gen", "general", "sym", "symmetric", "pos", "positive definite"):
        raise NotImplementedError
    return _solve(a if assume_a is None or assume_a.startswith("gen") else _mirrored(a, lower), b)


def _solve_triangular(a: Tensor, b: Tensor, trans: Any = 0, lower: bool = False) -> Tensor:
    a = a.tril() if lower else a.triu()
    return _solve(a if trans in (0, "N") else a.mT if trans in (1, "T") else a.mH, b)


def _least_squares(a: Tensor, b: Tensor, rcond: Any = None) -> tuple[Tensor, ...]:
    a, b = common(a, b)
    solution = torch.linalg.pinv(a, rtol=None if rcond is None or rcond < 0 else rcond) @ b
    squares = (a @ solution - b).abs().square().sum(0).reshape(-1)
    residuals = squares[: len(squares) * (len(a) > a.shape[1])]
    return solution, residuals, torch.linalg.matrix_rank(a.detach()), torch.linalg.svdvals(a)


def _mirrored(a: Tensor, lower: bool = True) -> Tensor:
    """LAPACK reads one triangle, while torch's gradient assumes both."""
    return a.tril() + a.tril(-1).mH if lower else a.triu() + a.triu(1).mH


def _cholesky(a: Tensor, lower: bool) -> Tensor:
    return torch.linalg.cholesky(_mirrored(a, lower), upper=not lower)


class _Unreliable(torch.autograd.Function):
    """The identity, with a NaN derivative for the entries in `mask` that are used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, mask: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0] & (gradient != 0), torch.nan, gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Any) -> Tensor:
        with saved_primals(ctx) as (mask,):
            return torch.where(mask, torch.nan, tangent)


def _unless_degenerate(vectors: Tensor, values: Tensor) -> Tensor:
    """The derivative of a vector divides by the gap to the next value, and is noise where that closes."""
    values = values.detach()
    gaps = (values[..., :, None] - values[..., None, :]).abs()
    crowded = (gaps <= 1e-7 * values.abs().amax(-1)[..., None, None]).sum(-1) > 1
    return applied(_Unreliable, vectors, crowded[..., None, :])


def _eigh(a: Tensor) -> _Eigen:
    values, vectors = torch.linalg.eigh(a)
    return _Eigen(values, _unless_degenerate(vectors, values))


def _generalized_eigh(
    a: Tensor, b: Any = None, *, lower: bool = True, eigvals_only: bool = False, subset_by_index: Any = None
) -> Any:
    a = _mirrored(a, lower)
    chosen = slice(None) if subset_by_index is None else slice(subset_by_index[0], subset_by_index[1] + 1)
    if b is not None:
        a, inverse = common(a, torch.linalg.inv(torch.linalg.cholesky(_mirrored(b, lower))))
        a = inverse @ a @ inverse.mH
    if eigvals_only:
        return torch.linalg.eigvalsh(a)[chosen]
    values, vectors = _eigh(a)
    return values[chosen], (vectors if b is None else inverse.mH @ vectors)[:, chosen]


def _svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return torch.linalg.svdvals(a)
    left, values, right = torch.linalg.svd(a, full_matrices and a.shape[-1] != a.shape[-2])
    count = values.shape[-1]

    def checked(vectors: Tensor) -> Tensor:
        # Vectors past the rank are arbitrary, and torch gives them no derivative.
        spare = applied(_Unreliable, vectors[..., count:], torch.ones((), dtype=torch.bool, device=a.device))
        return torch.cat([_unless_degenerate(vectors[..., :count], values), spare], -1)

    return _Singular(checked(left), values, checked(right.mT).mT)


def _matrix_function(a: Tensor, function: Operation) -> Tensor:
    values, vectors = torch.linalg.eig(a)
    vectors = _unless_degenerate(vectors, values)
    result = vectors * function(values) @ torch.linalg.inv(vectors)
    return result if a.is_complex() else result.real


def _eig(a: Tensor) -> _Eigen:
    """Real where all the values are, as in NumPy, which takes reading them."""
    values, vectors = torch.linalg.eig(a)
    if not a.is_complex() and not values.imag.any():
        values, vectors = values.real, vectors.real
    return _Eigen(values, _unless_degenerate(vectors, values))


def _between(a: Tensor, b: Tensor, metric: str = "euclidean", p: Any = 2) -> Tensor:
    if metric == "sqeuclidean":
        return (a - b).square().sum(-1)
    if metric == "cosine":
        return 1 - (a * b).sum(-1) / (_norm(a, axis=-1) * _norm(b, axis=-1))
    orders = {"euclidean": 2, "cityblock": 1, "chebyshev": math.inf, "minkowski": p}
    if metric not in orders:
        raise NotImplementedError
    return _norm(a - b, orders[metric], axis=-1)


def _pdist(x: Tensor, metric: str = "euclidean", **options: Any) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _between(x[first], x[second], metric, **options)


def _squareform(x: Tensor, *, checks: bool = True) -> Tensor:
    if x.ndim == 2:
        return x[tuple(torch.triu_indices(len(x), len(x), 1, device=x.device))]
    places = distance.squareform(np.arange(1, len(x) + 1))
    return torch.cat([x.new_zeros(1), x])[torch.tensor(places, device=x.device)]


FUNCTIONS: dict[Any, Operation] = {
    np.dot: _dot,
    np.vdot: lambda a, b: _dot(a.conj().flatten(), b.flatten()),
    np.linalg.vecdot: lambda a, b, *, axis=-1: (a.conj() * b).sum(axis),
    np.inner: lambda a, b: torch.inner(*common(a, b)),
    np.outer: lambda a, b: a.reshape(-1, 1) * b.reshape(1, -1),
    np.tensordot: _tensordot,
    np.kron: lambda a, b: torch.kron(*(x.contiguous() for x in common(a, b))),
    np.cross: _cross,
    np.einsum: _einsum,
    np.trace: lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2).sum(-1),
    np.linalg.multi_dot: lambda arrays: reduce(_dot, arrays),
    np.linalg.matrix_power: lambda a, n: torch.linalg.matrix_power(a, n),
    **dict.fromkeys([np.linalg.norm, scipy.linalg.norm], _norm),
    **dict.fromkeys([np.linalg.det, scipy.linalg.det], _determinant),
    **dict.fromkeys([np.linalg.inv, scipy.linalg.inv], lambda a: torch.linalg.inv(a)),
    **dict.fromkeys([np.linalg.svd, scipy.linalg.svd], _svd),
    **dict.fromkeys([np.linalg.svdvals, scipy.linalg.svdvals], lambda a: torch.linalg.svdvals(a)),
    np.linalg.pinv: _pseudoinverse,
    scipy.linalg.pinv: lambda a: torch.linalg.pinv(a),
    np.linalg.slogdet: _log_determinant,
    np.linalg.solve: _solve,
    scipy.linalg.solve: _scipy_solve,
    scipy.linalg.solve_triangular: _solve_triangular,
    np.linalg.lstsq: _least_squares,
    scipy.linalg.lstsq: lambda a, b: _least_squares(a, b),
    np.linalg.qr: lambda a: tuple(torch.linalg.qr(a)),
    np.linalg.cholesky: lambda a, upper=False: _cholesky(a, not upper),
    scipy.linalg.cholesky: lambda a, lower=False: _cholesky(a, lower),
    scipy.linalg.cho_factor: lambda a, lower=False: (_cholesky(a, lower), lower),
    np.linalg.eigvalsh: lambda a, UPLO="L": torch.linalg.eigvalsh(_mirrored(a, UPLO == "L")),
    np.linalg.eigh: lambda a, UPLO="L": _eigh(_mirrored(a, UPLO == "L")),
    scipy.linalg.eigh: _generalized_eigh,
    scipy.linalg.eigvalsh: lambda a, b=None, **options: _generalized_eigh(a, b, eigvals_only=True, **options),
    np.linalg.eig: _eig,
    np.linalg.eigvals: lambda a: _eig(a).eigenvalues,
    scipy.linalg.eig: lambda a: (_eig(a).eigenvalues + 0j, _eig(a).eigenvectors),
    scipy.linalg.pinvh: lambda a: torch.linalg.pinv(_mirrored(a)),
    scipy.linalg.eigvals: lambda a: torch.linalg.eigvals(a),
    scipy.linalg.expm: lambda a: torch.linalg.matrix_exp(a.contiguous()),
    scipy.linalg.sqrtm: lambda a: _matrix_function(a, torch.sqrt),
    scipy.linalg.logm: lambda a: _matrix_function(a, torch.log),
    scipy.linalg.fractional_matrix_power: lambda a, t: _matrix_function(a, lambda values: values**t),
    distance.pdist: _pdist,
    distance.cdist: lambda a, b, metric="euclidean", **options: _between(a[:, None], b, metric, **options),
    distance.squareform: _squareform,
    **{
        getattr(distance, metric): lambda a, b, metric=metric: _between(a, b, metric)
        for metric in ("euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine")
    },
    scipy.spatial.distance_matrix: lambda x, y: _between(x[:, None], y),
}
