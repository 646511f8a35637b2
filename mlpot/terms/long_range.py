"""What the terms share that sum over a whole structure and its periodic images."""

import math
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from mlpot.compiler.values import is_symbolic
from mlpot.core.batch import Batch
from mlpot.core.geometry import Folded, Structure
from mlpot.core.potential import Potential
from mlpot.errors import InputError, NotOneGraphError


class LongRangeTerm(Potential):
    why_eager = "it plans its sums for each structure, so it is never compiled"

    @property
    def reach(self) -> float:
        return math.inf

    def forward(self, batch: Batch) -> Tensor:
        if is_symbolic(batch.positions):
            # A graph would keep the first structure's plan for all others.
            raise NotOneGraphError(f"{self.name} plans its sums for each structure")
        self._check_if_eager(batch)
        return self._energies(batch)

    def _energies(self, batch: Batch) -> Tensor:
        """(atoms,) eV."""
        raise NotImplementedError


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs a package that is missing: pip install 'mlpot[{extra}]'"
        ) from error


def each_structure(batch: Batch) -> Iterator[tuple[Structure, slice, Tensor]]:
    """With the rows of its atoms, and its (3, 3) cell."""
    start = 0
    for structure, cell in zip(batch.structures, batch.cells, strict=True):
        yield structure, slice(start, start + len(structure.numbers)), cell
        start += len(structure.numbers)


class Box:
    """A cell that is periodic along all three axes, around a structure that is so along at least one.

    It has the shortest vectors of the structure's lattice, and vacuum along the open axes, whatever vectors
    the structure gives for those.
    """

    def __init__(self, structure: Structure) -> None:
        self._folded, self._pbc = Folded.of(structure), structure.pbc
        self.longest_period = float(np.linalg.norm(self._folded.basis[self._pbc], axis=1).max())

    def basis(self, vacuum: float) -> np.ndarray:
        """(3, 3) Å, with `vacuum` Å between images along the open axes."""
        lengths = np.where(self._pbc, 1.0, self._folded.fractions.max(axis=0) + vacuum)
        return self._folded.basis * lengths[:, None]

    def enclose(self, positions: Tensor, cell: Tensor, vacuum: float) -> tuple[Tensor, Tensor]:
        """The positions moved into it, and its `basis`, as functions of the structure's own tensors."""
        periodic = torch.tensor(self._pbc, device=cell.device)[:, None]
        reduced = cell.new_tensor(self._folded.reduction) @ cell
        basis = torch.where(periodic, reduced, cell.new_tensor(self.basis(vacuum)))
        return positions - cell.new_tensor(self._folded.wraps) @ basis, basis
