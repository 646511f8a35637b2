"""Proving on a few atoms that a function is a sum over pairs, and that any box of its own is the cell."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, combinations_with_replacement, product
from types import MappingProxyType
from typing import Any

import numpy as np

from mlpot.core.geometry import Structure
from mlpot.errors import WrapError

_SIZES = (3, 4, 7, 12)
_FRAGMENT_SIZE = 24
# In cutoffs.
_FARTHEST_BOX = 120
# Along a body diagonal, a minimum image in a box of the function's own takes longest to set in.
DIAGONAL = np.full(3, 3**-0.5)


def small_cluster(
    structure: Structure, count: int, diameter: float, cell: np.ndarray, seed: int
) -> Structure:
    """Atoms drawn from `structure`, every element if there is room, spread evenly within `diameter` Å."""
    random = np.random.default_rng(seed)
    chosen = _drawn_atoms(structure, count, random)
    # Each is the farthest from the others of some tries, so that no one close pair outweighs the rest.
    points = np.zeros((0, 3))
    for _ in range(count):
        tries = random.normal(size=(12, 3))
        tries *= random.random((12, 1)) ** (1 / 3) / np.linalg.norm(tries, axis=1, keepdims=True)
        points = np.vstack(
            [points, tries[np.linalg.norm(tries[:, None] - points, axis=2).min(axis=1, initial=9).argmax()]]
        )
    return replace(_part(structure, chosen, cell), positions=(points + 1.1) * diameter / 2)


def _drawn_atoms(structure: Structure, count: int, random: np.random.Generator) -> np.ndarray:
    one_of_each = random.permutation(np.unique(structure.numbers, return_index=True)[1])
    return random.permutation(
        np.concatenate([one_of_each, random.integers(len(structure.numbers), size=count)])[:count]
    )


def _fragment(structure: Structure, atom: int, count: int, radius: float, cell: np.ndarray) -> Structure:
    """One atom and those nearest to it, where they are and in their order."""
    distances = np.linalg.norm(structure.positions - structure.positions[atom], axis=1)
    nearest = np.argsort(distances)[:count]
    return _part(structure, np.sort(nearest[distances[nearest] < radius]), cell)


def _in_order(first: int, second: int) -> tuple[int, int]:
    return int(min(first, second)), int(max(first, second))


def _part(structure: Structure, chosen: np.ndarray, cell: np.ndarray) -> Structure:
    return replace(
        structure,
        positions=structure.positions[chosen],
        numbers=structure.numbers[chosen],
        cell=cell,
        pbc=np.full(3, True),
        charges=None if structure.charges is None else structure.charges[chosen],
        arrays={name: array[chosen] for name, array in structure.arrays.items()},
    )


def _unusual_atoms(structure: Structure) -> list[int]:
    """At the ends of the list and of space, and with the rarest element, tag and the like."""
    atoms = [
        len(structure.numbers) // 2,
        structure.positions.sum(axis=1).argmin(),
        structure.positions.sum(axis=1).argmax(),
    ]
    for values in (structure.numbers, *structure.arrays.values()):
        if values.ndim == 1 and values.dtype.kind in "biuf":
            _, firsts, counts = np.unique(values, return_index=True, return_counts=True)
            atoms.append(firsts[counts.argmin()])
    return list(dict.fromkeys(map(int, atoms)))


def _same(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=1e-8, atol=1e-13, equal_nan=True)


class NotPairSumError(WrapError):
    """The function runs, but its energy is not a sum over pairs. It may still be one over sites."""


class _NotDefinedError(WrapError):
    """The function fails on a cluster that it need not be able to take."""


class PairProof:
    """`cluster` and `dimer` give the function's real energy in eV; the latter of two atoms of a structure.

    Attributes:
        cores: For pairs of atomic numbers in order, the distance in Å below which the function gives up.
    """

    cores: Mapping[tuple[int, int], float] = MappingProxyType({})

    def __init__(
        self,
        name: str,
        cutoff: float,
        cluster: Callable[[Structure], float],
        dimer: Callable[[Structure, int, int, np.ndarray], float],
        warn: Callable[[str], None],
    ) -> None:
        self._name, self._cutoff, self._cluster, self._dimer, self._warn = name, cutoff, cluster, dimer, warn
        # Too large for any image to come within the distances that are tried.
        self.cell = np.eye(3) * 2.0 ** np.ceil(np.log2(2.1 * _FARTHEST_BOX * cutoff))
        self.wraps_at = np.inf
        self._checked_cell: tuple[bytes, bytes] | None = None

    def require_sum_over_pairs(self, structure: Structure) -> None:
        self._checked_cell, self._probed = None, self._strongest_pair(structure)
        self.wraps_at = self._scan()
        diameter = min(self._cutoff, 0.85 * self.wraps_at)
        if diameter < 0.3 * self._cutoff:
            raise self._refusal("the energy of two atoms depends on the direction between them")
        self.find_cores(structure)
        if self.cores:
            for seed, count in enumerate(2 * _SIZES):
                self._require_additive(self._packed_cluster(structure, count, seed))
        # Wide ones, where close pairs do not drown a weak term; and in cells of two sizes.
        for seed, (count, scale) in enumerate(product(_SIZES, (1, 1.7))):
            width = min(scale * diameter, 0.85 * self.wraps_at)
            self._require_additive(small_cluster(structure, count, width, scale * self.cell, seed))
        with suppress(_NotDefinedError):
            self._require_additive(
                small_cluster(structure, 4, 0.3 * diameter, self.cell, 0), _NotDefinedError
            )
        for atom in _unusual_atoms(structure):
            self.require_around(structure, atom)
        self._report_tail(structure)

    def find_cores(self, structure: Structure) -> None:
        """Monte Carlo code returns early or fails once two atoms overlap, and is no sum over pairs there."""
        cores = dict(self.cores)
        for atoms in combinations_with_replacement(np.unique(structure.numbers, return_index=True)[1], 2):
            pair = _part(structure, np.array(atoms), self.cell)
            cores[_in_order(*pair.numbers)] = self._flat_range(pair)
        self.cores = cores = {pair: core for pair, core in cores.items() if core}
        # A cap on the energy, or a bond that is left out, is flat too.
        present = [pair for pair in cores if set(pair) <= set(structure.elements)]
        harmless = [pair for pair in present if self._adds_up_on_overlap(structure, pair)]
        self.cores = {pair: core for pair, core in cores.items() if pair not in harmless}

    def _flat_range(self, pair: Structure) -> float:
        """Up to where two atoms have one energy, or none. Zero if that holds nowhere, or everywhere."""

        def at(distance: float) -> float:
            return energy if np.isfinite(energy := self._pair_energy(distance * DIAGONAL, pair)) else np.inf

        distances = self._cutoff * np.arange(0.041, 1, 0.013)
        innermost = at(distances[0])
        edge = next((k for k in range(1, len(distances)) if at(distances[k]) != innermost), 1)
        if edge == 1:
            return 0.0
        low, high = distances[edge - 1 : edge + 1]
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if at(middle) == innermost else (low, middle)
        return float(high)

    def _adds_up_on_overlap(self, structure: Structure, pair: tuple[int, int]) -> bool:
        try:
            for seed in range(3):
                cluster = self._packed_cluster(structure, 6, seed, pair)
                # What it leaves out depends on when it meets the pair.
                for order in (1, -1):
                    self._compare(_part(cluster, np.arange(len(cluster.numbers))[::order], self.cell))
        except WrapError:
            return False
        return True

    def cores_of(self, numbers_i: np.ndarray, numbers_j: np.ndarray) -> np.ndarray:
        """In Å, for atomic numbers that broadcast."""
        cores = np.zeros(np.broadcast_shapes(np.shape(numbers_i), np.shape(numbers_j)))
        for (low, high), core in self.cores.items():
            cores[(np.minimum(numbers_i, numbers_j) == low) & (np.maximum(numbers_i, numbers_j) == high)] = (
                core
            )
        return cores

    def _packed_cluster(
        self, structure: Structure, count: int, seed: int, overlapping: tuple[int, int] | None = None
    ) -> Structure:
        """As dense as the cores allow. `overlapping` are the elements of an atom, and of two in its core."""
        random = np.random.default_rng(seed)
        chosen = _drawn_atoms(structure, count, random)
        if overlapping:
            # Two, since a huge constant is returned only once, and would drown the other pairs.
            chosen[:3] = [np.argmax(structure.numbers == overlapping[k]) for k in (0, 1, 1)]
        numbers = structure.numbers[chosen]
        least = np.maximum(1.001 * self.cores_of(numbers[:, None], numbers), 0.15 * self._cutoff)
        points = np.outer([0, 0.9, -0.8] if overlapping else [0], DIAGONAL)
        points *= self.cores[overlapping] if overlapping else 0
        for atom in range(len(points), count):
            anchors, tries = random.integers(atom, size=60), random.normal(size=(60, 3))
            lengths = (
                least[atom, anchors] + (self._cutoff - least[atom, anchors]) * random.random(60) ** 2 / 2
            )
            tries = points[anchors] + tries * (lengths / np.linalg.norm(tries, axis=1))[:, None]
            distances = np.linalg.norm(tries[:, None] - points, axis=2)
            fits = (distances > least[atom, :atom]).all(1) & (distances.max(1) < 0.85 * self.wraps_at)
            if not fits.any():
                break
            points = np.vstack([points, tries[fits][distances[fits].sum(1).argmin()]])
        if len(points) < 3:
            raise self._refusal("its own box has no room for three atoms that do not overlap")
        cluster = _part(structure, chosen[: len(points)], self.cell)
        return replace(cluster, positions=points - points.min(0) + 0.05 * self._cutoff)

    def require_around(self, structure: Structure, atom: int) -> None:
        """On a fragment of the structure, with its true bonds."""
        radius = min(0.42 * self.wraps_at, 50 * self._cutoff)
        if len((cluster := _fragment(structure, atom, _FRAGMENT_SIZE, radius, self.cell)).numbers) > 1:
            with suppress(_NotDefinedError):
                self._require_additive(cluster, _NotDefinedError)

    def _require_additive(self, cluster: Structure, failure: type[WrapError] = WrapError) -> None:
        """Unless two of its atoms overlap, which is an error in any structure that is evaluated."""
        i, j = np.triu_indices(len(cluster.numbers), 1)
        distances = np.linalg.norm(cluster.positions[i] - cluster.positions[j], axis=1)
        if not (distances < self.cores_of(cluster.numbers[i], cluster.numbers[j])).any():
            self._compare(cluster, failure)

    def _compare(self, cluster: Structure, failure: type[WrapError] = WrapError) -> None:
        count = len(cluster.numbers)
        try:
            whole = self._cluster(cluster)
            parts = [
                self._dimer(
                    cluster, i, j, np.linalg.norm(cluster.positions[j] - cluster.positions[i]) * DIAGONAL
                )
                for i, j in combinations(range(count), 2)
            ]
        except WrapError as error:
            raise failure(f"with a cutoff, a function must take any few atoms, but {error}") from error
        if not np.isfinite([whole, *parts]).all():
            raise failure(f"{self._name} itself returns NaN or infinity for a cluster of {count} atoms")
        # Far from the origin, or in the huge cell, distances lose digits.
        if abs(whole - sum(parts)) > 1e-8 * np.abs(parts).sum() + 1e-11:
            raise self._refusal(
                f"a cluster of {count} atoms has {whole - sum(parts):+.3g} eV more than its pairs alone"
            )

    def _refusal(self, reason: str) -> NotPairSumError:
        return NotPairSumError(
            f"{self._name} is not a sum over pairs of an energy of their distance, elements and charges: "
            f"{reason}. Write one atom's energy for mlpot.wrap_site, or leave the cutoff out"
        )

    def _strongest_pair(self, structure: Structure) -> Structure:
        """Two atoms that interact, if any do."""
        charges = np.zeros(len(structure.numbers)) if structure.charges is None else np.abs(structure.charges)
        order = np.argsort(-charges, kind="stable")
        atoms = order[np.unique(structure.numbers[order], return_index=True)[1]]
        pairs = [
            _part(structure, np.array(pair), self.cell) for pair in combinations_with_replacement(atoms, 2)
        ]
        vectors = self._cutoff * np.outer([0.4, 0.6, 0.8], DIAGONAL)
        return max(pairs, key=lambda pair: np.nansum(np.abs([self._pair_energy(v, pair) for v in vectors])))

    def _pair_energy(self, vector: np.ndarray, pair: Structure | None = None) -> float:
        try:
            return self._dimer(pair or self._probed, 0, 1, vector)
        except WrapError:
            return np.nan

    def _scan(self) -> float:
        """Where the axes first differ from the diagonal, as a minimum image makes them."""
        distances = self._cutoff * np.concatenate(
            [np.arange(1, 32) / 15.7, np.arange(2, _FARTHEST_BOX, 1 / 3.1)]
        )
        for distance in distances:
            energies = [self._pair_energy(distance * axis) for axis in (DIAGONAL, *np.eye(3))]
            if not _same(energies, energies[0]):
                return distance - self._cutoff / 15.7
        return np.inf

    def require_same_pairs_in(self, cell: np.ndarray) -> None:
        """For a function that takes the box: within half of it, its size must not matter."""
        reach = min(self._cutoff, 0.49 / np.linalg.norm(np.linalg.inv(cell), axis=0).max())
        for vector in reach * np.outer([0.5, 0.75, 0.99], DIAGONAL):
            # It may refuse a box that is too small for a minimum image, which is no longer needed.
            there = self._pair_energy(vector, replace(self._probed, cell=cell))
            if np.isfinite(there) and not _same(there, self._pair_energy(vector)):
                raise self._refusal("the energy of two atoms depends on the box")

    def require_same_box(self, structure: Structure) -> None:
        key = structure.cell.tobytes(), structure.pbc.tobytes()
        if key == self._checked_cell:
            return
        if self.wraps_at < np.inf:
            self._compare_boxes(structure)
        self._checked_cell = key

    def _compare_boxes(self, structure: Structure) -> None:
        near = min(self._cutoff, self.wraps_at) * np.outer([0.3, 0.45, 0.6, 0.8], [0.48, 0.6, 0.64])
        expected = [self._pair_energy(vector) for vector in near]

        def repeats(shift: np.ndarray) -> bool:
            found = [self._pair_energy(shift - vector) for vector in near]
            return _same(found, expected)

        periodic = structure.cell[structure.pbc]
        agrees = len(periodic) and all(
            repeats(side) and not any(repeats(side / k) for k in range(2, 12)) for side in periodic
        )
        if not agrees or self._wraps_along_an_open_axis(structure):
            raise WrapError(
                f"{self._name} has a box built into it, which is not this structure's cell "
                f"{np.round(structure.cell, 6).tolist()} with pbc {structure.pbc.tolist()}. "
                "Make the two agree, or let the function take the box as an argument"
            )
        if self._cutoff > np.linalg.norm(periodic, axis=1).min() * 3**0.5 / 2:
            raise WrapError(
                f"{self._name} has a box built into it, in which no two atoms can be as far apart as the "
                f"cutoff of {self._cutoff:g} Å. Lower that, or let the function take the box as an argument"
            )

        if self._cutoff > np.linalg.norm(periodic, axis=1).min() / 2:
            self._warn(
                "is summed over all images within the cutoff, which are more than its own minimum image finds"
            )

    def _wraps_along_an_open_axis(self, structure: Structure) -> bool:
        """Along an axis that wraps, the energy comes back to life far beyond the cutoff."""
        for axis in np.eye(3)[~structure.pbc]:
            distances = np.arange(self._cutoff, _FARTHEST_BOX * self._cutoff, self._cutoff / 3.1)
            tail = np.abs([self._pair_energy(distance * axis) for distance in distances])
            if np.nanmax(tail[3:], initial=0) > 2 * np.nanmax(tail[:3], initial=0) + 1e-13:
                return True
        return False

    def _report_tail(self, structure: Structure) -> None:
        end = min(4 * self._cutoff, 3**0.5 * self.wraps_at)
        distances = np.geomspace(self._cutoff * (1 + 1e-9), max(end, self._cutoff * 1.001), 40)
        atoms = np.random.default_rng(0).integers(len(structure.numbers), size=(8, 2))
        try:
            energies = np.array(
                [
                    [self._dimer(replace(structure, cell=self.cell), i, j, r * DIAGONAL) for r in distances]
                    for i, j in atoms
                ]
            )
        except WrapError:  # a table that ends at the cutoff
            return
        if np.nanmax(np.abs(energies), initial=0) > 1e-12:
            message = f"does not vanish at the cutoff of {self._cutoff:g} Å: "
            message += f"up to {np.nanmax(np.abs(energies)):.3g} eV is cut from a pair"
            if structure.pbc.all():
                density = len(structure.numbers) / structure.volume
                tail = 2 * np.pi * density * np.trapezoid(energies.mean(axis=0) * distances**2, distances)
                message += (
                    f", or about {tail:.3g} eV for each atom at this density, out to {distances[-1]:.3g} Å"
                )
            self._warn(message)
