"""Running a local term through its own compiled kernels, over our own neighbor list."""

import time
from typing import Any

import numpy as np
import torch

from mlpot.core.batch import bare_batch
from mlpot.core.geometry import compact_basis
from mlpot.core.local import AtomEnvironment, LocalPotential
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot
from mlpot.kernels.building import KernelRunner
from mlpot.kernels.force_loop import ForceLoop


class LocalRunner(KernelRunner):
    """Gives None for a structure that the kernels cannot do, which the caller must then do eagerly.

    Attributes:
        auxiliary: Of the last call, (atoms,) float64, where a site's `site_energy` returns a tuple of its
            energy and one more number. None for other terms, and after a call that gave None.
    """

    def __init__(self, term: LocalPotential, skin: float | None, may_build: bool) -> None:
        super().__init__(term, may_build)
        if skin is None:
            # Sorting out a site's list is a small part of its cost, so it can afford a wider one.
            skin = min(1.0, (0.13 if self._pairs else 0.3) * self._cutoff)
        self._loop = self.force_loop = ForceLoop(self._cutoff, skin, self._pairs, self._real, may_build)
        self.auxiliary: np.ndarray | None = None
        # The parts of a `State` that the loop has been told, and for which version of the term.
        self._atoms_told: Any = None
        self._cell_told: bytes | None = None

    def __call__(self, snapshot: Snapshot) -> Results[np.ndarray] | None:
        start, state = time.perf_counter(), snapshot.state
        self.auxiliary = None
        if (state.numbers, state.others, self._verifiers.version()) != self._atoms_told:
            self._tell_atoms(snapshot)
        elif state.cell != self._cell_told:
            # Wrapped code may have a box of its own, which must still be this cell.
            self._verifiers.check(bare_batch(snapshot.structure))
            (self._tell_cell if self._verifiers.version() == self._built_for[0] else self._tell_atoms)(
                snapshot
            )
        loop, recheck = self.force_loop, self._recheck
        threads = min(torch.get_num_threads(), self._most_threads) if self._most_threads > 1 else 1
        while status := loop.step(state.positions, threads):
            if not self._recover(status):
                return None
            start = time.perf_counter()
        results = loop.results()
        recheck.seconds_left -= time.perf_counter() - start
        if recheck.seconds_left < 0 and not self._agrees(results.energies, self._offsets):
            return None
        if loop.auxiliary is not None:
            self.auxiliary = loop.auxiliary.copy()
        return results

    def _tell_atoms(self, snapshot: Snapshot) -> None:
        structure, term = snapshot.structure, self._term
        self._atoms_told, self._most_threads = None, len(structure.numbers) // self._atoms_per_thread
        self._prepare_for(structure)
        self._tell_cell(snapshot)
        numbers = structure.numbers if self._only is None else None
        charges = structure.charges if term.reads_charges else None
        self._offsets = term.element_energies(structure.numbers)
        self.force_loop.set_atoms(len(structure.numbers), numbers, charges, self._offsets)
        self._atoms_told = snapshot.state.numbers, snapshot.state.others, self._verifiers.version()

    def _tell_cell(self, snapshot: Snapshot) -> None:
        structure = snapshot.structure
        self.force_loop.set_cell(compact_basis(structure.cell, structure.pbc)[0], structure.pbc)
        self._cell_told = snapshot.state.cell

    def _surroundings(self, atom: int) -> AtomEnvironment:
        """By a search without the list, so that a comparison checks the list too."""
        numbers, charges = self._structure.numbers, self._charges
        vectors, others = self.force_loop.surroundings(atom)
        return AtomEnvironment(vectors, int(numbers[atom]), numbers[others], charges[atom], charges[others])
