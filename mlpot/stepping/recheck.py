"""Comparing results with a term's own code, now and then."""

import time
from collections.abc import Callable

import numpy as np
import torch

from mlpot.potential import Potential, Surroundings

# The time between two comparisons with the term's own code, over the time that the last one took.
RECHECK_RATIO = 200.0


class Recheck:
    """The caller takes the seconds that it works off `seconds_left`, and compares once none are left."""

    def __init__(self, term: Potential) -> None:
        self._term, self._comparisons, self.seconds_left = term, 0, 0.0

    def mismatch(
        self, energies: np.ndarray, offsets: np.ndarray | None, surroundings: Callable[[int], Surroundings]
    ) -> str | None:
        """What is wrong with one atom's energy, another each time. `energies` include any `offsets`."""
        start, self._comparisons = time.perf_counter(), self._comparisons + 1
        atom = self._comparisons * 7919 % len(energies)
        expected = self._term._reference_energy(surroundings(atom))
        found = energies[atom] - (0 if offsets is None else offsets[atom])
        tolerance = 1e-8 if self._term.dtype == torch.float64 else 1e-3
        if abs(found - expected) <= tolerance * (abs(expected) + 0.1):
            self.seconds_left = RECHECK_RATIO * (time.perf_counter() - start)
            return None
        self.seconds_left = 0.0
        return f"gives atom {atom} {found:.9g} eV, but its own code gives {expected:.9g} eV"
