"""Comparing a kernel with its term's own code: on made-up sites, and now and then during a run."""

import time
from collections.abc import Callable

import numpy as np
import torch

from mlpot.compiler.lanes.kernel import Kernel
from mlpot.core.local import AtomEnvironment, LocalPotential
from mlpot.errors import NotOneGraphError, WrapError
from mlpot.func.comparison import Checker, random_direction

# The time between two comparisons with the term's own code, over the time that the last one took.
RECHECK_RATIO = 200.0


def wrong_site(
    term: LocalPotential, kernel: Kernel, sites: list[AtomEnvironment]
) -> tuple[AtomEnvironment, str] | None:
    """The first at which the kernel's energy is not the term's own, or its gradient not that energy's.

    A site that either cannot do is passed over, since a run would leave it to the term.
    """
    is_precise = term.dtype == torch.float64
    tolerance, step = (1e-8, 1e-6) if is_precise else (1e-3, 1e-3)
    distances = [k * step for k in (0, -2, -1, 1, 2)]
    for site in sites:
        along = random_direction(site.vectors.shape)
        moved = [site.vectors + distance * along for distance in distances]
        try:
            expected = term.energy_without_kernel(site)
            energies, gradients, *_ = kernel(
                [np.array(moved), np.full(5, site.number), np.tile(site.numbers, (5, 1))]
            )
        except (WrapError, NotOneGraphError):
            continue
        energies, claimed = energies.astype(float), np.sum(gradients * along, axis=(1, 2))
        if not np.isfinite([expected, *energies, *claimed]).all():
            continue
        # Where the energy is steep or jumps, so does the effect of rounding.
        allowed = tolerance * (abs(expected) + 0.1 + 0.01 * np.abs(gradients[0] * site.vectors).sum())
        slack = allowed * (1 + kernel.rounding / tolerance)
        if not energies.min() - slack <= expected <= energies.max() + slack:
            return (
                site,
                f"it gives {energies[0]:.9g} eV for a made-up site, and its own code {expected:.9g} eV",
            )
        doubt = 10 * np.ptp(claimed) + 0.1 * np.linalg.norm(gradients[0]) * (not is_precise)
        checker = Checker((step, 2 * step), 1e-5, doubt + 0.01 * allowed / step)
        found = checker.compare(dict(zip(distances, energies, strict=True)).__getitem__, claimed[0])
        if found.contradicts:
            return site, (
                f"its derivative at a made-up site is {claimed[0]:.6g} eV/Å, and its energy's "
                f"{found.estimates[0, 0]:.6g}"
            )
    return None


class Recheck:
    """The caller takes the seconds that it works off `seconds_left`, and compares once none are left."""

    def __init__(self, term: LocalPotential) -> None:
        self._term, self._comparisons, self.seconds_left = term, 0, 0.0
        # The largest `Kernel.rounding` of those that it checks.
        self.rounding = 0.0

    def mismatch(
        self, atoms: int, energy_of: Callable[[int], float], own_energy_of: Callable[[int], float]
    ) -> str | None:
        """What is wrong with one atom's energy, less `offsets_beside_kernel`. Another each time."""
        start, self._comparisons = time.perf_counter(), self._comparisons + 1
        atom = self._comparisons * 7919 % atoms
        found, expected = energy_of(atom), own_energy_of(atom)
        tolerance = 1e-8 + self.rounding if self._term.dtype == torch.float64 else 1e-3
        if abs(found - expected) <= tolerance * (abs(expected) + 0.1):
            self.seconds_left = RECHECK_RATIO * (time.perf_counter() - start)
            return None
        self.seconds_left = 0.0
        return f"gives atom {atom} {found:.9g} eV, but its own code gives {expected:.9g} eV"
