"""Calls in a loop that differ only in their traced values, as nodes of the tape that run under `vmap`."""

import math
import warnings
from collections.abc import Callable, Hashable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.tracer.array import TracedArray, holds_traced
from mlpot.tracer.constants import Constant
from mlpot.tracer.context import Context
from mlpot.tracer.deferral import JOINS, Deferral
from mlpot.tracer.tape import Entries, Operation

# For these a list is several operands.
_OF_SEQUENCES = {*JOINS, np.select, np.linalg.multi_dot}
# With single numbers or tables as their other arguments, they treat each entry of the first by itself.
_ENTRYWISE = {np.round, np.around, np.fix, np.interp, np.sinc, np.nan_to_num}


class BatchedCalls:
    def __init__(self, tracer: Context, deferral: Deferral) -> None:
        self._tracer, self._deferral = tracer, deferral
        # The shape and kind that each form of a call gave when it first ran. None if it gave no one array.
        self._results: dict[Hashable, tuple[tuple[int, ...], str] | None] = {}

    def call(self, run: Callable[..., Any], real: Any, args: Any, kwargs: Any, entrywise: bool) -> Any:
        """`run(*args, **kwargs)`, which gives a new array whose shape follows from those of the arguments.

        The first call of each form runs at once, and shows what it gives. `real` is the function in NumPy.

        Raises:
            NotImplementedError: The call cannot be deferred.
        """
        tracer, given = self._tracer, dict(enumerate(args)) | kwargs
        traced = [name for name, value in given.items() if holds_traced(value)]
        operands = [tracer.entries(given[name]) for name in traced]
        if not traced or real in _OF_SEQUENCES or not all(map(self._fits, operands)):
            raise NotImplementedError
        entrywise = (entrywise or real in _ENTRYWISE) and traced == [0]
        shapes = None if entrywise else tuple(operand.shape for operand in operands)
        kinds = "".join(operand.kind for operand in operands)
        others = tuple((name, None if name in traced else _key(value)) for name, value in given.items())
        if (key := (real, kinds, shapes, others)) not in self._results:
            result = run(*args, **kwargs)
            is_array = isinstance(result, TracedArray | np.ndarray | np.generic) and getattr(
                result, "is_plain", True
            )
            fits = is_array and result.dtype.kind in "bif" and (shapes or result.shape == operands[0].shape)
            self._results[key] = (result.shape, result.dtype.kind) if fits else None
            return result
        if (found := self._results[key]) is None or not tracer.is_small(math.prod(found[0])):
            raise NotImplementedError
        shape, kind = found

        def operation() -> Operation:
            # Copies, since the code may write to its arrays before this runs.
            fixed = {name: deepcopy(value) for name, value in given.items() if name not in traced}
            one, in_numpy = (partial(_applied, each, len(args), fixed, traced) for each in (run, real))
            if shapes is None:
                return Operation(partial(self._run_one, one), in_numpy, kinds, kind)
            return Operation(partial(self._run_many, one), in_numpy, kinds, kind, shapes, math.prod(shape))

        code, ids = tracer.tape.code(key, operation), [operand.ids for operand in operands]
        if entrywise:
            return self._deferral.array(tracer.tape.note_each(code, ids, operands[0].shape))
        return self._deferral.array(tracer.tape.note_whole(code, ids, shape))

    def _fits(self, operand: Entries) -> bool:
        # A single integer may be a size or an axis.
        is_data = operand.kind in "fb" or operand.kind == "i" and bool(operand.shape)
        return is_data and self._tracer.is_small(math.prod(operand.shape))

    def _run_one(self, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
        with self._tracer.at_once():
            return self._tracer.tensor(function(*(TracedArray(self._tracer, x) for x in tensors)))

    def _run_many(self, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
        one = partial(self._run_one, function)
        if len(tensors[0]) > 1:
            # torch warns where it has no batched form of an operation, and loops by itself.
            with self._tracer.trial(), warnings.catch_warnings(action="ignore"):
                return torch.vmap(one)(*tensors)
        return torch.stack([one(*row) for row in zip(*tensors, strict=True)])


def _applied(function: Any, count: int, fixed: dict[Any, Any], names: list[Any], *operands: Any) -> Any:
    """The first `count` arguments are named by their positions."""
    named = fixed | dict(zip(names, operands, strict=True))
    return function(*[named.pop(position) for position in range(count)], **named)


def _key(value: Any) -> Hashable:
    """Equal only for arguments that mean the same."""
    if type(value) in (np.ndarray, Constant) and value.dtype != object:
        return value.dtype, value.shape, value.tobytes()
    if type(value) in (list, tuple):
        return type(value), *map(_key, value)
    if value is None or isinstance(value, int | float | str | np.number):
        return repr(value)
    raise NotImplementedError
