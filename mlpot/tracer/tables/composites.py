"""Functions that write to arrays, take other functions, or are put together from other operations.

Each takes the tracer, then the arguments as the user gave them.
"""

import cmath
import itertools
import math
import statistics
from functools import reduce
from typing import Any

import numpy as np
import scipy.interpolate
import scipy.linalg
import scipy.spatial
import scipy.special
import torch

from mlpot.tracer import splines
from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.constants import writable
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import real
from mlpot.tracer.tables.elementwise import INEXACT, Operation


def _array(tracer: Context, value: Any) -> Any:
    return value if isinstance(value, TracedArray) else TracedArray(tracer, tracer.contents(value))


def _fill_diagonal(tracer: Context, a: Any, val: Any) -> None:
    writable(a, tracer).put(torch.diagonal, tracer.tensor(val), distinct=True)


def _copy_to(tracer: Context, dst: Any, src: Any, where: Any = True) -> None:
    dst[...] = tracer.call(np.where, (where, src, dst), {})


def _put(tracer: Context, a: Any, ind: Any, v: Any) -> None:
    writable(a, tracer).flat[ind] = v


def _put_mask(tracer: Context, a: Any, mask: Any, values: Any) -> None:
    _copy_to(tracer, a, np.resize(_array(tracer, values), np.shape(a)), mask)


def _place(tracer: Context, arr: Any, mask: Any, vals: Any) -> None:
    arr[real(mask)] = np.resize(_array(tracer, vals), np.count_nonzero(real(mask)))


def _einsum(tracer: Context, subscripts: Any, a: Any, *, optimize: Any = False) -> Any:
    """Of one array and with nothing to sum, it is a view, through which people write diagonals."""
    given, _, kept = str(subscripts).partition("->")
    if set(given.replace(" ", "")) != set(kept.replace(" ", "")):
        raise NotImplementedError
    return _array(tracer, a).view_through(lambda tensor: torch.einsum(subscripts, tensor))


def _pad(tracer: Context, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any) -> Any:
    border = np.pad(np.zeros(np.shape(array)), pad_width, constant_values=constant_values)
    return np.pad(_array(tracer, array), pad_width) + border


