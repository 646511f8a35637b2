"""`np.matrix` and SciPy's sparse matrices with traced entries. Both are kept dense."""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch

from mlpot.errors import TraceError
from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.builtins import original
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import mapped
from mlpot.tracer.tables.elementwise import Operation

_MOST_ENTRIES = 25_000_000
_KEEP_TWO_AXES = (np.sum, np.mean, np.max, np.min, np.prod, np.std, np.var)
_GIVE_PLAIN_ARRAYS = (np.array, np.asarray, np.diag, np.linalg.norm, np.linalg.eigvalsh, np.einsum, np.where)


def dense(value: Any) -> Any:
    """A traced matrix or a real sparse one as a plain array."""
    if isinstance(value, Matrix | SparseArray):
        return value.view_through(lambda tensor: tensor)
    value = original(value)
    return value.toarray() if scipy.sparse.issparse(value) else value


class _Special(TracedArray):
    """Does its arithmetic as a plain array, and gives the results its own class."""

    is_plain = False

    def _like(self, result: Any) -> Any:
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self._like(super().__array_ufunc__(ufunc, method, *mapped(dense, inputs), **kwargs))

    def copy(self, order: str = "C") -> Any:
        return type(self)(self.tracer, self.tensor)


class Matrix(_Special):
    """Always has two axes, and `*` is the matrix product."""

    def _like(self, result: Any) -> Any:
        if not isinstance(result, TracedArray) or result.ndim == 0:
            return result
        return type(self)(self.tracer, result, torch.atleast_2d)

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if function in _KEEP_TWO_AXES and (len(args) > 1 or kwargs.get("axis") is not None):
            kwargs = kwargs | {"keepdims": True}
        result = super().__array_function__(function, types, mapped(dense, args), kwargs)
        return result if function in _GIVE_PLAIN_ARRAYS else self._like(result)

    def __getitem__(self, key: Any) -> Any:
        result = dense(self)[key]
        is_column = isinstance(key, tuple) and np.ndim(result) == 1 and isinstance(key[1], int | np.integer)
        return self._like(result[:, None] if is_column else result)

    def __setitem__(self, key: Any, value: Any) -> None:
        dense(self)[key] = (
            np.reshape(dense(value), dense(self)[key].shape) if isinstance(value, Matrix) else value
        )

    def __mul__(self, other: Any) -> Any:
        return np.matmul(self, other) if np.ndim(dense(other)) else np.multiply(self, other)

    def __rmul__(self, other: Any) -> Any:
        return np.matmul(other, self) if np.ndim(dense(other)) else np.multiply(self, other)

    def __imul__(self, other: Any) -> Any:
        self[...] = self * other
        return self

    def __pow__(self, power: int) -> Any:
        return np.linalg.matrix_power(self, power)

    def trace(self) -> Any:
        return self._like(np.trace(dense(self))[None])

    A = property(dense)
    A1 = property(lambda self: dense(self).ravel())
    H = property(lambda self: self.T.conj())
    I = property(np.linalg.inv)  # noqa: E741


class SparseArray(_Special):
    def _like(self, result: Any) -> Any:
        return (
            type(self)(self.tracer, result.tensor)
            if np.ndim(result) == 2 and holds_traced(result)
            else result
        )

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self._like(TracedArray.__array_function__(self, function, types, mapped(dense, args), kwargs))

    def toarray(self) -> TracedArray:
        return dense(self).copy()

    def multiply(self, other: Any) -> Any:
        return np.multiply(self, other)

    def power(self, n: Any) -> Any:
        return np.power(self, n)

    def setdiag(self, values: Any) -> None:
        np.fill_diagonal(dense(self), values)

    tocsr = tocsc = tocoo = tolil = _Special.copy
    todense = toarray


class SparseMatrix(SparseArray):
    """The older kind: `*` is the matrix product, and sums are `np.matrix`."""

    __mul__, __rmul__, __pow__ = Matrix.__mul__, Matrix.__rmul__, Matrix.__pow__

    def todense(self) -> Any:
        return Matrix(self.tracer, self.tensor)

    def sum(self, axis: int | None = None) -> Any:
        return np.sum(self.todense(), axis)


def _sparse(kind: type, tracer: Context, entries: Any, shape: Any = None, dtype: Any = None) -> Any:
    if not isinstance(entries, tuple):
        return kind(tracer, tracer.tensor(entries))
    if len(entries) != 2:
        raise NotImplementedError
    values, (rows, columns) = entries[0], map(np.asarray, entries[1])
    shape = tuple(map(int, (rows.max() + 1, columns.max() + 1) if shape is None else shape))
    if shape[0] * shape[1] > _MOST_ENTRIES:
        raise TraceError(
            f"a sparse matrix of more than {_MOST_ENTRIES:,} entries, zeros included, is not supported"
        )
    values = tracer.tensor(values)
    flat = values.new_zeros(shape[0] * shape[1]).index_add(
        0, tracer.tensor(rows * shape[1] + columns), values
    )
    return kind(tracer, flat.reshape(shape))


def _diagonal(tracer: Context, diagonals: Any, offsets: Any = 0, format: Any = None) -> Any:
    pairs = zip(diagonals, offsets, strict=True) if np.ndim(offsets) else [(diagonals, offsets)]
    return SparseMatrix(tracer, tracer.tensor(sum(np.diag(values, offset) for values, offset in pairs)))


def _matrix(tracer: Context, data: Any, dtype: Any = None) -> Matrix:
    return Matrix(tracer, torch.atleast_2d(tracer.tensor(data)))


# Even one made of constants is traced, since it may be written to later.
DENSE_MATRICES: dict[Any, Operation] = dict.fromkeys([np.matrix, np.asmatrix], _matrix)

SPARSE_MATRICES: dict[Any, Operation] = {
    **{
        getattr(scipy.sparse, f"{layout}_{name}"): lambda *args, kind=kind, **kwargs: _sparse(
            kind, *args, **kwargs
        )
        for layout in ("coo", "csr", "csc")
        for name, kind in (("matrix", SparseMatrix), ("array", SparseArray))
    },
    scipy.sparse.diags: _diagonal,
    scipy.sparse.linalg.spsolve: lambda tracer, a, b: tracer.call(np.linalg.solve, (dense(a), dense(b)), {}),
}
