"""Rigid SPC/E water with an Ewald sum, in eV and Å.

Berendsen, Grigera and Straatsma, J. Phys. Chem. 91, 6269 (1987). The terms and constants are those of the
SPC/E reference calculations of NIST's Standard Reference Simulation Website.
"""

import itertools
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erf, erfc

from mlpot.calculators import lennard_jones
from mlpot.calculators.neighbors import find_pairs, pair_vectors

# CODATA 2010, which NIST's figures use.
BOLTZMANN = 1.3806488e-23 / 1.602176565e-19  # eV/K
COULOMB = 1.602176565e-19 / (4 * math.pi * 8.854187817e-12) * 1e10  # eV Å / e^2

SIGMA = 3.16555789
EPSILON = 78.19743111 * BOLTZMANN
NUMBERS = np.array([8, 1, 1])
CHARGES = np.array([-0.8476, 0.4238, 0.4238])


class SPCE:
    """Water whose atoms run O, H, H in each molecule, in a fully periodic cell with a conducting boundary.

    No term holds a molecule together: dynamics needs constraints, with O-H at 1 Å and H-O-H at 109.47°.

    `cutoff` (Å) ends the dispersion and the real-space sum. The Ewald splitting `alpha` (1/Å) is by default
    5.6 over the cell's shortest edge. The Fourier sum takes integer vectors n with n^2 below
    `squared_index_limit`. The defaults are NIST's for cuboid cells, which are not converged. For that, take
    `alpha` above 3.5 / `cutoff` and a limit of (1.2 `alpha` L)^2, with L the longest edge.

    `epsilon` (eV) and `sigma` (Å) are those between oxygens. `charge` (e) is each hydrogen's, and the oxygen
    has minus twice that.
    """

    def __init__(
        self,
        cutoff: float = 10.0,
        alpha: float | None = None,
        squared_index_limit: int = 27,
        *,
        epsilon: float = EPSILON,
        sigma: float = SIGMA,
        charge: float = CHARGES[1],
    ) -> None:
        if not (cutoff > 0 and (alpha is None or alpha > 0) and squared_index_limit > 0):
            raise ValueError("cutoff, alpha and squared_index_limit must be positive")
        self.cutoff = cutoff
        self.alpha = alpha
        self.epsilon, self.sigma, self.charge = epsilon, sigma, charge
        reach = math.isqrt(squared_index_limit)
        indices = np.array(list(itertools.product(range(-reach, reach + 1), repeat=3)))
        # n and -n add the same, and the list's second half has one of each.
        indices = indices[len(indices) // 2 + 1 :]
        self.wave_indices = indices[(indices**2).sum(axis=1) < squared_index_limit]

    def energy(self, positions: np.ndarray, cell: np.ndarray, pbc: ArrayLike, numbers: np.ndarray) -> float:
        """The total energy of (atoms, 3) `positions` with (atoms,) atomic `numbers` in a (3, 3) `cell`."""
        return sum(self.terms(positions, cell, pbc, numbers).values())

    def terms(
        self, positions: np.ndarray, cell: np.ndarray, pbc: ArrayLike, numbers: np.ndarray
    ) -> dict[str, float]:
        """The parts of `energy`: dispersion, long_range_correction, real, fourier, self and intra."""
        molecules = len(numbers) // 3
        if not np.array_equal(numbers, np.tile(NUMBERS, molecules)):
            raise ValueError("SPC/E needs water alone, with the atoms of each molecule in the order O, H, H")
        if cell is None or not np.all(pbc) or not abs(np.linalg.det(cell)) > 0:
            raise ValueError("SPC/E needs a cell that is periodic in all three directions")
        volume = abs(np.linalg.det(cell))
        alpha = 5.6 / _shortest_edge(cell) if self.alpha is None else self.alpha
        charges = self.charge * np.tile([-2.0, 1.0, 1.0], molecules)
        positions = _join_molecules(positions, cell)
        dispersion, real = self._short_range(positions, cell, charges, alpha)
        return {
            "dispersion": dispersion,
            "long_range_correction": self._dispersion_tail(molecules, volume),
            "real": real,
            "fourier": self._fourier(positions, cell, charges, alpha) / volume,
            "self": -COULOMB * alpha / math.sqrt(math.pi) * (charges**2).sum(),
            "intra": _intramolecular(positions, charges, alpha),
        }

    def _short_range(
        self, positions: np.ndarray, cell: np.ndarray, charges: np.ndarray, alpha: float
    ) -> tuple[float, float]:
        """The dispersion and the real-space sum, both between different molecules."""
        first, second, shifts = find_pairs(positions, cell, True, self.cutoff)
        # A molecule does interact with its own images.
        apart = (first // 3 != second // 3) | shifts.any(axis=1)
        first, second, shifts = first[apart], second[apart], shifts[apart]
        r = np.linalg.norm(pair_vectors(positions, cell, first, second, shifts), axis=1)
        oxygens = (first % 3 == 0) & (second % 3 == 0)
        dispersion = lennard_jones.pair_energy(r[oxygens], self.epsilon, self.sigma).sum()
        return dispersion, COULOMB * (charges[first] * charges[second] * erfc(alpha * r) / r).sum()

    def _dispersion_tail(self, molecules: int, volume: float) -> float:
        """The dispersion past the cutoff, in a uniform fluid."""
        cube = (self.sigma / self.cutoff) ** 3
        return 8 / 3 * math.pi * molecules**2 / volume * self.epsilon * self.sigma**3 * (cube**3 / 3 - cube)

    def _fourier(self, positions: np.ndarray, cell: np.ndarray, charges: np.ndarray, alpha: float) -> float:
        """The Fourier sum times the volume."""
        waves = 2 * math.pi * self.wave_indices @ np.linalg.inv(cell).T
        squared = (waves**2).sum(axis=1)
        phases = positions @ waves.T
        structure_factor = (charges @ np.cos(phases)) ** 2 + (charges @ np.sin(phases)) ** 2
        return 4 * math.pi * COULOMB * (np.exp(-squared / (4 * alpha**2)) / squared * structure_factor).sum()


def _shortest_edge(cell: np.ndarray) -> float:
    """In Å. A plain minimum has a kink where edges are equal, so a cubic cell would have no stress.

    This mean is the minimum where the other edges equal it or are 2% longer, and within 0.05% in between.
    """
    edges = np.linalg.norm(cell, axis=1)
    weights = (edges.min() / edges) ** 1000
    return (weights * edges).sum() / weights.sum()


def _join_molecules(positions: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """The positions with each hydrogen at the image nearest to its oxygen."""
    oxygens = np.arange(len(positions)) // 3 * 3
    return positions - np.round((positions - positions[oxygens]) @ np.linalg.inv(cell)) @ cell


def _intramolecular(positions: np.ndarray, charges: np.ndarray, alpha: float) -> float:
    """Minus what the Fourier sum counts between the atoms of one molecule."""
    first, second = np.triu_indices(3, 1)
    molecules = positions.reshape(-1, 3, 3)
    r = np.linalg.norm(molecules[:, second] - molecules[:, first], axis=-1)
    return -COULOMB * (charges[first] * charges[second] * erf(alpha * r) / r).sum()
