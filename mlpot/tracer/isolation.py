"""What a traced ASE calculator may not touch, since the real one would be harmed or run once more."""

import os
from enum import Enum
from io import IOBase
from typing import Any

from ase.calculators.calculator import FileIOCalculator
from ase.calculators.genericfileio import GenericFileIOCalculator

from mlpot.errors import TraceError
from mlpot.tracer.context import package_of

# What comes back from these may depend on the inputs by a way that no tracer sees.
OUTSIDE = ("subprocess", "ctypes", "_ctypes", "cffi", "_cffi_backend", "socket", "multiprocessing")
_MODELS = ("torch", "jax", "jaxlib", "tensorflow", "keras")
# Their objects are used as they are, and their compiled parts keep nothing of a calculation.
HARMLESS = ("numpy", "scipy", "numba", "vesin", "pandas", "tqdm", "matplotlib", "loguru", "rich")
FILE_PACKAGES = ("shutil", "tempfile")
_CHANGING_FILES = (os.chdir, os.mkdir, os.makedirs, os.remove, os.unlink, os.rename, os.replace, os.rmdir)


def require_harmless(value: Any, is_copied: bool, is_standard: bool) -> None:
    """Raise for an object that the calculator reads, if using it could reach beyond the private copy."""
    kind = type(value)
    packages = {package_of(base.__module__) for base in kind.__mro__}
    if isinstance(value, FileIOCalculator | GenericFileIOCalculator):
        raise TraceError(f"{kind.__name__} runs another program")
    if models := packages.intersection(_MODELS):
        raise TraceError(f"it holds a {kind.__name__} of {min(models)}")
    is_known = is_copied or is_standard or isinstance(value, Enum | IOBase) or packages.intersection(HARMLESS)
    if packages.intersection(OUTSIDE) or kind.__name__ == "fortran" or not is_known:
        raise TraceError(f"it holds a {kind.__name__}, whose state is outside Python")


def changes_files(function: Any) -> bool:
    package = package_of(getattr(function, "__module__", None))
    return package in FILE_PACKAGES or any(function is each for each in _CHANGING_FILES)


def open_to_read(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if set(mode) & set("wax+"):
        raise TraceError("it writes to a file")
    return open(file, mode, *args, **kwargs)
