"""Each traced operation against the real one, for its value and its gradient."""

import cmath
import math
import statistics

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
import scipy.spatial
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import interpolate, optimize, stats
from scipy.spatial import distance
from scipy.spatial.transform import Rotation

from mlpot.tracer import tables
from mlpot.tracer.tables.elementwise import ARITHMETIC, EXACT, PRODUCTS
from tests.tracer.tracing import agrees

pytestmark = pytest.mark.slow

GRID = np.linspace(0.2, 0.8, 7)
seeds = given(seed=st.integers(0, 1000))

# The orders and the like that come before a special function's argument.
ORDERS = {
    **dict.fromkeys(["jv", "yv", "iv", "kv", "ive", "kve", "gammainc", "gammaincc"], (1.5,)),
    **dict.fromkeys(["yn", "kn", "expn"], (2,)),
    **{name: (3,) for name in tables.INEXACT_UFUNCS if name.startswith("eval_")},
    **dict.fromkeys(["eval_gegenbauer", "eval_genlaguerre", "hyp1f1"], (3, 1.5)),
    "hyp2f1": (0.5, 1, 2.5),
    "lpmv": (np.array([-2, 0, 3]), 3),
}


@pytest.mark.parametrize("name", [*ARITHMETIC, *EXACT, *PRODUCTS, *tables.INEXACT_UFUNCS])
@settings(max_examples=2)
@seeds
def test_ufunc(name, seed):
    if name == "matvec" and not hasattr(np, name):
        pytest.skip("matvec came with NumPy 2.2")
    ufunc = getattr(scipy.special if name == "i0" or not hasattr(np, name) else np, name)
    if name.startswith(("bitwise", "logical", "invert")):
        agrees(lambda x: ufunc(*[x > 0.5, x[0] > 0.4][: ufunc.nin]), seed)
    elif name in ORDERS:
        agrees(lambda x: ufunc(*ORDERS[name], x), seed)
    else:
        agrees(lambda x: ufunc(*[x[1:] + (name == "arccosh"), x[0]][: ufunc.nin]), seed)
        if ufunc.nin == 2 and name not in PRODUCTS:
            agrees(lambda x: ufunc(x, 0.37), seed)
            agrees(lambda x: ufunc(2, x), seed)


def square(x):
    return x[:3] + 2 * np.eye(3)


def positive(x):
    return x.T @ x + np.diag([1.0, 2, 3])


def each(functions, call):
    return dict.fromkeys(functions, call)


def changed(array, change):
    change(array)
    return array


def rebuilt_from_eigenvectors(values, vectors):
    return vectors * np.sin(values) @ np.linalg.inv(vectors)


def rebuilt_from_singular_vectors(left, values, right):
    return left * values**2 @ right


