"""Grimme's D3 dispersion, from the dftd3 library."""

import atexit
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from ase.units import Bohr, Hartree
from torch import Tensor

from mlpot.core.batch import Batch
from mlpot.core.neighbors import find_neighbors
from mlpot.errors import InputError
from mlpot.func.black_box import Arrays, BlackBox
from mlpot.terms.long_range import Box, LongRangeTerm, each_structure, import_extra

# By the names that the library's own ASE calculator has for them.
_DAMPINGS = {
    "d3bj": "RationalDampingParam",
    "d3zero": "ZeroDampingParam",
    "d3bjm": "ModifiedRationalDampingParam",
    "d3zerom": "ModifiedZeroDampingParam",
    "d3op": "OptimizedPowerDampingParam",
}
_HEAVIEST_ELEMENT = 103
# Past the library's longest cutoff. It wraps atoms along open axes too, so it is never told of any.
_VACUUM = 62 * Bohr
# In Å. A cell that is too crowded for a neighbor list of this radius would keep the library busy for hours.
_CROWDING_RADIUS = 6.0


class Dispersion(LongRangeTerm):
    """The D3 correction that goes with a density functional. It needs `pip install 'mlpot[dispersion]'`.

    Args:
        functional: Its name, such as "PBE", "B3LYP" or "r2SCAN".
        damping: "d3bj" (Becke-Johnson), "d3zero", "d3bjm", "d3zerom" or "d3op".
        three_body: Add the Axilrod-Teller-Muto term, which is slow in a periodic cell.
    """

    has_atom_energies = False

    def __init__(self, functional: str, damping: str = "d3bj", *, three_body: bool = False) -> None:
        super().__init__(elements=range(1, _HEAVIEST_ELEMENT + 1))
        if not (isinstance(damping, str) and damping.lower() in _DAMPINGS):
            raise InputError(f"damping must be one of {', '.join(_DAMPINGS)}, not {damping!r}")
        if not isinstance(functional, str):
            raise InputError(f'functional must be a name such as "PBE", not {functional!r}')
        if not isinstance(three_body, bool):
            raise InputError(f"three_body must be True or False, not {three_body!r}")
        self._settings = functional, damping.lower(), three_body
        _damping_parameters(*self._settings)
        # Spelled out, since a model file must outlive a change of defaults.
        self.constructor_call = (), {"functional": functional, "damping": damping, "three_body": three_body}
        self.double()

    def extra_repr(self) -> str:
        return "{!r}, {!r}, three_body={}".format(*self._settings)

    def _energies(self, batch: Batch) -> Tensor:
        parameters, parts = _damping_parameters(*self._settings), []
        for structure, rows, cell in each_structure(batch):
            geometry: tuple[Tensor, ...] = (batch.positions[rows],)
            if structure.pbc.any():
                find_neighbors(structure, _CROWDING_RADIUS)
                geometry = Box(structure).enclose(geometry[0], cell, _VACUUM)
            count = len(structure.numbers)
            parts.append((_LibraryEnergy(structure.numbers, parameters)(*geometry) / count).expand(count))
        return torch.cat(parts)


def _library() -> ModuleType:
    return import_extra("dftd3.interface", "D3 dispersion", "dispersion")


# Kept here and not in the term, since the library's objects can be neither copied nor pickled.
@cache
def _damping_parameters(functional: str, damping: str, three_body: bool) -> Any:
    try:
        return getattr(_library(), _DAMPINGS[damping])(method=functional, atm=three_body)
    except RuntimeError as error:
        raise InputError(f"dftd3 has no {damping} parameters for the functional {functional!r}") from error


# Freed after their module is gone, they print a traceback.
atexit.register(_damping_parameters.cache_clear)


class _LibraryEnergy(BlackBox):
    """In eV, from positions and, unless it is a molecule, the cell. First derivatives are the library's."""

    def __init__(self, numbers: np.ndarray, parameters: Any) -> None:
        self._numbers, self._parameters = numbers, parameters
        self._last: tuple[list[bytes], list[np.ndarray]] | None = None

    def evaluate(self, inputs: Arrays) -> np.ndarray:
        return self._results(inputs)[0]

    def jacobian(self, inputs: Arrays, index: int) -> np.ndarray:
        return self._results(inputs)[1 + index].ravel()

    def _results(self, inputs: Arrays) -> list[np.ndarray]:
        """The energy, and its derivatives by each input. Remembered, so that all take one call."""
        key = [array.tobytes() for array in inputs]
        if self._last is None or self._last[0] != key:
            self._last = key, self._calculate(*inputs)
        return self._last[1]

    def _calculate(self, positions: np.ndarray, cell: np.ndarray | None = None) -> list[np.ndarray]:
        lattice = () if cell is None else (cell / Bohr, np.ones(3, bool))
        try:
            model = _library().DispersionModel(self._numbers, positions / Bohr, *lattice)
            found = model.get_dispersion(self._parameters, grad=True)
        except RuntimeError as error:
            raise InputError(f"dftd3 refuses the structure: {error}") from error
        energy, gradient = np.array(found["energy"] * Hartree), found["gradient"] * (Hartree / Bohr)
        if cell is None:
            return [energy, gradient]
        # The virial moves the atoms along with the cell, and the derivative by the cell alone does not.
        return [energy, gradient, np.linalg.solve(cell.T, found["virial"] * Hartree - positions.T @ gradient)]
