"""SciPy's root finders, minimizers and quadrature, given a function that holds traced values.

The real solver finds the answer. Its derivatives come from the condition that the answer meets, and are
exact up to the third order.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import integrate, optimize
from torch import Tensor

from mlpot.errors import TraceError
from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.branches import on_each
from mlpot.tracer.constants import as_constant
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import real
from mlpot.tracer.tables.elementwise import Operation

_CALLBACKS = ("fprime", "fprime2", "jac", "hess")
_STEP = np.finfo(float).eps ** 0.5


def _run(tracer: Context, solver: Any, function: Any, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The real solver's result, and the function of one argument; None for that if nothing was traced."""
    names = list(inspect.signature(solver).parameters)[1:]
    options = dict(zip(names, given, strict=False)) | options
    extra, traced = options.pop("args", ()), holds_traced(given)

    def bound(callback: Any, x: Any) -> Any:
        return callback(x, *(extra if isinstance(extra, tuple) else (extra,)))

    def on_values(callback: Any, x: Any) -> Any:
        nonlocal traced
        # None of these calls stays in the graph.
        operations, result = (
            tracer.operations,
            bound(callback, as_constant(x) if type(x) is np.ndarray else x),
        )
        tracer.operations, traced = operations, traced or holds_traced(result)
        return real(result)

    options = {
        k: partial(on_values, v) if k in _CALLBACKS and callable(v) else real(v) for k, v in options.items()
    }
    result = solver(partial(on_values, function), **options)
    return result, partial(bound, function) if traced else None


def _implicit(tracer: Context, condition: Callable[[Tensor], Tensor], answer: Any) -> TracedArray:
    """`answer`, moving as the zero of `condition` does. Each Newton step doubles the right orders."""
    start = x = tracer.tensor(answer)
    for _ in range(2):
        jacobian, residual = torch.func.jacrev(lambda y: (condition(y),) * 2, has_aux=True)(x)
        x = x - (torch.linalg.inv(jacobian.reshape(x.numel(), -1)) @ residual.flatten()).reshape(x.shape)
    if not np.allclose(real(TracedArray(tracer, x)), answer, rtol=1e-3, atol=1e-3):
        raise TraceError("the solver stopped short of a root or a free minimum")
    return TracedArray(tracer, start + (x - x.detach()))


def _root(solver: Any, tracer: Context, function: Any, *given: Any, **options: Any) -> Any:
    result, traced = _run(tracer, solver, function, given, options)
    if traced is None:
        return result
    follow = partial(_implicit, tracer, lambda x: tracer.tensor(traced(TracedArray(tracer, x))))
    if isinstance(result, optimize.OptimizeResult):
        return optimize.OptimizeResult(x=follow(result.x), success=result.success, message=result.message)
    if isinstance(result, optimize.RootResults):
        return optimize.OptimizeResult(root=follow(result.root), converged=result.converged)
    if isinstance(result, tuple):
        raise TraceError(f"{solver.__name__} is not supported with its full output")
    return follow(result)


def _minimum(solver: Any, tracer: Context, function: Any, *given: Any, **options: Any) -> Any:
    result, traced = _run(tracer, solver, function, given, options)
    if traced is None:
        return result

    def objective(x: Tensor) -> Tensor:
        value = traced(TracedArray(tracer, x))
        return tracer.tensor(value[0] if options.get("jac") is True else value).reshape(())

    x = _implicit(tracer, torch.func.grad(objective), result.x)
    value = TracedArray(tracer, objective(x.tensor))
    return optimize.OptimizeResult(x=x, fun=value, success=result.success, message=result.message)


def _integral(tracer: Context, func: Any, a: Any, b: Any, args: Any = (), **options: Any) -> Any:
    """Gauss's rule on the intervals that `quad` chose."""
    asked = options.get("full_output")
    result, traced = _run(tracer, integrate.quad, func, (a, b), options | {"args": args, "full_output": 1})
    if traced is None:
        return result if asked else result[:2]
    low, high = real((a, b))
    if asked or "weight" in options or not -np.inf < low < high:
        raise TraceError("this form of quad is not supported")
    starts, ends = (result[2][name][: result[2]["last"], None] for name in ("alist", "blist"))
    nodes, weights = np.polynomial.legendre.leggauss(21)
    points, weights = (
        (starts + (ends - starts) * (nodes + 1) / 2).ravel(),
        ((ends - starts) * weights / 2).ravel(),
    )
    if high == np.inf:
        points, weights = a + (1 - points) / points, weights / points**2
    else:
        stretch = (b - a) / (high - low)
        points, weights = a + (points - low) * stretch, weights * stretch
    total = np.sum(on_each(tracer, traced, [points]) * weights).tensor
    return TracedArray(tracer, result[0] + (total - total.detach())), result[1]


def _forward_differences(tracer: Context, xk: Any, f: Any, epsilon: Any = _STEP, *args: Any) -> Any:
    """`approx_fprime`, by which calculators make their forces. SciPy's own would read the values."""
    x = tracer.wrap(tracer.tensor(xk))
    start = f(x.copy(), *args)
    steps = np.eye(len(x)) * epsilon
    slopes = [(f(x + step, *args) - start) / ((x[k] + step[k]) - x[k]) for k, step in enumerate(steps)]
    return np.stack(slopes, axis=-1)


SOLVERS: dict[Any, Operation] = {
    **{
        solver: partial(_root, solver)
        for solver in (optimize.brentq, optimize.brenth, optimize.bisect, optimize.ridder, optimize.newton)
        + (optimize.fsolve, optimize.root, optimize.root_scalar)
    },
    **{solver: partial(_minimum, solver) for solver in (optimize.minimize, optimize.minimize_scalar)},
    integrate.quad: _integral,
    optimize.approx_fprime: _forward_differences,
}