# How to call each function that needs more than one array.
CALLS = {
    np.where: lambda f, x: f(x > 0.5, x, 2),
    np.select: lambda f, x: f([x > 0.6, x > 0.3], [x, x**2], default=1.0),
    np.clip: lambda f, x: f(x, 0.3, None) + x.clip(0.2, max=0.7),
    np.dot: lambda f, x: f(x, x[0]) + f(np.arange(3), x.T) + f(x[0], x[1]),
    **each(
        [np.inner, np.linalg.vecdot, np.vdot, np.kron, scipy.spatial.distance_matrix],
        lambda f, x: f(x, x[::-1] + 1),
    ),
    **each([np.outer, np.cross], lambda f, x: f(x, x[0])),
    np.tensordot: lambda f, x: f(x, x, (0, 0)) + f(x, x),
    np.einsum: lambda f, x: (f("ia,ja->ij", x, x), changed(x[:3] * 2, lambda a: f("ii->i", a).fill(0))),
    np.roll: lambda f, x: f(x, 1) * f(x, 1, axis=0),
    np.repeat: lambda f, x: f(x, [1, 2, 0], axis=1),
    **each([np.tile, np.resize], lambda f, x: f(x, (2, 1))),
    np.broadcast_to: lambda f, x: f(x, (2, 4, 3)),
    np.append: lambda f, x: (f(x, 1.0), f(x, x[:1], axis=0)),
    np.insert: lambda f, x: f(x, 1, x[0] ** 2, axis=0),
    **each([np.delete, np.take], lambda f, x: f(x, [0, 2], axis=1)),
    np.take_along_axis: lambda f, x: f(x, np.argsort(x, axis=0), 0),
    **each([np.split, np.array_split, np.vsplit, np.hsplit], lambda f, x: f(x, [1])),
    np.pad: lambda f, x: (f(x, 1), f(x, 2, "wrap"), f(x, 1, constant_values=3.0)),
    np.compress: lambda f, x: f([True, False, True], x, axis=1),
    np.extract: lambda f, x: f(x > 0.4, x),
    np.choose: lambda f, x: f([0, 1, 0], [x[0], x[1]]),
    np.block: lambda f, x: f([[x, x], [x[0], x[1]]]),
    np.lib.stride_tricks.sliding_window_view: lambda f, x: f(x, 2, axis=0),
    **each([np.meshgrid, np.broadcast_arrays, scipy.linalg.block_diag], lambda f, x: f(x[0], x[1])),
    **each([scipy.linalg.toeplitz, scipy.linalg.circulant], lambda f, x: f(x[0])),
    np.bincount: lambda f, x: f([0, 2, 2, 5], weights=x[:, 0], minlength=7),
    **each([np.searchsorted], lambda f, x: f(GRID, x, side="right")),
    np.interp: lambda f, x: f(x, GRID, GRID**3) + f(x[0, 0], GRID, GRID**2, left=4.0),
    **each([np.trapezoid, scipy.integrate.trapezoid], lambda f, x: f(x, x**2) + f(x, dx=x[0, 0])),
    np.linspace: lambda f, x: (f(0, x[0, 0], 4), f(x[0], x[1], 3, endpoint=False)),
    np.convolve: lambda f, x: tuple(f(x.ravel(), x[:, 0], mode) for mode in ("full", "same", "valid")),
    np.correlate: lambda f, x: f(x.ravel(), x[:, 0]) + f(x.ravel(), GRID, "same")[:9],
    np.polyval: lambda f, x: f([1, -2, 0.5], x),
    np.polyfit: lambda f, x: f(GRID[:4], x[:, 0], 2),
    np.angle: lambda f, x: f(x[0] - 1j * x[1]) + f(x[2] - 0.5, deg=True),
    np.average: lambda f, x: f(x) + f(x, axis=0, weights=x[:, 0]),
    **each([np.var, np.std], lambda f, x: f(x) + f(x, axis=0, ddof=1)),
    np.quantile: lambda f, x: f(x, 0.3) + f(x, [0.2, 0.9], axis=0),
    np.percentile: lambda f, x: f(x, 70),
    np.argpartition: lambda f, x: np.sort(f(x, 1, axis=0)[:2], axis=0) * x[0],
    np.lexsort: lambda f, x: x[f((x[:, 0], x[:, 1] > 0.5))],
    np.digitize: lambda f, x: x * f(x, GRID) + f(np.round(x, 1), np.arange(11) / 10, right=True),
    np.arange: lambda f, x: (f(5 * x[0, 0]), f(x[0, 0], 2, x[0, 1])),
    np.array_equal: lambda f, x: x * f(x, x) + 2 * f(x, x[::-1]) + 4 * f(x, x[0]),
    **dict.fromkeys(
        [np.isclose, np.allclose], lambda f, x: (x * f(x, [0.5, np.inf, 0.3], 0.3, 0.1), x * f(x, x + 1e-9))
    ),
    **dict.fromkeys(
        [np.nonzero, np.flatnonzero, np.argwhere], lambda f, x: np.multiply(f(x * (x > 0.5)), x[0, 0])
    ),
    np.partition: lambda f, x: np.sort(f(x, 1, axis=0)[:2], axis=0),
    np.cov: lambda f, x: f(x.T) + f(x, rowvar=False, bias=True) + f(x.T, aweights=x[:, 0]),
    distance.pdist: lambda f, x: f(x) + f(x, "sqeuclidean") + f(x, lambda u, v: u @ v),
    scipy.linalg.eigh_tridiagonal: lambda f, x: rebuilt_from_eigenvectors(*f(x[:, 0], x[0])),
    scipy.linalg.eigvalsh_tridiagonal: lambda f, x: f(x[:, 0], x[0]),
    scipy.special.logsumexp: lambda f, x: f(x) + f(x, axis=0, b=x),
    scipy.special.sph_harm_y: lambda f, x: f(3, np.array([-2, 0, 1]), 3 * x, x[0]),
    **{
        getattr(scipy.special, f"spherical_{kind}n"): lambda f, x: f(np.arange(3), x + 1) + f(1, x + 1, True)
        for kind in "jyik"
    },
    np.linalg.norm: lambda f, x: f(x) + f(x, axis=1, keepdims=True) + f(x, 2) + f(x[0], 3) + f(x[0], np.inf),
    np.linalg.multi_dot: lambda f, x: f([x, x.T, x]) + f([x[0], x.T, x, x[1]]),
    np.linalg.matrix_power: lambda f, x: sum(f(square(x), n) for n in (-2, 0, 3, 5)),
    scipy.linalg.fractional_matrix_power: lambda f, x: f(positive(x), -0.5),
    **each([np.linalg.solve, scipy.linalg.solve_triangular], lambda f, x: f(square(x), x[3])),
    scipy.linalg.solve: lambda f, x: f(square(x), x.T) + f(square(x), x.T, assume_a="sym"),
    **each([np.linalg.lstsq, scipy.linalg.lstsq], lambda f, x: f(x + np.eye(4, 3), x[:, 0] ** 2)),
    scipy.linalg.cho_solve: lambda f, x: f(scipy.linalg.cho_factor(positive(x)), x[0]),
    scipy.linalg.lu_solve: lambda f, x: f(scipy.linalg.lu_factor(square(x)), x[0]),
    **each(
        [np.linalg.eigh, np.linalg.eig, scipy.linalg.eig],
        lambda f, x: rebuilt_from_eigenvectors(*f(positive(x))),
    ),
    scipy.linalg.eigh: lambda f, x: rebuilt_from_eigenvectors(*f(square(x), positive(x))),
    **each([np.linalg.eigvals, scipy.linalg.eigvals], lambda f, x: np.sort(f(positive(x)).real)),
    **each([np.linalg.svd, scipy.linalg.svd], lambda f, x: rebuilt_from_singular_vectors(*f(x, False))),
    **each([np.linalg.pinv, scipy.linalg.pinv, np.linalg.qr], lambda f, x: f(x + np.eye(4, 3))),
    **each(
        [
            np.linalg.cholesky,
            scipy.linalg.cholesky,
            scipy.linalg.pinvh,
            scipy.linalg.sqrtm,
            scipy.linalg.logm,
        ],
        lambda f, x: f(positive(x)),
    ),
    **each(
        [getattr(module, name) for module in (np.linalg, scipy.linalg) for name in ("det", "inv", "eigvalsh")]
        + [np.linalg.slogdet, scipy.linalg.expm],
        lambda f, x: tuple(
            np.array(f(m)) for m in (square(x), square(x)[:2, :2], x @ x.T - np.eye(4)[::-1] * 5)
        ),
    ),
    distance.cdist: lambda f, x: f(x, x[:2] + 1) + f(x, x[:2] + 1, "minkowski", p=3),
    distance.squareform: lambda f, x: (f(x[0]), f(f(x[0]))),
    **each(
        [distance.euclidean, distance.sqeuclidean, distance.cityblock, distance.chebyshev, distance.cosine],
        lambda f, x: f(x[0], x[1]),
    ),
    **each([scipy.ndimage.gaussian_filter, scipy.ndimage.gaussian_filter1d], lambda f, x: f(x, 1.0)),
    scipy.ndimage.convolve: lambda f, x: f(x, np.eye(2), mode="wrap"),
    scipy.ndimage.map_coordinates: lambda f, x: f(x, [[0.5], [1.2]]),
    np.reshape: lambda f, x: (f(x.T, (2, -1)), f(x, (2, -1), order="F")),
    np.swapaxes: lambda f, x: f(x, 0, 1),
    np.moveaxis: lambda f, x: f(x[None], 0, -1),
    **each([np.expand_dims, np.rollaxis], lambda f, x: f(x, 1)),
    **each([np.mean, np.median, np.ptp], lambda f, x: f(x) + f(x, axis=0)),
    **each([np.sum, np.max, np.min, np.prod], lambda f, x: f(x, axis=0) + f(x, where=x > 0.3, initial=0.6)),
    **each(
        [np.nansum, np.nanvar, np.nanstd, np.nanmean, np.nanmax, np.nanmin, np.nan_to_num],
        lambda f, x: f(np.where(np.eye(4, 3), np.nan, x)),
    ),
    **each([np.any, np.all, np.count_nonzero], lambda f, x: f(x > 0.3)),
    **each(
        [np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack],
        lambda f, x: f([x[0], x[2]]),
    ),
    np.result_type: lambda f, x: x.astype(f(x, 1j)),
    np.fill_diagonal: lambda f, x: changed(np.ones((3, 3)), lambda a: f(a, x[0])),
    np.copyto: lambda f, x: changed(np.ones(3), lambda a: f(a, x[0], where=x[1] > 0.5)),
    np.put: lambda f, x: changed(np.ones((2, 2)), lambda a: f(a, [3, 0, 1], x[0])),
    **each([np.putmask, np.place], lambda f, x: changed(x * 2, lambda a: f(a, x > 0.5, x[0]))),
    **each([np.logspace, np.geomspace], lambda f, x: f(x[0, 0], 2.0, 4)),
    np.piecewise: lambda f, x: f(x, [x < 0.3, x > 0.6], [np.sin, 2.0, lambda y: y**2]),
    np.apply_along_axis: lambda f, x: (f(np.linalg.norm, 1, x), f(np.diff, 0, x)),
    np.fromiter: lambda f, x: f((row[0] for row in x), float),
    interpolate.splev: lambda f, x: tuple(
        f(x, interpolate.splrep(GRID, GRID**5), ext % 3, ext) for ext in (0, 1, 3)
    ),
    **each([max, min], lambda f, x: f(0.5, x[0, 0]) + f(row[1] for row in x)),
    **each(
        [math.fsum, math.prod, statistics.fmean, statistics.geometric_mean],
        lambda f, x: f(row[1] for row in x),
    ),
    **each(
        [statistics.mean, statistics.variance, statistics.pvariance, statistics.stdev, statistics.pstdev],
        lambda f, x: f(x[0].tolist()),
    ),
    **each(
        [math.pow, math.atan2, math.copysign, math.fmod, math.remainder, math.log, math.isclose, cmath.rect],
        lambda f, x: f(x[0, 0], x[1, 1]),
    ),
    math.acosh: lambda f, x: f(x[0, 0] + 1),
    math.hypot: lambda f, x: f(*x[0]),
    math.dist: lambda f, x: f(x[0], x[1]),
}
EVERY_FUNCTION = dict.fromkeys(
    [*tables.FUNCTIONS, *tables.VIEWS, *tables.REARRANGEMENTS, *tables.COMPOSITES]
    + sorted(tables.LINEAR, key=lambda function: function.__name__)
)
# The cases of `cho_solve` and `lu_solve` call them.
del EVERY_FUNCTION[scipy.linalg.cho_factor], EVERY_FUNCTION[scipy.linalg.lu_factor]


