"""Choosing, joining, interpolating and Fourier transforms."""

import math
from functools import reduce
from typing import Any

import numpy as np
import scipy.fft
import scipy.integrate
import torch
from torch import Tensor

from mlpot.compiler.values import values_of
from mlpot.tracer.array import common, floating
from mlpot.tracer.tables.elementwise import INEXACT, Operation


def _where(condition: Tensor, x: Tensor | None = None, y: Tensor | None = None) -> Any:
    if x is None or y is None:
        return tuple(map(torch.from_numpy, values_of(condition.bool()).nonzero()))
    return torch.where(condition.bool(), x, y)


def _select(condlist: list[Tensor], choicelist: list[Tensor], default: Any = 0) -> Tensor:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = torch.where(condition, choice, default)
    return default


def _clip(a: Tensor, a_min: Any = None, a_max: Any = None) -> Tensor:
    """As in NumPy, a bound that is NaN gives NaN."""
    a = a if a_min is None else torch.where((a < a_min) | (a_min != a_min), a_min, a)
    return a if a_max is None else torch.where((a > a_max) | (a_max != a_max), a_max, a)


def _round(a: Tensor, decimals: int = 0) -> Tensor:
    if not decimals or not a.is_floating_point():
        return torch.round(a, decimals=decimals)
    return torch.round(a * 10.0**decimals) / 10.0**decimals


def _interp(x: Tensor, xp: Tensor, fp: Tensor, left: Any = None, right: Any = None) -> Tensor:
    x, xp, fp = common(x, xp, fp)
    low = (torch.searchsorted(xp.detach(), x.detach().contiguous(), right=True) - 1).clamp(0, len(xp) - 2)
    # With a new axis, because indexing by a single number would read its value while tracing.
    x0, x1, y0, y1 = (table[low[None] + step][0] for table in (xp, fp) for step in (0, 1))
    inside = y0 + (_clip(x, xp[0], xp[-1]) - x0) * (y1 - y0) / (x1 - x0)
    inside = torch.where(x < xp[0], fp[0] if left is None else left, inside)
    return torch.where(x > xp[-1], fp[-1] if right is None else right, inside)


def _trapezoid(y: Tensor, x: Tensor | None = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    return torch.trapezoid(y, dim=axis) * dx if x is None else torch.trapezoid(*common(y, x), dim=axis)


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Tensor:
    span = stop - start
    steps = torch.arange(num, dtype=span.dtype, device=span.device) / max(num - endpoint, 1)
    return start + steps.reshape(-1, *[1] * span.ndim) * span


def _convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    a, v = sorted(common(a, v), key=len, reverse=True)
    full = torch.nn.functional.pad(a, (len(v) - 1,) * 2).unfold(0, len(v), 1) @ v.flip(0)
    start = {"full": 0, "same": (len(v) - 1) // 2, "valid": len(v) - 1}[mode]
    return full[start : start + len(a)] if mode == "same" else full[start : len(full) - start]


def _imaginary(a: Tensor) -> Tensor:
    return a.imag if a.is_complex() else torch.zeros_like(a)


def _fourier(name: str) -> Operation:
    transform = getattr(torch.fft, name)
    if name.endswith("t"):
        return lambda a, n=None, axis=-1, norm=None: transform(a, n, axis, norm)
    default = (-2, -1) if name.endswith("2") else None
    return lambda a, s=None, axes=default, norm=None: transform(a, s, axes, norm)


FUNCTIONS: dict[Any, Operation] = {
    np.where: _where,
    np.select: _select,
    np.clip: _clip,
    np.nan_to_num: lambda x, *, nan=0.0, posinf=None, neginf=None: torch.nan_to_num(x, nan, posinf, neginf),
    **dict.fromkeys([np.round, np.around], _round),
    np.fix: lambda x: torch.trunc(x),
    np.real: lambda a: a.real,
    np.imag: _imaginary,
    np.angle: lambda z, deg=False: INEXACT["arctan2"](_imaginary(z), z.real) * (180 / math.pi if deg else 1),
    np.sinc: lambda x: torch.sinc(floating(x)),
    np.i0: lambda x: torch.i0(floating(x)),
    np.copy: lambda a, order=None: a.clone(),
    np.diff: lambda a, n=1, axis=-1: torch.diff(a, n, axis),
    np.concatenate: lambda arrays, axis=0: torch.cat(
        [a.flatten() for a in arrays] if axis is None else arrays, axis or 0
    ),
    np.stack: lambda arrays, axis=0: torch.stack(arrays, axis),
    np.vstack: lambda arrays: torch.vstack(arrays),
    np.hstack: lambda arrays: torch.hstack(arrays),
    np.column_stack: lambda arrays: torch.cat([a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], 1),
    np.triu: lambda a, k=0: torch.triu(a.expand(len(a), -1) if a.ndim == 1 else a, k),
    np.tril: lambda a, k=0: torch.tril(a.expand(len(a), -1) if a.ndim == 1 else a, k),
    np.take_along_axis: lambda a, x, axis=-1: torch.take_along_dim(
        a, x % (a.numel() if axis is None else a.shape[axis]), axis
    ),
    np.searchsorted: lambda a, v, side="left": torch.searchsorted(
        *(x.detach().contiguous() for x in common(a, v)), side=side
    ),
    np.interp: _interp,
    **dict.fromkeys([np.trapezoid, scipy.integrate.trapezoid], _trapezoid),
    np.linspace: _linspace,
    np.logspace: lambda start, stop, num=50: 10 ** _linspace(start, stop, num),
    np.geomspace: lambda a, b, num=50: a * (b / a) ** _linspace(a * 0, 1, num),
    np.convolve: _convolve,
    np.correlate: lambda a, v, mode="valid": _convolve(a, v.flip(0).conj(), mode),
    np.polyval: lambda p, x: reduce(
        lambda total, coefficient: total * x + coefficient, p, torch.zeros_like(x)
    ),
    **{
        getattr(module, name): _fourier(name)
        for module in (np.fft, scipy.fft)
        for kind in ("fft", "ifft", "rfft", "irfft")
        for name in (kind, f"{kind}2", f"{kind}n")
    },
}
