"""`np.ma` arrays with traced entries. The mask is real, so in a graph it is a guard."""

from functools import partial, partialmethod, reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mlpot.tracer.array import TracedArray
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import real
from mlpot.tracer.tables.elementwise import Operation


class Masked(NDArrayOperatorsMixin):
    """Not a `TracedArray`, so that a function that knows nothing of masks fails instead of ignoring this."""

    def __init__(self, data: Any, mask: Any) -> None:
        self.data, self.mask = data, np.broadcast_to(np.asarray(mask, bool), np.shape(data))
        self.shape, self.ndim = self.mask.shape, self.mask.ndim

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or set(kwargs) - {"out"}:
            return NotImplemented
        data = ufunc(*(x.data if isinstance(x, Masked) else x for x in inputs))
        masks = [x.mask for x in inputs if isinstance(x, Masked)]
        return Masked(data, reduce(np.logical_or, masks, ~real(np.isfinite(data))))

    def __array_function__(
        self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        known = function in (np.sum, np.mean, np.min, np.max)
        return getattr(self, function.__name__)(*args[1:], **kwargs) if known else NotImplemented

    def __getitem__(self, key: Any) -> "Masked":
        return Masked(self.data[key], self.mask[key])

    def filled(self, fill_value: Any) -> Any:
        return np.where(self.mask, fill_value, self.data)

    def compressed(self) -> Any:
        return self.data[~self.mask]

    def count(self, axis: int | None = None) -> Any:
        return np.sum(~self.mask, axis)

    def _reduce(self, function: Any, neutral: float, axis: int | None = None) -> Any:
        result = function(self.filled(neutral), axis)
        return Masked(result, self.mask.all(axis)) if np.ndim(result) else result

    sum = partialmethod(_reduce, np.sum, 0.0)
    min = partialmethod(_reduce, np.min, np.inf)
    max = partialmethod(_reduce, np.max, -np.inf)

    def mean(self, axis: int | None = None) -> Any:
        return self.sum(axis) / self.count(axis)


def _make(tracer: Context, data: Any, mask: Any = False) -> Masked:
    return Masked(TracedArray(tracer, tracer.tensor(data)), real(mask))


def _by_value(test: Any, tracer: Context, x: Any, *limits: Any) -> Masked:
    return _make(tracer, x, test(tracer.wrap(tracer.tensor(x)), *limits))


def _of_masked(function: Any, tracer: Context, a: Any, *args: Any, **kwargs: Any) -> Any:
    return function(a if isinstance(a, Masked) else _make(tracer, a), *args, **kwargs)


_TESTS = {
    **{name: getattr(np, name) for name in ("equal", "less", "less_equal", "greater", "greater_equal")},
    "invalid": lambda x: ~np.isfinite(x),
    "inside": lambda x, a, b: (x >= np.minimum(a, b)) & (x <= np.maximum(a, b)),
    "outside": lambda x, a, b: (x < np.minimum(a, b)) | (x > np.maximum(a, b)),
}
_UFUNCS = ("sqrt", "exp", "log", "cos", "sin", "power", "divide", "sum", "mean", "min", "max")

MASKED_ARRAYS: dict[Any, Operation] = {
    **dict.fromkeys([np.ma.array, np.ma.masked_array], _make),
    np.ma.masked_where: lambda tracer, condition, a: _make(tracer, a, condition),
    np.ma.filled: partial(_of_masked, Masked.filled),
    **{getattr(np.ma, f"masked_{name}"): partial(_by_value, test) for name, test in _TESTS.items()},
    **{getattr(np.ma, name): partial(_of_masked, getattr(np, name)) for name in _UFUNCS},
}
