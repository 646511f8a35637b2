"""One structure from a file of any format, without labels."""

from collections import deque
from pathlib import Path

import ase.io
from ase import Atoms

from mlpot.datasets.formats import extxyz
from mlpot.datasets.formats.common import errors_at, plain_name
from mlpot.datasets.options import ReadOptions
from mlpot.errors import InputError


def read_structure(path: str) -> Atoms:
    """The last frame."""
    if not Path(path).is_file():
        raise InputError(f"cannot find the structure file {path}")
    if plain_name(Path(path)).suffix.lower() in (".xyz", ".extxyz"):
        with errors_at(path):
            # Labels are not used, so their units do not matter.
            last = deque(extxyz.read(Path(path), ReadOptions(units="eV")), maxlen=1)
        if not last:
            raise InputError(f"{path} holds no frames")
        atoms = last[0][0]
        for name in ("charges", "charge"):
            if name in atoms.arrays and "initial_charges" not in atoms.arrays:
                atoms.set_initial_charges(atoms.arrays[name])
        return atoms
    try:
        return ase.io.read(Path(path).absolute(), do_not_split_by_at_sign=True)
    except Exception as error:
        # Each of ASE's readers fails in its own way.
        raise InputError(f"cannot read a structure from {path} ({type(error).__name__}: {error})") from error
