"""A C++ loop that feeds a term's kernels, from Python."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_int, c_long, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.kernel import Kernel, header
from mlpot.core.local import AtomEnvironment
from mlpot.errors import CompileError
from mlpot.kernels.kernel_set import KernelSet
from mlpot.kernels.recheck import Recheck

_SIGNATURES = {
    "destroy": (None, c_void_p),
    "set_stages": (None, c_void_p, c_int, c_int, c_int),
    "set_kernel": (None, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_long, c_int),
    "drop_kernels": (None, c_void_p),
    "atom_without_kernel": (c_int, c_void_p),
}
# With fewer, waking a second thread takes longer than its share of the work.
_PAIR_ATOMS_PER_THREAD, _SITES_PER_THREAD = 150, 40
_FAILURES_TO_MENTION = 10


class Status(IntEnum):
    OUT_OF_MEMORY = -1
    DONE = 0
    NEEDS_KERNELS = 1
    NOT_FINITE = 2
    BAD_STRUCTURE = 3


def source_of(real: DTypeLike, *files: str) -> str:
    """The C++ of a loop, from those of its files that not all loops have."""
    paths = (Path(__file__).with_name(name) for name in ("points.h", "feeding.h", *files))
    return header(real) + "".join(path.read_text("utf-8") for path in paths)


class Loop:
    """All that does not depend on where the neighbors come from. `settings` are for the C++ `create`."""

    # The C++ files of a subclass, and the result and argument types of their functions.
    _files: Sequence[str]
    _signatures: Mapping[str, Sequence[Any]]

    def __init__(self, kernels: KernelSet, *settings: float) -> None:
        self.kernels, self._term, self._verifiers = kernels, kernels.term, kernels.verifiers
        self._library = load_library(source_of(kernels.real, "loop.cpp", *self._files), kernels.may_build)
        for name, (result, *arguments) in {**_SIGNATURES, **self._signatures}.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._handle = self._library.create(*settings)
        weakref.finalize(self, self._library.destroy, self._handle)
        self._library.set_stages(self._handle, *kernels.sizes)
        self._atoms_per_thread = _PAIR_ATOMS_PER_THREAD if kernels.is_pair else _SITES_PER_THREAD
        self._failures, self._recheck = 0, Recheck(kernels.term)
        # Kept alive, since C++ has pointers into them.
        self._sent: dict[int, Kernel] = {}

    def _surroundings(self, atom: int) -> AtomEnvironment:
        """Of an atom of the last step."""
        raise NotImplementedError

    def _own_energy(self, atom: int) -> float:
        """In eV, by the term's own code, less `offsets_beside_kernel`."""
        return self._term.energy_without_kernel(self._surroundings(atom))

    def _send_kernels(self) -> None:
        if self._sent == self.kernels.by_count:
            return
        self._library.drop_kernels(self._handle)
        self._sent = dict(self.kernels.by_count)
        for count, kernel in self._sent.items():
            self._library.set_kernel(
                self._handle, count, *kernel.addresses, kernel.work, self.kernels.slots(kernel)
            )
            self._recheck.rounding = max(self._recheck.rounding, kernel.rounding)
        if not self._sent:
            self._recheck.seconds_left = 0.0

    def _recover(self, status: int) -> bool:
        """Whether another try may succeed."""
        kernels = self.kernels
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("there is no room for the neighbor list")
        if status == Status.NEEDS_KERNELS:
            while (atom := self._library.atom_without_kernel(self._handle)) >= 0:
                kernels.kernel_for(self._surroundings(atom))
                self._send_kernels()
            return True
        if status == Status.NOT_FINITE and not kernels.is_guarded:
            kernels.is_guarded = True
            kernels.drop()
            self._send_kernels()
            return True
        self._failures += 1
        if self._failures == _FAILURES_TO_MENTION:
            message = f"{self._term.name} often runs eagerly, where its kernel gives no finite result"
            warnings.warn(message, stacklevel=2)
        return False

    def _agrees(self, energies: np.ndarray, offsets: np.ndarray | None = None) -> bool:
        """`energies` include any `offsets`."""
        energies = energies if offsets is None else energies - offsets
        mismatch = self._recheck.mismatch(len(energies), energies.__getitem__, self._own_energy)
        if not self._term.verifier.compared(mismatch is None):
            raise CompileError(f"its kernel {mismatch}")
        return mismatch is None


def address_of(array: np.ndarray | None) -> int | None:
    return None if array is None else array.ctypes.data
