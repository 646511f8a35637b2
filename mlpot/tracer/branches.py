"""A function of single numbers, `if` statements and all, applied to whole arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.errors import ValuesNeededError
from mlpot.tracer.array import TracedArray
from mlpot.tracer.context import Context

_MAXIMUM_PATHS = 64


def on_each(tracer: Context, function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """`np.vectorize(function)(*arrays)`. Several results come back as a tuple."""
    tensors = torch.broadcast_tensors(*map(tracer.tensor, arrays))
    shape, columns = tensors[0].shape, [tensor.reshape(-1) for tensor in tensors]

    def stacked(*numbers: Tensor) -> Tensor:
        result = tracer.tensor(function(*tracer.wrap(numbers)))
        return result if result.is_complex() else result.to(tracer.dtype)

    rows = None
    with tracer.trial():
        rows = torch.vmap(lambda *numbers: _join_paths(tracer, lambda: stacked(*numbers)))(*columns)
    if rows is None:
        if isinstance(columns[0].shape[0], torch.SymInt):
            # For its error, which names the line that cannot take a whole array.
            stacked(*(column[0] for column in columns))
            raise ValuesNeededError("it can only take one number at a time")
        rows = torch.stack([stacked(*numbers) for numbers in zip(*columns, strict=True)])
    results = rows.movedim(0, -1).reshape((*rows.shape[1:], *shape))
    return TracedArray(tracer, results) if rows.ndim == 1 else tracer.wrap(results.unbind())


def _join_paths(tracer: Context, run: Callable[[], Tensor]) -> Tensor:
    """Run every path through the code, and pick among their results by the conditions that lead there."""
    paths = 0

    def explore(decisions: list[bool]) -> Tensor:
        nonlocal paths
        paths += 1
        conditions: list[Tensor] = []

        def choose(condition: Tensor) -> bool:
            conditions.append(condition)
            if max(paths, len(conditions)) > _MAXIMUM_PATHS:
                raise ValuesNeededError(f"it has more than {_MAXIMUM_PATHS} paths")
            return len(conditions) > len(decisions) or decisions[len(conditions) - 1]

        outer, tracer.choose_branch = tracer.choose_branch, choose
        try:
            result = run()
        except (ValueError, ArithmeticError, AssertionError):
            # The user's own refusal of such a number. NaN makes the real function run, and say so itself.
            if tracer.failure is not None or not conditions:
                raise
            result = tracer.tensor(np.nan)
        finally:
            tracer.choose_branch = outer
        for depth in reversed(range(len(decisions), len(conditions))):
            other_way = [*decisions, *[True] * (depth - len(decisions)), False]
            result = torch.where(conditions[depth], result, explore(other_way))
        return result

    return explore([])
