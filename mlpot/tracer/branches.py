"""A function of one row, `if` statements and all, applied to many rows at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic, true_somewhere
from mlpot.errors import ValuesNeededError
from mlpot.tracer.array import TracedArray
from mlpot.tracer.context import Context

# The ways that the code has been seen to go. Each is whether sides were merged, and then the outcomes of the
# first so many conditions whose values were asked for.
Paths = set[tuple[bool, ...]]

_MAXIMUM_PATHS = 64
_MAXIMUM_CONDITIONS = 1000


def on_each(tracer: Context, function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """`np.vectorize(function)(*arrays)`. Several results come back as a tuple."""
    tensors = torch.broadcast_tensors(*map(tracer.tensor, arrays))
    rows = on_rows(tracer, lambda *row: function(*tracer.wrap(row)), [x.reshape(-1) for x in tensors])
    results = rows.movedim(0, -1).reshape((*rows.shape[1:], *tensors[0].shape))
    return TracedArray(tracer, results) if rows.ndim == 1 else tracer.wrap(results.unbind())


def on_rows(
    tracer: Context, function: Callable[..., Any], columns: Sequence[Tensor], known: Paths | None = None
) -> Tensor:
    """The results for each row of `columns`, stacked.

    Where the values exist, the paths that some row takes are run, and are added to `known`. In a graph,
    all paths are run, or with `known` only those: any other then gives NaN.
    """

    def one(*row: Tensor) -> Tensor:
        result = tracer.tensor(function(*row))
        return result if result.is_complex() else result.to(tracer.dtype)

    def merged(merges: bool, *row: Tensor) -> Tensor:
        with tracer.flow.apart(merges) as refusals:
            result = one(*row)
        # NaN makes the real function run, and raise the error itself.
        return torch.where(tracer.tensor(refusals).any(), torch.nan, result) if refusals else result

    def explored(merges: bool, *row: Tensor) -> Tensor:
        return _Explorer(tracer, partial(merged, merges, *row), known).explore((merges,))

    # A value merged from two sides cannot serve everywhere that each of them can, as the key of a dictionary.
    for merges in (True, False):
        with tracer.trial():
            return torch.vmap(partial(explored, merges))(*columns)
    if isinstance(columns[0].shape[0], torch.SymInt):
        # For its error, which names the line that cannot take many rows.
        one(*(column[0] for column in columns))
        raise ValuesNeededError("it can only take one number at a time")
    return torch.stack([one(*row) for row in zip(*columns, strict=True)])


class _Explorer:
    """For the conditions that cannot be masks. Runs each path through the code,
    and picks among the results by the conditions that lead there."""

    def __init__(self, tracer: Context, run: Callable[[], Tensor], known: Paths | None) -> None:
        self._tracer, self._run, self._known, self._paths = tracer, run, known, 0

    def explore(self, start: tuple[bool, ...]) -> Tensor:
        """All paths that begin with these outcomes."""
        self._paths += 1
        path = [start[0]]
        forks: dict[int, tuple[Tensor, list[bool]]] = {}
        here: Any = True

        def choose(condition: Tensor) -> bool:
            nonlocal here
            if self._paths > _MAXIMUM_PATHS or len(path) > _MAXIMUM_CONDITIONS:
                raise ValuesNeededError(f"it has more than {_MAXIMUM_PATHS} paths")
            sides = {True: condition & here, False: ~condition & here}
            ways = [start[len(path)]] if len(path) < len(start) else self._ways(tuple(path), sides)
            forks[len(path)] = condition, ways
            path.append(ways[0])
            here = sides[ways[0]]
            return ways[0]

        outer, self._tracer.choose_branch = self._tracer.choose_branch, choose
        try:
            result = self._run()
        except (ValueError, ArithmeticError, AssertionError):
            # The user's own refusal of such a row. NaN makes the real function run, and say so itself.
            if self._tracer.failure is not None or not forks:
                raise
            result = self._tracer.tensor(np.nan)
        finally:
            self._tracer.choose_branch = outer
        for depth in reversed(range(len(start), len(path))):
            condition, ways = forks[depth]
            if len(ways) == 2:
                result = torch.where(condition, result, self.explore((*path[:depth], False)))
            elif is_symbolic(condition):
                result = torch.where(condition if ways[0] else ~condition, result, torch.nan)
        return result

    def _ways(self, path: tuple[bool, ...], sides: dict[bool, Tensor]) -> list[bool]:
        if is_symbolic(sides[True]):
            return [way for way in sides if self._known and (*path, way) in self._known] or [True, False]
        ways = [way for way, rows in sides.items() if true_somewhere(rows)] or [True]
        if self._known is not None:
            self._known.update((*path, way) for way in ways)
        return ways
