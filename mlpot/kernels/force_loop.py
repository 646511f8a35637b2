"""Running a local term through its own compiled kernels, over our own neighbor list."""

import time
from ctypes import c_char_p, c_double, c_int, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from ase import Atoms
from scipy.spatial.distance import cdist

from mlpot.core.batch import bare_batch, search_batch
from mlpot.core.geometry import Structure, compact_basis
from mlpot.core.local import AtomEnvironment
from mlpot.core.neighbors import MAXIMUM_NEIGHBORS
from mlpot.core.results import Results
from mlpot.core.snapshot import Snapshot
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.loop import Loop, address_of

# In Å, between two ways to one image of an atom.
_SAME_POINT = 1e-7


class ForceLoop(Loop):
    """Gives None for a structure that the kernels cannot do, which the caller must then do eagerly.

    Attributes:
        auxiliary: Of the last call, (atoms,) float64, where a site's `site_energy` returns a tuple of its
            energy and one more number. None for other terms, and after a call that gave None.
    """

    _files = ("sums.h", "stages.h", "neighbor_list.h", "forces.cpp")
    _signatures = {
        "create": (c_void_p, c_double, c_double, c_int, c_int),
        "set_atoms": (None, c_void_p, c_long, *[c_void_p] * 4),
        "set_cell": (None, c_void_p, c_char_p, c_char_p),
        "surroundings": (c_int, c_void_p, c_long, c_int, c_void_p, c_void_p),
        "builds": (c_long, c_void_p),
    }

    def __init__(self, kernels: KernelSet, skin: float | None) -> None:
        if skin is None:
            # Sorting out a site's list is a small part of its cost, so it can afford a wider one.
            skin = min(1.0, (0.13 if kernels.is_pair else 0.3) * kernels.term.cutoff)
        super().__init__(kernels, kernels.term.cutoff, skin, kernels.is_pair, MAXIMUM_NEIGHBORS)
        # With no declared types, since converting its arguments would take a tenth of a small step.
        self._step, self._pointer = self._library.step, c_void_p(self._handle)
        self.auxiliary: np.ndarray | None = None
        # The parts of a `State` that C++ has been told, and for which version of the term.
        self._atoms_told: Any = None
        self._cell_told: bytes | None = None

    @property
    def builds(self) -> int:
        """Of the neighbor list."""
        return self._library.builds(self._handle)

    def __call__(self, snapshot: Snapshot) -> Results[np.ndarray] | None:
        start, state, recheck = time.perf_counter(), snapshot.state, self._recheck
        self.auxiliary = None
        if (state.numbers, state.others, self._verifiers.version()) != self._atoms_told:
            self._tell_atoms(snapshot)
        elif state.cell != self._cell_told:
            # Wrapped code may have a box of its own, which must still be this cell.
            self._verifiers.check(bare_batch(snapshot.structure))
            is_same_term = self._verifiers.version() == self._atoms_told[2]
            (self._tell_cell if is_same_term else self._tell_atoms)(snapshot)
        threads = min(torch.get_num_threads(), self._most_threads) if self._most_threads > 1 else 1
        while status := self._step(self._pointer, state.positions, threads, self._output):
            if not self._recover(status):
                return None
            start = time.perf_counter()
        # Copying is quicker than telling C++ of new arrays each time.
        results = Results(self._energies.copy(), self._forces.copy(), self._strain_gradients.copy())
        recheck.seconds_left -= time.perf_counter() - start
        if recheck.seconds_left < 0 and not self._agrees(self._energies, self._offsets):
            return None
        if self._auxiliary is not None:
            self.auxiliary = self._auxiliary.copy()
        return results

    def _tell_atoms(self, snapshot: Snapshot) -> None:
        structure, count, self._atoms_told = snapshot.structure, len(snapshot.numbers), None
        self.kernels.prepare(structure)
        self._tell_cell(snapshot)
        self._numbers, self._most_threads = structure.numbers.astype(float), count // self._atoms_per_thread
        self._charges = np.zeros(count) if structure.charges is None else structure.charges.astype(float)
        offsets = self._term.offsets_beside_kernel(structure.numbers)
        self._offsets = None if offsets is None else np.array(offsets, float)
        row = np.empty(7 + 4 * count)
        self._strain_gradients, self._energies = row[None, 1:7], row[-count:]
        self._forces, self._output = row[7:-count].reshape(count, 3), c_void_p(row.ctypes.data)
        self._send_kernels()
        self._atoms_told = snapshot.state.numbers, snapshot.state.others, self._verifiers.version()

    def _send_kernels(self) -> None:
        """With the arrays that they read or write, each None if they do not."""
        super()._send_kernels()
        numbers = self._numbers if self.kernels.needs_numbers else None
        charges = self._charges if self._term.reads_charges else None
        self._auxiliary = np.zeros(len(self._numbers)) if self.kernels.has_auxiliary() else None
        arrays = numbers, charges, self._offsets, self._auxiliary
        self._library.set_atoms(self._handle, len(self._numbers), *map(address_of, arrays))

    def _tell_cell(self, snapshot: Snapshot) -> None:
        cell, pbc = snapshot.structure.cell, snapshot.structure.pbc
        basis = compact_basis(cell, pbc)[0]
        self._library.set_cell(self._handle, basis.astype(float).tobytes(), pbc.astype(bool).tobytes())
        self._cell_told = snapshot.state.cell

    def _search(self, atom: int) -> tuple[np.ndarray, np.ndarray]:
        """The vectors to its neighbors, and their atoms. A search without the list checks that too."""
        room = 2 * MAXIMUM_NEIGHBORS
        vectors, others = np.empty((room, 3)), np.empty(room, np.dtype(c_long))
        count = self._library.surroundings(self._handle, atom, room, vectors.ctypes.data, others.ctypes.data)
        return vectors[:count].copy(), others[:count].copy()

    def _surroundings(self, atom: int) -> AtomEnvironment:
        (vectors, others), numbers, charges = self._search(atom), self._numbers, self._charges
        return AtomEnvironment(
            vectors, int(numbers[atom]), numbers[others].astype(np.int64), charges[atom], charges[others]
        )

    def _own_energy(self, atom: int) -> float:
        """Messages need all atoms that are as many pairs away as there are stages."""
        if not self._term.has_stages:
            return super()._own_energy(atom)
        positions, atoms, done = np.zeros((1, 3)), np.array([atom]), 0
        for _ in range(self.kernels.sizes[0]):
            shell, done = range(done, len(atoms)), len(atoms)
            for member in shell:
                vectors, others = self._search(int(atoms[member]))
                is_new = cdist(found := positions[member] + vectors, positions).min(axis=1) > _SAME_POINT
                positions, atoms = np.vstack([positions, found[is_new]]), np.append(atoms, others[is_new])
        cluster = Structure.from_atoms(Atoms(self._numbers[atoms].astype(int), positions))
        with torch.no_grad():
            energy = self._term(search_batch(cluster, [self._term.cutoff]))[0].item()
        return energy - (0.0 if self._offsets is None else self._offsets[atom])
