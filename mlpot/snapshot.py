"""An `Atoms` at one moment, in a form that is quick to take and to compare."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms

from mlpot.batch import Batch, single_batch
from mlpot.geometry import Structure, details_of
from mlpot.neighbors import NeighborCache


class State(NamedTuple):
    """Equal for two moments at which any potential has the same results."""

    positions: bytes
    cell: tuple[bytes, bytes]  # with the pbc
    atoms: tuple[Any, ...]  # numbers, charges, and the details where they matter

    @classmethod
    def of(cls, atoms: Atoms, with_details: bool) -> "State":
        # ASE's own comparison takes longer than a whole small MD step, and overlooks tiny moves.
        arrays = atoms.arrays
        charges = arrays.get("initial_charges")
        return cls(
            arrays["positions"].astype(np.float64, copy=False).tobytes(),
            (atoms.cell.array.tobytes(), atoms.pbc.tobytes()),
            (
                arrays["numbers"].tobytes(),
                charges is not None and charges.tobytes(),
                with_details and details_of(atoms),
            ),
        )


class Snapshot:
    """The costlier forms are made only if a term asks for them, which it must before the atoms move."""

    def __init__(self, atoms: Atoms, state: State, caches: list[NeighborCache], wants_stress: bool) -> None:
        self._atoms, self.state, self._caches, self._wants_stress = atoms, state, caches, wants_stress

    @cached_property
    def structure(self) -> Structure:
        return Structure.from_atoms(self._atoms)

    def batch(self, cutoff: float | None, device: torch.device) -> Batch:
        tables = {
            cache.cutoff: cache.table_for(self.structure) for cache in self._caches if cache.cutoff == cutoff
        }
        batch = replace(single_batch(self.structure, tables), _wants_stress=self._wants_stress)
        return batch if device.type == "cpu" else batch.to(device)


class Results(NamedTuple):
    """Of one term or of their sum, in float64."""

    energy: float  # eV
    energies: np.ndarray  # (atoms,) eV
    forces: np.ndarray  # (atoms, 3) eV/Å
    strain_gradient: np.ndarray  # (6,) eV
