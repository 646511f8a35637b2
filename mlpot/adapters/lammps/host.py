"""The running LAMMPS: what its pair interface leaves out, and stopping all its ranks."""

import ctypes
import os
import sys
import traceback
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from mlpot.errors import MLPotError

_WORD = ctypes.sizeof(c_void_p)
_DATA_CLASS_TABLE = "_ZTVN9LAMMPS_NS9MLIAPDataE"


class Host:
    """Asks through LAMMPS's C library interface."""

    def __init__(self, library: ctypes.CDLL, handle: int) -> None:
        self._library, self._handle = library, handle

    @classmethod
    def behind(cls, data: Any) -> "Host | None":
        """The LAMMPS that passed `data`, or None if this build is not laid out as expected.

        The pair interface passes no handle, but `data` wraps one pointer, to a C++ object that starts as all
        of LAMMPS's do: its class's table, the handle, and a reference to the handle's first member.
        """
        if type(data).__name__ != "MLIAPDataPy" or type(data).__basicsize__ != object.__basicsize__ + _WORD:
            return None
        library, wrapped = ctypes.CDLL(None), c_size_t.from_address(id(data) + object.__basicsize__).value
        table, handle, member = (c_size_t * 3).from_address(wrapped)
        try:
            expected = ctypes.addressof(c_size_t.in_dll(library, _DATA_CLASS_TABLE)) + 2 * _WORD
        except ValueError:
            return None
        return cls(library, handle) if table == expected and member - handle in (0, _WORD) else None

    def _ask(self, kind: str, name: str, result: Any) -> Any:
        function = ctypes.CFUNCTYPE(result, c_void_p, c_char_p)((f"lammps_extract_{kind}", self._library))
        return function(self._handle, name.encode())

    @property
    def units(self) -> str:
        return self._ask("global", "units", c_char_p).decode()

    @property
    def ranks(self) -> int:
        return self._ask("setting", "world_size", c_int)

    @property
    def masses(self) -> list[float]:
        """Of each atom type, in u. There are none where each atom has a mass of its own."""
        masses = self._ask("atom", "mass", POINTER(c_double))
        return masses[1 : self._ask("setting", "ntypes", c_int) + 1] if masses else []

    def types(self, count: int) -> np.ndarray:
        """Of this rank's first `count` atoms, which its ghosts follow."""
        return np.ctypeslib.as_array(self._ask("atom", "type", POINTER(c_int)), (count,))

    def atom_ids(self, indices: list[int]) -> list[int]:
        """What the user's files call the atoms that this rank has at these indices."""
        whole = c_int64 if self._ask("setting", "tagint", c_int) == 8 else c_int32
        ids = self._ask("atom", "id", POINTER(whole))
        return [ids[index] for index in indices]


def stop_other_ranks(error: Exception, ranks: int | None) -> None:
    """Print the cause and end the whole run, unless this is its only rank. `ranks` is None if unknown.

    LAMMPS takes an exception for one that all ranks have met, and would wait for the others for ever.
    """
    if ranks == 1:
        return
    world = None
    with suppress(ImportError):
        from mpi4py.MPI import COMM_WORLD as world  # type: ignore[no-redef]
    if (ranks or (1 if world is None else world.size)) == 1:
        return
    cause = f"{error}\n" if isinstance(error, MLPotError) else "".join(traceback.format_exception(error))
    sys.stderr.write(f"mlpot: error{'' if world is None else f' on rank {world.rank}'}: {cause}")
    sys.stderr.flush()
    if world is not None:
        world.Abort(1)
    os._exit(1)
