"""The object that `pair_style mliap unified` calls at each step, on each rank."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from mlpot.adapters.lammps.atom_types import require_matching_masses
from mlpot.adapters.lammps.eager import EagerRunner
from mlpot.adapters.lammps.host import Host, stop_other_ranks
from mlpot.adapters.lammps.suitability import admit, require_elements, require_local
from mlpot.compiler.policy import CompilePolicy
from mlpot.core.geometry import COINCIDENT_DISTANCE, Structure
from mlpot.core.local import is_local
from mlpot.core.potential import Potential
from mlpot.errors import CompileError, InputError, MLPotError, TraceError
from mlpot.kernels.external import ExternalLoop, ExternalNeighbors
from mlpot.kernels.kernel_set import KernelSet
from mlpot.terms.offsets import Offsets

_ATOMS_TO_NAME = 10
_ONLY_IN_KOKKOS = ("update_pair_forces_gpu", "forward_exchange")


class _Term:
    """One term of the potential: by its kernels where it can be, else eagerly."""

    sample: Structure

    def __init__(self, term: Potential) -> None:
        self.term, self.eager, self._policy = term, EagerRunner(term), CompilePolicy("auto", term.name)
        self._kernels: ExternalLoop | None = None

    def admit(self, elements: np.ndarray) -> None:
        self.sample, self._offsets = admit(self.term, elements.tolist()), np.zeros(len(chemical_symbols))
        if is_local(self.term) and (offsets := self.term.offsets_beside_kernel(elements)) is not None:
            self._offsets[elements] = offsets

    def by_kernels(self, pairs: ExternalNeighbors, threads: int, gradients: np.ndarray) -> np.ndarray | None:
        # A run in LAMMPS is taken to be long enough to repay any kernel.
        if not (is_local(self.term) and self._policy.may_compile):
            return None
        try:
            self._kernels = self._kernels or ExternalLoop(KernelSet(self.term))
            energies = self._kernels(pairs, self.sample, threads, gradients)
        except (CompileError, TraceError) as error:
            self._policy.failed(CompileError(str(error)))
            return None
        return None if energies is None else energies + self._offsets[pairs.numbers]


class PairStyle:
    """Its public names are the ones that LAMMPS reads and calls."""

    # Every element, so that LAMMPS's index for one is its atomic number, and an unknown one is ours to name.
    element_types = chemical_symbols
    ndescriptors = nparams = 1

    def __init__(self, potential: Potential) -> None:
        require_local(potential)
        assert potential.cutoff is not None
        # LAMMPS's cutoff is twice this.
        self.rcutfac = potential.cutoff / 2
        self._potential = potential
        self._terms = [_Term(term) for term in potential.terms if not isinstance(term, Offsets)]
        # By atomic number.
        self._offsets = np.zeros(len(chemical_symbols))
        for term in potential.terms:
            if isinstance(term, Offsets):
                self._offsets[list(term.elements or ())] += term.offsets.detach().numpy()
        # As in LAMMPS itself, a rank has one thread unless it is told otherwise.
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        self._threads = max(1, int(wanted)) if wanted.isdecimal() else 1
        self._host: Host | None = None
        self._has_started = False
        self._admitted = np.zeros(len(chemical_symbols), bool)
        self._gradients = np.empty((0, 3))

    def compute_descriptors(self, data: Any) -> None:
        """All is done in `compute_forces`."""

    def compute_gradients(self, data: Any) -> None:
        """All is done in `compute_forces`."""

    def compute_forces(self, data: Any) -> None:
        try:
            if not self._has_started:
                self._start(data)
            with _torch_threads(self._threads):
                self._compute(data)
        except Exception as error:
            stop_other_ranks(error, self._host.ranks if self._host else None)
            raise error.with_traceback(None) if isinstance(error, MLPotError) else error from None

    def _start(self, data: Any) -> None:
        # Its arrays have other types and may be on a GPU, and each atom's energy cannot be assigned.
        if "kokkos" in type(data).__module__ or any(hasattr(data, name) for name in _ONLY_IN_KOKKOS):
            raise InputError(
                "mlpot cannot run as KOKKOS's pair style, mliap/kk: start LAMMPS without `-k on` and `-sf kk`"
            )
        self._host = Host.behind(data)
        if self._host is None:
            warnings.warn("this LAMMPS does not tell its units: they must be `units metal`", stacklevel=2)
        elif self._host.units != "metal":
            raise InputError(
                f"the input has `units {self._host.units}`, but mlpot works in eV and Å: use `units metal`"
            )
        self._has_started = True

    def _compute(self, data: Any) -> None:
        # LAMMPS cannot hand over an empty array, and does not clear the energy of a rank that has no atoms.
        data.energy = 0.0
        if not data.nlistatoms:
            return
        pairs, listed = _pairs_of(data), data.npairs
        self._admit(data.elems)
        if len(self._gradients) < listed:
            self._gradients = np.zeros((listed + listed // 16, 3))
        energies, gradients = self._offsets[pairs.numbers], self._gradients[: len(pairs.vectors)]
        for term in self._terms:
            found = term.by_kernels(pairs, self._threads, gradients)
            energies += self._eagerly(term, pairs, gradients, data) if found is None else found
            if listed:
                data.update_pair_forces(self._gradients)
        data.eatoms, data.energy = energies, energies.sum()

    def _admit(self, numbers: np.ndarray) -> None:
        """`numbers` are of this rank's atoms and ghosts, and -1 for those that are left to other styles."""
        present = np.bincount(numbers + 1, minlength=len(self._admitted) + 1)[1:] > 0
        if (present > self._admitted).any():
            elements = np.flatnonzero(present | self._admitted)
            require_elements(self._potential, elements.tolist())
            if self._host is not None and (masses := self._host.masses):
                kinds, firsts = np.unique(self._host.types(len(numbers)), return_index=True)
                named = {int(k): int(z) for k, z in zip(kinds, numbers[firsts], strict=True) if z > 0}
                require_matching_masses(masses, named, self._potential.elements or elements.tolist())
            for term in self._terms:
                term.admit(elements)
            self._admitted |= present

    def _eagerly(self, term: _Term, pairs: ExternalNeighbors, gradients: np.ndarray, data: Any) -> np.ndarray:
        coincident = np.flatnonzero(np.square(pairs.vectors).sum(axis=1) < COINCIDENT_DISTANCE**2)
        if len(coincident):
            both = [data.pair_i[coincident[0]], data.pair_j[coincident[0]]]
            raise InputError(f"{self._named(both)} are at the same point")
        energies = term.eager(pairs, term.sample, gradients)
        if not np.isfinite(energies.sum() + gradients.sum()):
            owners = np.repeat(np.arange(len(energies)), pairs.counts)
            sums = energies + np.bincount(owners, gradients.sum(axis=1), len(energies))
            broken = data.iatoms[np.flatnonzero(~np.isfinite(sums))[:_ATOMS_TO_NAME]]
            raise InputError(
                f"{term.term.name} gives a NaN or infinite energy or force on {self._named(broken)}"
            )
        return energies

    def _named(self, indices: Any) -> str:
        if self._host is None:
            return "some atoms"
        return f"the atoms with IDs {sorted(self._host.atom_ids([int(index) for index in indices]))}"


def _pairs_of(data: Any) -> ExternalNeighbors:
    """Views of LAMMPS's own arrays. If it was asked to list the ghosts' neighbors too, those come last."""
    counts, numbers = data.numneighs[: data.nlistatoms], data.ielems[: data.nlistatoms]
    total = data.npairs if data.natomneigh == data.nlistatoms else counts.sum()
    if not total:
        return ExternalNeighbors(counts, numbers, np.empty(0, np.intc), np.empty((0, 3)))
    return ExternalNeighbors(counts, numbers, data.jelems[:total], data.rij[:total])


@contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    """Left alone, torch would take every core on every rank."""
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)
