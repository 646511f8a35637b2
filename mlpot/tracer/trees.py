"""SciPy's trees, hulls and tessellations of traced points. Their indices come from the real ones."""

from functools import partial
from typing import Any

import numpy as np

from mlpot.errors import ValuesNeededError
from mlpot.tracer.array import TracedArray
from mlpot.tracer.constants import as_constant
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import real, without_gradient
from mlpot.tracer.records import Records
from mlpot.tracer.searches import needs_guard, unread

# A search in a tree is guarded by comparing all pairs.
_MOST_GUARDED_PAIRS = 100_000


class Geometry:
    def __init__(self, kind: type, tracer: Context, points: Any, *args: Any, **kwargs: Any) -> None:
        self._tracer, self._box = tracer, kwargs.get("boxsize")
        self._points = TracedArray(tracer, tracer.tensor(points))
        self._unread = kind(unread(self._points), *real(args), **unread(kwargs))

    @property
    def _real(self) -> Any:
        """For a use that has no guard of its own."""
        real([self._points, self._box])
        return self._unread

    def __getattr__(self, name: str) -> Any:
        if name in ("points", "data"):
            return self._points
        value = getattr(self._unread if name in ("n", "m") else self._real, name)
        return partial(self._method, name) if callable(value) else self._guard(name, value, ())

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        given = [argument._real if isinstance(argument, Geometry) else real(argument) for argument in args]
        return self._guard(name, getattr(self._real, name)(*given, **real(kwargs)), args)

    def _guard(self, name: str, value: Any, inputs: Any) -> Any:
        label = f"{type(self._unread).__name__}.{name}"
        return self._tracer.attempt(without_gradient, self._tracer, label, value, (self._points, inputs))


class Tree(Geometry):
    def _lengths(self, vectors: Any, p: float) -> Any:
        if self._box is not None:
            # An edge of zero is not periodic.
            vectors = vectors - self._box * np.rint(vectors / np.where(self._box == 0, np.inf, self._box))
        return np.linalg.norm(vectors, p, axis=-1)

    def _to_all(self, x: Any, p: float) -> Any:
        """(..., points) distances."""
        x = TracedArray(self._tracer, self._tracer.tensor(x))
        if x.size // x.shape[-1] * len(self._points) > _MOST_GUARDED_PAIRS:
            raise ValuesNeededError("it searches a tree that is too large for a graph")
        return self._lengths(self._points - x[..., None, :], p)

    def _guard_range(self, x: Any, r: Any, p: float) -> None:
        if needs_guard([self._points, self._box, x, r]):
            real(self._to_all(x, p) <= (r[..., None] if np.ndim(r) else r))

    def _tree(self, other: Any) -> "Tree":
        return (
            other
            if isinstance(other, Tree)
            else Tree(type(self._unread), self._tracer, other.data, boxsize=self._box)
        )

    def query(self, x: Any, k: Any = 1, *, p: float = 2, **options: Any) -> tuple[Any, Any]:
        distances, indices = self._unread.query(unread(x), k, p=p, **real(options))
        found = np.isfinite(distances)
        centers = TracedArray(self._tracer, self._tracer.tensor(x))
        if needs_guard([self._points, self._box, x]):
            self._guard_nearest(centers, int(np.max(k)), p, options.get("distance_upper_bound", np.inf))
        centers = centers[..., None, :] if np.ndim(indices) == centers.ndim else centers
        lengths = self._lengths(self._points[np.where(found, indices, 0)] - centers, p)
        return np.where(found, lengths, np.inf), self._guard("query", indices, ())

    def _guard_nearest(self, x: Any, count: int, p: float, bound: float) -> None:
        """The nearest stay in their order, and the others stay beyond the last of them."""
        distances = self._to_all(x, p).reshape(-1, len(self._points))
        order = np.argsort(unread(distances), axis=1, kind="stable")[:, :count]
        nearest = distances[np.arange(len(order))[:, None], order]
        real([nearest[:, :-1] < nearest[:, 1:], distances <= nearest[:, -1:], nearest < bound])

    def query_pairs(self, r: Any, p: float = 2, eps: float = 0, **options: Any) -> Any:
        self._guard_range(self._points, r, p)
        return _indices(self._unread.query_pairs(unread(r), p, eps, **options))

    def query_ball_point(self, x: Any, r: Any, p: float = 2, **options: Any) -> Any:
        self._guard_range(x, self._tracer.wrap(self._tracer.tensor(r)) if np.ndim(r) else r, p)
        return _indices(self._unread.query_ball_point(*unread((x, r)), p, **options))

    def query_ball_tree(self, other: Any, r: Any, p: float = 2, eps: float = 0) -> Any:
        other = self._tree(other)
        self._guard_range(other._points, r, p)
        return self._unread.query_ball_tree(other._unread, unread(r), p, eps)

    def sparse_distance_matrix(
        self, other: Any, max_distance: Any, p: float = 2, output_type: str = "dok_matrix"
    ) -> Any:
        other = self._tree(other)
        self._guard_range(other._points, max_distance, p)
        found = self._unread.sparse_distance_matrix(other._unread, unread(max_distance), p, "ndarray")
        i, j = as_constant(found["i"]), as_constant(found["j"])
        distances = self._lengths(self._points[i] - other._points[j], p)
        if output_type == "dict":
            return dict(zip(zip(i.tolist(), j.tolist(), strict=True), distances, strict=True))
        if output_type == "ndarray":
            records = Records.of(self._tracer, found)
            records["v"] = distances
            return records
        return _SparseDistances(i, j, distances, (len(self._points), len(other._points)))


class _SparseDistances:
    """What is commonly asked of the sparse matrix of a tree's distances, in any of its layouts."""

    def __init__(self, row: Any, col: Any, data: Any, shape: tuple[int, int]) -> None:
        self.row, self.col, self.data, self.shape, self.nnz = row, col, data, shape, len(row)

    def tocoo(self) -> "_SparseDistances":
        return self

    def keys(self) -> list[tuple[int, int]]:
        return list(zip(self.row.tolist(), self.col.tolist(), strict=True))

    def values(self) -> list[Any]:
        return list(self.data)

    def items(self) -> list[tuple[tuple[int, int], Any]]:
        return list(zip(self.keys(), self.values(), strict=True))

    def toarray(self) -> Any:
        dense = as_constant(np.zeros(self.shape))
        dense[self.row, self.col] = self.data
        return dense


def _indices(found: Any) -> Any:
    return as_constant(found) if isinstance(found, np.ndarray) else found


class Hull(Geometry):
    def _edges(self) -> tuple[Any, Any]:
        corners = self._points[self._real.simplices]
        return corners[:, 1:] - corners[:, :1], np.mean(self._points, axis=0) - corners[:, :1]

    @property
    def volume(self) -> Any:
        dimensions = self._points.shape[1]
        return np.abs(np.linalg.det(np.concatenate(self._edges(), 1))).sum() / np.prod(
            range(1, dimensions + 1)
        )

    @property
    def area(self) -> Any:
        edges = self._edges()[0]
        return np.sqrt(np.linalg.det(edges @ edges.mT)).sum() / np.prod(range(1, edges.shape[1] + 1))
