"""Sums, statistics and sorting."""

import math
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor

from mlpot.compiler.values import is_recording
from mlpot.tracer.array import floating
from mlpot.tracer.tables.elementwise import Operation, sqrt


def _reduction(operation: Operation, neutral: float | None = None) -> Operation:
    def apply(
        a: Tensor, axis: Any = None, *, keepdims: bool = False, where: Any = None, initial: Any = None
    ) -> Tensor:
        if neutral is None and (where is not None or initial is not None):
            raise NotImplementedError
        a = a if where is None else torch.where(where, a, neutral)  # type: ignore[arg-type]
        axes = tuple(range(a.ndim)) if axis is None else (axis,) if isinstance(axis, int) else tuple(axis)
        if initial is not None and a.numel() == 0 and axis is None:
            return a.sum() + initial
        result = (
            operation(a, dim=axes, keepdim=keepdims) if axes else operation(a[None], dim=(0,), keepdim=False)
        )
        if initial is None:
            return result
        return operation(torch.stack([result, torch.zeros_like(result) + initial]), dim=(0,), keepdim=False)

    return apply


def _product(a: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
    for axis in sorted((axis % a.ndim for axis in dim), reverse=True):
        if is_recording() and a.shape[axis]:
            # The gradient of torch's own looks at the values, to see whether any is zero.
            a = math.prod(a.split(1, axis))  # type: ignore[assignment]
            a = a if keepdim else a.squeeze(axis)
        else:
            a = a.prod(axis, keepdim=keepdim)
    return a


def _along(operation: Operation) -> Operation:
    return lambda a, axis=None: operation(a.flatten(), 0) if axis is None else operation(a, axis)


total = _reduction(torch.sum, 0)
_mean = _reduction(lambda a, **options: floating(a).mean(**options))
largest, smallest = _reduction(torch.amax, -math.inf), _reduction(torch.amin, math.inf)


def _variance(a: Tensor, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    deviations = a - _mean(a, axis, keepdims=True)
    squares = total((deviations * deviations.conj()).real, axis, keepdims=keepdims)
    return squares / (a.numel() // squares.numel() - ddof)


def _quantile(a: Tensor, q: Any, axis: int | None = None) -> Tensor:
    ordered = torch.sort(a.flatten() if axis is None else a.movedim(axis, 0), dim=0).values
    ranks = torch.as_tensor(q, dtype=a.dtype, device=a.device) * (len(ordered) - 1)
    low, high = (ordered[index.long()[None]][0] for index in (ranks.floor(), ranks.ceil()))
    return low + ranks.frac().reshape(ranks.shape + (1,) * (ordered.ndim - 1)) * (high - low)


def _average(a: Tensor, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    if weights.ndim != a.ndim:
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim)).expand_as(a)
    return total(floating(a * weights), axis, keepdims=keepdims) / total(weights, axis, keepdims=keepdims)


def _log_sum_exp(a: Tensor, axis: Any = None, b: Any = None, keepdims: bool = False) -> Tensor:
    peak = largest(a.detach(), axis, keepdims=True)
    sums = total((1 if b is None else b) * torch.exp(a - peak), axis, keepdims=keepdims)
    return sums.log() + peak.reshape(sums.shape)


def _without_nan(reduce: Operation) -> Operation:
    return lambda a, axis=None, *, keepdims=False: reduce(a, axis, keepdims=keepdims, where=~a.isnan())


FUNCTIONS: dict[Any, Operation] = {
    np.sum: total,
    np.prod: _reduction(_product, 1),
    np.mean: _mean,
    np.average: _average,
    np.var: _variance,
    np.std: lambda a, axis=None, *, ddof=0, keepdims=False: sqrt(
        _variance(a, axis, ddof=ddof, keepdims=keepdims)
    ),
    **dict.fromkeys([np.max, np.amax], largest),
    **dict.fromkeys([np.min, np.amin], smallest),
    np.ptp: lambda a, axis=None: largest(a, axis) - smallest(a, axis),
    np.median: lambda a, axis=None: _quantile(a, 0.5, axis),
    np.quantile: _quantile,
    np.percentile: lambda a, q, axis=None: _quantile(a, np.divide(q, 100), axis),
    np.nansum: _without_nan(total),
    np.nanmax: _without_nan(largest),
    np.nanmin: _without_nan(smallest),
    np.nanmean: lambda a, axis=None: _without_nan(total)(floating(a), axis) / total(~a.isnan(), axis),
    np.any: _reduction(torch.any),
    np.all: _reduction(torch.all),
    np.count_nonzero: lambda a, axis=None: total(a != 0, axis),
    np.cumsum: _along(torch.cumsum),
    np.cumprod: _along(torch.cumprod),
    np.argmin: _along(torch.argmin),
    np.argmax: _along(torch.argmax),
    np.sort: lambda a, axis=-1, kind=None: _along(torch.sort)(a, axis).values,
    np.argsort: lambda a, axis=-1, kind=None: _along(lambda x, k: x.argsort(dim=k, stable=True))(a, axis),
    scipy.special.logsumexp: _log_sum_exp,
    scipy.special.softmax: lambda x, axis=None: torch.exp(x - _log_sum_exp(x, axis, keepdims=True)),
}
