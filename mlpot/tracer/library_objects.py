"""Stand-ins for NumPy's and SciPy's objects, whose methods may be given traced arrays."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import scipy.sparse
import vesin
from scipy import interpolate, spatial
from scipy.spatial.transform import Rotation

from mlpot.errors import TraceError
from mlpot.tracer import rotations, splines
from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.branches import on_each
from mlpot.tracer.context import Context
from mlpot.tracer.distributions import distribution_form, is_distribution
from mlpot.tracer.neighbor_lists import vesin_pairs
from mlpot.tracer.tables.elementwise import Operation
from mlpot.tracer.trees import Geometry, Hull, Tree


class LibraryObject:
    """Passes every use of `original` through `call`, which sees whether an argument is traced."""

    def __init__(self, original: Any, call: Callable[..., Any], rebind: Callable[[Any], Any]) -> None:
        vars(self).update(stands_for=original, _call=call, _rebind=rebind)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.stands_for, name)
        return partial(self._call, value) if isinstance(value, MethodType) else self._rebind(value)

    def __setattr__(self, name: str, value: Any) -> None:
        raise TraceError(f"changing a {type(self.stands_for).__name__} is not supported")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self.stands_for
        return self._call(original if isinstance(original, type) else original.__call__, *args, **kwargs)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self.stands_for,)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._call(getattr(self.stands_for, name), *args)


for _name in ("add", "sub", "mul", "matmul", "truediv", "pow"):
    setattr(LibraryObject, f"__{_name}__", _forwarded(f"__{_name}__"))
    setattr(LibraryObject, f"__r{_name}__", _forwarded(f"__r{_name}__"))
for _name in ("__neg__", "__getitem__", "__setitem__", "__iter__", "__gt__", "__lt__"):
    setattr(LibraryObject, _name, _forwarded(_name))
# So that `array @ sparse` comes here, and is not tried entry by entry.
LibraryObject.__array_ufunc__ = None  # type: ignore[attr-defined]


def _vectorized(tracer: Context, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.signature is not None:
        raise NotImplementedError
    values = dict(enumerate(args)) | kwargs
    varying = [key for key, value in values.items() if key not in wrapper.excluded and _varies(value)]

    def one(*numbers: Any) -> Any:
        given = values | dict(zip(varying, numbers, strict=True))
        return wrapper.pyfunc(*(given[k] for k in range(len(args))), **{name: given[name] for name in kwargs})

    return on_each(tracer, one, [values[key] for key in varying])


def from_python_function(tracer: Context, func: Any, nin: int, nout: int) -> Any:
    """`np.frompyfunc`, whose arrays of objects have no traced form."""
    return np.vectorize(func, otypes=[float] * nout)


def _varies(value: Any) -> bool:
    return holds_traced(value) or np.ndim(value) > 0


def _sparse_product(tracer: Context, matrix: Any, other: Any) -> Any:
    entries, dense = matrix.tocoo(), TracedArray(tracer, tracer.tensor(other))
    terms = (entries.data * dense[entries.col].T).T.tensor
    zeros = terms.new_zeros((matrix.shape[0], *terms.shape[1:]))
    return tracer.wrap(zeros.index_add(0, tracer.tensor(entries.row), terms))


def _in_fixed_tree(name: str, tracer: Context, tree: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(Tree(type(tree), tracer, tree.data, boxsize=tree.boxsize), name)(*args, **kwargs)


def _entries(tracer: Context, op: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.nditer` of one array. It goes in the order of memory."""
    if args or kwargs or not isinstance(op, TracedArray) or not op.as_laid_out().is_contiguous():
        raise NotImplementedError
    return iter(op.flat)


def _polynomial(tracer: Context, series: Any, x: Any) -> Any:
    offset, scale = series.mapparms()
    return tracer.call(series._val, (offset + scale * tracer.wrap(tracer.tensor(x)), series.coef), {})


