"""What the many-body potentials share: the total energy as a sum over atoms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mlpot.calculators.elements import require_elements, table_rows
from mlpot.calculators.neighbors import padded_neighbors


class SitePotential(ABC):
    """A potential in eV and Å in which an atom's energy depends on its neighbors within `cutoff` alone.

    `elements` holds the atomic numbers that it has parameters for, and `source` says where those came from.
    """

    def __init__(self, cutoff: float, elements: Sequence[int], source: str) -> None:
        self.cutoff = float(cutoff)
        self.elements = tuple(elements)
        self.source = source
        self.rows = table_rows(elements)

    def energy(
        self, positions: np.ndarray, cell: np.ndarray | None, pbc: ArrayLike, numbers: np.ndarray
    ) -> float:
        """The total energy of (atoms, 3) `positions` with (atoms,) atomic `numbers` in a (3, 3) `cell`."""
        require_elements(numbers, self.elements, self.source)
        vectors, neighbors = padded_neighbors(positions, cell, pbc, self._reach())
        return self.site_energy(vectors, numbers, numbers[neighbors]).sum()

    def _reach(self) -> float:
        """The cutoff that the parameters now give, which a fit may have moved from `cutoff`."""
        return self.cutoff

    @abstractmethod
    def site_energy(
        self, vectors: np.ndarray, number: int | np.ndarray, neighbor_numbers: np.ndarray
    ) -> np.ndarray:
        """One atom's energy, from the (K, 3) vectors to its neighbors and their (K,) atomic numbers.

        K may be 0, and neighbors at or past the cutoff add nothing. With the same leading axes on all three
        arguments, the result has one energy for each atom.
        """
