"""Operations that a scalar graph leaves to torch, such as a matrix's eigenvalues."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.lanes.preparation import tensors_in
from mlpot.compiler.modes import with_autograd
from mlpot.compiler.scalar.complex_numbers import as_reals
from mlpot.errors import MLPotError


class Call(NamedTuple):
    """Each argument and result is an array of nodes, or in a plan of their places in memory."""

    name: str
    function: Callable[..., Any]
    dtypes: list[torch.dtype]  # of the arguments
    arguments: list[np.ndarray]
    results: list[np.ndarray]

    def renumbered(self, change: Callable[[np.ndarray], np.ndarray]) -> "Call":
        return self._replace(arguments=[*map(change, self.arguments)], results=[*map(change, self.results)])


class Run:
    """A call on what is in `memory`, to which it writes its results. Those are NaN if it fails."""

    def __init__(self, call: Call, memory: np.ndarray) -> None:
        self._call = call
        self._results: list[Tensor] = []
        with with_autograd():
            self._leaves = [torch.from_numpy(np.asarray(memory[places])) for places in call.arguments]
            try:
                given = map(_as_argument, self._leaves, call.dtypes)
                self._results = [as_reals(x) for x in tensors_in([call.function(*given)])]
            except (RuntimeError, IndexError, MLPotError):
                self._results = []
        self.has_same_shapes = all(
            x.shape == y.shape for x, y in zip(self._results, call.results, strict=False)
        )
        for number, places in enumerate(call.results):
            is_known = self._results and self.has_same_shapes
            memory[places] = self._results[number].numpy(force=True) if is_known else math.nan
        self.has_failed = not self._results

    def pass_back(self, adjoints: np.ndarray) -> None:
        used = [
            (result, torch.from_numpy(np.asarray(adjoints[places])).to(result.dtype))
            for result, places in zip(self._results, self._call.results, strict=True)
            if result.requires_grad and adjoints[places].any()
        ]
        if not used:
            return
        wanted = [(x, y) for x, y in zip(self._leaves, self._call.arguments, strict=True) if x.requires_grad]
        try:
            # As one number, since torch would import SymPy to check the shapes of several.
            with with_autograd():
                total = sum((result * weights).sum() for result, weights in used)
            gradients = torch.autograd.grad(total, [leaf for leaf, _ in wanted], materialize_grads=True)  # type: ignore[arg-type]
        except (RuntimeError, MLPotError):
            self.has_failed = True
            return
        for (_, places), gradient in zip(wanted, gradients, strict=True):
            np.add.at(adjoints, places.ravel(), gradient.numpy().ravel())


def _as_argument(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    leaf.requires_grad_(dtype.is_floating_point or dtype.is_complex)
    return (torch.view_as_complex(leaf) if dtype.is_complex else leaf).to(dtype)
