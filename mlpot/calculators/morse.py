"""The Morse potential: a well of `depth` eV at `distance` Å, whose `stiffness` is in 1/Å."""

import numpy as np


def pair_energy(
    r: np.ndarray, depth: float = 1.0, stiffness: float = 1.5, distance: float = 2.35
) -> np.ndarray:
    """The energy of each pair at distances `r`, for `mlpot.wrap_pair`."""
    decay = np.exp(-stiffness * (r - distance))
    return depth * decay * (decay - 2)


def smooth_pair_energy(
    r: np.ndarray, depth: float = 1.0, stiffness: float = 1.5, distance: float = 2.35, end: float = 5.0
) -> np.ndarray:
    """The same, faded out over the last 1 Å before `end`, so that forces do not jump at a cutoff there."""
    fade = np.clip(end - r, 0.0, 1.0)
    return pair_energy(r, depth, stiffness, distance) * fade**3 * (10 - 15 * fade + 6 * fade**2)
