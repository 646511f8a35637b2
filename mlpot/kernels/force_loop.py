"""The C++ neighbor list and force loop, from Python."""

import ctypes
from ctypes import c_char_p, c_double, c_int, c_long, c_void_p

import numpy as np

from mlpot.compiler.lanes.kernel import Kernel
from mlpot.core.neighbors import MAXIMUM_NEIGHBORS
from mlpot.kernels.loop import Loop, address_of


class ForceLoop(Loop):
    _files = ("neighbor_list.h", "forces.cpp")
    _signatures = {
        "create": (c_void_p, c_double, c_double, c_int, c_int),
        "set_atoms": (None, c_void_p, c_long, c_void_p, c_void_p, c_void_p),
        "set_cell": (None, c_void_p, c_char_p, c_char_p),
        "step": (c_int, c_void_p, c_char_p, c_int, c_void_p),
        "surroundings": (c_int, c_void_p, c_long, c_int, c_void_p, c_void_p),
        "builds": (c_long, c_void_p),
    }

    def __init__(self, cutoff: float, skin: float, pairs: bool, real: type, may_build: bool) -> None:
        super().__init__(real, may_build, cutoff, skin, pairs, MAXIMUM_NEIGHBORS)
        self._step, self._size, self._count = self._library.step, 0, 0
        # (atoms,), overwritten by each step; None unless the kernels give them.
        self.auxiliary: np.ndarray | None = None

    def set_atoms(self, count: int, *per_atom: np.ndarray | None) -> None:
        """The numbers, charges and energy offsets, each None if the kernels do not need it."""
        self._per_atom = [None if values is None else np.array(values, float) for values in per_atom]
        self._size, self._count = 7 + 4 * count, count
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

    def step(self, positions: bytes, threads: int) -> tuple[int, np.ndarray]:
        """A `Status`, and the energy, six strain gradients, the forces and the atoms' energies in a row."""
        results = np.empty(self._size)
        # The array's own `ctypes` attribute takes several times as long.
        address = ctypes.addressof(c_double.from_buffer(results.data))
        return self._step(self._handle, positions, threads, address), results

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
