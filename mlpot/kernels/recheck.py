"""Comparing a kernel with its term's own code: on made-up sites, and now and then during a run."""

import time
from collections.abc import Callable

import numpy as np
import torch

from mlpot.compiler.lanes.kernel import Kernel
from mlpot.core.local import AtomEnvironment, LocalPotential
from mlpot.errors import NotOneGraphError, WrapError
from mlpot.func.comparison import random_direction

# The time between two comparisons with the term's own code, over the time that the last one took.
RECHECK_RATIO = 200.0


def wrong_site(
    term: LocalPotential, kernel: Kernel, sites: list[AtomEnvironment]
) -> tuple[AtomEnvironment, str] | None:
    """The first at which the kernel's energy is not the term's own, or its gradient not that energy's slope.

    A site that either cannot do is passed over, since a run would leave it to the term.
    """
    is_precise = term.dtype == torch.float64
    tolerance, step = (1e-8, 1e-6) if is_precise else (1e-3, 1e-3)
    for site in sites:
        along = random_direction(site.vectors.shape)
        moved = [site.vectors + k * step * along for k in (0, -2, -1, 1, 2)]
        try:
            expected = term.reference_energy(site)
            energies, gradients, *_ = kernel(
                [np.array(moved), np.full(5, site.number), np.tile(site.numbers, (5, 1))]
            )
        except (WrapError, NotOneGraphError):
            continue
        energies, slopes = energies.astype(float), np.sum(gradients * along, axis=(1, 2))
        if not np.isfinite([expected, *energies, *slopes]).all():
            continue
        # Where the energy is steep or jumps, so does the effect of rounding.
        allowed = tolerance * (abs(expected) + 0.1 + 0.01 * np.abs(gradients[0] * site.vectors).sum())
        if not energies.min() - allowed <= expected <= energies.max() + allowed:
            return (
                site,
                f"it gives {energies[0]:.9g} eV for a made-up site, and its own code {expected:.9g} eV",
            )
        near, far = (energies[3] - energies[2]) / (2 * step), (energies[4] - energies[1]) / (4 * step)
        doubt = 10 * (abs(near - far) + np.ptp(slopes)) + 0.1 * np.linalg.norm(gradients[0]) * (
            not is_precise
        )
        if abs(near - slopes[0]) > doubt + 1e-5 * abs(near) + 0.01 * allowed / step:
            return site, f"its slope at a made-up site is {slopes[0]:.6g} eV/Å, and its energy's {near:.6g}"
    return None


class Recheck:
    """The caller takes the seconds that it works off `seconds_left`, and compares once none are left."""

    def __init__(self, term: LocalPotential) -> None:
        self._term, self._comparisons, self.seconds_left = term, 0, 0.0

    def mismatch(
        self, energies: np.ndarray, offsets: np.ndarray | None, surroundings: Callable[[int], AtomEnvironment]
    ) -> str | None:
        """What is wrong with one atom's energy, another each time. `energies` include any `offsets`."""
        start, self._comparisons = time.perf_counter(), self._comparisons + 1
        atom = self._comparisons * 7919 % len(energies)
        expected = self._term.reference_energy(surroundings(atom))
        found = energies[atom] - (0 if offsets is None else offsets[atom])
        tolerance = 1e-8 if self._term.dtype == torch.float64 else 1e-3
        if abs(found - expected) <= tolerance * (abs(expected) + 0.1):
            self.seconds_left = RECHECK_RATIO * (time.perf_counter() - start)
            return None
        self.seconds_left = 0.0
        return f"gives atom {atom} {found:.9g} eV, but its own code gives {expected:.9g} eV"
