"""Whole MD steps of unlike spellings of the Lennard-Jones loop against `wrap_pair`, taking turns.

Run it from the top of the repository, as `python -m benchmarks.spellings`, with nothing else running.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import units
from ase.calculators.lj import LennardJones
from scipy.spatial.distance import cdist, pdist

import mlpot
from benchmarks.cases import standard_case
from benchmarks.speed import report, steps_for
from mlpot.calculators.lennard_jones import box_energy, loop_energy, pair_energy

# Each spelling takes `epsilon` and `sigma`, and ends here.
CUTOFF = 2.5


def whole_cell(positions: np.ndarray, cell: np.ndarray, epsilon: float, sigma: float) -> float:
    lengths, total = np.diag(cell), 0.0
    for i in range(len(positions)):
        for j in range(i):
            d = positions[j] - positions[i]
            d = d - lengths * np.rint(d / lengths)
            r = np.linalg.norm(d)
            if r < CUTOFF:
                total += 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)
    return total


def fractions(positions: np.ndarray, cell: np.ndarray, epsilon: float, sigma: float) -> float:
    scaled, total = positions @ np.linalg.inv(cell), 0.0
    for i, j in combinations(range(len(positions)), 2):
        s = scaled[i] - scaled[j]
        d = (s - np.floor(s + 0.5)) @ cell
        r = math.sqrt(d @ d)
        if r >= CUTOFF:
            continue
        total += 4 * epsilon * sigma**12 / r**12 - 4 * epsilon * sigma**6 / r**6
    return total


def modulo(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    total = 0.0
    for i, j in combinations(range(len(positions)), 2):
        d = (positions[i] - positions[j] + box / 2) % box - box / 2
        r2 = (d**2).sum() / sigma**2
        if r2 <= (CUTOFF / sigma) ** 2:
            total += r2**-6 - r2**-3
    return 4 * epsilon * total


def if_images(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    total = 0.0
    for i, j in combinations(range(len(positions)), 2):
        r2 = 0.0
        for axis in range(3):
            d = positions[i, axis] - positions[j, axis]
            if d > 0.5 * box[axis]:
                d -= box[axis]
            elif d < -0.5 * box[axis]:
                d += box[axis]
            r2 += d * d
        if r2 < CUTOFF * CUTOFF:
            sr2 = sigma * sigma / r2
            sr6 = sr2 * sr2 * sr2
            total += 4 * epsilon * (sr6 * sr6 - sr6)
    return total


def while_images(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    def nearest(d: float, length: float) -> float:
        while d > length / 2:
            d -= length
        while d < -length / 2:
            d += length
        return d

    total = 0.0
    for a, b in combinations(positions, 2):
        r = math.hypot(*(nearest(a[k] - b[k], box[k]) for k in range(3)))
        if r < CUTOFF:
            total += 4 * epsilon * (sigma**12 * r**-12.0 - sigma**6 * r**-6.0)
    return total


def upper_triangle(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    d = positions[:, None] - positions[None]
    d -= box * np.round(d / box)
    r = np.sqrt(np.einsum("ijk,ijk->ij", d, d) + np.eye(len(positions)))
    energies = 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)
    return np.triu(energies * (r < CUTOFF), 1).sum()


def infinite_diagonal(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    d = np.abs(positions[:, None] - positions)
    r2 = (np.minimum(d, box - d) ** 2).sum(-1)
    np.fill_diagonal(r2, np.inf)
    sr6 = (sigma**2 / r2) ** 3
    return 0.5 * np.where(r2 < CUTOFF**2, 4 * epsilon * (sr6**2 - sr6), 0.0).sum()


def rows(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    total = 0.0
    for i in range(len(positions) - 1):
        d = positions[i + 1 :] - positions[i]
        d -= np.around(d / box) * box
        r = np.sqrt(np.sum(d * d, axis=1))
        x = sigma / r[r < CUTOFF]
        total += np.sum(4 * epsilon * (np.power(x, 12) - np.power(x, 6)))
    return total


def condensed(positions: np.ndarray, epsilon: float, sigma: float) -> float:
    r = pdist(positions)
    minimum = 2 ** (1 / 6) * sigma / r[r < CUTOFF]
    return epsilon * np.sum(minimum**12 - 2 * minimum**6)


def all_distances(positions: np.ndarray, epsilon: float, sigma: float) -> float:
    r = cdist(positions, positions)
    r = r[(r > 0) & (r < CUTOFF)]
    return 2 * epsilon * np.sum((sigma / r) ** 12 - (sigma / r) ** 6)


def by_element(
    positions: np.ndarray, numbers: np.ndarray, box: np.ndarray, epsilon: float, sigma: float
) -> float:
    depths, sizes, total = np.full(119, epsilon), np.full(119, sigma), 0.0
    for i, j in combinations(range(len(positions)), 2):
        d = positions[i] - positions[j]
        r = np.linalg.norm(d - box * np.round(d / box))
        depth, size = np.sqrt(depths[numbers[i]] * depths[numbers[j]]), sizes[numbers[[i, j]]].mean()
        total += 4 * depth * ((size / r) ** 12 - (size / r) ** 6) if r < CUTOFF else 0.0
    return total


def other_units(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    places, lengths, kilojoules = positions / 10, box / 10, epsilon / (units.kJ / units.mol)
    c6, c12, total = 4 * kilojoules * (sigma / 10) ** 6, 4 * kilojoules * (sigma / 10) ** 12, 0.0
    for i, j in combinations(range(len(positions)), 2):
        d = places[i] - places[j]
        d -= lengths * np.round(d / lengths)
        if (r2 := d[0] ** 2 + d[1] ** 2 + d[2] ** 2) < (CUTOFF / 10) ** 2:
            r6 = r2 * r2 * r2
            total += c12 / (r6 * r6) - c6 / r6
    return total * units.kJ / units.mol


def shifted(positions: np.ndarray, box: np.ndarray, epsilon: float, sigma: float) -> float:
    def energy(r: float) -> float:
        return 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6)

    total = 0.0
    for i, j in combinations(range(len(positions)), 2):
        d = positions[i] - positions[j]
        r = np.sqrt(((d - box * np.round(d / box)) ** 2).sum())
        if r < CUTOFF:
            total += energy(r) - energy(CUTOFF)
    return total


def _wrapped(function: Callable[..., float], **params: float) -> Any:
    return mlpot.wrap(function, cutoff=CUTOFF, params=params)


def _calculator(**params: float) -> Any:
    return mlpot.wrap(LennardJones(rc=CUTOFF, **params), cutoff=CUTOFF)


def pairs(**params: float) -> Any:
    return mlpot.wrap_pair(pair_energy, CUTOFF, params=params)


_LOOPS = (
    *(loop_energy, box_energy, whole_cell, fractions, modulo, if_images, while_images, upper_triangle),
    *(infinite_diagonal, rows, condensed, all_distances, by_element, other_units, shifted),
)
SPELLINGS: dict[str, Callable[..., Any]] = {
    **{function.__name__: partial(_wrapped, function) for function in _LOOPS},
    "ase": _calculator,
}
# These take away the energy at the cutoff.
SHIFTED = ("shifted", "ase")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=SPELLINGS, default=SPELLINGS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    case = standard_case("lennard-jones", Path())

    def timer(make: Callable[..., Any]) -> Callable[[], float]:
        atoms = replace(case, potential=partial(make, epsilon=1.0, sigma=1.0)).served()
        return partial(case.time_steps, atoms, steps_for(case, atoms, 0.3))

    theirs, scale = timer(pairs), 1e6 / len(case.atoms())
    print(f"{'':<52}{'ratio (range)':<26}medians")
    for name in options.only:
        report(f"{name} / wrap_pair", timer(SPELLINGS[name]), theirs, options.rounds, scale, "µs per atom")


if __name__ == "__main__":
    main()
