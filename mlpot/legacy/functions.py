"""NumPy's array functions on tensors.

Each entry has NumPy's argument names. It leaves out the options that it does not implement, so that
using one is an error and never silently ignored. Arguments named in `OPERANDS` arrive as tensors.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy.spatial import distance
from torch import Tensor

from mlpot.legacy.elementwise import Operation, sqrt

OPERANDS = frozenset(
    ["a", "b", "x", "y", "condition", "values", "weights", "xp", "fp", "p", "a_min", "a_max", "operands"]
)
SEQUENCES = frozenset(["arrays", "condlist", "choicelist"])


def common(*tensors: Tensor) -> list[Tensor]:
    """Products in torch want one dtype, where NumPy promotes."""
    dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return [tensor.to(dtype) for tensor in tensors]


def _reduction(operation: Operation) -> Operation:
    def apply(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        axes = tuple(range(a.ndim)) if axis is None else axis
        return a.clone() if axes == () else operation(a, dim=axes, keepdim=keepdims)

    return apply


def _along(operation: Operation) -> Operation:
    return lambda a, axis=None: operation(a.flatten(), 0) if axis is None else operation(a, axis)


_sum = _reduction(torch.sum)


def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if ord is not None and not (ord == 2 and (x.ndim == 1 or isinstance(axis, int))):
        raise TypeError(f"norm with ord={ord!r} is not supported")
    return sqrt(_sum((x * x.conj()).real, axis, keepdims=keepdims))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    a, b = common(a, b)
    return torch.tensordot(a, b, dims=([a.ndim - 1], [max(b.ndim - 2, 0)]))


def _where(condition: Tensor, x: Tensor | None = None, y: Tensor | None = None) -> Any:
    return condition.nonzero(as_tuple=True) if x is None or y is None else torch.where(condition.bool(), x, y)


def _select(condlist: list[Tensor], choicelist: list[Tensor], default: Any = 0) -> Tensor:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = torch.where(condition, choice, default)
    return default


def _clip(a: Tensor, a_min: Tensor | None = None, a_max: Tensor | None = None) -> Tensor:
    a = a if a_min is None else torch.where(a < a_min, a_min, a)
    return a if a_max is None else torch.where(a > a_max, a_max, a)


def _interp(
    x: Tensor, xp: Tensor, fp: Tensor, left: float | None = None, right: float | None = None
) -> Tensor:
    x, xp, fp = common(x, xp, fp)
    low = (torch.searchsorted(xp.detach(), x.detach().contiguous(), right=True) - 1).clamp(0, len(xp) - 2)
    # `take`, because indexing by a single number would read its value while tracing.
    x0, x1, y0, y1 = (torch.take(table, low + step) for table in (xp, fp) for step in (0, 1))
    inside = y0 + (x - x0) * (y1 - y0) / (x1 - x0)
    inside = torch.where(x < xp[0], fp[0] if left is None else left, inside)
    return torch.where(x > xp[-1], fp[-1] if right is None else right, inside)


def _bincount(
    x: Tensor, weights: Tensor | None = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    if weights is None:
        return torch.bincount(x, minlength=minlength)
    size = max(minlength, int(x.max()) + 1 if len(x) else 0) if length is None else length
    return weights.new_zeros(size).index_add(0, x, weights)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    return _norm(a[:, None] - b[None], axis=-1)


def _pdist(x: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return _norm(x[first] - x[second], axis=-1)


FUNCTIONS: dict[Any, Operation] = {
    np.sum: _sum,
    np.mean: _reduction(torch.mean),
    np.max: _reduction(torch.amax),
    np.amax: _reduction(torch.amax),
    np.min: _reduction(torch.amin),
    np.amin: _reduction(torch.amin),
    np.any: _reduction(torch.any),
    np.all: _reduction(torch.all),
    np.prod: _along(torch.prod),
    np.cumsum: _along(torch.cumsum),
    np.argmin: _along(torch.argmin),
    np.argmax: _along(torch.argmax),
    np.sort: lambda a, axis=-1: torch.sort(a, dim=axis, stable=True).values,
    np.argsort: lambda a, axis=-1: torch.argsort(a, dim=axis, stable=True),
    np.nonzero: lambda a: a.nonzero(as_tuple=True),
    np.where: _where,
    np.select: _select,
    np.clip: _clip,
    np.round: lambda a, decimals=0: torch.round(a, decimals=decimals),
    np.around: lambda a, decimals=0: torch.round(a, decimals=decimals),
    np.real: lambda a: a.real,
    np.imag: lambda a: a.imag if a.is_complex() else torch.zeros_like(a),
    np.copy: lambda a: a.clone(),
    np.ndim: lambda a: a.ndim,
    np.shape: lambda a: tuple(a.shape),
    np.size: lambda a: a.numel(),
    np.dot: _dot,
    np.inner: lambda a, b: torch.inner(*common(a, b)),
    np.outer: lambda a, b: a.reshape(-1, 1) * b.reshape(1, -1),
    np.cross: lambda a, b: torch.linalg.cross(*torch.broadcast_tensors(*common(a, b))),
    np.einsum: lambda subscripts, *operands, optimize=False: torch.einsum(subscripts, *common(*operands)),
    np.trace: lambda a: a.diagonal().sum(-1),
    np.diag: lambda a, k=0: torch.diag(a, k),
    np.triu: lambda a, k=0: torch.triu(a, k),
    np.tril: lambda a, k=0: torch.tril(a, k),
    np.diff: lambda a, n=1, axis=-1: torch.diff(a, n, axis),
    np.roll: lambda a, shift, axis=None: torch.roll(a, shift, () if axis is None else axis),
    np.repeat: lambda a, repeats, axis=None: torch.repeat_interleave(a, repeats, axis),
    np.tile: lambda a, reps: torch.tile(a, (reps,) if isinstance(reps, int) else reps),
    np.broadcast_to: lambda a, shape: a.broadcast_to(shape),
    np.concatenate: lambda arrays, axis=0: torch.cat(arrays, axis),
    np.stack: lambda arrays, axis=0: torch.stack(arrays, axis),
    np.vstack: lambda arrays: torch.vstack(arrays),
    np.hstack: lambda arrays: torch.hstack(arrays),
    np.column_stack: lambda arrays: torch.column_stack(arrays),
    np.append: lambda a, values: torch.cat([a.flatten(), values.flatten()]),
    np.bincount: _bincount,
    np.interp: _interp,
    np.polyval: lambda p, x: reduce(
        lambda total, coefficient: total * x + coefficient, p, torch.zeros_like(x)
    ),
    np.linalg.norm: _norm,
    np.linalg.det: lambda a: torch.linalg.det(a),
    np.linalg.inv: lambda a: torch.linalg.inv(a),
    np.linalg.solve: lambda a, b: torch.linalg.solve(*common(a, b)),
    # Mirrored by hand, because NumPy reads the lower triangle while torch's gradient assumes both.
    np.linalg.eigvalsh: lambda a: torch.linalg.eigvalsh(a.tril() + a.tril(-1).mH),
    distance.pdist: _pdist,
    distance.cdist: _distances,
}

# These return views, which see later writes to the original and pass their own writes on to it.
VIEWS: dict[Any, Operation] = {
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ravel: lambda a: a.reshape(-1),
    np.transpose: lambda a, axes=None: a.permute(tuple(reversed(range(a.ndim))) if axes is None else axes),
    np.swapaxes: lambda a, axis1, axis2: a.transpose(axis1, axis2),
    np.moveaxis: lambda a, source, destination: a.movedim(source, destination),
    np.expand_dims: lambda a, axis: a.unsqueeze(axis),
    np.squeeze: lambda a, axis=None: a.squeeze() if axis is None else a.squeeze(axis),
    np.atleast_1d: torch.atleast_1d,
    np.atleast_2d: torch.atleast_2d,
}
