"""Whether values and gradients are those of a function as it really runs."""

from collections.abc import Callable

import numpy as np

from mlpot.func.differences import ROUNDING, central

# A hard cutoff or a kink may lie within one step of a sample, but hardly within all of them.
_STEPS = (1e-4, 1e-5, 1e-6)


def close(found: np.ndarray, expected: np.ndarray, tolerance: float = 1e-9) -> bool:
    """To `tolerance` of each entry, or of the typical entry where that is larger."""
    finite = np.abs(expected[np.isfinite(expected)])
    floor = tolerance * (min(float(np.median(finite)), 1.0) if finite.size else 0) + 1e-12
    return found.shape == expected.shape and np.allclose(found, expected, tolerance, floor, equal_nan=True)


def random_direction(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Every entry is between 0.5 and 1 in size, so that none goes untested."""
    random = np.random.default_rng(seed)
    return np.asarray(random.choice([-1.0, 1.0], shape) * random.uniform(0.5, 1, shape))


def slopes_agree(
    function: Callable[[np.ndarray], np.ndarray], start: np.ndarray, gradients: np.ndarray, scale: float = 1.0
) -> bool:
    """Compare along one random direction.

    Args:
        function: Maps an array to (entries,) results, or to one number.
        start: Where to compare.
        gradients: (entries, *start.shape), of each result.
        scale: The size of a change of `start` that changes the results greatly.
    """
    direction = scale * random_direction(start.shape)
    terms = (gradients * direction).reshape(len(gradients), -1)
    agreed, sizes = np.zeros(len(terms), bool), []

    def along(distance: float) -> np.ndarray:
        sizes.append(np.abs(values := function(start + distance * direction)))
        return values

    for step in _STEPS:
        slopes = central(along, step)
        allowed = 1e-5 * np.linalg.norm(terms, axis=1) + 1e-9 + 25 * ROUNDING * sizes[-1] / step
        agreed |= np.abs(slopes - terms.sum(1)) <= allowed
        if agreed.all():
            return True
    return False
