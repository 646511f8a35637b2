"""Functions that give flags or indices, in terms of comparisons, so that a graph reads no real numbers.

Each takes the tracer, then the arguments as the user gave them.
"""

from typing import Any

import numpy as np

from mlpot.tracer.array import TracedArray
from mlpot.tracer.constants import Constant, as_constant
from mlpot.tracer.context import Context
from mlpot.tracer.fallbacks import mapped, real
from mlpot.tracer.kept_state import compares_with_earlier_positions
from mlpot.tracer.searches import needs_guard, order_by_keys
from mlpot.tracer.tables.elementwise import Operation


def _array(tracer: Context, value: Any) -> Any:
    return value if isinstance(value, TracedArray | Constant) else tracer.wrap(tracer.tensor(value))


def _is_close(tracer: Context, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    if compares_with_earlier_positions(tracer, a, b):
        return a == b
    a, b = _array(tracer, a), _array(tracer, b)
    return ((abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < np.inf)) | (a == b)


def _are_equal(tracer: Context, a1: Any, a2: Any) -> Any:
    a1, a2 = _array(tracer, a1), _array(tracer, a2)
    return np.shape(a1) == np.shape(a2) and np.all(a1 == a2)


def _where_not_zero(function: Any) -> Operation:
    def find(tracer: Context, a: Any) -> Any:
        a = _array(tracer, a)
        return mapped(as_constant, function(real(a if a.dtype == bool else a != 0)))

    return find


def _digitize(tracer: Context, x: Any, bins: Any, right: bool = False) -> Any:
    if needs_guard(bins) or np.any(np.diff(real(bins)) < 0):
        raise NotImplementedError
    return tracer.call(np.searchsorted, (bins, x, "left" if right else "right"), {})


def _arg_partition(tracer: Context, a: Any, kth: Any, axis: int = -1) -> Any:
    """A sorted array is partitioned everywhere, and NumPy promises no order within the parts."""
    return tracer.call(np.argsort, (a, axis), {})


def _range(tracer: Context, *bounds: Any) -> Any:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return start + step * as_constant(np.arange(int(np.ceil((stop - start) / step).astype(int))))


CHOICES: dict[Any, Operation] = {
    np.isclose: _is_close,
    np.allclose: lambda tracer, a, b, rtol=1e-5, atol=1e-8: np.all(_is_close(tracer, a, b, rtol, atol)),
    np.array_equal: _are_equal,
    **{function: _where_not_zero(function) for function in (np.nonzero, np.flatnonzero, np.argwhere)},
    np.digitize: _digitize,
    np.argpartition: _arg_partition,
    np.partition: lambda tracer, a, kth, axis=-1: tracer.call(np.sort, (a, axis), {}),
    np.lexsort: lambda tracer, keys: order_by_keys(keys),
    np.arange: _range,
}
