"""An `Atoms` at one moment, in a form that is quick to take and to compare."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ase import Atoms

from mlpot.core.batch import Batch, single_batch
from mlpot.core.geometry import Structure, details_of
from mlpot.core.neighbors import NeighborCache

# Up to here, copying the arrays is quicker than comparing them where they are.
_ATOMS_TO_COPY = 300
_FLOAT = np.dtype(float)


class State:
    """All in an `Atoms` that results may depend on, as bytes. Parts that have not changed are shared."""

    __slots__ = ("cell", "others", "numbers", "positions")

    def __init__(self, positions: bytes, cell: bytes, numbers: bytes, others: Any) -> None:
        # The cell has the pbc too. The others are the charges, and the details where they matter.
        self.positions, self.cell, self.numbers, self.others = positions, cell, numbers, others


def state_of(atoms: Atoms, with_details: bool, last: State | None) -> State:
    """`last` itself if nothing has changed. ASE's own comparison costs more than a whole small MD step."""
    arrays = atoms.arrays
    positions, numbers = arrays["positions"], arrays["numbers"]
    cell, others = atoms.cell.array.tobytes() + atoms.pbc.tobytes(), None
    if with_details or "initial_charges" in arrays:
        others = np.array(arrays.get("initial_charges", ())).tobytes(), with_details and details_of(atoms)
    is_large = len(numbers) > _ATOMS_TO_COPY and numbers.flags.c_contiguous and positions.flags.c_contiguous
    # `startswith` compares with an array's memory without copying it.
    if is_large and last and len(last.numbers) == numbers.nbytes and last.numbers.startswith(numbers):
        if last.others == others and last.cell == cell and last.positions.startswith(positions):
            return last
        return State(positions.astype(float, copy=False).tobytes(), cell, last.numbers, others)
    moved = (positions if positions.dtype is _FLOAT else positions.astype(float)).tobytes()
    if last and last.positions == moved and last.cell == cell and last.others == others:
        return last if last.numbers == numbers.tobytes() else State(moved, cell, numbers.tobytes(), others)
    return State(moved, cell, numbers.tobytes(), others)


class Snapshot:
    """The costlier forms are made only if a term asks for them, which it must before the atoms move."""

    def __init__(self, atoms: Atoms, state: State, caches: list[NeighborCache], wants_stress: bool) -> None:
        self._atoms, self.state, self._caches, self.wants_stress = atoms, state, caches, wants_stress

    @property
    def numbers(self) -> np.ndarray:
        return self._atoms.numbers

    @cached_property
    def structure(self) -> Structure:
        return Structure.from_atoms(self._atoms)

    def batch(self, cutoff: float | None, device: torch.device) -> Batch:
        tables = {
            cache.cutoff: cache.table_for(self.structure) for cache in self._caches if cache.cutoff == cutoff
        }
        batch = replace(single_batch(self.structure, tables), wants_stress=self.wants_stress)
        return batch if device.type == "cpu" else batch.to(device)
