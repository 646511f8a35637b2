"""The small structures on which code is traced and compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import pdist

from mlpot.core.geometry import Structure, compact_basis

# In Å, for a structure with one atom and no images.
_USUAL_SPACING = 2.4
_SIZES = (2, 3, 3, 4, 5, 5, 7, 9, 9, 13, 13, 20)


class Clusters:
    """With the elements, details and distances of a structure, in the middle of a box too large to matter.

    Args:
        reach: The code's range in Å, if known. However thin the structure, its clusters have bonds.

    Attributes:
        spacing: A usual distance to the nearest atom, in Å.
    """

    def __init__(self, structure: Structure, is_periodic: bool, reach: float = np.inf, seed: int = 0) -> None:
        self.structure, self.elements, self._is_periodic = structure, structure.elements, is_periodic
        self._random = np.random.default_rng(seed)
        nearest = [np.linalg.norm(self._around(2)[1][-1]) for _ in range(5)]
        self.spacing = min(float(np.median(nearest)) or _USUAL_SPACING, 0.8 * reach)

    def bare(self, numbers: Sequence[int], vectors: np.ndarray, edge: float) -> Structure:
        """Atoms at these vectors from the middle, with no details of their own but zero charges."""
        charges = None if self.structure.charges is None else np.zeros(len(numbers))
        box = np.eye(3) * edge, np.full(3, self._is_periodic)
        return Structure(vectors + edge / 2, np.array(numbers), *box, charges, {}, self.structure.info)

    def compact(self, numbers: Sequence[int], diameter: float, edge: float) -> Structure:
        """As far apart as they can be, with no two further than `diameter`."""
        candidates = self._in_ball(50 * len(numbers), diameter / 2)
        chosen, gaps = [0], np.full(len(candidates), np.inf)
        while len(chosen) < len(numbers):
            gaps = np.minimum(gaps, np.linalg.norm(candidates - candidates[chosen[-1]], axis=1))
            chosen.append(int(gaps.argmax()))
        return self.bare(numbers, candidates[chosen], edge)

    def piece(self, size: int, radius: float, edge: float, scale: float = 1.0) -> Structure:
        """Some atom and those nearest to it, shaken, and no further from it than `radius`."""
        members, vectors = self._around(max(size, len(self.elements)))
        vectors = scale * vectors + self._random.normal(0, 0.02 * self.spacing, vectors.shape)
        inside = np.linalg.norm(vectors, axis=1) < radius
        return self._made_of(members[inside], vectors[inside], edge)

    def varied(self, radius: float, edge: float) -> Iterator[Structure]:
        """Pieces that are squeezed or stretched, and gases, from the smallest up."""
        for size in _SIZES:
            yield self.piece(size, radius, edge, self._random.uniform(0.85, 1.3))
            yield self._gas(size, radius * self._random.uniform(0.5, 1), edge)
            if 2 < size <= 9:
                # For code that fails where an atom has few bonds.
                yield self.crowd(size, min(radius, 0.375 * self.spacing * np.cbrt(size)), edge)

    def crowd(self, size: int, radius: float, edge: float) -> Structure:
        """Atoms of all kinds, spread through a ball."""
        size = max(size, len(self.elements))
        return self._made_of(
            self._unlike_atoms(size), self.compact([0] * size, 2 * radius, 0.0).positions, edge
        )

    def in_cell(self, least_height: float, is_skewed: bool, radius: float, gap: float) -> Structure:
        """A gas across the corner of a cell, which is periodic as the structure is. `gap` is in spacings."""
        cell = np.diag(self._random.uniform(1, 1.15, 3))
        cell = cell + is_skewed * self._random.uniform(-0.25, 0.25, (3, 3))
        cell *= least_height / heights_of(cell).min()
        count = min(16, max(len(self.elements), int(np.linalg.det(cell) / (4 * (gap * self.spacing) ** 3))))
        shifts, positions = (np.indices((3, 3, 3)).reshape(3, -1).T - 1) @ cell, np.zeros((1, 3))
        for candidate in self._in_ball(50 * count, min(radius, least_height)):
            images = (positions[:, None] + shifts).reshape(-1, 3)
            if (
                len(positions) < count
                and np.linalg.norm(images - candidate, axis=1).min() > gap * self.spacing
            ):
                positions = np.vstack([positions, candidate])
        gas = self._made_of(self._unlike_atoms(len(positions)), positions, 0.0)
        return replace(
            gas, positions=positions @ np.linalg.inv(cell) % 1 @ cell, cell=cell, pbc=self.structure.pbc
        )

    def _gas(self, size: int, radius: float, edge: float) -> Structure:
        vectors = np.zeros((1, 3))
        for candidate in self._in_ball(20 * size, max(radius, self.spacing)):
            if len(vectors) < max(size, len(self.elements)):
                more = np.vstack([vectors, candidate])
                vectors = more if pdist(more).min() > 0.75 * self.spacing else vectors
        return self._made_of(self._unlike_atoms(len(vectors)), vectors, edge)

    def _unlike_atoms(self, count: int) -> np.ndarray:
        """A rare element, charge or tag is drawn as often as a common one."""
        structure = self.structure
        columns = [
            structure.numbers,
            *structure.arrays.values(),
            *([] if structure.charges is None else [structure.charges]),
        ]
        firsts = [
            np.unique(each.reshape(len(each), -1)[:, 0].astype(str), return_index=True)[1] for each in columns
        ]
        return np.array([self._random.choice(firsts[k % len(firsts)]) for k in range(count)])

    def _made_of(self, members: np.ndarray, vectors: np.ndarray, edge: float) -> Structure:
        """With every element, if there is room, since code may take its cutoff from those it is given."""
        numbers, members = self.structure.numbers, members.copy()
        for element in set(self.elements) - set(numbers[members]):
            spare = np.flatnonzero(np.bincount(numbers[members])[numbers[members]] > 1)
            members[spare[-1:]] = np.argmax(numbers == element)
        order = self._random.permutation(len(members))
        box = self.bare(numbers[members], vectors[order], edge)
        # Anywhere in the box, in case the code sorts atoms into bins.
        room = max(0.0, edge / 2 - np.abs(vectors).max() - 1e-6)
        positions = box.positions + self._random.uniform(-room, room, 3)
        return replace(self.structure.part(members[order]), positions=positions, cell=box.cell, pbc=box.pbc)

    def _around(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of a random atom and its nearest, which may be images, and the vectors to them."""
        structure, count = self.structure, len(self.structure.numbers)
        vectors = structure.positions - structure.positions[self._random.integers(count)]
        basis = compact_basis(structure.cell, structure.pbc)[0]
        vectors = vectors - (np.rint(vectors @ np.linalg.inv(basis)) * structure.pbc) @ basis
        members = np.argsort(np.linalg.norm(vectors, axis=1), kind="stable")[:size]
        shifts = np.unique((np.indices((5, 5, 5)).reshape(3, -1).T - 2) * structure.pbc, axis=0) @ basis
        images = (vectors[members, None] + shifts).reshape(-1, 3)
        nearest = np.argsort(np.linalg.norm(images, axis=1), kind="stable")[:size]
        return members[nearest // len(shifts)], images[nearest]

    def _in_ball(self, count: int, radius: float) -> np.ndarray:
        directions = self._random.normal(size=(count, 3))
        lengths = radius * self._random.random((count, 1)) ** (1 / 3)
        return directions * lengths / np.linalg.norm(directions, axis=1, keepdims=True)


def heights_of(cell: np.ndarray) -> np.ndarray:
    """Between its opposite faces, in Å."""
    return 1 / np.linalg.norm(np.linalg.inv(cell), axis=0)


def edge_for(distance: float) -> float:
    """That of a box in which atoms this far apart are each other's nearest images."""
    return float(2 ** np.ceil(np.log2(2.5 * distance)))
