"""The largest part of a structure on which some code is quick enough to be called a hundred times."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlpot.core.geometry import Structure, compact_basis
from mlpot.errors import InputError
from mlpot.func.comparison import random_direction
from mlpot.serving.probes import Energy, displaced

# So many atoms are always taken whole. Parts are multiples of 12, which keeps small molecules in one piece.
_FEW_ATOMS, _SMALLEST_PART = 32, 12


def affordable_part(structure: Structure, energy: Energy, seconds_per_call: float) -> Structure:
    """In the same cell. It is `structure` itself if that is cheap, or if the code takes no part of it."""
    count, size = len(structure.numbers), _SMALLEST_PART
    while _FEW_ATOMS < count > size:
        for part in _parts(structure, size):
            try:
                seconds = _seconds(energy, part)
            except InputError:
                continue
            # The cost may grow with the square.
            if seconds * min(count / size, 2) ** 2 > seconds_per_call:
                return part
            break
        size *= 2
    return structure


def _seconds(energy: Energy, structure: Structure) -> float:
    """The first call may have to set things up, and code may keep its last result."""
    times = []
    for seed in range(2):
        moved, start = (
            displaced(structure, 1e-6 * random_direction((len(structure.numbers), 3), seed)),
            time.perf_counter(),
        )
        energy(moved)
        times.append(time.perf_counter() - start)
    return min(times)


def _parts(structure: Structure, size: int) -> Iterator[Structure]:
    """The atoms around one of each element; and the first ones, for code that needs whole molecules."""
    centers = np.unique(structure.numbers, return_index=True)[1]
    vectors = structure.positions[:, None] - structure.positions[centers]
    if structure.pbc.any():
        sides = compact_basis(structure.cell, structure.pbc)[0][structure.pbc]
        vectors = vectors - np.round(vectors @ np.linalg.pinv(sides)) @ sides
    nearest = np.argsort(np.linalg.norm(vectors, axis=2).min(axis=1), kind="stable")
    for atoms in (np.sort(nearest[: max(size, 2 * len(centers))]), np.arange(size)):
        yield replace(structure.part(atoms), is_part=False)
