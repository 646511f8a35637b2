"""A function of the pair distance, summed over a neighbor list."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlpot.batch import Batch
from mlpot.errors import InputError, WrapError
from mlpot.legacy.base import FunctionSource, WrappedFunction
from mlpot.legacy.verification import close, real_values, verify

_SAMPLES = 48


def wrap_pair(
    function: Callable[..., Any] | str,
    cutoff: float,
    *,
    params: Mapping[str, Any] | None = None,
    trainable: Sequence[str] = (),
    shift: bool = False,
) -> "WrappedPair":
    """A potential from a vectorized NumPy pair energy. It has stress and per-atom energies, and costs O(N).

    Args:
        function: `function(r, ...)` maps an array of distances in Å to the energy of each pair in eV. It
            may also take `numbers_i` and `numbers_j`, the pairs' atomic numbers. Or "file.py:name".
        cutoff: In Å. Pairs at this distance or beyond are left out.
        params: Numbers or arrays for its keyword arguments, or for attributes of a method's object.
        trainable: The parameters that training may change. Their values are in the result's `params`.
        shift: Subtract the energy at the cutoff from each pair, so that the energy is continuous.
    """
    return WrappedPair(function, cutoff=cutoff, params=params, trainable=trainable, shift=shift)


class WrappedPair(WrappedFunction):
    _supplied_names = ("numbers_i", "numbers_j")

    def __init__(
        self,
        source: FunctionSource,
        /,
        *,
        cutoff: float,
        params: Mapping[str, Any] | None,
        trainable: Sequence[str],
        shift: bool,
    ) -> None:
        if cutoff is None:
            raise InputError("a pair function needs a cutoff, in Å")
        super().__init__(source, params, trainable, cutoff=cutoff, shift=shift)
        self._radius, self._shift = float(cutoff), shift
        if not self._supplied:
            self._verify(0, 0)

    def forward(self, batch: Batch) -> Tensor:
        neighbors = batch.neighborhood(self._radius, self.dtype)
        shape = neighbors.distances.shape
        arguments = self._traced_params(self.dtype)
        if self._supplied:
            numbers = {
                "numbers_i": batch.numbers[:, None].expand(shape),
                "numbers_j": batch.numbers[neighbors.indices],
            }
            arguments |= {name: numbers[name].flatten() for name in self._supplied}
        distances = neighbors.distances.flatten()
        energies = self._function.trace(distances, arguments)
        if self._shift:
            at_cutoff = torch.full_like(distances if self._supplied else distances[:1], self._radius)
            energies = energies - self._function.trace(at_cutoff, arguments)
        return torch.where(neighbors.mask, energies.reshape(shape), 0).sum(1).double() / 2

    def _admit(self, batch: Batch) -> None:
        for structure in batch._structures if self._supplied else ():
            present = np.flatnonzero(np.bincount(structure.numbers)).tolist()
            for pair in combinations_with_replacement(present, 2):
                if pair not in self._verified:
                    self._verify(*pair)

    def _verify(self, first: int, second: int) -> None:
        # Jittered, since round distances are where functions switch from one form to another.
        fractions = (np.arange(_SAMPLES) + np.random.default_rng(0).uniform(0.1, 0.9, _SAMPLES)) / _SAMPLES
        distances = self._radius * (0.05 + 0.95 * fractions)

        def arguments(count: int, i: int = first, j: int = second) -> dict[str, Any]:
            numbers = {"numbers_i": np.full(count, i), "numbers_j": np.full(count, j)}
            return self.params | {name: numbers[name] for name in self._supplied}

        def real(values: np.ndarray, *numbers: int) -> np.ndarray:
            return real_values(self._function, values, arguments(len(values), *numbers), values.shape)

        verify(
            self._function,
            distances,
            arguments(_SAMPLES),
            self._trainable,
            distances.shape,
            traced=self._supplied,
        )
        expected = real(distances)
        if not close(real(distances[::-3]), expected[::-3], 1e-10):
            raise WrapError(
                f"{self._label} is not a pair energy: its result for one distance depends on the others"
            )
        if not close(real(distances, second, first), expected, 1e-10):
            raise WrapError(
                f"{self._label} changes when atomic numbers {first} and {second} swap places, "
                "but a pair has no order"
            )
        if self._shift and not np.isfinite(real(np.full(2, self._radius))).all():
            raise WrapError(f"{self._label} is NaN or infinite at the cutoff, so it cannot be shifted")
        self._verified.add((first, second))
