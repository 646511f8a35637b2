"""The changes of a structure by which `mlpot.check` and `mlpot.testing` test a potential."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

from mlpot.core.geometry import Structure
from mlpot.func.comparison import Checker, Comparison

Energy = Callable[[Structure], float]
# (3, 3). It acts on row vectors.
TURN = Rotation.from_rotvec([0.7, -1.1, 0.4]).as_matrix()


def displaced(structure: Structure, change: np.ndarray) -> Structure:
    """`change` is (atoms, 3) Å, or (3,) for all atoms alike."""
    return replace(structure, positions=structure.positions + change)


def strained(structure: Structure, strain: np.ndarray) -> Structure:
    return deformed(structure, np.eye(3) + strain)


def deformed(structure: Structure, matrix: np.ndarray) -> Structure:
    return replace(structure, positions=structure.positions @ matrix, cell=structure.cell @ matrix)


def cyclic_order(groups: np.ndarray) -> np.ndarray:
    """(atoms,): one random cycle through the atoms of each group, so that none keeps its place."""
    order, random = np.arange(len(groups)), np.random.default_rng(0)
    for group in np.unique(groups):
        cycle = random.permutation(np.flatnonzero(groups == group))
        order[cycle] = np.roll(cycle, 1)
    return order


def unit_moves(atoms: int, most: int) -> list[np.ndarray]:
    """Each (atoms, 3): along one axis, of one of up to `most` atoms that are spread through the list."""
    chosen = np.unique(np.linspace(0, atoms - 1, most).astype(int))
    return [np.eye(1, 3 * atoms, 3 * atom + axis).reshape(-1, 3) for atom in chosen for axis in range(3)]


def compare_along(
    checker: Checker,
    energy: Energy,
    change: Callable[[np.ndarray], Structure],
    directions: Iterable[np.ndarray],
    claimed: np.ndarray,
    size: float | None = None,
) -> list[Comparison]:
    """The energy's derivative along each direction of `change`, relative to `size` or the largest claimed."""

    def along(direction: np.ndarray, distance: float) -> float:
        return energy(change(distance * direction))

    size = np.abs(claimed).max() if size is None else size
    return [
        checker.compare(partial(along, direction), derivative, size)
        for direction, derivative in zip(directions, claimed, strict=True)
    ]
