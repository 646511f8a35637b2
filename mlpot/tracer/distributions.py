"""SciPy's normal distributions, by their formulas. People build restraints and biases from them."""

import sys
from typing import Any

import numpy as np
import scipy.special

from mlpot.tracer.context import Context
from mlpot.tracer.tables.elementwise import Operation


def _normal(name: str, x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    z = (x - loc) / scale
    if name in ("cdf", "sf"):
        return scipy.special.erfc((z if name == "sf" else -z) / np.sqrt(2)) / 2
    logarithm = -z * z / 2 - np.log(scale * np.sqrt(2 * np.pi))
    return logarithm if name == "logpdf" else np.exp(logarithm)


def _multivariate(tracer: Context, name: str, x: Any, mean: Any, cov: Any = 1.0) -> Any:
    offsets = x - tracer.wrap(tracer.tensor(mean))
    cov = tracer.wrap(tracer.tensor(cov))
    cov = cov if cov.ndim == 2 else np.eye(offsets.shape[-1]) * cov
    squares = np.sum(offsets @ np.linalg.inv(cov) * offsets, axis=-1)
    logarithm = np.squeeze(-(squares + np.log(np.linalg.det(2 * np.pi * cov))) / 2)
    return logarithm if name == "logpdf" else np.exp(logarithm)


def is_distribution(kind: type) -> bool:
    """By name, since SciPy's statistics take long to import."""
    return str(kind.__module__).startswith("scipy.stats") and hasattr(kind, "logpdf")


def distribution_form(owner: Any, name: Any) -> Operation | None:
    """The traced form of a distribution's method, which takes the tracer and then the arguments."""
    if not is_distribution(type(owner)) or name not in ("pdf", "logpdf", "cdf", "sf"):
        return None
    stats = sys.modules["scipy.stats"]

    def form(tracer: Context, x: Any, *args: Any, **kwargs: Any) -> Any:
        x = tracer.wrap(tracer.tensor(x))
        if owner is stats.norm:
            return _normal(name, x, *args, **kwargs)
        if isinstance(getattr(owner, "dist", None), type(stats.norm)):
            return _normal(name, x, *owner.args, **owner.kwds)
        if name.endswith("pdf") and owner is stats.multivariate_normal and (args or "mean" in kwargs):
            return _multivariate(tracer, name, x, *args, **kwargs)
        if name.endswith("pdf") and isinstance(owner, type(stats.multivariate_normal())):
            return _multivariate(tracer, name, x, owner.mean, owner.cov)
        raise NotImplementedError

    return form