def _bincount(tracer: Context, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    counts = np.bincount(real(x), minlength=minlength)
    if weights is None:
        return counts
    values = tracer.tensor(weights)
    return tracer.wrap(values.new_zeros(len(counts)).index_add(0, tracer.tensor(real(x)), values))


def _piecewise(tracer: Context, x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    if len(funclist) > len(conditions):
        conditions.append(np.logical_not(reduce(np.logical_or, conditions)))
    x = _array(tracer, x)
    flat = x.reshape(-1)
    result = tracer.call(np.zeros_like, (flat,), {})
    for condition, piece in zip(conditions, funclist, strict=True):
        mask = np.reshape(condition, -1)
        if not callable(piece):
            result[mask] = piece
        elif holds_traced(mask) or mask.any():
            result[mask] = piece(flat[mask], *args, **kwargs)
    return result.reshape(x.shape)


def _apply_along_axis(tracer: Context, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    lines = np.moveaxis(_array(tracer, arr), axis, -1)
    results = tracer.tensor([func1d(line, *args, **kwargs) for line in lines.reshape(-1, lines.shape[-1])])
    start, own = axis % lines.ndim, list(range(lines.ndim - 1, lines.ndim + results.ndim - 2))
    results = results.reshape(lines.shape[:-1] + results.shape[1:])
    return tracer.wrap(results.movedim(own, list(range(start, start + len(own)))))


def _covariance(
    tracer: Context,
    m: Any,
    *,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    aweights: Any = None,
) -> Any:
    rows = np.atleast_2d(_array(tracer, m) if rowvar else _array(tracer, m).T)
    weights = np.ones(rows.shape[1]) if aweights is None else aweights
    rows = rows - np.average(rows, axis=1, weights=weights, keepdims=True)
    count = np.sum(weights) - (1 - bias if ddof is None else ddof) * np.sum(weights**2) / np.sum(weights)
    return np.squeeze(rows * weights @ rows.T.conj() / count)


def _pairs_by_function(tracer: Context, X: Any, metric: Any) -> Any:
    if not callable(metric):
        raise NotImplementedError
    return _array(tracer, [metric(u, v) for u, v in itertools.combinations(X, 2)])


def _tridiagonal(d: Any, e: Any) -> Any:
    return np.diag(d) + np.diag(e, -1)


def _cholesky_solve(tracer: Context, c_and_lower: tuple[Any, bool], b: Any) -> Any:
    factor = np.tril(c_and_lower[0]) if c_and_lower[1] else np.triu(c_and_lower[0]).T.conj()
    return tracer.call(np.linalg.solve, (factor @ factor.T.conj(), b), {})


def _extreme(ufunc: np.ufunc) -> Operation:
    return lambda tracer, *values: reduce(ufunc, values[0] if len(values) == 1 else values)


def _is_close(tracer: Context, a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    return abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)


def _like(ufunc: np.ufunc) -> Operation:
    return lambda tracer, *args: ufunc(*args)


def _of_complex(ufunc: np.ufunc) -> Operation:
    return lambda tracer, z: ufunc(z + 0j)


# The functions in `math` that are NumPy's ufuncs of floats too. Later entries replace those that differ.
_SAME_IN_NUMPY = [
    name for name in dir(math) if getattr(getattr(np, name, None), "__name__", None) in INEXACT
] + ["fmod", "isfinite", "isinf", "isnan"]

COMPOSITES: dict[Any, Operation] = {
    np.ndim: lambda tracer, a: _array(tracer, a).ndim,
    np.shape: lambda tracer, a: _array(tracer, a).shape,
    np.size: lambda tracer, a, axis=None: _array(tracer, a).size if axis is None else a.shape[axis],
    np.isscalar: lambda tracer, element: isinstance(element, TracedArray) and element.ndim == 0,
    np.iterable: lambda tracer, y: not isinstance(y, TracedArray) or y.ndim > 0,
    np.iscomplexobj: lambda tracer, x: _array(tracer, x).dtype == complex,
    np.result_type: lambda tracer, *items: np.result_type(
        *(x.dtype if holds_traced(x) else x for x in items)
    ),
    np.fill_diagonal: _fill_diagonal,
    np.copyto: _copy_to,
    np.put: _put,
    np.putmask: _put_mask,
    np.place: _place,
    np.einsum: _einsum,
    np.ediff1d: lambda tracer, ary: np.diff(np.ravel(_array(tracer, ary))),
    np.pad: _pad,
    np.bincount: _bincount,
    np.piecewise: _piecewise,
    np.apply_along_axis: _apply_along_axis,
    np.unique: lambda tracer, ar: _array(tracer, ar).ravel()[np.unique(real(ar), return_index=True)[1]],
    np.nanvar: lambda tracer, a, axis=None: np.nanmean(np.square(a), axis) - np.nanmean(a, axis) ** 2,
    np.nanstd: lambda tracer, a, axis=None: np.sqrt(np.nanvar(a, axis)),
    np.cov: _covariance,
    scipy.spatial.distance.pdist: _pairs_by_function,
    scipy.linalg.eigh_tridiagonal: lambda tracer, d, e: np.linalg.eigh(_tridiagonal(d, e)),
    scipy.linalg.eigvalsh_tridiagonal: lambda tracer, d, e: np.linalg.eigvalsh(_tridiagonal(d, e)),
    np.fromiter: lambda tracer, iter, dtype=float, count=-1: _array(tracer, iter).astype(dtype),
    scipy.linalg.cho_solve: _cholesky_solve,
    # The factors are of use to `lu_solve` alone, which can as well be given the matrix.
    scipy.linalg.lu_factor: lambda tracer, a: [a.copy()],
    scipy.linalg.lu_solve: lambda tracer, lu_and_piv, b: tracer.call(np.linalg.solve, (*lu_and_piv, b), {}),
    scipy.interpolate.splev: splines.from_knots,
    max: _extreme(np.maximum),
    min: _extreme(np.minimum),
    **{getattr(math, name): _like(getattr(np, name)) for name in _SAME_IN_NUMPY},
    **{getattr(math, name): _like(getattr(scipy.special, name)) for name in ("erf", "erfc", "gamma")},
    math.lgamma: _like(scipy.special.gammaln),
    math.pow: _like(np.float_power),
    math.log: lambda tracer, x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    math.floor: lambda tracer, x: np.floor(x).astype(int),
    math.ceil: lambda tracer, x: np.ceil(x).astype(int),
    math.trunc: lambda tracer, x: x.astype(int),
    math.remainder: lambda tracer, x, y: x - y * np.rint(x / y),
    math.hypot: lambda tracer, *coordinates: np.linalg.norm(_array(tracer, coordinates)),
    math.dist: lambda tracer, p, q: np.linalg.norm(_array(tracer, p) - q),
    math.fsum: lambda tracer, values: _array(tracer, values).sum(),
    math.prod: lambda tracer, values, start=1: start * _array(tracer, values).prod(),
    math.isclose: _is_close,
    **{getattr(cmath, name): _of_complex(getattr(np, name)) for name in ("exp", "sqrt", "log", "sin", "cos")},
    cmath.phase: lambda tracer, z: np.angle(z),
    cmath.polar: lambda tracer, z: (abs(z), np.angle(z)),
    cmath.rect: lambda tracer, r, phi: r * np.exp(1j * phi),
    **dict.fromkeys([statistics.mean, statistics.fmean], lambda tracer, data: _array(tracer, data).mean()),
    statistics.geometric_mean: lambda tracer, data: np.exp(np.log(_array(tracer, data)).mean()),
    statistics.pvariance: lambda tracer, data: _array(tracer, data).var(),
    statistics.variance: lambda tracer, data: _array(tracer, data).var(ddof=1),
    statistics.pstdev: lambda tracer, data: _array(tracer, data).std(),
    statistics.stdev: lambda tracer, data: _array(tracer, data).std(ddof=1),
}
