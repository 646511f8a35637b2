"""SciPy's splines and tables at traced points. A spline is first put in the form of local polynomials.

Where SciPy would refuse a point, the result is NaN, which makes the real function run and say so itself.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch
from scipy import interpolate

from mlpot.tracer.array import holds_traced
from mlpot.tracer.context import Context
from mlpot.tracer.selection import Selection, on_all_rows


def from_polynomials(tracer: Context, spline: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
    """`PPoly.__call__`, which `CubicSpline` and its relatives share."""
    if isinstance(x, Selection):
        return on_all_rows(lambda rows: from_polynomials(tracer, spline, rows, nu, extrapolate), (x,))
    if spline.axis != 0 or spline.x[0] > spline.x[-1]:
        raise NotImplementedError
    extrapolate = spline.extrapolate if extrapolate is None else extrapolate
    first, last = float(spline.x[0]), float(spline.x[-1])
    points = tracer.tensor(x)
    if extrapolate == "periodic":
        points = first + (points - first) % (last - first)
    # Repeated knots make intervals of no width.
    wide = np.diff(spline.x) > 0
    starts = tracer.tensor(spline.x[:-1][wide])
    coefficients = tracer.tensor((spline.derivative(nu) if nu else spline).c[:, wide])
    index = (torch.searchsorted(starts, points.detach().contiguous(), right=True) - 1).clamp(min=0)[None]
    trailing = (..., *[None] * (coefficients.ndim - 2))
    # An infinite distance, as on a diagonal that is masked later, must not make the gradient NaN.
    usable = points.isfinite() if extrapolate else (points >= first) & (points <= last)
    offsets = torch.where(usable, points - starts[index][0], 0)[trailing]
    values = coefficients[0][index][0]
    for row in coefficients[1:]:
        values = values * offsets + row[index][0]
    return tracer.wrap(torch.where(usable[trailing], values, torch.nan))


def from_basis(tracer: Context, spline: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
    """`BSpline.__call__`"""
    starts = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    orders = range(spline.k, -1, -1)
    if spline.axis != 0:
        raise NotImplementedError
    taylor = np.array([spline(starts[:-1], order) / np.prod(np.arange(1, order + 1)) for order in orders])
    return from_polynomials(tracer, interpolate.PPoly(taylor, starts, spline.extrapolate), x, nu, extrapolate)


def from_knots(tracer: Context, x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    """`splev`"""
    if holds_traced(tck) or (der and ext == 3):
        raise NotImplementedError
    spline = tck if isinstance(tck, interpolate.BSpline) else interpolate.BSpline(*tck)
    first, last = spline.t[spline.k], spline.t[-spline.k - 1]
    x = x if isinstance(x, Selection) else tracer.wrap(tracer.tensor(x))
    if ext == 3:
        return from_basis(tracer, spline, np.clip(x, first, last), der)
    values = from_basis(tracer, spline, x, der, extrapolate=ext == 0)
    return np.where((x < first) | (x > last), 0.0, values) if ext == 1 else values


def from_fit(tracer: Context, spline: Any, x: Any, nu: int = 0, ext: Any = None) -> Any:
    """`UnivariateSpline.__call__`"""
    modes = {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}
    return from_knots(tracer, x, spline._eval_args, nu, spline.ext if ext is None else modes.get(ext, ext))


def from_table(tracer: Context, table: Any, x: Any) -> Any:
    """`interp1d.__call__`"""
    if table.y.ndim != 1 or table._kind not in ("linear", "spline", "cubic"):
        raise NotImplementedError
    degree = 1 if table._kind == "linear" else table._spline.k
    x = x if isinstance(x, Selection) else tracer.wrap(tracer.tensor(x))
    values = from_basis(tracer, interpolate.make_interp_spline(table.x, table.y, degree), x)
    if isinstance(table.fill_value, str):
        return values
    fills = table.fill_value if isinstance(table.fill_value, tuple) else (table.fill_value,) * 2
    below, above = (np.nan, np.nan) if table.bounds_error else fills
    return np.where(x < table.x[0], below, np.where(x > table.x[-1], above, values))


def from_surface(tracer: Context, surface: Any, xi: Any, yi: Any, *, grid: bool = False) -> Any:
    """`BivariateSpline.ev`, which holds a point outside the knots at their edge."""
    *knots, coefficients = surface.tck
    first, second = (
        from_knots(tracer, x, (t, np.eye(len(t) - degree - 1), degree), ext=3)
        for x, t, degree in zip((xi, yi), knots, surface.degrees, strict=True)
    )
    rows = first @ coefficients.reshape(first.shape[-1], -1)
    return np.atleast_2d(rows) @ np.atleast_2d(second).T if grid else np.sum(rows * second, axis=-1)


def from_grid(tracer: Context, table: Any, xi: Any) -> Any:
    """`RegularGridInterpolator.__call__`"""
    if table.method != "linear" or table.values.ndim != len(table.grid):
        raise NotImplementedError
    points = np.stack(np.broadcast_arrays(*xi), axis=-1) if isinstance(xi, tuple) else xi
    points = np.atleast_2d(tracer.wrap(tracer.tensor(points)))
    values, sides, outside = tracer.wrap(tracer.tensor(table.values)), [], False
    for axis, nodes in enumerate(table.grid):
        x, traced_nodes = points[..., axis], tracer.wrap(tracer.tensor(nodes))
        low = np.clip(np.searchsorted(traced_nodes, x) - 1, 0, len(nodes) - 2)
        fraction = (x - traced_nodes[low]) / (traced_nodes[low + 1] - traced_nodes[low])
        sides.append([(low, 1 - fraction), (low + 1, fraction)])
        outside = outside | (x < nodes[0]) | (x > nodes[-1])
    corners = (zip(*corner, strict=True) for corner in itertools.product(*sides))
    result = sum(values[index] * math.prod(weights) for index, weights in corners)
    fill = np.nan if table.bounds_error else table.fill_value
    return result if fill is None else np.where(outside, fill, result)
