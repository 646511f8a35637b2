"""Whether values and gradients are those of a function as it really runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlpot.func.differences import ROUNDING, Line, central


class Comparison(NamedTuple):
    """Claimed derivatives, beside finite differences."""

    claimed: np.ndarray  # (entries,)
    estimates: np.ndarray  # (steps tried, entries)
    within: np.ndarray  # (steps tried, entries): whether the two are as near as was asked

    @property
    def agrees(self) -> bool:
        """Whether each entry does at some step. A cutoff or a kink may lie within one, but hardly in all."""
        return bool(self.within.any(0).all())

    @property
    def contradicts(self) -> bool:
        """Whether some entry is off at the first step, by far more than the last step changes its estimate.

        Where two steps differ, a kink or a cutoff lies between them, and they prove nothing.
        """
        first, last = self.estimates[0], self.estimates[-1]
        return bool((~self.within[0] & (10 * np.abs(last - first) < np.abs(first - self.claimed))).any())

    @property
    def error(self) -> float:
        """Of the worst entry, at its best step."""
        return float(np.abs(self.estimates - self.claimed).min(0).max())


class Checker(NamedTuple):
    """Compares claimed derivatives with finite differences, at two calls for each step that it needs.

    Attributes:
        steps: To try in turn, until every entry has agreed at one.
        relative: The error allowed, as a share of the derivative's size.
        absolute: And on top of that, in the derivative's unit.
        rounding: The error of the function's values, as a share of them.
        noise: And on top of that, in their unit.
        difference: The formula for one step.
    """

    steps: Sequence[float]
    relative: float
    absolute: float = 0.0
    rounding: float = 0.0
    noise: float = 0.0
    difference: Callable[[Line, float], np.ndarray] = central

    def compare(self, along: Line, claimed: Any, size: Any = None) -> Comparison:
        """`claimed` is each entry's derivative at zero, and `size` a typical one: by default itself."""
        claimed, values, estimates, within = np.atleast_1d(claimed), [], [], []
        allowed = self.relative * np.abs(claimed if size is None else size) + self.absolute

        def recorded(distance: float) -> np.ndarray:
            values.append(along(distance))
            return values[-1]

        for step in self.steps:
            estimates.append(np.broadcast_to(self.difference(recorded, step), claimed.shape))
            noise = self.noise + (self.rounding and self.rounding * np.abs(values[-1]))
            errors = np.abs(estimates[-1] - claimed)
            within.append(np.isfinite(errors) & (errors <= allowed + noise / step))
            if np.any(within, axis=0).all():
                break
        return Comparison(claimed, np.array(estimates), np.array(within))


EXACT = Checker((1e-4, 1e-5, 1e-6), 1e-5, 1e-9, 25 * ROUNDING)
# For code that gives its own derivatives. Large steps first, since it often has few digits.
ROUGH = Checker((1e-3, 1e-4, 1e-2, 1e-5, 1e-6), 0.01, 1e-7, ROUNDING)


def close(found: np.ndarray, expected: np.ndarray, tolerance: float = 1e-9) -> bool:
    """To `tolerance` of each entry, or of the typical entry where that is larger."""
    finite = np.abs(expected[np.isfinite(expected)])
    floor = tolerance * (min(float(np.median(finite)), 1.0) if finite.size else 0) + 1e-12
    return found.shape == expected.shape and np.allclose(found, expected, tolerance, floor, equal_nan=True)


def random_direction(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Every entry is between 0.5 and 1 in size, so that none goes untested."""
    random = np.random.default_rng(seed)
    return np.asarray(random.choice([-1.0, 1.0], shape) * random.uniform(0.5, 1, shape))


def gradients_agree(
    function: Callable[[np.ndarray], Any],
    start: np.ndarray,
    gradients: np.ndarray,
    scale: float | np.ndarray = 1.0,
    roughly: bool = False,
) -> bool:
    """Compare along one random direction.

    Args:
        function: Maps an array to (entries,) results, or to one number.
        start: Where to compare.
        gradients: (entries, *start.shape), of each result.
        scale: The size of a change of `start` that changes the results greatly.
        roughly: To the precision that can be asked of opaque code.
    """
    direction = scale * random_direction(start.shape)
    terms = (gradients * direction).reshape(len(gradients), -1)
    claimed, size = terms.sum(1), np.linalg.norm(terms, axis=1)
    checker, size = (ROUGH, np.maximum(size, np.abs(claimed))) if roughly else (EXACT, size)
    return checker.compare(lambda distance: function(start + distance * direction), claimed, size).agrees
