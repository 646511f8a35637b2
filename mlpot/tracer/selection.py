"""`array[mask]` in a graph, where the number of entries that it picks is not known.

All entries are kept beside the mask. Arithmetic acts on all of them, and a sum or a masked assignment
then leaves out the others. Any other use needs the values, and so makes the mask a guard.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import values_of
from mlpot.tracer.array import TracedArray
from mlpot.tracer.context import Context


class Selection(TracedArray):
    is_plain = False

    def __init__(self, rows: TracedArray, mask: Tensor) -> None:
        super().__init__(rows.tracer, rows)
        self.rows, self.mask = rows, mask

    @classmethod
    def of(cls, tracer: Context, values: Tensor, mask: Tensor) -> "Selection":
        return cls(TracedArray(tracer, values.flatten(0, mask.ndim - 1)), mask)

    @property
    def tensor(self) -> Tensor:
        return self.rows.tensor[torch.from_numpy(self.tracer.attempt(values_of, self.mask).ravel())]

    @property
    def ndim(self) -> int:
        return self.rows.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rows.dtype

    def _get(self, key: Any) -> Any:
        if isinstance(key, tuple) and isinstance(key[0], slice) and key[0] == slice(None):
            return Selection(self.rows[key], self.mask)
        return super()._get(key)

    def spread_over(self, mask: Tensor, dimensions: int) -> Tensor | None:
        if mask is not self.mask or self.ndim != dimensions - mask.ndim + 1:
            return None
        return self.rows.tensor.unflatten(0, mask.shape)

    def zero_elsewhere(self) -> TracedArray:
        """All the rows, with zeros in those that were not picked."""
        rows = self.rows.tensor
        picked = self.mask.reshape(-1, *[1] * (rows.ndim - 1))
        return TracedArray(self.tracer, torch.where(picked, rows, torch.zeros_like(rows)))


def on_all_rows(step: Callable[..., TracedArray], operands: tuple[Any, ...]) -> TracedArray:
    """`step(*operands)`, for a step that treats each row by itself."""
    first = next(operand for operand in operands if isinstance(operand, Selection))
    for operand in operands:
        if isinstance(operand, Selection):
            fits = operand.mask is first.mask and operand.ndim == first.ndim
        else:
            fits = np.ndim(operand) < first.ndim
        if not fits:
            return step(
                *(TracedArray(x.tracer, x.tensor) if isinstance(x, Selection) else x for x in operands)
            )
    return Selection(step(*(x.rows if isinstance(x, Selection) else x for x in operands)), first.mask)


def call_with_selection(tracer: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The functions that work on a selection, or NotImplemented."""
    first, axis = args[0], kwargs.get("axis", args[1] if function is np.sum and len(args) > 1 else None)
    along_rows = isinstance(axis, int) and isinstance(first, Selection) and axis % first.ndim != 0
    if function in (np.where, np.clip) and len(args) == 3:
        return on_all_rows(lambda *rows: tracer.call(function, rows, kwargs), args)
    if not isinstance(first, Selection):
        return NotImplemented
    if function in (np.interp, np.round) or (along_rows and function in (np.sum, np.linalg.norm)):
        return on_all_rows(lambda rows: tracer.call(function, (rows, *args[1:]), kwargs), (first,))
    if function is np.sum:
        return tracer.call(function, (first.zero_elsewhere(), *args[1:]), kwargs)
    if function is np.dot and first.ndim == 1 and isinstance(args[1], Selection):
        return np.sum(first * args[1], axis=0)
    return NotImplemented
