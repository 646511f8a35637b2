"""Proving on a few atoms that a function is a sum over pairs, and that any box of its own is the cell."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

import numpy as np

from mlpot.errors import WrapError
from mlpot.geometry import Structure

_SIZES = (3, 4, 7, 12)
# Along a body diagonal, a minimum image in a box of the function's own takes longest to set in.
DIAGONAL = np.full(3, 3**-0.5)


def small_cluster(
    structure: Structure, count: int, diameter: float, cell: np.ndarray, seed: int
) -> Structure:
    """Atoms drawn from `structure`, every element if there is room, spread evenly within `diameter` Å."""
    random = np.random.default_rng(seed)
    one_of_each = random.permutation(np.unique(structure.numbers, return_index=True)[1])
    chosen = random.permutation(
        np.concatenate([one_of_each, random.integers(len(structure.numbers), size=count)])[:count]
    )
    # Each is the farthest from the others of some tries, so that no one close pair outweighs the rest.
    points = np.zeros((0, 3))
    for _ in range(count):
        tries = random.normal(size=(12, 3))
        tries *= random.random((12, 1)) ** (1 / 3) / np.linalg.norm(tries, axis=1, keepdims=True)
        points = np.vstack(
            [points, tries[np.linalg.norm(tries[:, None] - points, axis=2).min(axis=1, initial=9).argmax()]]
        )
    return replace(
        structure,
        positions=(points + 1.1) * diameter / 2,
        numbers=structure.numbers[chosen],
        cell=cell,
        pbc=np.full(3, True),
        charges=None if structure.charges is None else structure.charges[chosen],
        arrays={name: array[chosen] for name, array in structure.arrays.items()},
    )


class PairProof:
    """`cluster` and `dimer` give the function's real energy in eV; the latter of two atoms of a structure."""

    def __init__(
        self,
        name: str,
        cutoff: float,
        cluster: Callable[[Structure], float],
        dimer: Callable[[Structure, int, int, np.ndarray], float],
        warn: Callable[[str], None],
    ) -> None:
        self._name, self._cutoff, self._cluster, self._dimer, self._warn = name, cutoff, cluster, dimer, warn
        self._scanned_to, self._wraps_at = 0.0, np.inf
        self._checked_cell: tuple[bytes, bytes] | None = None

    def require_sum_over_pairs(self, structure: Structure, cell: np.ndarray) -> None:
        self._scanned_to, self._wraps_at, self._checked_cell = 0.0, np.inf, None
        self._scan(structure)
        diameter = min(self._cutoff, 0.85 * self._wraps_at)
        if diameter < 0.3 * self._cutoff:
            raise self._refusal("the energy of two atoms depends on the direction between them")
        for seed, count in enumerate(_SIZES * 2):
            # Wide ones as well, where close pairs do not drown a weak term, and in a cell of another size.
            wide = seed >= len(_SIZES)
            cluster = small_cluster(
                structure,
                count,
                min(1.7 * diameter, 0.85 * self._wraps_at) if wide else diameter,
                cell * (1 + wide),
                seed,
            )
            parts = [
                self._dimer(
                    cluster, i, j, np.linalg.norm(cluster.positions[j] - cluster.positions[i]) * DIAGONAL
                )
                for i, j in combinations(range(count), 2)
            ]
            whole = self._cluster(cluster)
            if not np.isfinite([whole, *parts]).all():
                raise WrapError(f"{self._name} itself returns NaN or infinity for a cluster of {count} atoms")
            if abs(whole - sum(parts)) > 1e-9 * np.abs(parts).sum() + 1e-12:
                raise self._refusal(
                    f"a cluster of {count} atoms has {whole:.6g} eV, "
                    f"but its pairs alone add up to {sum(parts):.6g} eV"
                )
        self._report_tail(structure)

    def _refusal(self, reason: str) -> WrapError:
        return WrapError(
            f"{self._name} is not a sum over pairs, so it cannot be given a cutoff: {reason}. "
            "Write one atom's energy for mlpot.wrap_site, or leave the cutoff out"
        )

    def _pair_energy(self, structure: Structure, vector: np.ndarray) -> float:
        """Of the atoms that are likeliest to interact: those with the largest charges, if there are any."""
        first = 0 if structure.charges is None else int(np.abs(structure.charges).argmax())
        try:
            return self._dimer(structure, first, first, vector)
        except WrapError:
            return np.nan

    def _scan(self, structure: Structure) -> None:
        """Find where the axes first differ from the diagonal, as a minimum image makes them."""
        # A function with a cell argument has been given one that is 256 cutoffs wide, or more.
        end = min(
            max(30 * self._cutoff, 2.5 * np.linalg.norm(structure.cell, axis=1).max()), 120 * self._cutoff
        )
        while self._scanned_to < end and self._wraps_at == np.inf:
            self._scanned_to += self._cutoff / (15.7 if self._scanned_to < 2 * self._cutoff else 3.1)
            energies = [
                self._pair_energy(structure, self._scanned_to * axis) for axis in (DIAGONAL, *np.eye(3))
            ]
            if not np.allclose(energies, energies[0], rtol=1e-8, atol=1e-13, equal_nan=True):
                self._wraps_at = self._scanned_to - self._cutoff / 15.7

    def require_same_box(self, structure: Structure) -> None:
        key = structure.cell.tobytes(), structure.pbc.tobytes()
        if key == self._checked_cell:
            return
        self._scan(structure)
        if self._wraps_at < np.inf:
            self._compare_boxes(structure)
        self._checked_cell = key

    def _compare_boxes(self, structure: Structure) -> None:
        near = min(self._cutoff, self._wraps_at) * np.outer([0.3, 0.45, 0.6, 0.8], [0.48, 0.6, 0.64])
        expected = [self._pair_energy(structure, vector) for vector in near]

        def repeats(shift: np.ndarray) -> bool:
            found = [self._pair_energy(structure, shift - vector) for vector in near]
            return np.allclose(found, expected, rtol=1e-8, atol=1e-13, equal_nan=True)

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

    def _wraps_along_an_open_axis(self, structure: Structure) -> bool:
        """Along an axis that wraps, the energy comes back to life far beyond the cutoff."""
        for axis in np.eye(3)[~structure.pbc]:
            distances = np.arange(self._cutoff, self._scanned_to + 30 * self._cutoff, self._cutoff / 3.1)
            tail = np.abs([self._pair_energy(structure, distance * axis) for distance in distances])
            if np.nanmax(tail[3:], initial=0) > 2 * np.nanmax(tail[:3], initial=0) + 1e-13:
                return True
        return False

    def _report_tail(self, structure: Structure) -> None:
        end = min(4 * self._cutoff, 3**0.5 * self._wraps_at)
        distances = np.geomspace(self._cutoff * (1 + 1e-9), max(end, self._cutoff * 1.001), 40)
        atoms = np.random.default_rng(0).integers(len(structure.numbers), size=(8, 2))
        try:
            energies = np.array(
                [[self._dimer(structure, i, j, r * DIAGONAL) for r in distances] for i, j in atoms]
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
