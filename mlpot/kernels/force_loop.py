"""The C++ neighbor list and force loop, from Python."""

from ctypes import c_char_p, c_double, c_int, c_long, c_void_p

import numpy as np

from mlpot.compiler.lanes.kernel import Kernel
from mlpot.core.neighbors import MAXIMUM_NEIGHBORS
from mlpot.core.results import Results
from mlpot.kernels.loop import Loop, address_of


class ForceLoop(Loop):
    _files = ("neighbor_list.h", "forces.cpp")
    _signatures = {
        "create": (c_void_p, c_double, c_double, c_int, c_int),
        "set_atoms": (None, c_void_p, c_long, c_void_p, c_void_p, c_void_p),
        "set_cell": (None, c_void_p, c_char_p, c_char_p),
        "surroundings": (c_int, c_void_p, c_long, c_int, c_void_p, c_void_p),
        "builds": (c_long, c_void_p),
    }

    def __init__(self, cutoff: float, skin: float, pairs: bool, real: type, may_build: bool) -> None:
        super().__init__(real, may_build, cutoff, skin, pairs, MAXIMUM_NEIGHBORS)
        # With no declared types, since converting its arguments would take a tenth of a small step.
        self._step, self._pointer, self._count = self._library.step, c_void_p(self._handle), 0
        # (atoms,), overwritten by each step; None unless the kernels give them.
        self.auxiliary: np.ndarray | None = None

    def set_atoms(self, count: int, *per_atom: np.ndarray | None) -> None:
        """The numbers, charges and energy offsets, each None if the kernels do not need it."""
        self._per_atom = [None if values is None else np.array(values, float) for values in per_atom]
        row, self._count = np.empty(7 + 4 * count), count
        self._strain_gradients, self._energies = row[None, 1:7], row[-count:]
        self._forces, self._output = row[7:-count].reshape(count, 3), c_void_p(row.ctypes.data)
        self._library.set_atoms(self._handle, count, *map(address_of, self._per_atom))
        self._place_auxiliary()

    def set_cell(self, basis: np.ndarray, pbc: np.ndarray) -> None:
        self._library.set_cell(self._handle, basis.astype(float).tobytes(), pbc.astype(bool).tobytes())

    def set_kernel(self, count: int, kernel: Kernel) -> None:
        super().set_kernel(count, kernel)
        self._place_auxiliary()

    def _place_auxiliary(self) -> None:
        given = any(kernel.has_auxiliary for kernel in self.kernels.values())
        self.auxiliary = np.zeros(self._count) if given else None
        self._library.set_auxiliary(self._handle, address_of(self.auxiliary))

    def step(self, positions: bytes, threads: int) -> int:
        """A `Status`."""
        return self._step(self._pointer, positions, threads, self._output)

    def results(self) -> Results[np.ndarray]:
        """Of the last step. Copying is quicker than telling C++ of new arrays each time."""
        return Results(self._energies.copy(), self._forces.copy(), self._strain_gradients.copy())

    def surroundings(self, atom: int) -> tuple[np.ndarray, np.ndarray]:
        """The vectors to one atom's neighbors at the last step, (neighbors, 3), and which atoms those are."""
        vectors, atoms = (
            np.empty((2 * MAXIMUM_NEIGHBORS, 3)),
            np.empty(2 * MAXIMUM_NEIGHBORS, np.dtype(c_long)),
        )
        count = self._library.surroundings(
            self._handle, atom, len(atoms), vectors.ctypes.data, atoms.ctypes.data
        )
        return vectors[:count], atoms[:count]

    @property
    def builds(self) -> int:
        """Of the neighbor list."""
        return self._library.builds(self._handle)