@pytest.mark.parametrize("function", EVERY_FUNCTION, ids=lambda f: f"{f.__module__}.{f.__name__}")
@settings(max_examples=2)
@seeds
def test_function(function, seed):
    of_numbers = function.__module__ in ("math", "cmath")
    call = CALLS.get(function, lambda f, x: f(x[0, 0] if of_numbers else x))
    agrees(lambda x: call(function, x), seed)


SPARSE = scipy.sparse.csr_array(np.triu(np.ones((4, 4))))
SERIES = [0.3, -1, 0.5, 2]
OBJECTS = {
    "CubicSpline": lambda x: interpolate.CubicSpline(GRID, GRID**5)(x),
    "periodic": lambda x: interpolate.CubicSpline(GRID, (GRID - 0.5).round(9) ** 2, bc_type="periodic")(
        3 * x
    ),
    "derivative": lambda x: interpolate.PchipInterpolator(GRID, GRID**5).derivative()(x),
    "several": lambda x: interpolate.CubicSpline(GRID, np.c_[GRID**4, GRID**5])(x, 1),
    "BSpline": lambda x: interpolate.make_interp_spline(GRID, np.sin(GRID), 5)(x),
    "UnivariateSpline": lambda x: interpolate.InterpolatedUnivariateSpline(GRID, GRID**5, ext="zeros")(x),
    "interp1d": lambda x: interpolate.interp1d(GRID, GRID**5, bounds_error=False, fill_value=(1, 0))(x),
    "cubic": lambda x: interpolate.interp1d(GRID, GRID**5, "cubic", fill_value="extrapolate")(x[0, 0]),
    "poly1d": lambda x: np.poly1d(SERIES).deriv()(x),
    "Polynomial": lambda x: (np.polynomial.Polynomial(SERIES) ** 2)(x),
    "Chebyshev": lambda x: np.polynomial.Chebyshev.fit(GRID, GRID**5, 4)(x),
    "legval": lambda x: np.polynomial.legendre.legval(x, SERIES),
    "polyval": lambda x: np.polynomial.polynomial.polyval(x, x[0]),
    "chebvander": lambda x: np.polynomial.chebyshev.chebvander(x[0], 3),
    "legendre": lambda x: scipy.special.legendre(3)(x),
    "vectorize": lambda x: np.vectorize(
        lambda a, b: math.exp(a) if a > 0.5 else a * b if b < 0.6 else 0.0, otypes=[float]
    )(x, x[0]),
    "r_": lambda x: (np.r_[1.0, x[0], x[1, 1]], np.c_[x, x[:, 0]]),
    "sparse": lambda x: (SPARSE @ x, x.T @ SPARSE, SPARSE.T.dot(x[:, 0])),
    "query": lambda x: scipy.spatial.cKDTree(x, boxsize=1.0).query(x, k=3)[0][:, 1:],
    "fixed tree": lambda x: scipy.spatial.KDTree(np.eye(3)).query(x)[0],
    "query_pairs": lambda x: sum(x[i] @ x[j] for i, j in scipy.spatial.KDTree(x).query_pairs(0.7)) + x,
    "Delaunay": lambda x: x[scipy.spatial.Delaunay(x[:, :2]).simplices].sum(),
    "ConvexHull": lambda x: (scipy.spatial.ConvexHull(x).volume, scipy.spatial.ConvexHull(x).area),
    "brentq": lambda x: optimize.brentq(lambda t, c: np.sum(np.tanh(x - t)) - c, -9, 9, (0.3,), xtol=1e-15),
    "newton": lambda x: optimize.newton(lambda t: t**3 - x[0, 0], 1.0, fprime=lambda t: 3 * t**2, tol=1e-14),
    "fsolve": lambda x: optimize.fsolve(lambda t: t + 0.1 * np.sin(t[::-1]) - x[0], np.zeros(3), xtol=1e-12),
    "minimize": lambda x: (
        optimize.minimize(lambda t: np.cosh(t - x[0]).sum() + t @ t, np.zeros(3), tol=1e-7).fun
    ),
    "quad": lambda x: (
        scipy.integrate.quad(lambda t: math.exp(-x[0, 0] * t * t), x[1, 0], x[1, 1] + 1)[0],
        scipy.integrate.quad(lambda t, c: np.exp(-c * t), x[1, 0], np.inf, args=(x[0, 0] + 1,))[0],
    ),
    "matrix": lambda x: np.asarray(
        ((m := np.matrix(x)).T * m + np.eye(3)).I ** 2 * m[0].T + m[:3, 1] * np.sum(m, 0)[0, 1]
    ),
    "traced sparse": lambda x: scipy.sparse.linalg.spsolve(
        (
            scipy.sparse.identity(3)
            + (m := scipy.sparse.coo_matrix((x[:, 0], ([0, 1, 1, 2], [1, 0, 0, 2])))) * m.T
        ).tocsr()
        + scipy.sparse.diags(np.asarray(m.sum(axis=1)).ravel()),
        x[0],
    ),
    "masked": lambda x: (
        (x * np.ma.log(np.ma.masked_greater(x, 0.8) - 0.2)).mean(axis=0).filled(0)
        + np.sum(np.ma.array(x, mask=np.eye(4, 3)))
    ),
    "surface": lambda x: (
        (s := interpolate.RectBivariateSpline(GRID, GRID, np.sin(np.outer(GRID, 9 * GRID)))).ev(x[0], x[1]),
        s(*x[2, :2]),
    ),
    "grid": lambda x: interpolate.RegularGridInterpolator(
        (GRID, GRID), np.outer(GRID, GRID**2) ** 2, bounds_error=False, fill_value=1
    )(x[:, :2]),
    "Rotation": lambda x: (
        (Rotation.from_rotvec(x[0]).inv() * Rotation.from_euler("z", 1)).apply(x),
        Rotation.from_euler("x", 2).apply(x, inverse=True),
        Rotation.align_vectors(x + np.eye(4, 3), x**2 + np.eye(4, 3), x[:, 0])[1],
    ),
    "put_along_axis": lambda x: changed(
        x * 2, lambda a: np.put_along_axis(a, np.argsort(x)[:, :1], x[0, 0], 1)
    ),
    "histogram": lambda x: np.histogram(x, GRID, weights=x**2) + np.histogram(x, 5, (0.2, 0.8), weights=x),
    "histogram of fixed values": lambda x: np.histogram(GRID[:3], 2, (0.1, 0.6), weights=x[0]),
    "histogram with fixed weights": lambda x: np.histogram(x[0], 3, (0, 1), weights=GRID[:3])[0] * x,
    "frompyfunc": lambda x: np.frompyfunc(math.exp, 1, 1)(x).astype(float),
    "reduce": lambda x: (np.add.reduce(x), np.maximum.reduce(x, 1), np.hypot.reduce(x, axis=1)),
    "accumulate": lambda x: (np.multiply.accumulate(x), np.minimum.accumulate(x, axis=1)),
    "reduceat": lambda x: np.add.reduceat(x, [0, 1, 3]),
    "outer": lambda x: np.subtract.outer(x[0], x[1]),
    "at": lambda x: tuple(
        changed(np.full(3, 0.5), lambda a, f=f: f.at(a, [0, 0, 2], x[0]))
        for f in (np.add, np.multiply, np.maximum)
    ),
    "out": lambda x: (
        np.divide(1, x, out=np.zeros_like(x), where=x > 0.5) + np.sum(x, axis=0, out=np.empty(3))
    ),
    "normal": lambda x: (
        stats.norm.pdf(x, 0.3, scale=2),
        stats.norm(1, 2).cdf(x),
        stats.norm.sf(x),
        stats.norm.logpdf(x),
    ),
    "multivariate normal": lambda x: (
        stats.multivariate_normal([0, 1, 0], np.eye(3) + 0.2).pdf(x),
        stats.multivariate_normal.logpdf(x[0], x[1], 0.5),
    ),
    "approx_fprime": lambda x: optimize.approx_fprime(x[0], lambda v, k: np.sum(v**k), 0.01, 3),
    "iterators": lambda x: ([v * v for v in np.nditer(x)], [v * k[0] for k, v in np.ndenumerate(x.T)]),
    "indices only": lambda x: (
        x[np.lexsort(x.T)] * np.digitize(x, GRID) + x[np.isclose(x, 0.5, atol=0.2)].sum()
    ),
    "steering only": lambda x: (
        x * np.rint(np.linalg.cond(square(x))) if scipy.special.zeta(x[0, 0] + 1) > 2 else x
    ),
}


@pytest.mark.parametrize("name", OBJECTS)
@settings(max_examples=2)
@seeds
def test_objects_and_ufunc_methods(name, seed):
    agrees(OBJECTS[name], seed)
