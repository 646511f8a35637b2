"""A user's own format: the format option names a function that takes a path and yields `Atoms`."""

import warnings
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlpot.data.formats.ase_files import expose_results
from mlpot.data.formats.common import Records, errors_at, place_of
from mlpot.errors import InputError


def is_custom(name: str) -> bool:
    """Whether a format's name is "file.py:function" or "package.module:function"."""
    return ":" in name


def find_reader(name: str) -> tuple[Any, list[Path]]:
    """The function, and the file that defines it if there is one."""
    from mlpot.core.references import find_code  # imports torch, which no other format needs

    function, reference = find_code(name)
    return function, [Path(reference.file)] if reference.file else []


def read(path: Path, name: str) -> Records:
    found = find_reader(name)[0](path)
    frames = iter(found if hasattr(found, "__iter__") and not isinstance(found, Atoms) else [found])
    for index in count():
        with errors_at(place_of(path, index)):
            try:
                atoms = next(frames)
            except StopIteration:
                return
            except (RuntimeError, LookupError) as error:
                # As from `next(file)` or `words[3]` in a file that was cut short.
                raise InputError(f"{name} fails with {type(error).__name__}: {error}") from error
            if not isinstance(atoms, Atoms):
                raise InputError(f"{name} must yield ase.Atoms, not {type(atoms).__name__}")
            if "forces" in atoms.info:
                raise InputError(f'{name} must put the forces into arrays["forces"], not into info')
            if atoms.cell.rank == 3 and not atoms.pbc.any() and np.any(atoms.info.get("stress", 0)):
                warnings.warn(f"{path}: stress is left out where {name} does not set pbc", stacklevel=2)
        # The function may keep its frames, or change one object from frame to frame.
        yield expose_results(atoms.copy(), atoms.calc), None
