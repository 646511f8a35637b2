"""The C++ neighbor list and force loop, from Python."""

import ctypes
import weakref
from ctypes import c_char_p, c_double, c_int, c_long, c_void_p
from enum import IntEnum
from pathlib import Path

import numpy as np

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.kernel import LaneKernel, header
from mlpot.neighbors import MAXIMUM_NEIGHBORS

_SIGNATURES = {
    "create": (c_void_p, c_double, c_double, c_int, c_int),
    "destroy": (None, c_void_p),
    "set_atoms": (None, c_void_p, c_long, c_void_p, c_void_p, c_void_p),
    "set_companions": (None, c_void_p, c_void_p),
    "set_cell": (None, c_void_p, c_char_p, c_char_p),
    "set_kernel": (None, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_long),
    "drop_kernels": (None, c_void_p),
    "step": (c_int, c_void_p, c_char_p, c_int, c_void_p),
    "atom_without_kernel": (c_int, c_void_p),
    "surroundings": (c_int, c_void_p, c_long, c_int, c_void_p, c_void_p),
    "builds": (c_long, c_void_p),
}


class Status(IntEnum):
    OUT_OF_MEMORY = -1
    DONE = 0
    NEEDS_KERNELS = 1
    NOT_FINITE = 2
    BAD_STRUCTURE = 3


class Stepper:
    """Keeps alive all that the C++ side has pointers to."""

    def __init__(self, cutoff: float, skin: float, pairs: bool, real: type, may_build: bool) -> None:
        parts = [
            Path(__file__).with_name(name).read_text()
            for name in ("points.h", "neighbor_list.h", "forces.cpp")
        ]
        self._library = load_library("".join([header(real), *parts]), may_build)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._handle = self._library.create(cutoff, skin, pairs, MAXIMUM_NEIGHBORS)
        weakref.finalize(self, self._library.destroy, self._handle)
        self._step, self._size, self._count = self._library.step, 0, 0
        # (atoms,), overwritten by each step; None unless the kernels give them.
        self.companions: np.ndarray | None = None
        self.kernels: dict[int, LaneKernel] = {}

    def set_atoms(self, count: int, *per_atom: np.ndarray | None) -> None:
        """The numbers, charges and energy offsets, each None if the kernels do not need it."""
        self._per_atom = [None if values is None else np.array(values, float) for values in per_atom]
        self._size, self._count = 7 + 4 * count, count
        self._library.set_atoms(
            self._handle, count, *(None if x is None else x.ctypes.data for x in self._per_atom)
        )
        self._place_companions()

    def _place_companions(self) -> None:
        given = any(kernel.has_companion for kernel in self.kernels.values())
        self.companions = np.zeros(self._count) if given else None
        self._library.set_companions(
            self._handle, None if self.companions is None else self.companions.ctypes.data
        )

    def set_cell(self, basis: np.ndarray, pbc: np.ndarray) -> None:
        self._library.set_cell(self._handle, basis.astype(float).tobytes(), pbc.astype(bool).tobytes())

    def set_kernel(self, count: int, kernel: LaneKernel) -> None:
        self.kernels[count] = kernel
        addresses = kernel.address, kernel.numbers.ctypes.data, kernel.tables.ctypes.data
        self._library.set_kernel(self._handle, count, *addresses, kernel.work)
        self._place_companions()

    def drop_kernels(self) -> None:
        self._library.drop_kernels(self._handle)
        self.kernels = {}

    def step(self, positions: bytes, threads: int) -> tuple[int, np.ndarray]:
        """A `Status`, and the energy, six strain gradients, the forces and the atoms' energies in a row."""
        results = np.empty(self._size)
        # The array's own `ctypes` attribute takes several times as long.
        address = ctypes.addressof(c_double.from_buffer(results.data))
        return self._step(self._handle, positions, threads, address), results

    def atom_without_kernel(self) -> int:
        return self._library.atom_without_kernel(self._handle)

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
