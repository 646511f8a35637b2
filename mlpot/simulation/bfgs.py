"""The steps of ASE's BFGS, without its cost."""

import numpy as np
from ase import Atoms
from ase.filters import Filter
from scipy.linalg import eigh
from scipy.linalg.blas import dsymv, dsyr2

# ASE's defaults: the first guess at the curvature in eV/Å², and the longest move of an atom in Å.
_CURVATURE, _LONGEST_MOVE = 70.0, 0.2
_NO_MOVE = 1e-7


class InverseBFGS:
    """ASE diagonalizes the Hessian at every step, which takes longer than a small molecule's forces do.

    This updates the inverse instead. It is diagonalized only while it has a negative eigenvalue, which ASE
    counts as positive so as not to climb to a saddle.
    """

    def __init__(self, target: Atoms | Filter) -> None:
        self._target = target
        # Only the upper triangle is kept up to date.
        self._inverse = np.eye(3 * len(target), order="F") / _CURVATURE
        self._is_positive = True
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    def step(self, forces: np.ndarray) -> None:
        """Move the target, given its (rows, 3) forces."""
        positions, forces = self._target.get_positions().ravel(), forces.ravel()
        if self._last is not None:
            self._update(positions - self._last[0], self._last[1] - forces)
        self._last = positions, forces
        move = dsymv(1.0, self._inverse, forces) if self._is_positive else self._downhill(forces)
        if (longest := longest_row(move)) >= _LONGEST_MOVE:
            move *= _LONGEST_MOVE / longest
        self._target.set_positions((positions + move).reshape(-1, 3))

    def _update(self, move: np.ndarray, gradient_change: np.ndarray) -> None:
        curvature = float(move.dot(gradient_change))
        if curvature == 0 or abs(move).max() < _NO_MOVE:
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


_ONES = np.ones(3)


def longest_row(vectors: np.ndarray) -> float:
    """Of (rows, 3) vectors, or the same flattened. It takes a third of the time of `np.linalg.norm`."""
    squares = (vectors * vectors).reshape(-1, 3).dot(_ONES)
    return squares.item(squares.argmax()) ** 0.5
