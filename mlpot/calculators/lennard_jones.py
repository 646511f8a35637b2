"""The Lennard-Jones 12-6 potential. Energies are in the unit of `epsilon`, lengths in that of `sigma`."""

import numpy as np


def pair_energy(r: np.ndarray, epsilon: float = 1.0, sigma: float = 1.0) -> np.ndarray:
    """The energy of each pair at distances `r`, for `mlpot.wrap_pair`."""
    sixth = (sigma / r) ** 6
    return 4 * epsilon * sixth * (sixth - 1)


def cluster_energy(positions: np.ndarray, epsilon: float = 1.0, sigma: float = 1.0) -> float:
    """The sum over all pairs of (atoms, 3) positions in open space, for `mlpot.wrap`."""
    first, second = np.triu_indices(len(positions), 1)
    distances = np.linalg.norm(positions[first] - positions[second], axis=1)
    return float(pair_energy(distances, epsilon, sigma).sum())


def box_energy(
    positions: np.ndarray, cell: np.ndarray, epsilon: float = 1.0, sigma: float = 1.0, cutoff: float = 2.5
) -> float:
    """The truncated sum in a periodic (3, 3) cell, for `mlpot.wrap`.

    It takes the nearest image alone, so the cell must be at least twice `cutoff` high in every direction.
    """
    first, second = np.triu_indices(len(positions), 1)
    fractions = (positions[first] - positions[second]) @ np.linalg.inv(cell)
    distances = np.linalg.norm((fractions - np.round(fractions)) @ cell, axis=1)
    return float(np.where(distances < cutoff, pair_energy(distances, epsilon, sigma), 0.0).sum())


def loop_energy(
    positions: np.ndarray, box: np.ndarray, epsilon: float = 1.0, sigma: float = 1.0, cutoff: float = 2.5
) -> float:
    """The textbook double loop in a box of three lengths, for `mlpot.wrap` with a cutoff."""
    total = 0.0
    for i in range(len(positions) - 1):
        for j in range(i + 1, len(positions)):
            d = positions[i] - positions[j]
            d -= box * np.round(d / box)
            r2 = np.dot(d, d)
            if r2 < cutoff**2:
                sixth = (sigma**2 / r2) ** 3
                total += 4 * epsilon * sixth * (sixth - 1)
    return total
