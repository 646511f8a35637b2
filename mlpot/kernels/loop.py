"""A C++ loop that feeds a term's kernels, from Python."""

import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_int, c_long, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from mlpot.compiler.cache import load_library
from mlpot.compiler.lanes.kernel import Kernel, header

_SIGNATURES = {
    "destroy": (None, c_void_p),
    "set_kernel": (None, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_long),
    "drop_kernels": (None, c_void_p),
    "set_auxiliary": (None, c_void_p, c_void_p),
    "atom_without_kernel": (c_int, c_void_p),
}


class Status(IntEnum):
    OUT_OF_MEMORY = -1
    DONE = 0
    NEEDS_KERNELS = 1
    NOT_FINITE = 2
    BAD_STRUCTURE = 3


class Loop:
    """Keeps alive all that the C++ side has pointers to. `settings` are the arguments of its `create`."""

    # The C++ files of a subclass, and the result and argument types of their functions.
    _files: Sequence[str]
    _signatures: Mapping[str, Sequence[Any]]

    def __init__(self, real: type, may_build: bool, *settings: float) -> None:
        parts = [
            Path(__file__).with_name(name).read_text("utf-8")
            for name in ("points.h", "feeding.h", *self._files)
        ]
        self._library = load_library("".join([header(real), *parts]), may_build)
        for name, (result, *arguments) in {**_SIGNATURES, **self._signatures}.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._handle = self._library.create(*settings)
        weakref.finalize(self, self._library.destroy, self._handle)
        self.kernels: dict[int, Kernel] = {}

    def set_kernel(self, count: int, kernel: Kernel) -> None:
        self.kernels[count] = kernel
        addresses = kernel.address, kernel.numbers.ctypes.data, kernel.tables.ctypes.data
        self._library.set_kernel(self._handle, count, *addresses, kernel.work)

    def drop_kernels(self) -> None:
        self._library.drop_kernels(self._handle)
        self.kernels = {}

    def atom_without_kernel(self) -> int:
        return self._library.atom_without_kernel(self._handle)


def address_of(array: np.ndarray | None) -> int | None:
    return None if array is None else array.ctypes.data