_SPARSE = scipy.sparse.spmatrix, scipy.sparse.sparray
_SERIES = np.polynomial.Polynomial.__base__
_TREES = spatial.cKDTree, spatial.KDTree
# Functions of one number, which they apply to each entry of an array.
CURVES = (interpolate.PPoly, interpolate.BSpline, interpolate.UnivariateSpline, interpolate.interp1d)

# What a class gives when it is called with traced arrays.
CONSTRUCTORS: dict[type, Operation] = {
    **{kind: partial(Tree, kind) for kind in _TREES},
    **{kind: partial(Geometry, kind) for kind in (spatial.Delaunay, spatial.Voronoi)},
    np.ndenumerate: lambda tracer, arr: zip(np.ndindex(np.shape(arr)), np.ravel(arr), strict=True),
    np.nditer: _entries,
    spatial.ConvexHull: partial(Hull, spatial.ConvexHull),
}

# By the object's class and the method's name. Each takes the tracer, the object and the arguments.
METHODS: dict[tuple[Any, str], Operation] = {
    (interpolate.PPoly, "__call__"): splines.from_polynomials,
    (interpolate.BSpline, "__call__"): splines.from_basis,
    (interpolate.UnivariateSpline, "__call__"): splines.from_fit,
    (interpolate.interp1d, "__call__"): splines.from_table,
    (interpolate.BivariateSpline, "ev"): splines.from_surface,
    (interpolate.BivariateSpline, "__call__"): partial(splines.from_surface, grid=True),
    (interpolate.RegularGridInterpolator, "__call__"): splines.from_grid,
    (vesin.NeighborList, "compute"): vesin_pairs,
    (Rotation, "apply"): rotations.apply_fixed,
    (np.poly1d, "__call__"): lambda tracer, series, x: tracer.call(np.polyval, (series.coeffs, x), {}),
    (_SERIES, "__call__"): _polynomial,
    (np.vectorize, "__call__"): _vectorized,
    (type(np.r_), "__getitem__"): lambda tracer, _, parts: tracer.call(np.hstack, (parts,), {}),
    (type(np.c_), "__getitem__"): lambda tracer, _, parts: tracer.call(np.column_stack, (parts,), {}),
    **{(_TREES, name): partial(_in_fixed_tree, name) for name in ("query", "query_ball_point")},
    (_SPARSE, "__matmul__"): _sparse_product,
    (_SPARSE, "__add__"): lambda tracer, matrix, other: other + matrix.toarray(),
    (_SPARSE, "__radd__"): lambda tracer, matrix, other: other + matrix.toarray(),
    (_SPARSE, "__sub__"): lambda tracer, matrix, other: -other + matrix.toarray(),
    (_SPARSE, "__rsub__"): lambda tracer, matrix, other: other - matrix.toarray(),
    (_SPARSE, "dot"): _sparse_product,
    (scipy.sparse.spmatrix, "__mul__"): _sparse_product,
    (_SPARSE, "__rmatmul__"): lambda tracer, matrix, other: _sparse_product(tracer, matrix.T, other.T).T,
}


def needs_stand_in(kind: type) -> bool:
    """Whether it is a library's class whose objects may be given traced arrays."""
    module = str(kind.__module__)
    if not module.startswith(("numpy", "scipy", "vesin")):
        return False
    return (
        is_distribution(kind)
        or issubclass(kind, tuple(owner for owner, _ in METHODS))
        or module.startswith(("scipy.interpolate", "scipy.spatial"))
    )


def method_form(method: Any) -> Operation | None:
    """The traced form of a bound method, which takes the tracer and then the arguments."""
    owner, name = getattr(method, "__self__", None), getattr(method, "__name__", None)
    for (kind, known), operation in () if owner is None else METHODS.items():
        if name == known and isinstance(owner, kind):
            return lambda tracer, *args, **kwargs: operation(tracer, owner, *args, **kwargs)
    return distribution_form(owner, name)
