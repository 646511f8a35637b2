"""Operations that choose by values, in terms of others. Each first gets the recorder's `read`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Reader = Callable[[Tensor], Tensor]


def _unrecorded(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For a choice that the caller then guards by comparisons."""
    with torch._C._DisableTorchDispatch():
        return function(*args, **options)


def _sort(
    read: Reader, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    order = _unrecorded(torch.argsort, x, dim=dim, descending=descending, stable=True)
    values = x.gather(dim, order)
    if x.ndim and (count := x.shape[dim] - 1) > 0:
        earlier, later = values.narrow(dim, 0, count), values.narrow(dim, 1, count)
        low, high = (later, earlier) if descending else (earlier, later)
        read(torch.where(order.diff(dim=dim) > 0, low <= high, low < high))
    return values, order


def _cumsum(read: Reader, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    sums = list(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)).unbind(dim))
    for k in range(1, len(sums)):
        sums[k] = sums[k - 1] + sums[k]
    return torch.stack(sums, dim)


def _cofactors(matrix: Tensor) -> Tensor:
    return torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(1, -2))


def _inverse(read: Reader, matrix: Tensor, **_: Any) -> Any:
    if matrix.shape[-1] != 3:
        return NotImplemented
    cofactors = _cofactors(matrix)
    determinant = (cofactors * matrix)[..., :1, :].sum(-1, keepdim=True)
    return cofactors.mT / determinant, torch.zeros(matrix.shape[:-2], dtype=torch.int32)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "nonzero": lambda read, x: read(x != 0).nonzero(),
    "is_nonzero": lambda read, x: bool(read(x != 0)),
    "sort": _sort,
    "cumsum": _cumsum,
    "linalg_inv_ex": _inverse,
}
