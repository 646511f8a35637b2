"""The steps of ASE's BFGS without its cost, from ASE's first guess at the Hessian or from a better one."""

import numpy as np
from ase import Atoms
from ase.filters import Filter
from scipy.linalg import eigh
from scipy.linalg.blas import dsymv, dsyr2

# ASE's defaults: the first guess at the curvature in eV/Å², and the longest move of an atom in Å.
_CURVATURE, _LONGEST_MOVE = 70.0, 0.2
_NO_MOVE = 1e-7
# A guess is dropped if the curvature along the first step differs from it by a larger factor.
_TOLERATED_FACTOR = 3.0
# In eV: above the rounding of a float32 network.
_ENERGY_NOISE = 1e-4
_ONES = np.ones(3)


def longest_row(vectors: np.ndarray) -> float:
    """Of (rows, 3) vectors, or the same flattened. It takes a third of the time of `np.linalg.norm`."""
    squares = (vectors * vectors).reshape(-1, 3).dot(_ONES)
    return squares.item(squares.argmax()) ** 0.5


class InverseBFGS:
    """ASE diagonalizes the Hessian at every step, which takes longer than a small molecule's forces do.

    This updates the inverse instead. It is diagonalized only while it has a negative eigenvalue, which ASE
    counts as positive so as not to climb to a saddle.

    Args:
        guess: A positive definite Hessian to start from, in eV/Å². If the potential turns out to be unlike
            it, the target goes back to where it began, and takes ASE's steps from there.
    """

    def __init__(self, target: Atoms | Filter, guess: np.ndarray | None = None) -> None:
        self._target = target
        # Positions, forces and energy, flat.
        self._first: tuple[np.ndarray, np.ndarray, float] | None = None
        self._start_from(guess)

    def _start_from(self, guess: np.ndarray | None) -> None:
        self._guess, self._is_positive = guess, True
        inverse = np.eye(3 * len(self._target)) / _CURVATURE if guess is None else np.linalg.inv(guess)
        # Only the upper triangle is kept up to date.
        self._inverse = np.asfortranarray(inverse)
        self._last: tuple[np.ndarray, np.ndarray, float] | None = None

    def step(self, forces: np.ndarray, energy: float) -> None:
        """Move the target, given its (rows, 3) forces."""
        here = self._target.get_positions().ravel(), forces.ravel(), energy
        first = self._first = self._first or here
        if self._guess is not None and here is not first and self._misleads(self._guess, first, *here):
            self._start_from(None)
            here = first
        positions, forces, _ = here
        if self._last is not None:
            self._update(positions - self._last[0], self._last[1] - forces)
        self._last = here
        move = dsymv(1.0, self._inverse, forces) if self._is_positive else self._downhill(forces)
        if (longest := longest_row(move)) >= _LONGEST_MOVE:
            move *= _LONGEST_MOVE / longest
        self._target.set_positions((positions + move).reshape(-1, 3))

    def _misleads(
        self, guess: np.ndarray, first: tuple, positions: np.ndarray, forces: np.ndarray, energy: float
    ) -> bool:
        if self._last is first:
            move = positions - first[0]
            found, expected = move @ (first[1] - forces), move @ guess @ move
            if not expected / _TOLERATED_FACTOR < found < expected * _TOLERATED_FACTOR:
                return True
        return energy > first[2] + _ENERGY_NOISE

    def _update(self, move: np.ndarray, gradient_change: np.ndarray) -> None:
        curvature = float(move.dot(gradient_change))
        if curvature == 0 or move.dot(move) < _NO_MOVE**2:
            return
        expected = dsymv(1.0, self._inverse, gradient_change)
        weight = (1 + float(gradient_change.dot(expected)) / curvature) / 2
        self._inverse = dsyr2(
            1 / curvature, move, weight * move - expected, a=self._inverse, overwrite_a=True
        )
        self._is_positive &= curvature > 0

    def _downhill(self, forces: np.ndarray) -> np.ndarray:
        values, vectors = eigh(self._inverse, lower=False, driver="evd")
        self._is_positive = bool(values[0] > 0)
        return vectors @ (abs(values) * (forces @ vectors))
