"""A user's own format: the format option names a function that takes a path and yields `Atoms`."""

from itertools import count
from pathlib import Path
from typing import Any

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
            if not isinstance(atoms, Atoms):
                raise InputError(f"{name} must yield ase.Atoms, not {type(atoms).__name__}")
        # The function may keep its frames, or change one object from frame to frame.
        yield expose_results(atoms.copy(), atoms.calc), None
